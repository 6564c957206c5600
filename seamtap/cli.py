"""The `seamtap` command: gathers each package's commands, and turns their errors into messages."""

from typing import Any

import click

from seamtap import __version__, pools
from seamtap.analyze import commands as analyze
from seamtap.harness import commands as harness
from seamtap.proxy import commands as proxy
from seamtap.recordings import commands as recordings
from seamtap.recordings.errors import SeamtapError, WrongUsage
from seamtap.recordings.terminal import printable


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except WrongUsage as error:
            raise click.UsageError(printable(str(error))) from None
        except SeamtapError as error:
            raise click.ClickException(printable(str(error))) from None
        except (MemoryError, RecursionError) as error:
            why = "needs more memory than there is" if isinstance(error, MemoryError) else "is nested too deeply"
            raise click.ClickException(f"the input {why}") from None
        except OSError as error:
            raise click.ClickException(
                printable(f"{error.filename}: {error.strerror}" if error.filename else str(error))
            ) from None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of use


@click.group(
    cls=_Group,
    commands=[*harness.COMMANDS, *proxy.COMMANDS, *analyze.COMMANDS, *recordings.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120, "obj": pools},
)
@click.version_option(__version__, prog_name="seamtap")
def main() -> None:
    """Record what a coding agent and its model server exchange, and recompute every number from the recording."""
