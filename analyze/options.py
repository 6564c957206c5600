"""The arguments that commands printing rows share."""

from pathlib import Path

import click

from seamtap.analyze.tables import FORMATS
from seamtap.recordings.terminal import pairs


def label_list(values: tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(name.strip() for value in values for name in value.split(",") if name.strip()))


folder = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
form = click.option("--format", "form", type=click.Choice(FORMATS), default="table", help="How to print the rows.")
where = click.option(
    "--where",
    multiple=True,
    metavar="K=V",
    callback=lambda _, __, values: pairs(values, "--where"),
    help="Keep what has this label or column value. Repeatable.",
)
by = click.option(
    "--by",
    multiple=True,
    metavar="LABEL,...",
    callback=lambda _, __, values: label_list(values),
    help="A row for each combination of these labels.",
)
