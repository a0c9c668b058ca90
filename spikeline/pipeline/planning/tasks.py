"""What the driver and the workers send each other: plain data, with one task for each chunk of each group of stages."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from spikeline.core.region import Region
from spikeline.core.series import Series
from spikeline.errors import SpikelineError
from spikeline.parameters import ParameterFormatter, get_parameter_formatter
from spikeline.stages.base import Context, Stage
from spikeline.stages.strided_invocation import StridedCall
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.base import Recording
from spikeline.storage.store.checkpoints import CheckpointStore
from spikeline.storage.store.chunked_array import ChunkedArray
from spikeline.storage.store.source_checksums import SourceChecksum

MAX_TASKS_PER_WORKER = 3  # one reads, one computes and one writes
MAX_MERGES_PER_WORKER = 2  # that run at once, beside its tasks
INTERVAL_MARGINS = (64, 256)  # read-outs that are tried on each side of a window, before the full context of intervals
CHECKSUM_INDEX_BITS = 8  # see `RecordingWindows.sample_readouts`


@dataclass(frozen=True)
class ChunkShape:
    """The size of a recording's chunks, as the networks get them.

    Attributes:
        pixel_count: The pixels of one frame.
        image_count: The items that a task produces.
        input_readout_count: The read-outs that a task reads, with the context on both sides.
    """

    pixel_count: int
    image_count: int
    input_readout_count: int


@dataclass(frozen=True)
class WorkerConfig:
    """Sent once to each worker.

    Attributes:
        stages: By name, the stages that it may run.
        stage_identities: By name, the identity that the driver found. A worker's weights file may differ.
        store_probe: A file in the store that the worker must be able to reach, if it is in another process.
        input_locations: Some inputs that it must be able to reach.
        device: "cpu" or "cuda".
        thread_count: The threads that it computes with.
        gpu_fraction: Its fraction of one GPU.
        chunk_shapes: The shapes of the chunks that networks will get, for planning the GPU's memory.
        parameter_formatter: How its error messages name parameters.
    """

    stages: dict[str, Stage]
    stage_identities: dict[str, dict[str, Any]]
    store_probe: Location | None
    input_locations: tuple[Location, ...]
    device: str
    thread_count: int
    gpu_fraction: float
    chunk_shapes: frozenset[ChunkShape]
    parameter_formatter: ParameterFormatter = field(default_factory=get_parameter_formatter)


class StateOrigin(Enum):
    """Where a stateful stage gets its state for a chunk."""

    EMPTY = auto()
    CHECKPOINT = auto()
    PREVIOUS_TASK = auto()  # on the same worker


@dataclass(frozen=True)
class StateSpec:
    """A stateful stage takes its state at one chunk boundary, and leaves it at the next.

    Attributes:
        pass_id: Identifies the pass, so that a state from a failed attempt is never used.
        input_boundary: The boundary of the state that it takes, in read-outs from the first selected one.
        output_boundary: The boundary of the state that it leaves, or None if no chunk follows.
        origin: Where the state comes from.
        checkpoints: Where states are saved.
        has_next_task: Whether a task of this pass takes the state that it leaves. If not, the state is only saved.
    """

    pass_id: str
    input_boundary: int
    output_boundary: int | None
    origin: StateOrigin
    checkpoints: CheckpointStore
    has_next_task: bool = True


@dataclass(frozen=True)
class ChunkWrite:
    """The indices of the items that a task writes to one array, and the part of the computed frames, if not all."""

    array: ChunkedArray
    items: range
    crop: Region | None = None

    @property
    def readouts(self) -> range:
        """The read-outs to write. A result may also hold context beyond them, and items between them."""
        return self.array.series.readouts[self.items.start : self.items.stop]


@dataclass(frozen=True)
class StageCall:
    """One call of a stage's `run`.

    Attributes:
        stage_name: The node.
        resolved_params: The parameters that an earlier run chose from its hardware.
        inputs: By port, an edge with its first and last read-out.
        outputs: By edge, the read-outs and the frame size to produce.
        state_spec: The state, if the stage has one.
        input_crops: By port, the part of the input's frames that the stage receives, if not all.
        strided_call: How the call is divided, in a run whose stride is not the default.
        rate: The recording's read-outs per second, if known.
    """

    stage_name: str
    resolved_params: dict[str, Any]
    inputs: dict[str, tuple[str, int, int]]
    outputs: dict[str, Series]
    state_spec: StateSpec | None
    input_crops: dict[str, Region] = field(default_factory=dict)
    strided_call: StridedCall | None = None
    rate: float | None = None


@dataclass(frozen=True)
class RecordingWindows:
    """The parts of a recording that items need, if they are far apart.

    Attributes:
        readouts: The read-outs of the items.
        available_readouts: The read-outs of the recording that the run may read.
        core_context: What an item needs in any case.
        full_context: What it needs if a pixel fires rarely. The difference only serves to measure intervals.
    """

    readouts: range
    available_readouts: range
    core_context: Context
    full_context: Context

    @property
    def candidate_contexts(self) -> list[Context]:
        """The contexts to try, from the shortest to `full_context`."""
        (before, after), (max_before, max_after) = self.core_context, self.full_context
        contexts = [(min(before + margin, max_before), min(after + margin, max_after)) for margin in INTERVAL_MARGINS]
        return list(dict.fromkeys([*contexts, self.full_context]))

    def get_readouts(self, center: int, context: Context) -> range:
        """Return the available read-outs within `context` of the item at `center`."""
        available = self.available_readouts
        return range(max(center - context[0], available.start), min(center + context[1] + 1, available.stop))

    def sample_readouts(self) -> list[range]:
        """Return the shortest windows of the first 256 items of a run, and of 128 more for each doubling of that count.

        Each checksum is an entry of the commit record, which every commit rewrites.
        """
        context, sample = self.candidate_contexts[0], []
        for center in self.readouts:
            index = (center - self.available_readouts.start) // self.readouts.step
            if index % 2 ** max(0, index.bit_length() - CHECKSUM_INDEX_BITS) == 0:
                sample.append(self.get_readouts(center, context))
        return sample


@dataclass(frozen=True)
class Task:
    """One chunk of one group of stages.

    Attributes:
        recording_name: The recording's name in the store.
        recording_input: The recording and the read-outs to read from it, if any.
        stored_inputs: By edge, a finished output and the items to read from it.
        intermediate_inputs: By edge, which of the task's dependencies hold it, in order.
        stage_calls: The calls, in order.
        writes: By edge, what to write to the store.
        intermediate_outputs: The edges that later tasks read.
        checksum_ranges: The source read-outs that no earlier task of this run has checksummed.
        recording_windows: If the items are far apart, the windows around them. Only those are read of the recording.
    """

    recording_name: str
    recording_input: tuple[Recording, range] | None
    stored_inputs: dict[str, tuple[ChunkedArray, range]]
    intermediate_inputs: dict[str, tuple[int, ...]]
    stage_calls: tuple[StageCall, ...]
    writes: dict[str, ChunkWrite]
    intermediate_outputs: tuple[str, ...]
    checksum_ranges: tuple[range, ...] = ()
    recording_windows: RecordingWindows | None = None

    @property
    def recording_ranges(self) -> list[range]:
        """The read-outs of the recording that may get checksums, as ascending ranges that do not overlap."""
        if self.recording_windows:
            return self.recording_windows.sample_readouts()
        return [self.recording_input[1]] if self.recording_input else []


@dataclass
class TaskResult:
    """Reports that a task's data and state are durable.

    Attributes:
        seconds: The time of each stage, and of "(read)" and "(write)".
        resolved_params: By stage, the parameters that it chose from the hardware.
        source_checksums: The checksums of the task's `checksum_ranges`.
    """

    seconds: dict[str, float] = field(default_factory=dict)
    resolved_params: dict[str, dict[str, Any]] = field(default_factory=dict)
    source_checksums: list[SourceChecksum] = field(default_factory=list)


class RetryableError(SpikelineError):
    """A result was lost with its process or node. The recording continues from its last commit."""


class WorkerDiedError(RetryableError):
    """The worker's process ended, so the worker is replaced."""


class TaskCancelledError(RetryableError):
    """The task did not run, because an earlier one failed or the run was stopped."""
