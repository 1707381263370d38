"""Makes glibc give back the memory that large requests used."""

import ctypes
import platform

# From <malloc.h>.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
# A block of this size gets pages of its own, which go back to the system as it is freed.
LARGE_BYTES = 2**20

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def return_freed_memory() -> None:
    """It does most if no thread has started yet.

    By default, glibc keeps a freed block of up to 32 MiB for reuse, in a heap for each thread. A run's requests grow
    with every step, so none fits the hole that the last one left.
    """
    if _glibc:
        _glibc.mallopt(M_MMAP_THRESHOLD, LARGE_BYTES)
        _glibc.mallopt(M_TRIM_THRESHOLD, 4 * LARGE_BYTES)
        _glibc.mallopt(M_ARENA_MAX, 2)


def make_room_for(size: int) -> None:
    """Before work on a large message. Its copies cannot use the holes that small blocks left, so those go back."""
    if size >= 2 * LARGE_BYTES:
        trim_heap()


def trim_heap() -> None:
    if _glibc:
        _glibc.malloc_trim(0)
