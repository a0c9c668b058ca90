"""Configures glibc's allocator to reuse the memory of large arrays."""

from __future__ import annotations

import ctypes
import platform

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -2, -3, -8  # from glibc's malloc.h


def configure_allocator() -> None:
    """Keep freed memory on the heap, for the whole process. This has no effect without glibc."""
    if platform.libc_ver()[0] == "glibc":
        # By default glibc unmaps large blocks when they are freed, so every large array causes page faults again.
        mallopt = ctypes.CDLL(None).mallopt
        if not mallopt(M_MMAP_THRESHOLD, 1 << 30):
            mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that the glibc of long-term distributions accepts
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        # Only the main arena keeps blocks over 64 MB. New threads use it, unless many arenas exist already.
        mallopt(M_ARENA_MAX, 1)
        # The heaps of other arenas have this size. With less padding, glibc unmaps an empty one.
        mallopt(M_TOP_PAD, 64 << 20)
