"""One recording compared with the store: what is reusable, what is out of date, and what is left to compute."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

from spikeline.core.range_set import RangeSet, ceil_div
from spikeline.core.series import INTERVALS, RECORDING, Series
from spikeline.core.units import parse_readouts
from spikeline.errors import (
    CorruptStoreError,
    InputError,
    OutputExistsError,
    ParameterError,
    SpikelineError,
    StaleOutputError,
    StoreError,
)
from spikeline.parameters import format_parameter
from spikeline.pipeline.graph.dag import RECORDING_EDGE, Graph, Node, get_producer_name
from spikeline.pipeline.planning.extension import Extension, ExtensionPlanner, count_items_before, find_final_ends
from spikeline.pipeline.planning.fingerprints import Fingerprints
from spikeline.pipeline.planning.output_status import ExpectedOutput, OutputState, OutputStatus, get_output_status
from spikeline.pipeline.planning.recording_graph import (
    build_recording_graph,
    check_bayer_option,
    estimate_seconds,
    get_chunk_alignment,
)
from spikeline.pipeline.planning.source_context import SourceContext, find_source_context
from spikeline.pipeline.planning.source_id import Provenance, resolve_provenance
from spikeline.pipeline.request import RunRequest
from spikeline.storage.readers.base import Recording
from spikeline.storage.readers.capture import CaptureMetadata
from spikeline.storage.readers.discovery import RecordingSource
from spikeline.storage.readers.registry import open_recording
from spikeline.storage.store.commit_record import GROWING_KEY
from spikeline.storage.store.output import Output
from spikeline.storage.store.source_checksums import SourceVerifier

WARM_UP_ITEMS = 32  # computed before a segment's own items, to initialize the state
STATUS_THREAD_COUNT = 16  # an object store has a high latency, but answers many requests at once
MAX_LISTED_OUTPUTS = 8  # in one error message


class StartBeyondEndError(ParameterError):
    """`start` is outside a recording's read-outs."""


class ShortCaptureError(InputError):
    """A capture, such as that between two gaps of a live source, has too few read-outs for one item."""


