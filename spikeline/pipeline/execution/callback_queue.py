"""Jobs, and a queue that brings their outcomes to the scheduler's thread, so that its state needs no locks."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from spikeline.core.events import Event, Listener


class Job[T]:
    """A call that runs once, in this thread or in a new one. `future` gets its outcome."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self.future: Future[T] = Future()

    def run(self) -> None:
        """Make the call in this thread, unless `future` was canceled."""
        try:
            if self.future.set_running_or_notify_cancel():
                self.future.set_result(self._function())
        except BaseException as error:
            if self.future.done():  # Ctrl-C, after the call
                raise
            self.future.set_exception(error)

    def start_thread(self) -> None:
        """Make the call in a daemon thread, which unlike a thread pool's does not delay the exit of the process."""
        threading.Thread(target=self.run, name="spikeline-store", daemon=True).start()


class CallbackQueue:
    """Any thread adds callbacks, and the thread that created the queue runs them."""

    def __init__(self) -> None:
        self._callbacks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._owner = threading.current_thread()

    def add_when_done[T](self, future: Future[T], callback: Callable[[], None]) -> None:
        """Add `callback` once `future` is done."""
        future.add_done_callback(lambda _: self._callbacks.put(callback))

    def wrap_listener(self, listener: Listener) -> Listener:
        """Return a listener for any thread, which calls `listener` in the queue's thread."""

        def forward_event(event: Event) -> None:
            if threading.current_thread() is self._owner:
                listener(event)
            else:
                self._callbacks.put(partial(listener, event))

        return forward_event

    def run_callbacks(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for a callback, run all that are queued, and return whether there was one."""
        try:
            callback = self._callbacks.get(timeout=timeout)
        except queue.Empty:
            return False
        callback()
        for _ in range(self._callbacks.qsize()):
            self._callbacks.get()()
        return True
