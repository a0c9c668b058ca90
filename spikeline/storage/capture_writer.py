"""Writes a live source to a store's captures in the background, so that nothing else delays its durability."""

from __future__ import annotations

import operator
import os
import re
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from spikeline.errors import InputError, OutputExistsError, ParameterError, SpikelineError, StoreError
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.atomic_write import sync_descriptor
from spikeline.storage.readers.capture import Capture, CaptureMetadata, SequenceGap, get_capture_bytes, get_capture_file
from spikeline.storage.readers.discovery import sanitize_recording_name
from spikeline.storage.readers.growing import StopCondition
from spikeline.storage.readers.standard_input import StandardInputCopier, check_standard_input
from spikeline.storage.store.store import Store

SYNC_INTERVAL_SECONDS = 0.02  # between the starts of two syncs, at least
STOP_CHECK_COUNT = 5  # consecutive sync intervals in which the stop condition must be met


class CaptureWriter:
    """A context within which a thread or a child process appends a source to a capture, and a thread syncs it.

    A gap in the sequence numbers ends a capture, and the next one is a new recording.

    Attributes:
        captures: The captures so far, in order. The first is created at the entry, and removed if it stays empty.
        has_started: Whether reading of the source has begun.
        has_ended: Whether the source has ended or was stopped, and every capture has ended.
        error: Why the source or the disk failed, if one did.
    """

    def __init__(
        self, buffers: Iterable[Any], store: Store, name: str, metadata: CaptureMetadata, stop: StopCondition
    ) -> None:
        """Check that the store can take the source. Nothing is read or written yet.

        Args:
            buffers: Packed frames. Each item is a bytes-like object, or a tuple of a sequence number and one.
                Alternatively `STANDARD_INPUT`, which is read from the entry on, without a call of `start_receiving`.
            store: The store, which must be on a mounted filesystem.
            name: The name of the first recording. Those after gaps get the suffixes "-001", "-002" and so on.
            metadata: The reader options and the rate.
            stop: Ends the capture before `buffers` does.
        """
        if isinstance(buffers, str):
            check_standard_input()
        if not store.root.local_path:
            raise ParameterError(
                f"a live source is appended to a file, so {format_parameter('out')} must be a path, not {store.root}"
            )
        if sanitize_recording_name(name) != name:
            raise ParameterError(f"{format_parameter('name', name)} is not a valid name for a recording")
        for entry in store.root.list_directory():
            if re.fullmatch(rf"{re.escape(name)}(-\d{{3,}})?", entry.name, re.IGNORECASE):
                raise OutputExistsError(
                    f"{store.root / entry.name} exists, and a live source never replaces or continues a recording; "
                    f"give another {format_parameter('name')} or {format_parameter('out')}"
                )
        self._buffers, self._store, self._name, self._metadata, self._stop = buffers, store, name, metadata, stop
        self._lock = threading.Lock()  # held while a buffer is appended
        self._is_closed = False  # to further buffers
        self._copier: StandardInputCopier | None = None
        self._sync_thread = threading.Thread(target=self._sync_captures, name="spikeline-sync", daemon=True)
        self.captures: list[Capture] = []
        self.has_started = self.has_ended = False
        self.error: SpikelineError | None = None

    def __enter__(self) -> CaptureWriter:
        self._store.create()
        self.captures.append(self._create_capture(None, 0))  # now, so that no other run can take the name
        if isinstance(self._buffers, str):
            self._copier, self.has_started = StandardInputCopier(self.captures[0].file), True
            self._sync_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        if self.has_started:
            self._sync_thread.join()
        first = self.captures[0]
        first.file.close()
        if not first.durable_bytes and not get_capture_bytes(first.location.parent):
            first.location.parent.remove()

    def start_receiving(self) -> None:
        """Begin to consume the buffers, unless that has begun already."""
        if not self.has_started:
            # Never joined, because a source may block forever.
            threading.Thread(target=self._receive_buffers, name="spikeline-capture", daemon=True).start()
            self._sync_thread.start()
            self.has_started = True

    def _receive_buffers(self) -> None:
        last_number, last_size = None, 0
        try:
            for index, item in enumerate(self._buffers):
                number, data = _parse_buffer(item)
                gap = None
                if index and (number is None) != (last_number is None):
                    raise InputError("either every buffer of a live source has a sequence number, or none has")
                if number is not None and last_number is not None and number != last_number + 1:
                    gap = SequenceGap(last_number, number)
                with self._lock:
                    if self._is_closed:
                        return
                    self._append_buffer(data, gap, last_size)
                last_number, last_size = number, len(data)
        except SpikelineError as error:
            self.error = error
        except BaseException as error:
            self.error = InputError(f"the live source failed: {type(error).__name__}: {error}")
            self.error.__cause__ = error
        finally:
            self._is_closed = True

    def _append_buffer(self, data: memoryview, gap: SequenceGap | None, last_size: int) -> None:
        try:
            if gap:
                self.captures.append(self._create_capture(gap, last_size))
            while data:
                data = data[self.captures[-1].file.write(data) :]
        except OSError as error:
            raise self._make_write_error(error.strerror) from None

    def _create_capture(self, gap: SequenceGap | None, buffer_size: int) -> Capture:
        """Lost buffers are taken to have `buffer_size` bytes each."""
        name, metadata = self._name, self._metadata
        if gap:
            previous = self.captures[-1]
            offset = (
                previous.metadata.stream_offset + previous.get_written_bytes() + gap.lost_buffer_count * buffer_size
            )
            name, metadata = f"{name}-{len(self.captures):03}", replace(metadata, stream_offset=offset, gap=gap)
        location = get_capture_file(self._store.root / name)
        location.create_exclusive(b"")
        metadata.write(location)  # this syncs the directory, and so the new file's entry
        self._store.create_recording(name)
        return Capture(name, location, metadata, open(location.url, "ab", buffering=0))

    def _sync_captures(self) -> None:
        ended_count, last_data_time, stop_count = 0, time.monotonic(), 0
        sync_time = time.monotonic()
        try:
            while not self.has_ended:
                # A disk that is barely fast enough must not also be idle after each sync.
                time.sleep(max(0, sync_time + SYNC_INTERVAL_SECONDS - time.monotonic()))
                sync_time = time.monotonic()
                # A stage that has just held the GIL makes any source look idle, so one check does not suffice.
                stop_count = stop_count + 1 if self._stop.is_met(last_data_time) else 0
                is_closed = self._is_closed or stop_count == STOP_CHECK_COUNT
                if is_closed := is_closed or bool(self._copier and self._copier.has_ended):
                    self._stop_receiving()
                captures = self.captures[ended_count:]
                for capture in captures:
                    if (byte_count := capture.get_written_bytes()) > capture.durable_bytes:
                        sync_descriptor(capture.file.fileno())
                        capture.durable_bytes, last_data_time = byte_count, time.monotonic()
                        _evict_processed_bytes(capture)
                    if is_closed or capture is not captures[-1]:
                        capture.file.close()
                        capture.has_ended, ended_count = True, ended_count + 1
                self.has_ended = is_closed
        except OSError as error:
            self.error = self._make_write_error(error.strerror)
            self._stop_receiving()
            for capture in self.captures[ended_count:]:
                with suppress(OSError):
                    capture.file.close()
                capture.has_ended = True
            self.has_ended = True

    def _stop_receiving(self) -> None:
        """Return once nothing more is appended."""
        with self._lock:
            self._is_closed = True
        copier, self._copier = self._copier, None
        if copier and (cause := copier.stop()):
            self.error = self._make_write_error(cause)

    def _make_write_error(self, cause: str | None) -> StoreError:
        return StoreError(f"cannot write the live source to {self._store.root}: {cause}")


