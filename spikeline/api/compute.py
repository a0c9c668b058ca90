"""`spikeline.compute`."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import psutil
import xarray as xr

from spikeline.api.run import run
from spikeline.core.units import format_bytes
from spikeline.errors import ParameterError, ResourceError
from spikeline.parameters import format_parameter
from spikeline.pipeline.graph.loader import GraphSource
from spikeline.storage.readers.discovery import find_sources
from spikeline.storage.readers.in_memory import RecordingInputs, is_array
from spikeline.storage.readers.standard_input import STANDARD_INPUT
from spikeline.storage.store.xarray_reader import open_run

MAX_MEMORY_FRACTION = 0.4  # of the available memory; concatenating an output's chunks doubles the usage


def compute(graph: GraphSource, spikes: RecordingInputs, **options: Any) -> dict[str, xr.DataArray]:
    """Run a graph over one recording, and return its outputs in memory.

    Args:
        graph: The name of a built-in graph, a YAML file, or a dict of the same form.
        spikes: An array or tensor of 0 and 1 with shape (readout, y, x), or the path of a recording.
        **options: The keyword arguments of `run`, except `dry_run`, `address` and `follow`.

    Returns:
        The saved outputs by name, as `open_run` gives them, but loaded.

    Raises:
        ResourceError: The outputs do not fit in memory.
    """
    for name in options.keys() & {"out", "dry_run", "address"}:
        raise ParameterError(
            f"compute runs on this machine and keeps no store; for {format_parameter(name)}, use spikeline.run"
        )
    if options.get("follow") or (isinstance(spikes, str) and spikes == STANDARD_INPUT):
        raise ParameterError("compute takes a finished recording; to follow a source, use spikeline.run")
    if not is_array(spikes) and len(sources := find_sources(spikes, join=options.get("join"))) > 1:
        raise ParameterError(f"compute takes one recording, not {len(sources)}; use spikeline.run")
    with tempfile.TemporaryDirectory(prefix="spikeline-") as directory:
        run(graph, spikes, store := Path(directory, "outputs"), **options)
        (recording,) = open_run(store).values()
        outputs = dict(recording)
        required_bytes = sum(output.nbytes for output in outputs.values())
        budget_bytes = MAX_MEMORY_FRACTION * psutil.virtual_memory().available
        if required_bytes > budget_bytes:
            raise ResourceError(
                f"the outputs take {format_bytes(required_bytes)}, and there is memory for "
                f"{format_bytes(budget_bytes)}; give {format_parameter('stop')}, or use spikeline.run and open_run, "
                "which reads lazily"
            )
        return {name: output.load() for name, output in outputs.items()}
