"""Orbax's reader and writer of one tree, with our changes to how it fails.

Orbax leaves the other hosts waiting for one that has failed; `together` tells them. It abandons its other
reads and writes at the first error, and they go on unwatched; here they are awaited. It never repeats a
write, and only it holds the copy of the arrays that a retry needs; here it does. Those two are patches to its
private code, applied when this module is imported.
"""

import asyncio
import contextvars
import dataclasses
import functools
import itertools
import logging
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
from llm.checkpoint.files import Unreadable
from llm.distributed import hosts
from llm.errors import Fault, UserError
from llm.failures import Kind

T = TypeVar("T")

CHUNK_BYTES = 1 << 26  # a restore reads a chunk whole, so this bounds what it needs beside its result

_Async = Callable[..., Coroutine[Any, Any, Any]]
# For each event loop: whose turn it is to retry, and the error of a write that has given up.
_retries: contextvars.ContextVar[tuple[asyncio.Lock, list[Exception]]] = contextvars.ContextVar("retries")


# In order of priority. Damage comes last: it is not proven while any host has another failure.
_ERROR_CLASSES = {
    Kind.MISTAKE: UserError,
    Kind.TRANSIENT: Fault,
    Kind.UNKNOWN: RuntimeError,
    Kind.DAMAGE: Unreadable,
}


def together(action: Callable[[], T], key: str | None = None) -> T:
    """Every host calls its `action`. If that fails on any, all raise the same kind of error.

    `key` is `hosts.gather`'s, for a background thread.
    """
    failure = report = None
    try:
        result = action()
    except Exception as error:
        failure = error
        priority = list(_ERROR_CLASSES).index(failures.classify(error))
        report = [priority, getattr(error, "what", str(error)), hosts.name()]
    reports = [each for each in hosts.gather(report, key) if each]
    if not reports:
        return result
    priority, text, host = min(reports)
    if failure and report and report[0] == priority:
        raise failure
    raise list(_ERROR_CLASSES.values())[priority](f"On {host}: {text}")


def orbax_path(path: Path) -> epath.Path:
    return epath.Path(str(path) if storage.is_remote(path) else path.absolute())


def handler(**options: Any) -> ocp.PyTreeCheckpointHandler:
    """Without the `array_metadatas` files, which serve only PRNG keys, and make hosts wait for each other."""
    arrays = ocp.type_handlers.ArrayHandler(array_metadata_store=None)
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry, **options)


class OrbaxWriter:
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


# The patches.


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
            if failures.classify(error) is not Kind.TRANSIENT or not _retries.get(None):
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
    data = shard.unsliced_data
    origin = [cut.start or 0 for cut in shard.index]
    starts = (range(0, size, side) for size, side in zip(data.shape, sides, strict=True))
    for corner in itertools.product(*starts):
        within = tuple(slice(at, at + side) for at, side in zip(corner, sides, strict=True))
        index = tuple(slice(at + cut.start, at + cut.stop) for at, cut in zip(origin, within, strict=True))
        yield dataclasses.replace(shard, index=index, unsliced_data=data[within])


asyncio_utils.run_sync = _awaiting_all(asyncio_utils.run_sync)
serialization.async_serialize_from_host = _retried(_by_chunk(serialization.async_serialize_from_host))
for _module, _name in ((jax_array_handlers, "_async_serialize_shardings"), (async_path, "write_text")):
    if hasattr(_module, _name):  # with an Orbax that lacks it, that write's first error is a `Fault`
        setattr(_module, _name, _retried(getattr(_module, _name)))