@dataclass(frozen=True)
class RecordingStatus:
    """A snapshot of one recording and its outputs. It does not depend on the workers.

    Attributes:
        graph: The graph to run.
        source: The recording's name and location.
        recording: The opened recording.
        rate: Read-outs a second, if known.
        series: By edge, the read-outs and the frame size.
        computed_series: By edge, the items and pixels that are computed. A store may hold only a part of them.
        chunk_alignment: The number of read-outs that every chunk size is a multiple of.
        warm_up_readouts: How far before its own read-outs a segment starts to compute.
        segments: Ranges of read-outs, counted from the first selected one, that are computed independently.
        context: The read-outs beyond the selected ones that stages read.
        fingerprints: The fingerprint of every edge.
        provenance: What new outputs record about the recorded data.
        outputs: By edge, the status of each output that the run saves or can reuse.
        persisted_edges: The edges that the store must hold in the end.
        outputs_to_retime: Outputs of the same data that are stored with another rate, or none.
        verifier: Compares checksums with the recording, and remembers the results.
    """

    graph: Graph
    source: RecordingSource
    recording: Recording
    rate: float | None
    series: Mapping[str, Series]
    computed_series: Mapping[str, Series]
    chunk_alignment: int
    warm_up_readouts: int
    segments: tuple[range, ...]
    context: SourceContext
    fingerprints: Fingerprints
    provenance: Provenance
    outputs: Mapping[str, OutputStatus]
    persisted_edges: tuple[str, ...]
    outputs_to_retime: Mapping[str, Output]
    verifier: SourceVerifier

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def is_growing(self) -> bool:
        """Whether the recording is being followed, so that `series` are only the first parts of the edges."""
        return GROWING_KEY in self.recording.identity

    @cached_property
    def final_item_counts(self) -> dict[str, int]:
        """By edge, how many of the first items would be the same in a longer run."""
        if self.is_growing:
            return {edge: len(series) for edge, series in self.series.items()}
        ends = find_final_ends(self.graph, self.series, is_segmented=len(self.segments) > 1)
        return {edge: count_items_before(series, ends[edge]) for edge, series in self.series.items()}

    @cached_property
    def extensions(self) -> dict[str, Extension]:
        """By edge, how the outputs that are stored in a shorter version are continued."""
        return {edge: status.extension for edge, status in self.outputs.items() if status.extension}

    @cached_property
    def current_outputs(self) -> dict[str, Output]:
        """The outputs that have the expected fingerprint, finished or not."""
        return {
            edge: status.output
            for edge, status in self.outputs.items()
            if status.output and status.state is OutputState.CURRENT
        }

    @cached_property
    def stale_outputs(self) -> dict[str, OutputStatus]:
        return {edge: status for edge, status in self.outputs.items() if status.state is OutputState.STALE}

    @cached_property
    def unfinished_edges(self) -> list[str]:
        return [edge for edge in self.persisted_edges if self.get_missing_items(edge)]

    @cached_property
    def reusable_edges(self) -> frozenset[str]:
        """The finished outputs that are read from the store instead of being computed."""
        return self.select_readable_edges(edge for edge in self.current_outputs if not self.get_missing_items(edge))

    @cached_property
    def nodes_to_compute(self) -> list[Node]:
        return self.graph.get_upstream_nodes(self.unfinished_edges, self.reusable_edges)

    @property
    def remaining_bytes(self) -> int:
        """The size of the missing items, before compression."""
        return sum(len(self.get_missing_items(edge)) * self.series[edge].item_bytes for edge in self.persisted_edges)

    def get_missing_items(self, edge: str) -> RangeSet:
        """Return the indices of the items of `edge` that are not committed."""
        if output := self.current_outputs.get(edge):
            return output.record.missing_items
        return RangeSet.from_ranges([range(len(self.series[edge]))])

    def count_remaining_readouts(self, missing_items: Mapping[str, RangeSet] | None = None) -> float:
        """Return the work that is left, in read-outs. `missing_items`, by edge, overrides the snapshot's."""
        missing = {edge: self.get_missing_items(edge) for edge in self.persisted_edges} | dict(missing_items or {})
        fractions = [len(missing[edge]) / len(self.series[edge]) for edge in self.persisted_edges]
        return len(self.series[RECORDING_EDGE]) * sum(fractions) / len(fractions)

    def estimate_seconds_per_readout(self) -> float:
        """Return the approximate cost on one core of the nodes that must be computed."""
        seconds = estimate_seconds(self.graph, self.nodes_to_compute, self.series)
        return seconds / len(self.series[RECORDING_EDGE])

    def select_readable_edges(self, finished_edges: Iterable[str]) -> frozenset[str]:
        """Return those of `finished_edges` whose stored values can stand in for computed ones."""
        graph = self.graph

        def is_readable(edge: str) -> bool:
            producer = get_producer_name(edge)
            node = graph.nodes[producer]
            if self.series[edge].kind == INTERVALS or node.stage.view or not node.is_stored_whole:
                return False
            # In a segment's warm-up, the store holds the neighboring segment's result.
            return len(self.segments) == 1 or not graph.directions[producer] or edge in graph.materialized_edges

        return frozenset(filter(is_readable, finished_edges))


