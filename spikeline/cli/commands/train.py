"""The `spikeline train` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import spikeline
from spikeline.cli import options


def execute_command(
    config: Annotated[str, Argument(metavar="CONFIG", help="A built-in config, like ssmt-fine-tune, or a file.")],
    out: Annotated[Path, Option(metavar="DIR", help="The run's directory. Repeat the command to resume.")],
    data: Annotated[
        str | None, Option(metavar="PATH", help="Photographs to make scenes of, or recordings with their truth.")
    ] = None,
    validation: Annotated[
        str | None, Option(metavar="PATH", help="Data like --data. By default, a part of --data is held out.")
    ] = None,
    start_from: Annotated[
        list[Path] | None, Option(metavar="DIR", help="A directory of weights, such as an earlier --out.")
    ] = None,
    set: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change the config, as in optimiser.rate=1e-4.")
    ] = None,
    device: Annotated[Literal["auto", "cpu", "cuda"], Option(help="auto takes a GPU if there is one.")] = "auto",
    processes: Annotated[int, Option(min=1, metavar="N", help="One for each GPU; each takes a whole batch.")] = 1,
    threads: Annotated[int | None, Option(min=1, metavar="N", help="In total; by default, one for each core.")] = None,
    stop: Annotated[int | None, Option(min=1, metavar="STEP", help="Pause after this step.")] = None,
) -> None:
    """Train or fine-tune networks, and write weights that `run --set STAGE.weights=FILE` takes."""
    arguments: dict[str, Any] = locals() | {"set": options.parse_overrides(set)}
    weight_files = spikeline.train(**arguments)
    print("wrote", ", ".join(map(str, weight_files.values())))
