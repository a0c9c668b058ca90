"""The `spikeline verify` command."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Exit

import spikeline
from spikeline.cli.progress import show_progress
from spikeline.core.units import escape_control_characters


def execute_command(
    store: Annotated[str, Argument(metavar="STORE", help="The store to check: a path or a URL.")],
) -> None:
    """Check every committed chunk of a store, with no graph or source. It exits with 1 if there is a problem."""
    with show_progress("verifying") as progress:
        report = spikeline.verify(store, progress=progress)
    print("\n".join(map(escape_control_characters, str(report).split("\n"))))
    raise Exit(0 if report else 1)