def _evict_processed_bytes(capture: Capture) -> None:
    """Remove the processed part of `capture` from the page cache, so that the next writes reuse its memory.

    In a virtual machine, writing to memory that was not used recently costs several times the CPU time.
    """
    if sys.platform == "linux" and capture.processed_bytes:  # a length of 0 would mean the whole file
        os.posix_fadvise(capture.file.fileno(), 0, capture.processed_bytes, os.POSIX_FADV_DONTNEED)


def _parse_buffer(item: Any) -> tuple[int | None, memoryview]:
    """Return the sequence number of `item`, if it has one, and its bytes."""
    try:
        number, buffer = (operator.index(item[0]), item[1]) if isinstance(item, tuple) else (None, item)
        data = memoryview(buffer)
    except (TypeError, IndexError):
        raise InputError(
            f"a live source yields bytes-like buffers or (sequence number, buffer) tuples, not {item!r:.60}"
        ) from None
    if data.itemsize != 1 or data.format.endswith("?") or data.ndim > 2:
        raise InputError(
            "a live source yields packed frames, as bytes or as uint8 of shape (byte,) or (read-out, byte), "
            f"but a buffer has the format {data.format!r} and the shape {data.shape}"
        )
    return number, data.cast("B") if data.c_contiguous and data.nbytes else memoryview(data.tobytes())
