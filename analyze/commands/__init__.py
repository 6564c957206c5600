"""The commands that read recordings."""

from importlib import import_module

import click

_MODULES = ("reading", "analysing", "prompts", "ablating", "branching", "deciding", "reporting", "auditing", "team")


def __getattr__(name: str) -> list[click.Command]:
    """`COMMANDS` is gathered when it is asked for, so that one command starts without the others."""
    if name != "COMMANDS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return [command for module in _MODULES for command in import_module(f"{__name__}.{module}").COMMANDS]
