"""Reports how far the outputs of a followed recording are behind its source."""

from __future__ import annotations

from collections.abc import Mapping

from spikeline.core.events import LagEvent, Listener
from spikeline.core.range_set import RangeSet
from spikeline.pipeline.execution.repeated_notice import RepeatedNotice
from spikeline.pipeline.graph.dag import RECORDING_EDGE
from spikeline.pipeline.planning.growing_status import get_lookahead
from spikeline.pipeline.planning.recording_status import RecordingStatus
from spikeline.storage.readers.growing import GrowingSource

MAX_NORMAL_LAG_CHUNKS = 4  # beyond the graph's context


class LagReporter:
    """Sends progress events for a growing recording, and a notice while the graph is slow or the source stalls."""

    def __init__(self, source: GrowingSource, chunk_size: int, listener: Listener) -> None:
        self._source, self._chunk_size, self._listener = source, chunk_size, listener
        self._notice = RepeatedNotice(listener)

    def report_lag(self, status: RecordingStatus, missing_items: Mapping[str, RangeSet]) -> None:
        """Compare the last poll of the source with the outputs of `status`, which lack `missing_items`."""

        def get_committed_end(edge: str) -> int:
            readouts, missing = status.series[edge].readouts, missing_items[edge]
            return readouts.start + readouts.step * (missing.bounding_range.start if missing else len(readouts))

        start, end = status.series[RECORDING_EDGE].readouts.start, self._source.readout_stop
        lag = max(0, end - min(map(get_committed_end, status.persisted_edges)))
        event = LagEvent(end - lag - start, end - start, lag / status.rate if status.rate else None)
        self._listener(event)
        is_behind = lag > MAX_NORMAL_LAG_CHUNKS * self._chunk_size + get_lookahead(status.graph)
        if self._source.wait_cause:
            self._notice.update_text(self._source.describe_wait())
        else:
            self._notice.update_text(
                f"{status.name}: the outputs are {event}; no spikes are skipped" if is_behind else None
            )
