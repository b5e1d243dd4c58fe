"""A worker process of the data loader, and the trainer's handle on it.

It is a fresh interpreter that imports no JAX. `multiprocessing` would fork, which JAX and storage clients do
not survive, or run the user's script again.
Requests and batches pass through files in memory, so neither side waits for the other to read. A socket
carries only the short messages that say whose turn it is.

The data loader: reads and collates each step's sequences, in this process or in worker processes.

A sample depends only on its position in the run. So a step is cut into chunks that any process may make, and
the number of workers changes no batch.
"""

import collections
import contextlib
import dataclasses
import itertools
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, NamedTuple

import numpy as np

from llm import failures
from llm.data.dataset import Dataset
from llm.data.rows import Rows
from llm.errors import Fault, UserError
from llm.types import Batch

log = logging.getLogger(__name__)


Collate = Callable[[Rows], Batch]

_SLOTS = 8  # chunks that a worker may have queued, or finished and unread
_PARENT_CHECK_SECONDS = 0.2
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    # glibc would give NumPy's temporaries back to the kernel after each chunk, and fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}

MOST_WORKERS = 16  # unless the recipe asks for more
_CHUNK_TOKENS = 1 << 16  # NumPy's temporaries then stay in a core's cache
# Workers are added after a window in which the devices waited, and work that workers can do held them up.
_WINDOW_SECONDS = 2.0
_WAIT_FRACTION = 0.02
_BUSY_FRACTION = 1 / 3


class Job(NamedTuple):
    stream: Dataset | None
    """None if the requests hold their rows."""
    collate: Collate
    warm_up: Sequence[int] | Rows
    """A request that fills the caches before the worker says that it is ready."""

    def batch(self, request: Sequence[int] | Rows) -> Batch:
        if isinstance(request, Rows):
            return self.collate(request)
        assert self.stream
        return self.collate(self.stream.rows(request))


class CouldNotStart(Exception):
    """A worker failed before its first chunk, so the loader can do without it."""


def map_arrays(function: Callable[[np.ndarray], Any], tree: Any) -> Any:
    """`jax.tree.map` for a batch."""
    if isinstance(tree, dict):
        return {name: map_arrays(function, tree[name]) for name in sorted(tree)}
    if isinstance(tree, tuple):
        return type(tree)(*(map_arrays(function, part) for part in tree))
    return None if tree is None else function(tree)


def arrays(batch: Batch) -> list[np.ndarray]:
    found: list[np.ndarray] = []
    map_arrays(found.append, batch)
    return found


class Worker:
    """It answers requests in their order. Call `wait` and then `read_into` for each."""

    def __init__(self, job: bytes) -> None:
        """`job` is a pickled `Job`. Does not wait for the process to come up."""
        self.ready = False
        self._queue: collections.deque[int] = collections.deque()
        self._turns = itertools.cycle(range(_SLOTS))
        try:
            with contextlib.ExitStack() as stack:
                self._slots = [stack.enter_context(_memory_file()).fileno() for _ in range(_SLOTS)]
                self._socket, theirs = Pipe()
                stack.enter_context(self._socket)
                with theirs:
                    _write(self._slots[0], [job])
                    self._process = _spawn([theirs.fileno(), *self._slots])
                stack.callback(self._process.wait)
                stack.callback(self._process.kill)
                self.close = stack.pop_all().close
        except OSError as error:
            raise CouldNotStart(error) from error
        self.pid = self._process.pid

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def has_room(self) -> bool:
        return self.ready and self.queued < _SLOTS

    def poll(self) -> bool:
        """Whether a worker that was starting is now ready."""
        if self._socket.poll():
            try:
                self._socket.recv()
            except (EOFError, ConnectionError):
                if (status := self._process.wait()) >= 0:
                    raise CouldNotStart(f"it exited with status {status}.") from None
                raise self._death() from None
            self.ready = True
        return self.ready

    def submit(self, request: Sequence[int] | Rows) -> None:
        slot = next(self._turns)
        _write(self._slots[slot], [pickle.dumps(request, pickle.HIGHEST_PROTOCOL)])
        self._queue.append(slot)
        with contextlib.suppress(ConnectionError):  # `wait` reports it
            self._socket.send(slot)

    def wait(self) -> Batch:
        """The oldest request's batch, without its rows. Raises what the worker raised."""
        try:
            reply = self._socket.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        if isinstance(reply, Exception):
            self._queue.popleft()
            raise reply
        return reply

    def read_into(self, targets: Sequence[np.ndarray]) -> None:
        count = os.preadv(self._slots[self._queue.popleft()], [x.data for x in targets], 0)
        assert count == sum(x.nbytes for x in targets)

    def _death(self) -> Fault:
        status = self._process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return Fault(
            f"A worker of the data loader (pid {self.pid}) {how}. Run the same command to go on from the "
            "last checkpoint. If memory ran out, lower data.workers."
        )


