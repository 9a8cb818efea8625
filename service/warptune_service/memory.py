"""Keeps a long-lived process from holding on to memory that it has freed."""

import ctypes

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8


def return_freed_memory() -> None:
    """By default glibc keeps a heap for each thread, and stops giving large blocks back once one is freed."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 128 * 1024)
        mallopt(_M_ARENA_MAX, 2)
