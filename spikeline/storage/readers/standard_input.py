"""Standard input as a live source."""

from __future__ import annotations

import fcntl
import socket
import subprocess
import sys
from contextlib import suppress
from typing import BinaryIO

from spikeline.errors import InputError

STANDARD_INPUT = "-"  # in place of an input's path
READ_BYTES = 2**20

# Its standard error is a socket, which becomes readable when the parent shuts it down or exits.
_COPIER_SOURCE = f"""
import os, select, sys
try:
    while 2 not in select.select([0, 2], [], [])[0] and (data := os.read(0, {READ_BYTES})):
        while data:
            data = data[os.write(1, data) :]
except OSError as error:
    sys.exit(error.strerror)
"""


def check_standard_input() -> None:
    """Raise `InputError` unless standard input is a pipe or a file."""
    if not sys.stdin or sys.stdin.isatty():
        state = "a terminal" if sys.stdin else "closed"
        raise InputError(f"the input {STANDARD_INPUT} reads packed frames from standard input, which is {state}")


class StandardInputCopier:
    """Appends standard input to a file in a child process, so that a stage that holds the GIL never blocks a camera."""

    def __init__(self, file: BinaryIO) -> None:
        if sys.platform == "linux":  # a pipe holds 64 KiB by default, which a camera fills in 0.3 ms
            with suppress(OSError):  # standard input may be a file
                fcntl.fcntl(sys.stdin.fileno(), fcntl.F_SETPIPE_SZ, READ_BYTES)
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _COPIER_SOURCE],
                stdin=sys.stdin.fileno(),
                stdout=file,
                stderr=child_socket.fileno(),
                start_new_session=True,  # Ctrl-C is handled by the parent
            )

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> str | None:
        """Return once nothing more is appended, with the cause if copying failed. Call it only once."""
        with self._socket, self._socket.makefile() as messages:
            with suppress(OSError):  # macOS raises if the child has exited
                self._socket.shutdown(socket.SHUT_WR)
            message = messages.read().strip()
        exit_status = self._process.wait()
        return (message or f"the copying process ended with status {exit_status}") if exit_status else None