def _memory_file() -> IO[bytes]:
    """It has no name, so it goes with its last process. It takes none of a container's small /dev/shm."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("llm-batch"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _write(file: int, buffers: Sequence[Any]) -> None:
    if os.pwritev(file, buffers, 0) != sum(memoryview(buffer).nbytes for buffer in buffers):
        raise Fault(
            "The data loader has no room to pass on a batch. Free some memory, or set data.workers=0."
        )


def _read(file: int) -> Any:
    """What `_write` has just pickled there, in the other process of this pair."""
    with open(file, "rb", closefd=False) as opened:
        opened.seek(0)
        return pickle.load(opened)


def _spawn(files: Sequence[int]) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.main()"]
    path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    # The worker inherits the mask. So even while it starts, a signal to the whole job leaves the trainer
    # time to save.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        return subprocess.Popen(
            [*command, str(os.getpid()), *map(str, files)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=files,
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": path},
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def main() -> None:
    parent, socket, *slots = map(int, sys.argv[1:])
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    job: Job = _read(slots[0])
    with contextlib.suppress(UserError, OSError):  # if it lasts, a request meets it and passes it on
        job.batch(job.warm_up)
    with Connection(socket) as trainer, contextlib.suppress(EOFError, ConnectionError):
        trainer.send(None)
        while True:
            trainer.send(_answer(job, slots[trainer.recv()]))


def _answer(job: Job, slot: int) -> Batch | Exception:
    try:
        batch = job.batch(_read(slot))
        _write(slot, [np.ascontiguousarray(x) for x in arrays(batch)])
    except Exception as error:
        return failures.for_another_process(error, "a worker of the data loader")
    return map_arrays(lambda x: x[:0], batch)


def _exit_with(parent: int) -> None:
    """The socket's end is not enough: a read may hang, and a fork of the trainer may hold the socket."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(0)


@dataclasses.dataclass
class _Chunk:
    positions: Sequence[int]
    worker: Worker | None = None
    error: Exception | None = None
    """From reading it ahead of its step. It is raised at that step."""


