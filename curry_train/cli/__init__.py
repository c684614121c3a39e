"""The `curry` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from curry_train import __version__

RUNS_A_SCRIPT = {"ignore_unknown_options": True, "allow_interspersed_args": False}
_OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
script_argument = click.argument("script", nargs=-1, required=True, type=click.UNPROCESSED)
record_argument = click.argument("record", metavar="DIR", type=click.Path(path_type=Path))


def report_options(command: Callable) -> Callable:
    options = [
        click.option("--json", "json_path", type=_OUTPUT_FILE, help="Write the report as JSON."),
        click.option("--html", "html_path", type=_OUTPUT_FILE, help="Write the report as one offline page."),
        click.option("--format", "style", type=click.Choice(["text", "github", "sarif"]), default="text"),
        click.option("--select", multiple=True, metavar="CODES", help="Run only these rules or flags."),
        click.option("--ignore", multiple=True, metavar="CODES", help="Leave these rules or flags out."),
        click.option("--verbose", is_flag=True, help="List the skipped checks, with their reasons."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.group()
@click.version_option(__version__, prog_name="curry")
def main() -> None:
    """Find silent faults in PyTorch and JAX training code."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


@main.command(context_settings=RUNS_A_SCRIPT)
@click.option(
    "--steps", type=click.IntRange(min=1), help="Stop after exactly this many steps; nothing is fast-forwarded."
)
@report_options
@script_argument
def check(script: tuple[str, ...], steps: int | None, **options: Any) -> None:
    """Dry-run the first steps of a script, and report what is wrong.

    SCRIPT is `train.py [args]`, `-m module [args]`, or a launcher such as `torchrun ... train.py`.
    Exits with 0 (no error), 1 (an error found) or 2 (could not check).
    """
    from curry_train.cli.check import run_check
    from curry_train.cli.output import Output

    output = Output(**options, steps=steps)
    result = run_check(script, output.config, output.script_stdout)
    output.emit(result.report)
    sys.exit(result.status)


@main.command(context_settings=RUNS_A_SCRIPT)
@click.option("--record", type=click.Path(file_okay=False, path_type=Path), help="Default: a new folder in .curry/.")
@click.option("--every", type=click.IntRange(min=1), help="Sample every N steps. Default: densely, then backing off.")
@click.option("--stop-on", multiple=True, metavar="FLAGS", help="End the run when one of these flags is raised.")
@report_options
@script_argument
def watch(
    script: tuple[str, ...], record: Path | None, every: int | None, stop_on: tuple[str, ...], **options: Any
) -> None:
    """Run a script to its end, keep a health record, and raise flags. Exits as the script does."""
    from curry_train.cli.output import Output
    from curry_train.cli.watch import run_watch

    sys.exit(run_watch(script, record, stop_on, Output(**options, every=every)))


@main.command()
@report_options
@record_argument
def diagnose(record: Path, **options: Any) -> None:
    """Judge a health record, finished or live. Exits with 1 on an error, and 2 if it can't be read."""
    from curry_train.cli.output import Output
    from curry_train.cli.watch import run_diagnose

    sys.exit(run_diagnose(record, Output(**options)))


@main.command()
@click.option("--html", "html_path", type=_OUTPUT_FILE, help="Default: report.html in DIR.")
@record_argument
def report(record: Path, html_path: Path | None) -> None:
    """Write a health record as one self-contained page."""
    from curry_train.cli.output import Output
    from curry_train.cli.watch import run_diagnose

    run_diagnose(record, Output(html_path=html_path or record / "report.html"))


@main.command(context_settings=RUNS_A_SCRIPT)
@click.option("--predict", nargs=2, metavar="TAG H1|H2", help="Name the handoff at fault, and how.")
@click.option("--reset", is_flag=True, help="Drop the open inspection.")
@click.option("--state", type=_OUTPUT_FILE, default=".curry/inspect.json", show_default=True)
@click.option("--steps", type=click.IntRange(min=1), help="How many steps a green run must last.")
@click.option("--json", "json_path", type=_OUTPUT_FILE, help="Write the report as JSON.")
@click.option("--html", "html_path", type=_OUTPUT_FILE, help="Write the report as one offline page.")
@click.argument("script", nargs=-1, type=click.UNPROCESSED)
def inspect(script: tuple[str, ...], predict: tuple[str, str] | None, reset: bool, state: Path, **options: Any) -> None:
    """Carry a tensor crash through survey, prediction and one pin to a verdict. Each call says what comes next."""
    from curry_train.cli.inspect import run_inspect
    from curry_train.cli.output import Output

    sys.exit(run_inspect(script, predict, reset, state, Output(**options)))


@main.command()
def rules() -> None:
    """List the rules and flags."""
    from curry_train.report.reference import pages

    for page in pages():
        click.echo(f"{page.code:33}{page.severity:9}{page.text.partition(chr(10))[0]}")


@main.command()
@click.argument("code")
def explain(code: str) -> None:
    """Print the page of a rule or flag."""
    from curry_train.cli.output import refusing
    from curry_train.report.reference import page_of

    with refusing():
        page = page_of(code)
    click.echo(f"{page.code} ({page.severity})\n\n{page.text}")


@main.command()
@click.option("--framework", type=click.Choice(["torch", "jax"]), help="Default: whichever is installed.")
def demo(framework: str | None) -> None:
    """Check a bundled script that has faults, and show the report."""
    from curry_train.cli.demo import run_demo

    sys.exit(run_demo(framework))
