"""What a failure means for a checkpoint: when it is proof of damage, and what all hosts raise for it.

Orbax's reader and writer of one tree, with two changes to its private code for when storage fails.

Orbax abandons its other reads and writes at the first error, and they go on unwatched; here they are awaited.
It never repeats a write, and only it holds the copy of the arrays that a retry needs; here it does.
"""

import asyncio
import contextvars
import dataclasses
import errno
import functools
import itertools
import json
import logging
import os
import re
import stat
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint._src import asyncio_utils
from orbax.checkpoint._src.path import async_path
from orbax.checkpoint._src.serialization import jax_array_handlers, serialization

from llm import failures, storage
from llm.distributed import hosts
from llm.errors import Damaged, Fault, UserError
from llm.failures import Kind

T = TypeVar("T")

_MOVE_IT = "move it out of its folder, and the step before it will be used."
# TensorStore's words for bytes that it has read and cannot decode.
_UNDECODABLE = re.compile(r"Invalid JSON|Error decoding|Error reading .*: (Zstd|ZSTD)|Not enough data")

CHUNK_BYTES = 1 << 26  # a restore reads a chunk whole, so this bounds what it needs beside its result

_Async = Callable[..., Coroutine[Any, Any, Any]]
# For each event loop: whose turn it is to retry, and the error of a write that has given up.
_retries: contextvars.ContextVar[tuple[asyncio.Lock, list[Exception]]] = contextvars.ContextVar("retries")


class Unreadable(Damaged):
    """Of a checkpoint that is proven to be damaged. On several hosts, `restore` raises it on all."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}\nIt is damaged. Restore it from a copy, or {_MOVE_IT}")
        self.what = what


def unreadable(path: Path, cause: str) -> Unreadable:
    return Unreadable(f"The checkpoint {path} cannot be read: {cause}.")


def reading(path: Path, read: Callable[[], T]) -> T:
    """Calls `read`, with retries. Damage must show twice, on storage that works in between."""
    suspected = False

    def attempt() -> T:
        nonlocal suspected
        try:
            return read()
        except Exception as error:
            if not _looks_like_damage(error):
                raise
            cause = failures.cause(error)
        check_storage(path)
        if suspected:
            raise unreadable(path, cause)
        suspected = True
        raise OSError(errno.EAGAIN, cause)

    try:
        with failures.explained(str(path)):
            return failures.retrying(attempt, str(path))
    except Exception as error:
        if failures.classify(error) is Kind.UNKNOWN:
            error.add_note(f"This came of reading the checkpoint {path}. If that is damaged, {_MOVE_IT}")
        raise


def _looks_like_damage(error: Exception) -> bool:
    kind = failures.classify(error)
    if kind is Kind.UNKNOWN:
        root = error.__cause__ or error
        undecodable = isinstance(root, json.JSONDecodeError | UnicodeDecodeError)
        return undecodable or bool(_UNDECODABLE.search(str(root)))
    return kind is Kind.DAMAGE or failures.is_missing(error)


def check_storage(path: Path) -> None:
    """Raises unless every file that the checkpoint lists can be opened, and empties their page cache.

    Orbax takes a file for missing whenever `stat` fails, and a network file system may hide one for a moment.
    """
    try:
        if path.name not in storage.sizes(path.parent):
            raise Fault(
                f"The checkpoint {path} is gone. A run in progress may have deleted it, or its storage is "
                "not mounted. Run the command again."
            )
        if not storage.is_remote(path):
            _reopen(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise OSError(errno.ESTALE, f"{error.filename} is listed, and cannot be opened") from None


def _reopen(folder: Path) -> None:
    for path in folder.iterdir():
        if stat.S_ISDIR(path.stat().st_mode):
            _reopen(path)
            continue
        with path.open("rb", buffering=0) as file:
            file.read(1)
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


# Damage comes last: it is not proven while any host has another failure.
_RAISED = {
    Kind.MISTAKE: UserError,
    Kind.TRANSIENT: Fault,
    Kind.UNKNOWN: RuntimeError,
    Kind.DAMAGE: Unreadable,
}


def together(action: Callable[[], T], key: str | None = None) -> T:
    """Every host calls its `action`. If that fails on any, all raise the same kind of error.

    `key` is `hosts.gather`'s, for a background thread.
    """
    failure, report = None, None
    try:
        result = action()
    except Exception as error:
        failure = error
        kind = failures.classify(error)
        report = [list(_RAISED).index(kind), getattr(error, "what", str(error)), hosts.name()]
    reports = [each for each in hosts.gather(report, key) if each]
    if not reports:
        return result
    rank, text, host = min(reports)
    if failure and report and report[0] == rank:
        raise failure
    raise list(_RAISED.values())[rank](f"On {host}: {text}")


def orbax_path(path: Path) -> epath.Path:
    return epath.Path(str(path) if storage.is_remote(path) else path.absolute())


def handler(**options: Any) -> ocp.PyTreeCheckpointHandler:
    """Without the `array_metadatas` files, which serve only PRNG keys, and make hosts wait for each other."""
    arrays = ocp.type_handlers.ArrayHandler(array_metadata_store=None)
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry, **options)


class Writer:
    """This host's part of one save."""

    def __init__(self, trees: Sequence[Any]) -> None:
        # By default, Orbax compresses all the arrays at once, and holds about three times their size.
        arrays = [[shard.data.nbytes for shard in x.addressable_shards] for x in jax.tree.leaves(trees)]
        in_flight = max(CHUNK_BYTES, sum(shards[0] for shards in arrays) / 8, *map(max, arrays))
        limit = 1.01 * in_flight / 1e9  # it must be above every shard
        self._handler = handler(save_concurrent_gb=limit, use_compression=False)
        self._futures: list[Any] = []
        logging.getLogger("absl").addFilter(_no_traceback)

    def start(self, path: Path, tree: Any) -> None:
        """Returns once the arrays are copied off the devices."""
        chunked = ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES)
        request = ocp.args.PyTreeSave(tree, jax.tree.map(lambda _: chunked, tree))
        self._futures += asyncio_utils.run_sync(self._handler.async_save(orbax_path(path), args=request))

    def wait(self) -> None:
        """Waits for all of Orbax's threads, where a future would raise at the first that fails."""
        for thread in threading.enumerate():
            if type(thread).__module__.startswith("orbax."):
                threading.Thread.join(thread)
        futures, self._futures = self._futures, []
        for future in futures:
            future.result()

    def merge(self, path: Path) -> None:
        """Joins the hosts' parts of a tree under one index."""
        self._handler.finalize(orbax_path(path))