class DataLoader:
    """Starts with no worker. `workers` are started after the first step, and more on demand up to `limit`.

    The calling thread makes the batches until a worker is ready. One thread at a time may call it.
    This process reads corpora in object storage, so that there is one block cache, and workers only collate.
    """

    def __init__(self, stream: Dataset, collate: Collate, workers: int, limit: int) -> None:
        self._stream, self._collate, self._wanted, self._limit = stream, collate, workers, limit
        self._chunk_size = max(1, _CHUNK_TOKENS // stream.shape.width)
        self._steps: collections.deque[tuple[Sequence[int], list[_Chunk]]] = collections.deque()
        self._unassigned: collections.deque[_Chunk] = collections.deque()
        self._workers: list[Worker] = []
        self._example: Sequence[int] = ()
        self._start_window()

    @property
    def pids(self) -> list[int]:
        """Of the workers that are ready."""
        return [worker.pid for worker in self._workers if worker.ready]

    @property
    def starting(self) -> bool:
        """Whether more workers are on their way."""
        return len(self.pids) < self._wanted

    def prefetch(self, positions: Sequence[int]) -> None:
        """Queues a step. `load` must be asked for the queued steps in their order."""
        chunks = self._chunks(positions)
        self._steps.append((positions, chunks))
        self._unassigned.extend(chunks)

    def load(self, positions: Sequence[int]) -> Batch:
        if not (self._steps and self._steps[0][0] == positions):
            return self._join(self._chunks(positions), self._make)
        try:
            self._manage_workers()
            batch = self._join(self._steps.popleft()[1], self._take)
        except BaseException:
            self.close()  # the workers' queues no longer match the steps
            raise
        self._example = positions[:1]
        return batch

    def report_wait(self, seconds: float) -> None:
        """The devices were idle for so long before a step. Call it once for each step."""
        self._waited += seconds
        elapsed = time.perf_counter() - self._window_start
        if elapsed < _WINDOW_SECONDS:
            return
        starved = self._waited > _WAIT_FRACTION * elapsed and self._busy > _BUSY_FRACTION * elapsed
        if starved and not self.starting and self._wanted < self._limit:
            self._wanted = min(self._limit, max(2, 2 * self._wanted))
            log.info(
                "The devices waited for data %.0f%% of the time, so the data loader goes to %d workers.",
                *(100 * self._waited / elapsed, self._wanted),
            )
        self._start_window()

    def close(self) -> None:
        """Ends the workers, and forgets the queued steps."""
        while self._workers:
            self._workers.pop().close()
        self._steps.clear()
        self._unassigned.clear()
        self._example = ()

    def _start_window(self) -> None:
        self._window_start, self._waited, self._busy = time.perf_counter(), 0.0, 0.0

    def _chunks(self, positions: Sequence[int]) -> list[_Chunk]:
        size = self._chunk_size
        return [_Chunk(positions[first : first + size]) for first in range(0, len(positions), size)]

    def _manage_workers(self) -> None:
        if not self._example:  # the first step comes first
            self._start_window()
            return
        try:
            if len(self._workers) < self._wanted:
                stream = None if self._stream.remote else self._stream
                job = pickle.dumps(Job(stream, self._collate, self._request(self._example)))
                while len(self._workers) < self._wanted:
                    self._workers.append(Worker(job))
            for worker in self._workers:
                if not worker.ready and worker.poll():
                    self._start_window()  # the waits so far say nothing of the new number
        except CouldNotStart as error:
            for worker in self._workers:
                if not worker.ready:
                    worker.close()
            self._workers = [worker for worker in self._workers if worker.ready]
            self._wanted = self._limit = len(self._workers)
            log.warning(
                "The data loader goes on with %d workers, as one did not start: %s", self._limit, error
            )

    def _request(self, positions: Sequence[int]) -> Sequence[int] | Rows:
        return self._stream.rows(positions) if self._stream.remote else positions

    def _assign(self) -> None:
        """Gives the next chunks to the workers with the shortest queues."""
        while self._unassigned and (free := [worker for worker in self._workers if worker.has_room]):
            chunk = self._unassigned.popleft()
            try:
                request = self._request(chunk.positions)
            except Exception as error:
                chunk.error = error
                continue
            chunk.worker = min(free, key=lambda worker: worker.queued)
            chunk.worker.submit(request)

    def _join(self, chunks: list[_Chunk], fill: Callable[[_Chunk, "_Output"], None]) -> Batch:
        output = _Output(sum(len(chunk.positions) for chunk in chunks))
        for chunk in chunks:
            fill(chunk, output)
        return output.batch

    def _take(self, chunk: _Chunk, output: "_Output") -> None:
        self._assign()
        if chunk.error:
            raise chunk.error
        if not chunk.worker:
            self._unassigned.popleft()
            return self._make(chunk, output)
        started = time.perf_counter()
        like = chunk.worker.wait()
        self._busy += time.perf_counter() - started
        chunk.worker.read_into(output.next_rows(like, len(chunk.positions)))

    def _make(self, chunk: _Chunk, output: "_Output") -> None:
        request = self._request(chunk.positions)
        started = time.perf_counter()
        batch = Job(self._stream, self._collate, ()).batch(request)
        self._busy += time.perf_counter() - started
        for target, source in zip(output.next_rows(batch, len(chunk.positions)), arrays(batch), strict=True):
            target[...] = source


class _Output:
    """A step's batch, which its chunks fill in order."""

    def __init__(self, rows: int) -> None:
        self._rows, self._filled = rows, 0
        self.batch: Any = None

    def next_rows(self, like: Batch, count: int) -> list[np.ndarray]:
        if self.batch is None:
            self.batch = map_arrays(lambda x: np.empty((self._rows, *x.shape[1:]), x.dtype), like)
        parts = [x[self._filled : self._filled + count] for x in arrays(self.batch)]
        assert [(x.dtype, x.shape[1:]) for x in parts] == [(x.dtype, x.shape[1:]) for x in arrays(like)]
        self._filled += count
        return parts
