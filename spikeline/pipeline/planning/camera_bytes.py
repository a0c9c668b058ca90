"""Which outputs keep all the bytes of a camera's file, so that `export` can give that file back."""

from __future__ import annotations

from spikeline.pipeline.planning.recording_status import RecordingStatus
from spikeline.storage.readers.dat.reader import DatRecording
from spikeline.storage.store.commit_record import is_plain_decoding
from spikeline.storage.store.output import Output
from spikeline.storage.store.residuals import MAX_END_BYTES, FileEnds


def needs_residuals(status: RecordingStatus, edge: str) -> bool:
    """Return whether `edge` is the unchanged spikes of a packed file."""
    return isinstance(status.recording, DatRecording) and is_plain_decoding(status.fingerprints.get_recipe(edge))


def read_file_ends(status: RecordingStatus, output: Output) -> FileEnds | None:
    """Return the ends of the recording's file, if `output` is to store them. Ends that are too large are left empty."""
    recording, record = status.recording, output.record
    is_own_source = record.origin.get("content") == recording.identity["content"]
    if not (record.has_residuals and not record.is_growing and isinstance(recording, DatRecording) and is_own_source):
        return None
    first, last = recording.segments[0], recording.segments[-1]
    files, trailing_offset = last.files, last.get_offset(last.readouts.stop)
    spans = range(first.offset), range(trailing_offset, files.size)
    if sum(map(len, spans)) > MAX_END_BYTES:
        return FileEnds()
    return FileEnds(*(files.read(span.start, len(span)).tobytes() if span else b"" for span in spans))