def _no_traceback(record: logging.LogRecord) -> bool:
    return not record.exc_info


def _awaiting_all(run_sync: Callable[[Any], Any]) -> Callable[[Any], Any]:
    async def to_the_end(coroutine: Coroutine[Any, Any, Any]) -> Any:
        _retries.set((asyncio.Lock(), []))
        try:
            return await coroutine
        except Exception:
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.gather(*others, return_exceptions=True)
            raise

    return lambda coroutine: run_sync(to_the_end(coroutine))


def _retried(write: _Async) -> _Async:
    """One write retries at a time, so that storage that stays broken costs one series of waits."""

    @functools.wraps(write)
    async def retried(*arguments: Any, **options: Any) -> Any:
        loop = asyncio.get_running_loop()

        def again() -> Any:
            return asyncio.run_coroutine_threadsafe(write(*arguments, **options), loop).result()

        try:
            return await write(*arguments, **options)
        except Exception as error:
            if failures.classify(error) is not failures.Kind.TRANSIENT or not _retries.get(None):
                raise
        turn, given_up = _retries.get()
        async with turn:
            try:
                if not given_up:
                    return await asyncio.to_thread(failures.retrying, again, "Saving a checkpoint")
            except Exception as error:
                given_up.append(error)
        raise given_up[0]

    return retried


def _by_chunk(write: _Async) -> _Async:
    """A write of several chunks reports its first error while the others go on, and cannot be awaited."""

    @functools.wraps(write)
    async def by_chunk(slices: Any, spec: dict[str, Any], **options: Any) -> Any:
        sides = tuple(spec.get("metadata", {}).get("chunks", ()))
        if sides and all(
            size and size % side == 0 for size, side in zip(slices.local_shape, sides, strict=True)
        ):
            chunks = [chunk for shard in slices.replica_slices for chunk in _chunks(shard, sides)]
            slices = dataclasses.replace(slices, local_shape=sides, replica_slices=chunks)
        return await write(slices, spec, **options)

    return by_chunk


def _chunks(shard: Any, sides: Sequence[int]) -> Iterator[Any]:
    """Views of one of Orbax's `ReplicaSlice`s."""
    data, origin = shard.unsliced_data, [cut.start or 0 for cut in shard.index]
    for corner in itertools.product(*map(range, itertools.repeat(0), data.shape, sides)):
        within = tuple(slice(at, at + side) for at, side in zip(corner, sides, strict=True))
        index = tuple(slice(at + cut.start, at + cut.stop) for at, cut in zip(origin, within, strict=True))
        yield dataclasses.replace(shard, index=index, unsliced_data=data[within])


asyncio_utils.run_sync = _awaiting_all(asyncio_utils.run_sync)
serialization.async_serialize_from_host = _retried(_by_chunk(serialization.async_serialize_from_host))
for _module, _name in ((jax_array_handlers, "_async_serialize_shardings"), (async_path, "write_text")):
    if hasattr(_module, _name):  # with an Orbax that lacks it, that write's first error is a `Fault`
        setattr(_module, _name, _retried(getattr(_module, _name)))
