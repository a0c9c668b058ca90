"""Stops a worker's writes without waiting for its stages, which may never return."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from spikeline.pipeline.planning.tasks import TaskCancelledError


class WriteGate:
    """Admits any number of concurrent writers until it is closed."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._writer_count = 0
        self._closed = False

    @contextmanager
    def admit_writer(self) -> Iterator[None]:
        """Enclose writes to the store.

        Raises:
            TaskCancelledError: The gate is closed.
        """
        with self._condition:
            if self._closed:
                raise TaskCancelledError("the run was stopped")
            self._writer_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._writer_count -= 1
                self._condition.notify_all()

    def close(self) -> None:
        """Refuse new writers, and wait for those that were admitted."""
        with self._condition:
            self._closed = True
            self._condition.wait_for(lambda: not self._writer_count)
