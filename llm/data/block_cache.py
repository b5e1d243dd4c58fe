"""Remote files, read in blocks that are fetched in parallel and kept on the local disk.

Reading a corpus's files, here or in object storage. Every byte is checked before it is handed on.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import logging
import os
import queue
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from llm import failures, storage
from llm.data.corpus_format import (
    INDEX_DTYPE,
    MANIFEST,
    PAGE,
    SUFFIX,
    WIDTH,
    Manifest,
    StoredFile,
    checksums_match,
    checksums_name,
    checksums_size,
    compute_checksums,
    damaged,
)
from llm.data.shuffle import BLOCK_TOKENS, WINDOW_BLOCKS
from llm.errors import Fault
from llm.storage import open_retrying

log = logging.getLogger(__name__)


PARALLEL = 32  # requests in flight, over all caches

_Block = tuple[str, int]  # a file's name, and the block's number in it


_slots: "weakref.WeakValueDictionary[tuple[int, int], _Slots]" = weakref.WeakValueDictionary()
_slots_lock = threading.Lock()

# A block of the order starts anywhere, so it lies across three of these. Two windows of it are kept, since
# the next is fetched while the last is still read.
FETCHED_TOKENS = BLOCK_TOKENS // 2
CACHED_BLOCKS = 2 * 3 * WINDOW_BLOCKS
SMALL_BLOCK_BYTES, SMALL_BLOCKS = 1 << 14, 1 << 13
# Without stored checksums, a corpus up to this size has each shard hashed when it is first read.
_HASHED_BYTES = 1 << 30
_CHUNK = 1 << 24
_OPEN_FILES = 128  # over all corpora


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


class _Descriptor:
    """Closes once no reader has it, which may be after it has left the cache."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, _close, self.number)


