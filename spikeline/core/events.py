"""The events that a run reports to its listener."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class ProgressEvent:
    """The run has committed `done` of `total` read-outs, summed over all recordings."""

    done: float
    total: float


@dataclass(frozen=True)
class LagEvent(ProgressEvent):
    """The progress of a run that follows a source. `total` is the number of read-outs that have arrived so far.

    Attributes:
        lag_seconds: The read-outs that are not committed, in seconds of the recording; None if the rate is unknown.
    """

    lag_seconds: float | None = None

    def __str__(self) -> str:
        seconds = "" if self.lag_seconds is None else f" ({self.lag_seconds:,.1f} s)"
        return f"{self.total - self.done:,.0f} read-outs{seconds} behind"


@dataclass(frozen=True)
class NoticeEvent:
    """A message for the user that does not stop the run."""

    text: str


type Event = ProgressEvent | NoticeEvent
type Listener = Callable[[Event], None]


def log_notices(event: Event) -> None:
    """Log a notice as a warning, and ignore other events. This is the default listener."""
    if isinstance(event, NoticeEvent):
        logging.getLogger("spikeline").warning(event.text)
