"""Locks that allow one writer per recording in a store. A crashed writer's lock needs no manual cleanup."""

from __future__ import annotations

import contextlib
import errno
import logging
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from spikeline.errors import SpikelineError, StoreError
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.guarantees import has_node_local_locks
from spikeline.storage.filesystem.location import NO_CONDITIONAL_PUT, Location, PathExistsError, PathNotFoundError

if TYPE_CHECKING:
    import filelock

LEASE_SECONDS = 20.0
RELEASED = b"released"
LEASE_DIRECTORY = ".leases"  # beside the lock files, on a filesystem without `flock`
NO_FLOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)

_logger = logging.getLogger("spikeline")
# By lease file: its content, and the monotonic time at which that content was read.
_observed_leases: dict[Location, tuple[bytes | None, float]] = {}


class LockedError(StoreError):
    """Another run holds the lock of `subject`."""

    def __init__(self, subject: Location) -> None:
        super().__init__(f"another run is writing {subject}; wait for it, or choose another {format_parameter('out')}")


class FileLock:
    """A lock on a mounted filesystem: `flock`, which ends with the process, or a `Lease` where that is not supported.

    Args:
        file: The lock file.
        subject: What the lock protects, for messages.
        notify: Called with a message before any wait for a lease to expire.

    Raises:
        LockedError: Another process holds the lock.
    """

    def __init__(self, file: Location, subject: Location, notify: Callable[[str], None] = _logger.warning) -> None:
        file.parent.create_directory()
        self._lock = _acquire_flock(file, subject) or Lease(_get_lease_directory(file), subject, notify)

    @staticmethod
    def observe_lease(file: Location) -> None:
        """Call `Lease.observe_lease` for the lease, if any, that substitutes for the lock `file`."""
        Lease.observe_lease(_get_lease_directory(file))

    def check_held(self) -> None:
        """Raise `StoreError` if the lock was lost, which can happen only to a lease."""
        if isinstance(self._lock, Lease):
            self._lock.check_held()

    def release(self) -> None:
        self._lock.release()


def _acquire_flock(file: Location, subject: Location) -> filelock.BaseFileLock | None:
    """Lock `file`, or return None if `flock` cannot exclude all other hosts that mount the filesystem."""
    import filelock

    if has_node_local_locks(Path(file.url)):
        return None
    # filelock's own fallback is a marker file, which outlives a killed process on another host.
    lock = filelock.FileLock(file.url, blocking=False, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise LockedError(subject) from None
    except OSError as error:
        if error.errno in NO_FLOCK_ERRNOS:
            return None
        raise StoreError(f"cannot lock {subject}: {error.strerror}") from None
    return lock


def _get_lease_directory(file: Location) -> Location:
    return file.parent / LEASE_DIRECTORY / file.name


class Lease:
    """A lock without `flock`. Its holder created the file with the highest generation, and rewrites it periodically.

    Another process takes over after observing no change for `LEASE_SECONDS`, so hosts' clocks are never compared.

    Args:
        directory: The directory of the lease files, which are named after their generation.
        subject: What the lock protects, for messages.
        notify: Called with a message before any wait for an earlier lease to expire.

    Raises:
        LockedError: Another process holds the lease.
    """

    def __init__(self, directory: Location, subject: Location, notify: Callable[[str], None]) -> None:
        self._directory, self._subject = directory, subject
        previous_generation = _find_latest_generation(directory)
        if previous_generation:
            self._wait_for_expiry(directory / str(previous_generation), notify)
        self._generation = previous_generation + 1
        self._file = directory / str(self._generation)
        token = secrets.token_bytes(16)
        with contextlib.suppress(PathExistsError):  # the first attempt of a retried request may have succeeded
            self._file.create_exclusive(token)
        if self._file.read() != token or _find_latest_generation(self._directory) != self._generation:
            raise LockedError(subject)
        self._check_exclusive_create(token)
        (directory / str(previous_generation)).remove()
        self._stop_event = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_periodically, daemon=True)
        self._renewal_thread.start()

    @staticmethod
    def observe_lease(directory: Location) -> None:
        """Start the expiry timer of the lease in `directory`, so that a crashed run's leases expire together."""
        with contextlib.suppress(PathNotFoundError):
            if generation := _find_latest_generation(directory):
                file = directory / str(generation)
                _observed_leases[file] = file.read(), time.monotonic()

    def check_held(self) -> None:
        """Raise `StoreError` if another process has taken over the lease."""
        if _find_latest_generation(self._directory) != self._generation:
            raise StoreError(f"another run took over {self._subject} while this one was stalled")

    def release(self) -> None:
        self._stop_event.set()
        self._renewal_thread.join()
        with contextlib.suppress(SpikelineError):  # an unreleased lease expires
            self._file.write(RELEASED)

    def _check_exclusive_create(self, token: bytes) -> None:
        """Reject an S3-compatible server that ignores the condition of a put, where two runs could take the lease."""
        with contextlib.suppress(PathExistsError):
            self._file.create_exclusive(token)
            self._file.write(RELEASED)
            raise StoreError(f"cannot lock {self._subject}: {NO_CONDITIONAL_PUT}")

    def _wait_for_expiry(self, file: Location, notify: Callable[[str], None]) -> None:
        try:
            initial_content = current_content = file.read()
            observed_content, observation_time = _observed_leases.pop(file, (None, 0.0))
            deadline = (observation_time if observed_content == initial_content else time.monotonic()) + LEASE_SECONDS
            if initial_content != RELEASED and time.monotonic() < deadline:
                notify(f"{self._subject} is leased; waiting up to {LEASE_SECONDS:.0f} s to see if its writer is alive")
            while current_content == initial_content != RELEASED and time.monotonic() < deadline:
                time.sleep(LEASE_SECONDS / 40)
                current_content = file.read()
        except PathNotFoundError:
            raise LockedError(self._subject) from None
        if current_content not in (initial_content, RELEASED):
            raise LockedError(self._subject)

    def _renew_periodically(self) -> None:
        while not self._stop_event.wait(LEASE_SECONDS / 10):
            with contextlib.suppress(SpikelineError):  # `check_held` detects a lease that was lost as a result
                self._file.write(secrets.token_bytes(16))


def _find_latest_generation(directory: Location) -> int:
    return max((int(entry.name) for entry in directory.list_directory() if entry.name.isdecimal()), default=0)
