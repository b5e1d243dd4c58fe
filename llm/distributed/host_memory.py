"""The host's own memory: how much a process may have, and how glibc manages it."""

import contextlib
import ctypes
import os
import resource
from collections.abc import Callable, Iterator
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h


def release_freed() -> None:
    """Gives freed memory back. glibc would keep the hundreds of megabytes of a compile or a save."""
    glibc = ctypes.CDLL(None)
    if hasattr(glibc, "malloc_trim"):
        glibc.malloc_trim(0)


@contextlib.contextmanager
def keeping_freed(wanted: bool = True) -> Iterator[Callable[[], None]]:
    """Makes glibc keep freed memory. A CPU's step would otherwise page-fault all its working memory anew.

    It serves only the main thread, as no other may keep a block of more than 64 MB. Call what it yields
    between steps: if small blocks have split the kept one, so that the heap grew, that releases the pieces.
    """
    glibc = ctypes.CDLL(None)
    if not (wanted and hasattr(glibc, "malloc_trim")):
        yield lambda: None
        return

    heap_limit = 0

    def trim_heap() -> None:
        nonlocal heap_limit
        heap_end = glibc.sbrk(ctypes.c_ssize_t(0))
        if heap_end > heap_limit:
            heap_limit = heap_end + (32 << 20)
            release_freed()

    glibc.sbrk.restype = ctypes.c_size_t
    glibc.mallopt(_MMAP_MAX, 0)
    glibc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield trim_heap
    finally:  # to where glibc takes them by itself
        glibc.mallopt(_MMAP_MAX, 1 << 16)
        glibc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        glibc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        release_freed()


def machine_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or less where a cgroup limits this process, as containers and Slurm do."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    groups = ["0::/"]
    with contextlib.suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text().splitlines()
    for line in groups:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no limit is written `max`
                limits.append(int((root / "sys/fs/cgroup" / mount / folder / name).read_text()))
    return min(limits)


def process_bytes(sharers: int = 1) -> int:
    """The memory of one of `sharers` processes on this machine, within its `ulimit -v`."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    share = machine_bytes() // sharers
    return share if limit == resource.RLIM_INFINITY else min(share, limit)


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**27 else f"{size / 2**20:,.1f} MiB"
