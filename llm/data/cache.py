"""Remote files, read in blocks that are fetched in parallel and kept on the local disk."""

import collections
import contextlib
import functools
import itertools
import os
import queue
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from llm import storage
from llm.errors import Fault

PARALLEL = 32  # requests in flight, over all caches

_Block = tuple[str, int]  # a file's name, and the block's number in it


@functools.cache
def _jobs() -> "queue.SimpleQueue[Callable[[], None]]":
    # Not an executor: at exit, that would first fetch everything that is queued.
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def work() -> None:
        while True:
            jobs.get()()

    for _ in range(PARALLEL):
        threading.Thread(target=work, name="llm-prefetch", daemon=True).start()
    return jobs


class _Slots:
    """Room for blocks of one size, in one file with no name.

    The system keeps them in memory only while it has room, and frees them however the process ends.
    All caches share it: with a file each, some hundreds of corpora would use up the process's descriptors.
    """

    def __init__(self, block_bytes: int) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.free: list[int] = []
        self._new = itertools.count(0, block_bytes)

    def take(self) -> int:
        """A slot's offset."""
        with _slots_lock:
            return self.free.pop() if self.free else next(self._new)


_slots: "weakref.WeakValueDictionary[tuple[int, int], _Slots]" = weakref.WeakValueDictionary()
_slots_lock = threading.Lock()


def _shared_slots(block_bytes: int) -> _Slots:
    key = os.getpid(), block_bytes  # a fork must not hand out its parent's slots
    with _slots_lock:
        return _slots.get(key) or _slots.setdefault(key, _Slots(block_bytes))


class BlockCache:
    """The `capacity` blocks of a folder's files that were used last. Any thread may call it."""

    def __init__(self, folder: Path, block_bytes: int, capacity: int) -> None:
        self.folder, self.block_bytes, self.capacity = folder, block_bytes, capacity
        self._lock = threading.Lock()
        self._held: collections.OrderedDict[_Block, tuple[int, int]] = collections.OrderedDict()
        """Each block's offset and length on the disk, the longest unused first."""
        self._pending: dict[_Block, Future[None]] = {}
        self._disk: _Slots | None = None
        self._offsets: list[int] = []

    def prefetch(self, name: str, start: int, end: int) -> None:
        """Does not wait, and does not fail: `read` asks again for a block that did not come."""
        with self._lock:
            for number in range(start // self.block_bytes, -(-end // self.block_bytes)):
                if (block := (name, number)) in self._held:
                    self._held.move_to_end(block)
                elif block not in self._pending:
                    self._pending[block] = Future()
                    _jobs().put(functools.partial(self._in_background, block, self._pending[block]))

    def read(self, name: str, start: int, end: int) -> bytes:
        """Shorter than asked if the file is."""
        size, parts = self.block_bytes, []
        for first in range(start - start % size, end, size):
            parts.append(self._part((name, first // size), max(0, start - first), min(size, end - first)))
        return b"".join(parts)

    def _part(self, block: _Block, start: int, end: int) -> bytes:
        while True:
            with self._lock:  # or the slot might be given away during the read
                if block in self._held:
                    assert self._disk
                    self._held.move_to_end(block)
                    offset, length = self._held[block]
                    wanted = max(0, min(end, length) - start)
                    return os.pread(self._disk.file.fileno(), wanted, offset + start)
                future = self._pending.get(block)
                if future is None or future.cancel():  # a reader does not wait its turn in the queue
                    self._pending[block] = future = Future()
                    future.set_running_or_notify_cancel()
                    break
            future.result()
        return self._fetch(block, future)[start:end]

    def _in_background(self, block: _Block, future: Future[None]) -> None:
        if future.set_running_or_notify_cancel():
            with contextlib.suppress(Exception):
                self._fetch(block, future)

    def _fetch(self, block: _Block, future: Future[None]) -> bytes:
        name, number = block
        try:
            data = storage.read(
                self.folder / name, number * self.block_bytes, (number + 1) * self.block_bytes
            )
            with self._lock:
                self._keep(block, data)
            return data
        finally:
            with self._lock:
                del self._pending[block]
            future.set_result(None)

    def _keep(self, block: _Block, data: bytes) -> None:
        full = len(self._held) == self.capacity
        try:
            if self._disk is None:
                self._disk = _shared_slots(self.block_bytes)
                weakref.finalize(self, self._disk.free.extend, self._offsets)
            if len(self._offsets) == len(self._held) < self.capacity:
                self._offsets.append(self._disk.take())
            offset = self._held.popitem(last=False)[1][0] if full else self._offsets[len(self._held)]
            written = 0
            while written < len(data):
                written += os.pwrite(self._disk.file.fileno(), data[written:], offset + written)
        except OSError as error:
            if full:  # slots are counted from the start, so none may be left out
                self._held.clear()
            raise Fault(
                f"Blocks of {self.folder} cannot be kept in {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space there, or set TMPDIR to another folder."
            ) from error
        self._held[block] = offset, len(data)
