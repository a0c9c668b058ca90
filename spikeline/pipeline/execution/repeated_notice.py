"""Reports a condition that persists, such as a wait or a lag."""

from __future__ import annotations

import math
import time

from spikeline.core.events import Listener, NoticeEvent
from spikeline.pipeline.execution.worker_pool import STATUS_INTERVAL_SECONDS

FIRST_NOTICE_SECONDS = 3  # for which a condition must persist


class RepeatedNotice:
    """Sends a notice once a condition has lasted `FIRST_NOTICE_SECONDS`, and then every `STATUS_INTERVAL_SECONDS`."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._due_time = listener, math.inf

    def update_text(self, text: str | None) -> None:
        """Set the description of the condition, or None if it no longer holds."""
        now = time.monotonic()
        if text is None:
            self._due_time = math.inf
        elif self._due_time == math.inf:
            self._due_time = now + FIRST_NOTICE_SECONDS
        elif now >= self._due_time:
            self._listener(NoticeEvent(text))
            self._due_time = now + STATUS_INTERVAL_SECONDS
