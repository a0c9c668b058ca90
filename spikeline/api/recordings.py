"""Opens recordings outside a run."""

from __future__ import annotations

from collections.abc import Iterable

from spikeline.core.events import Listener, NoticeEvent, log_notices
from spikeline.storage.readers.base import Recording
from spikeline.storage.readers.discovery import RecordingSource
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.readers.registry import open_recording


def open_sources(
    sources: Iterable[RecordingSource], reader_options: ReaderOptions, listener: Listener = log_notices
) -> dict[str, Recording]:
    """Return the recordings of `sources` by name, and pass one reader note of each topic to `listener`."""
    recordings = {source.name: open_recording(source, reader_options) for source in sources}
    texts_by_topic = {note.topic: note.text for recording in recordings.values() for note in recording.notes}
    for text in texts_by_topic.values():
        listener(NoticeEvent(text))
    return recordings
