"""Writes local files and directories so that they survive a power failure."""

from __future__ import annotations

import errno
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"  # of a temporary file that has not been renamed yet


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file, which is synced and renamed to `path` unless the context raises an exception."""
    create_directory(path.parent)
    temporary_path = path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            sync_descriptor(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    _sync_directory(path.parent)


def create_file(path: Path, data: bytes) -> None:
    """Write `data` to the new file `path`. Of concurrent callers on any hosts, all but one get `FileExistsError`."""
    create_directory(path.parent)
    with path.open("xb") as file:
        file.write(data)


def sync_descriptor(descriptor: int) -> None:
    """Flush the open file or directory `descriptor` to the storage medium."""
    if sys.platform == "darwin":  # on macOS, `fsync` leaves the data in the drive's cache
        import fcntl

        with suppress(OSError):  # network filesystems have only `fsync`
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def create_directory(path: Path) -> None:
    """Create the directory `path` and its missing parents, and sync each new directory entry."""
    if not path.is_dir():
        if path.is_file():
            raise OSError(f"{path} is a file, not a directory")
        create_directory(path.parent)
        path.mkdir(exist_ok=True)
        _sync_directory(path.parent)


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network filesystems cannot sync a directory
            raise
    finally:
        os.close(descriptor)
