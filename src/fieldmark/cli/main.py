"""The `fieldmark` command."""

import atexit
import gc
import io
import sys
import warnings
from typing import Annotated

import typer

import fieldmark
from fieldmark.cli import analysis, embed, experiments, inference, label, predict, training
from fieldmark.errors import FieldmarkError

app = typer.Typer(
    help="Accurate classifiers for look-alike classes from a few labelled photos.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help is several times quicker to load
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(label.label, training.train, predict.predict, embed.embed, analysis.evaluate),
    *(analysis.check, analysis.report, analysis.explain),
    *(inference.add, inference.export, inference.serve, training.methods),
    *(experiments.compare, experiments.tune, experiments.reproduce, training.cache, training.demo),
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fieldmark {fieldmark.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # any class or file name can be printed
    warnings.filterwarnings("ignore", r"Image size \(\d+ pixels\)")  # we have our own limit
    # Importing torch makes a million lasting objects, which the collector would scan many times,
    # and once more at exit.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="fieldmark")
    except (FieldmarkError, OSError) as error:  # an OSError names its file and cause itself
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
