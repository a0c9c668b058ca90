"""What a run did. It is returned to the caller, and kept in the store."""

from __future__ import annotations

import contextlib
import platform
import sys
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

import spikeline
from spikeline.core.units import format_count
from spikeline.errors import SpikelineError
from spikeline.pipeline.planning.recording_status import RecordingStatus

REPORTED_LIBRARIES = ("torch", "ray", "numpy", "numba")


@dataclass(repr=False)
class Report:
    """The outcome of `run` or `ingest`. Printing it gives a summary, or after a dry run the plan.

    Attributes:
        store: The path or URL of the store.
        plan: The plan, as text.
        recordings: The name of each recording in the store, in the order of the inputs.
        written: By recording and output, the item count of each output that was computed, wholly or in part.
        reused: Likewise, for outputs that were already complete.
        failed: By recording, the error message.
        gaps: For a live source, by each recording that follows a gap, the sequence numbers before and after it.
        seconds: The duration of the run.
        stage_seconds: The time of each stage, and of "(read)" and "(write)", summed over the workers.
        workers: The pool, host, device and thread count of each worker.
        replaced_workers: How many workers died and were replaced.
        dry_run: Whether the run was only planned.
        skipped: By recording, why a capture of a live source is too short for the graph. Its spikes are kept.
    """

    store: str
    plan: str = ""
    recordings: list[str] = field(default_factory=list)
    written: dict[str, dict[str, int]] = field(default_factory=dict)
    reused: dict[str, dict[str, int]] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    gaps: dict[str, tuple[int, int]] = field(default_factory=dict)
    seconds: float = 0.0
    stage_seconds: dict[str, float] = field(default_factory=dict)
    workers: list[dict[str, Any]] = field(default_factory=list)
    replaced_workers: int = 0
    dry_run: bool = False
    skipped: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        if self.dry_run:
            return self.plan
        parts = []
        for verb, counts_by_recording in (("wrote", self.written), ("kept", self.reused)):
            item_counts: Counter[str] = Counter()
            for counts in counts_by_recording.values():
                item_counts.update(counts)
            if item_counts:
                first_name, *other_names = counts_by_recording
                subject = format_count(len(counts_by_recording), "recording") if other_names else first_name
                outputs = ", ".join(f"{name} ({count:,})" for name, count in item_counts.items())
                parts.append(f"{verb} {outputs} of {subject}")
        failures = f"; {format_count(len(self.failed), 'recording')} failed" if self.failed else ""
        timing = f" ({self.seconds:.1f} s)" if self.written else "" if failures else " (up to date)"
        gaps = f"; the source had {format_count(len(self.gaps), 'gap')}" if self.gaps else ""
        skipped = f"; skipped {format_count(len(self.skipped), 'short capture')}" if self.skipped else ""
        return f"{' and '.join(parts) or 'wrote nothing'} in {self.store}{timing}{gaps}{skipped}{failures}"

    def add_finished_recording(self, status: RecordingStatus, written_edges: Collection[str]) -> None:
        for edge in status.persisted_edges:
            outcome = self.written if edge in written_edges else self.reused
            outcome.setdefault(status.name, {})[edge] = len(status.series[edge])

    def add_stage_seconds(self, seconds_by_stage: dict[str, float]) -> None:
        for name, seconds in seconds_by_stage.items():
            self.stage_seconds[name] = self.stage_seconds.get(name, 0.0) + seconds

    def to_json(self) -> dict[str, Any]:
        """Return the attributes, and the versions of Python and the main libraries."""
        from importlib.metadata import PackageNotFoundError, version

        versions = {"spikeline": spikeline.__version__, "python": platform.python_version(), "system": sys.platform}
        for name in REPORTED_LIBRARIES:
            with contextlib.suppress(PackageNotFoundError):
                versions[name] = version(name)
        return asdict(self) | {"versions": versions}


class RunFailedError(SpikelineError):
    """Some recordings failed, and the others are finished. `report.failed` has the messages by recording."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return "\n".join(f"{name}: {message}" for name, message in self.report.failed.items())
