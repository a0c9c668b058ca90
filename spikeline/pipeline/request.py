"""The options of a run, parsed and checked."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from spikeline.core.region import Region
from spikeline.core.series import CLIP_STRIDE
from spikeline.errors import ConfigError, SpikelineError
from spikeline.pipeline.graph.dag import Graph
from spikeline.stages.plugins.source_hash import get_code_identity
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.store.store import Store


@dataclass(frozen=True)
class RunRequest:
    """What the user asked for.

    Attributes:
        graph: The stages that the saved outputs need.
        store: The store to write.
        reader_options: How the recordings are laid out.
        rate: Read-outs a second, if given.
        start: The first read-out, as a number or a time. It is resolved for each recording, like the next three.
        stop: The read-out to stop before.
        stride: The number of read-outs from one image to the next.
        chunk: The number of read-outs in a task.
        crop: The pixels to compute, or None for the whole frame.
        memory_bytes: The budget for each node.
        segment_count: How many parts of a recording are computed independently.
        device: "auto", "cpu" or "cuda".
        executor: "auto", "ray" or "local".
        address: The Ray cluster to connect to.
        overwrite: Whether outputs that are out of date are replaced.
        verify: Whether stored chunks and the source's frames are checked.
        dry_run: Whether the run is only planned.
    """

    graph: Graph
    store: Store
    reader_options: ReaderOptions
    rate: float | None = None
    start: str | int | None = None
    stop: str | int | None = None
    stride: str | int = CLIP_STRIDE
    chunk: str | int | None = None
    crop: Region | None = None
    memory_bytes: int | None = None
    segment_count: int = 1
    device: str = "auto"
    executor: str = "auto"
    address: str | None = None
    overwrite: bool = False
    verify: bool = False
    dry_run: bool = False

    @cached_property
    def stage_identities(self) -> dict[str, dict[str, Any]]:
        """By stage, everything that determines its result, apart from its inputs."""
        identities = {}
        for name, node in self.graph.nodes.items():
            stage = node.stage
            try:
                code = {"(code)": get_code_identity(type(stage)), "(version)": stage.version}
                identities[name] = (
                    stage.identity() | code | ({"(color)": node.color_mode.value} if node.color_mode else {})
                )
            except SpikelineError as error:
                raise ConfigError(f"stage {name!r}: {error}") from None
        return identities
