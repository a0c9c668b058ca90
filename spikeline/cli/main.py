"""The `spikeline` command."""

from __future__ import annotations

import atexit
import gc
import signal
import sys
from importlib import import_module
from typing import Annotated

import typer

import spikeline
from spikeline.cli.flags import format_flag
from spikeline.errors import SpikelineError
from spikeline.parameters import use_parameter_formatter

COMMANDS = (
    "run",
    "ingest",
    "inspect",
    "verify",
    "export",
    "view",
    "calibrate",
    "stages",
    "check",
    "simulate",
    "train",
    "evaluate",
    "doctor",
)

# Plain help starts faster than rich's, and does not interpret brackets as markup.
app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for _name in COMMANDS:
    _command = import_module(f"spikeline.cli.commands.{_name}").execute_command
    app.command(_name, short_help=_command.__doc__.partition("\n")[0])(_command)


@app.callback(invoke_without_command=True)
def handle_global_options(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Video, optical flow and saliency from spike-camera recordings of any length."""
    context.with_resource(use_parameter_formatter(format_flag))
    if version:
        print(f"spikeline {spikeline.__version__}")
        raise typer.Exit


def main() -> None:
    """Run the command in `sys.argv`. A `SpikelineError` is printed without a traceback, with exit status 1."""
    sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]  # file names need not be UTF-8
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM cleans up as Ctrl-C does
    atexit.register(gc.freeze)  # collecting numba's and torch's objects at exit takes half a second
    with use_parameter_formatter(format_flag):  # some errors build their message only when it is printed
        try:
            app(prog_name="spikeline")
        except SpikelineError as error:
            sys.exit(f"error: {error}")