def _close(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # a failed mount fails this too, and nothing was written
        os.close(descriptor)


@functools.lru_cache(maxsize=_OPEN_FILES)
def _open(disk: "_Disk", name: str) -> _Descriptor:
    return _Descriptor(disk.folder / name)


class _Disk:
    """Not a memory map: that turns a truncated file or a failing disk into SIGBUS."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def prefetch(self, name: str, start: int, end: int) -> None:
        """The system's own cache is enough."""

    def read(self, name: str, start: int, end: int) -> bytes:
        return failures.retrying(lambda: self._attempt(name, start, end), f"{self.folder}/{name}")

    def _attempt(self, name: str, start: int, end: int) -> bytes:
        try:
            return self._pread(name, start, end)
        except OSError as error:
            error.filename = f"{self.folder}/{name}"
            _open.cache_clear()  # a stale handle stays stale, and the mount's others are likely to be too
            raise

    def _pread(self, name: str, start: int, end: int) -> bytes:
        file = _open(self, name)
        data = os.pread(file.number, end - start, start)
        # One call gives at most 2 GB.
        while len(data) < end - start and (
            more := os.pread(file.number, end - start - len(data), start + len(data))
        ):
            data += more
        return data


def scattered_reader(folder: Path) -> _Disk | BlockCache:
    """For short reads from all over large files."""
    return BlockCache(folder, SMALL_BLOCK_BYTES, SMALL_BLOCKS) if storage.is_remote(folder) else _Disk(folder)


class Files:
    """`found` has the size of each file in the folder."""

    def __init__(self, folder: Path, manifest: Manifest, found: Mapping[str, int]) -> None:
        self._folder, self._manifest, self._dtype = folder, manifest, np.dtype(manifest.dtype)
        self._remote = storage.is_remote(folder)
        shards = [shard.ids for shard in manifest.shards]
        self._sum_names = [checksums_name(file) for file in shards]
        self._summed = any(name in found for name in self._sum_names)
        self._check_sizes(found)

        total, block_bytes = sum(file.size for file in shards), FETCHED_TOKENS * self._dtype.itemsize
        self.checked = self._summed or total <= _HASHED_BYTES
        """Whether `ids` finds every change."""
        self._computed: dict[int, bytes] = {}
        if not self.checked:
            log.warning(
                f"The corpus {folder} has no {SUFFIX} files, so damage to its text may go unseen. "
                "`llm data verify` checks it, and preparing it again adds them."
            )

        self._sums = scattered_reader(folder)
        self._blocks = BlockCache(folder, block_bytes, CACHED_BLOCKS) if self._remote else self._sums
        fits = sum(-(-file.size // block_bytes) for file in shards) <= CACHED_BLOCKS
        self._scattered = self._blocks if fits or not self._remote else scattered_reader(folder)

    def _check_sizes(self, found: Mapping[str, int]) -> None:
        expected = {self._manifest.validation.name: self._manifest.validation.size}
        for shard in self._manifest.shards:
            sizes = shard.tokens * self._dtype.itemsize, shard.documents * 2 * INDEX_DTYPE.itemsize
            if sizes != (shard.ids.size, shard.index.size):
                raise damaged(self._folder / MANIFEST, f"contradicts itself about {shard.ids.name}")
            expected |= {shard.ids.name: shard.ids.size, shard.index.name: shard.index.size}
            if self._summed:
                expected[checksums_name(shard.ids)] = checksums_size(shard.ids)
        for name, size in expected.items():
            if found.get(name) != size:
                raise damaged(self._folder / name, f"is missing, or is not {size:,} bytes long")

    def _pages(self, start: int, end: int) -> tuple[int, int]:
        return start * self._dtype.itemsize // PAGE, -(-end * self._dtype.itemsize // PAGE)

    def prefetch(self, shard: int, start: int, end: int, scattered: bool) -> None:
        file, (first, last) = self._manifest.shards[shard].ids, self._pages(start, end)
        if self._summed:
            self._sums.prefetch(self._sum_names[shard], first * WIDTH, (last + 1) * WIDTH)
        source = self._scattered if scattered else self._blocks
        source.prefetch(file.name, first * PAGE, min(file.size, last * PAGE))

    def ids(self, shard: int, start: int, end: int, scattered: bool) -> np.ndarray:
        """Tokens `start` to `end` of a shard."""
        if self._remote:
            self.prefetch(shard, start, end, scattered)  # so that the requests overlap
        file, (first, last) = self._manifest.shards[shard].ids, self._pages(start, end)
        source, stop = self._scattered if scattered else self._blocks, min(file.size, last * PAGE)
        pages = self._read(source, file.name, first * PAGE, stop)
        ids = np.frombuffer(pages, self._dtype, end - start, start * self._dtype.itemsize - first * PAGE)
        if ids.max() >= self._manifest.vocab_size:
            raise damaged(self._folder / file.name, "holds ids outside the vocabulary")
        if self.checked and not checksums_match(file, pages, self._checksums(shard, first, last)):
            stored = f" in {self._sum_names[shard]}" if self._summed else ""
            where = f"between bytes {first * PAGE:,} and {stop:,}"
            raise damaged(self._folder / file.name, f"does not match its checksum{stored}, {where}")
        return ids

    def _checksums(self, shard: int, first: int, last: int) -> bytes:
        start, end = first * WIDTH, (last + 1) * WIDTH
        if self._summed:
            return self._read(self._sums, self._sum_names[shard], start, end)
        if shard not in self._computed:
            self._computed[shard] = self.verify(shard)
        return self._computed[shard][start:end]

    def verify(self, shard: int) -> bytes:
        """Reads a whole shard, and returns its checksums."""
        file = self._manifest.shards[shard].ids
        self._blocks.prefetch(file.name, 0, min(file.size, _HASHED_BYTES))
        digest, sums = compute_checksums(self._read(self._blocks, file.name, *span) for span in _chunks(file))
        if digest != file.sha256:
            raise damaged(self._folder / file.name, "does not match its checksum")
        return sums

    def audit(self, shard: int) -> None:
        """Verifies a whole shard, and its stored checksums too."""
        sums, path = self.verify(shard), self._folder / self._sum_names[shard]
        if self._summed and storage.read(path, 0, len(sums)) != sums:
            raise damaged(path, "does not match its shard")

    def _read(self, source: _Disk | BlockCache, name: str, start: int, end: int) -> bytes:
        try:
            data = source.read(name, start, end)
        except FileNotFoundError:
            raise damaged(self._folder / name, "is missing") from None
        if len(data) != end - start:
            raise damaged(self._folder / name, "has been cut short")
        return data

    def open(self, file: StoredFile) -> IO[bytes]:
        """A whole file, verified. A remote one is copied to the local disk, until it is closed."""
        return open_retrying(lambda again: self._verified(file), str(self._folder / file.name))

    def _verified(self, file: StoredFile) -> IO[bytes]:
        path = self._folder / file.name
        with contextlib.ExitStack() as stack:
            try:
                if self._remote:
                    opened: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())
                    opened.writelines(storage.read(path, *span) for span in _chunks(file))
                else:
                    opened = stack.enter_context(path.open("rb"))
            except FileNotFoundError:
                raise damaged(path, "is missing") from None
            opened.seek(0)
            if hashlib.file_digest(cast(Any, opened), "sha256").hexdigest() != file.sha256:
                raise damaged(path, "does not match its checksum")
            opened.seek(0)
            stack.pop_all()
        return opened


def _chunks(file: StoredFile) -> Iterator[tuple[int, int]]:
    return ((start, min(file.size, start + _CHUNK)) for start in range(0, file.size, _CHUNK))