def get_recording_status(
    request: RunRequest,
    source: RecordingSource,
    recording: Recording,
    *,
    locked: bool = False,
    verifier: SourceVerifier | None = None,
) -> RecordingStatus:
    """Compare what `request` asks of a recording with what the store holds. Nothing is written.

    Args:
        request: The graph, the store and the options.
        source: The recording's name and location.
        recording: The opened recording.
        locked: Whether the caller holds the recording's lock. Checks that read a whole recording or output are made
            only then, except for the check that a recording has only grown.
        verifier: That of an earlier status of `recording`, so that its frames are not read again.

    Raises:
        SpikelineError: The recording does not suit the graph, or an output is in the way and cannot be replaced.
    """
    layout, verify = recording.layout, locked and request.verify
    stored = request.store.open_intact_outputs(source.name)
    verifier = verifier if verifier and not verify else SourceVerifier(recording)
    records = [output.record for output in stored.values()]
    source_recipe = Fingerprints(request, recording, recording.readouts, {}, ()).source_recipe
    provenance = resolve_provenance(verifier, source_recipe, records, verify=verify, locked=locked)
    same_content = _select_same_content(stored, source, recording, provenance.source_id)
    rate = request.rate or _get_stored_rate(same_content.values()) or recording.rate
    readouts = select_readouts(request, recording.readouts, rate)
    frames = Series(RECORDING, readouts, layout.height, layout.width)
    graph = build_recording_graph(request, frames, rate)
    try:
        series = graph.infer_series(frames)
    except InputError as error:
        if CaptureMetadata.find(source.location):
            raise ShortCaptureError(str(error)) from None
        raise
    if not locked:
        check_bayer_option(request, recording, readouts)
    alignment = get_chunk_alignment(graph, series)
    warm_up = WARM_UP_ITEMS * alignment
    segments = _split_segments(len(readouts), request.segment_count if any(graph.directions.values()) else 1, warm_up)
    segment_identity = {"(segments)": len(segments), "(warm-up)": warm_up} if len(segments) > 1 else {}
    context = find_source_context(graph, series, recording)

    def compute_fingerprints(recording: Recording, readouts: range, context_stages: Collection[str]) -> Fingerprints:
        return Fingerprints(request, recording, readouts, segment_identity, context_stages, graph, rate)

    fingerprints = compute_fingerprints(recording, readouts, context.stages)
    requested_edges = dict.fromkeys([*graph.save, *graph.materialized_edges])
    extension_planner = ExtensionPlanner(
        graph, series, context, len(segments) > 1, fingerprints, compute_fingerprints, provenance, verifier
    )

    outputs = {}
    for edge in series:
        if edge in requested_edges or (edge in stored and edge != RECORDING_EDGE):
            expected = ExpectedOutput(
                fingerprints.by_edge[edge], fingerprints.get_recipe(edge), provenance.source_id, verifier
            )
            if edge in requested_edges:
                expected = replace(expected, plan_extension=partial(extension_planner.plan_extension, edge))
            status = get_output_status(request.store.root / source.name / edge, expected, verify=verify)
            if edge in requested_edges:
                _check_replaceable(request, source, edge, status)
            if edge in requested_edges or status.state is OutputState.CURRENT:
                outputs[edge] = status
    return RecordingStatus(
        graph=graph,
        source=source,
        recording=recording,
        rate=rate,
        series=series,
        computed_series=graph.get_computed_series(series),
        chunk_alignment=alignment,
        warm_up_readouts=warm_up,
        segments=segments,
        context=context,
        fingerprints=fingerprints,
        provenance=provenance,
        outputs=outputs,
        persisted_edges=tuple(requested_edges | dict.fromkeys(outputs if request.verify else ())),
        outputs_to_retime={name: out for name, out in same_content.items() if rate not in (None, out.record.rate)},
        verifier=verifier,
    )


def get_recording_statuses(
    request: RunRequest, sources: list[RecordingSource]
) -> tuple[list[RecordingStatus], dict[str, SpikelineError]]:
    """Open all `sources`. Return the status of each that can run, and by name the error of each other."""

    def get_status_or_error(source: RecordingSource) -> RecordingStatus | SpikelineError:
        try:
            request.store.observe_lease(source.name)
            return get_recording_status(request, source, open_recording(source, request.reader_options))
        except SpikelineError as error:
            return error

    with ThreadPoolExecutor(STATUS_THREAD_COUNT) as pool:
        results = dict(zip((source.name for source in sources), pool.map(get_status_or_error, sources), strict=True))
    errors = {name: result for name, result in results.items() if isinstance(result, SpikelineError)}
    return [result for result in results.values() if isinstance(result, RecordingStatus)], errors


