"""Cache directories for Numba's and Triton's compiled kernels, including on read-only installations."""

from __future__ import annotations

import atexit
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba


def compile_cached[Function: Callable[..., Any]](**options: Any) -> Callable[[Function], Function]:
    """Return `numba.njit(cache=True, **options)`, extended to work where Numba finds no writable cache directory.

    Numba tries `NUMBA_CACHE_DIR`, the package's `__pycache__` and the user's cache directory. If none is writable,
    the private temporary directory is used. If there is none either, each process compiles the kernel again.
    """

    def decorate(function: Function) -> Function:
        dispatcher = numba.njit(**options)(function)
        if dispatcher is not function:  # NUMBA_DISABLE_JIT returns the function itself
            try:
                dispatcher.enable_caching()
            except RuntimeError:
                with suppress(OSError):
                    numba.config.CACHE_DIR = str(create_private_directory() / "numba")  # type: ignore[attr-defined]
                    dispatcher.enable_caching()
        return cast(Function, dispatcher)

    return decorate


@cache
def configure_triton_cache() -> None:
    """Redirect Triton's cache to the private temporary directory if its own is not writable.

    Call this before the first launch of a Triton kernel.
    """
    from triton import knobs

    try:
        Path(knobs.cache.dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=knobs.cache.dir).close()
    except OSError:
        knobs.cache.dir = str(create_private_directory() / "triton")


@cache
def create_private_directory() -> Path:
    """Create or reuse a temporary directory that only the current user can access.

    Cached kernels are executed, so an existing path that is a symbolic link, has another owner or is accessible to
    other users is never used. A directory with a random name replaces it until the process exits.

    Raises:
        OSError: If no temporary directory is writable.
    """
    directory = Path(tempfile.gettempdir(), f"spikeline-cache-{os.getuid()}")
    with suppress(FileExistsError):
        directory.mkdir(mode=0o700)
    status = directory.lstat()
    if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and status.st_mode & 0o777 == 0o700:
        return directory
    directory = Path(tempfile.mkdtemp(prefix="spikeline-cache-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory
