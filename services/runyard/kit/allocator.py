"""Makes glibc give back the memory that large requests used."""

import ctypes
import platform

# From <malloc.h>.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8


def return_freed_memory() -> None:
    """Call it before any thread starts.

    By default, glibc keeps a freed block of up to 32 MiB for reuse, in a heap for each thread. A run's requests grow
    with every step, so none fits the hole that the last one left.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**20)
        mallopt(M_TRIM_THRESHOLD, 4 * 2**20)
        mallopt(M_ARENA_MAX, 2)