def check_not_stale(request: RunRequest, statuses: Collection[RecordingStatus]) -> None:
    """Raise `StaleOutputError` if any output is out of date, unless the request allows replacing it."""
    lines = [
        f"  {status.name}/{edge}: {output.reason}"
        for status in statuses
        for edge, output in sorted(status.stale_outputs.items())
    ]
    if lines and not request.overwrite:
        if (unlisted_count := len(lines) - MAX_LISTED_OUTPUTS) > 0:
            lines[MAX_LISTED_OUTPUTS:] = [f"  and {unlisted_count} more"]
        remedy = f"give {format_parameter('overwrite', True)} to replace them, or another {format_parameter('out')}"
        raise StaleOutputError("\n".join([f"{request.store.root} holds outputs that are out of date:", *lines, remedy]))


def select_readouts(request: RunRequest, available: range, rate: float | None) -> range:
    """Return those of the `available` read-outs that lie between the `start` and the `stop` of `request`."""
    start = available.start if request.start is None else parse_readouts(request.start, rate)
    stop = available.stop if request.stop is None else min(parse_readouts(request.stop, rate), available.stop)
    if available and start not in available:
        raise StartBeyondEndError(
            f"{format_parameter('start', start)} is outside its read-outs, {available.start} to {available[-1]}"
        )
    if available and stop <= start:
        raise ParameterError(f"{format_parameter('stop', stop)} is not after the start, {start}")
    return range(start, stop)


def _split_segments(readout_count: int, segment_count: int, grid_step: int) -> tuple[range, ...]:
    """Segments meet at multiples of `grid_step`, so that the result does not depend on the chunk size."""
    cell_count = ceil_div(readout_count, grid_step)
    bounds = sorted({cell_count * index // segment_count * grid_step for index in range(segment_count + 1)})
    return tuple(range(start, stop) for start, stop in pairwise(bounds))


def _select_same_content(
    outputs: dict[str, Output], source: RecordingSource, recording: Recording, source_id: str
) -> dict[str, Output]:
    """Return the outputs that have the recording's sampled hash or `source_id`. If none has, one must have its path."""
    content = recording.identity["content"]
    if selected := {
        name: output
        for name, output in outputs.items()
        if output.record.source_content == content or output.record.source_id == source_id
    }:
        return selected
    if outputs and all(output.record.source != str(source.location) for output in outputs.values()):
        output = next(iter(outputs.values()))
        raise OutputExistsError(
            f"{output.directory.parent} belongs to another recording of that name, {output.record.source}; "
            f"choose another {format_parameter('out')}"
        )
    return {}


def _get_stored_rate(outputs: Collection[Output]) -> float | None:
    rates = sorted({output.record.rate for output in outputs if output.record.rate})
    if len(rates) > 1:
        raise StoreError(
            f"its outputs have different rates, {rates[0]:g} and {rates[-1]:g} Hz; give {format_parameter('rate')}"
        )
    return rates[0] if rates else None


def _check_replaceable(request: RunRequest, source: RecordingSource, edge: str, status: OutputStatus) -> None:
    directory, out = request.store.root / source.name / edge, format_parameter("out")
    if (status.state is not OutputState.CURRENT or status.extension) and directory.contains(source.location):
        raise OutputExistsError(f"{directory} is the input, and cannot be an output too; choose another {out}")
    if status.state is OutputState.PROTECTED:
        raise OutputExistsError(f"{status.reason}; it is never replaced, so use another name or {out}, or move it away")
    if status.state is OutputState.CORRUPT and not (request.verify or request.overwrite):
        raise CorruptStoreError(status.reason)
