"""Keeps the allocators of our libraries from each holding on to what they have freed."""

import os


def share_allocators() -> None:
    """Call it before Arrow and Polars load. Each would keep some 40 MB that no other library can reuse."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    os.environ.setdefault("_RJEM_MALLOC_CONF", "muzzy_decay_ms:0")


def release_freed_memory() -> None:
    """glibc otherwise gives back only the end of its heap, and Python's objects cannot use the rest."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
