"""seamtap record and demo."""

import itertools
import shlex
from pathlib import Path

import click

from seamtap.analyze.commands import analysing, auditing
from seamtap.analyze.transcript import closing_line
from seamtap.proxy import options
from seamtap.proxy.settings import Settings
from seamtap.recordings.reader import read_run
from seamtap.recordings.terminal import counted, say, warn


@click.command(context_settings={"allow_interspersed_args": False})
@options.proxy_options
@click.option("--run", "name", metavar="NAME", help="A new run's name. Default: the date and time.")
@click.option("--verify", metavar="CMD", help="A shell command to run afterwards. Exit status 0 means resolved.")
@click.option("--patch", is_flag=True, help="Store what the command changes in this git repository.")
@click.option("--log-calls", is_flag=True, help="Log a line for each call, amid the command's own output.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def record(
    settings: Settings,
    labels: dict[str, str],
    intercept: tuple[str, ...],
    name: str | None,
    verify: str | None,
    patch: bool,
    log_calls: bool,
    command: tuple[str, ...],
) -> None:
    """Run any command behind an embedded proxy, as one run.

    The command finds the proxy in OPENAI_BASE_URL, OPENAI_API_BASE and ANTHROPIC_BASE_URL, and wherever its
    arguments say {base_url}. Its exit status becomes this command's.
    """
    from seamtap.harness.record import CannotRun, record

    if verify is not None and not verify.strip():
        raise click.UsageError("--verify is empty, and an empty command would pass every run")
    try:
        result = record(
            settings,
            command,
            name=name,
            labels=labels,
            verify=verify,
            intercept=intercept,
            log_calls=log_calls,
            patch=patch,
        )
    except CannotRun as error:
        say(f"Error: {error}")
        raise SystemExit(127) from None
    run = read_run(result.folder)
    say(f"\nseamtap: {run.name}: {closing_line(run)}")
    failed = [call.response for call in run.calls if call.response and (call.response.cause or call.response.error)]
    if failed:
        last = failed[-1].cause or failed[-1].error or ""
        say(f"seamtap: {counted(len(failed), 'call')} got an error; the last: {last[:300]}")
    if not run.calls and intercept:
        warn("no call reached the proxy. Check the host's name, and that the agent honours HTTPS_PROXY.")
    elif not run.calls:
        warn("no call reached the proxy. If the agent ignores OPENAI_BASE_URL, pass it {base_url}, or use --intercept.")
    if result.verify_was_interrupted:
        warn("the --verify command was interrupted, so the run is ungraded")
    if result.verify_exit_code in (126, 127):
        warn("the shell could not run the --verify command, so the run is graded as not resolved")
    say(f"seamtap: read it with: seamtap show {shlex.quote(str(result.folder))}")
    raise SystemExit(130 if result.verify_was_interrupted else result.exit_code)


@click.command()
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="A new or empty folder. Default: demo-runs, or demo-runs-N.",
)
@click.pass_context
def demo(context: click.Context, out: Path | None) -> None:
    """Record, analyze, publish and check a small agent, with no GPU, key or network."""
    from seamtap.harness.demo import record_demo

    fresh = (Path("demo-runs" if n == 1 else f"demo-runs-{n}") for n in itertools.count(1))
    out = out or next(path for path in fresh if not path.exists())
    if out.is_dir() and any(out.iterdir()):
        raise click.UsageError(f"{out} is not empty; the demo needs a folder of its own")
    click.echo("The model is a scripted stand-in: these figures show the tool, and say nothing about any real model.")
    names = list(record_demo(out))
    place = shlex.quote(str(out))
    click.echo(f"Recorded {counted(len(names), 'run')} of a small agent through the proxy.")
    click.echo(f"\n$ seamtap analyze {place} --by harness")
    context.invoke(analysing.analyze, folder=out, by=["harness"], thresholds=None, where={})
    click.echo(f"\n$ seamtap publish {place}")
    context.invoke(auditing.publish, folder=out, by=[])
    click.echo(f"\n$ seamtap check {place}")
    context.invoke(auditing.check, folder=out)
    click.echo(f"\nRead a run with: seamtap show {place}/{names[-1]}")


COMMANDS = [demo, record]
