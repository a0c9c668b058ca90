"""A timeout for stopping a run.

Python runs a signal handler only when it has the GIL, which a stage that hangs in compiled code may never release.
The signal still reaches the wakeup descriptor, so another process can enforce the timeout.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

STOP_TIMEOUT_SECONDS = 4.5

# The watchdog's standard input delivers each signal number that the parent receives, and closes when the parent exits.
_WATCHDOG_SOURCE = """
import os, sys, time, _signal as signal
parent, timeout, ignored_count = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
signal.signal(signal.SIGTERM, signal.SIG_IGN)
while received := os.read(0, 1):
    if received[0] == signal.SIGINT and ignored_count:
        ignored_count -= 1
    elif received[0] in (signal.SIGINT, signal.SIGTERM):
        deadline = time.monotonic() + timeout
        while os.getppid() == parent and time.monotonic() < deadline:
            time.sleep(0.02)
        if os.getppid() == parent:
            os.kill(parent, signal.SIGKILL)
        break
"""


@contextmanager
def limit_stop_time(*, ignore_first_interrupt: bool = False) -> Iterator[None]:
    """Kill this process if it is still in the block `STOP_TIMEOUT_SECONDS` after SIGINT or SIGTERM.

    A store tolerates SIGKILL at any moment, and its locks are released. Only the main thread may call this.
    With `ignore_first_interrupt`, the first SIGINT starts no timeout.
    """
    arguments = [sys.executable, "-I", "-S", "-c", _WATCHDOG_SOURCE, str(os.getpid()), str(STOP_TIMEOUT_SECONDS)]
    arguments.append(str(int(ignore_first_interrupt)))
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        assert watchdog.stdin
        os.set_blocking(watchdog.stdin.fileno(), False)
        previous_descriptor = signal.set_wakeup_fd(watchdog.stdin.fileno())
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous_descriptor)
            watchdog.kill()
