"""Asynchronous checkpointing: Orbax writes the trees, and we commit the step.

Orbax's manager deletes older checkpoints after a failed save. Its checkpointer syncs no metadata, retries
nothing, and leaves the other hosts waiting for one that has failed.
"""

import contextlib
import errno
import functools
import json
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from llm import checksums, storage
from llm.checkpoint import files, orbax_io
from llm.checkpoint.files import COMMITTED, NOTES, NOTES_FILE, STEP_METADATA, SUMS
from llm.checkpoint.orbax_io import together
from llm.distributed import hosts
from llm.distributed.host_memory import release_freed

_HANDLERS = "orbax.checkpoint._src.handlers"
_TREE_HANDLER = f"{_HANDLERS}.pytree_checkpoint_handler.PyTreeCheckpointHandler"
_JSON_HANDLER = f"{_HANDLERS}.json_checkpoint_handler.JsonCheckpointHandler"


class Saver:
    """Writes checkpoints in the background. It deletes only what an interrupted save has left.

    All hosts make one and call `save`. A save that fails on any host fails on all.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="save")
        self._pending: Future[None] | None = None
        together(self._prepare)

    def _prepare(self) -> None:
        if hosts.is_process_0():
            files.commit_protocol(self._folder).prepare(self._folder)

    def save(
        self,
        step: int,
        trees: Mapping[str, Any],
        notes: Mapping[str, Any] | None = None,
        on_commit: Callable[[], None] = lambda: None,
    ) -> None:
        """Returns once the arrays are copied off the devices. `notes` is JSON, for `read_notes`.

        Process 0 calls `on_commit` in the background once the checkpoint is whole and durable. `wait` waits
        for that too.
        """
        self.wait()
        sums = {name: checksums.of_tree(tree) for name, tree in trees.items()}
        save = _Save(self._folder / str(step), trees, {**(notes or {}), SUMS: sums})
        try:
            together(functools.partial(save.start, trees))
        except BaseException:
            save.abandon()
            raise
        self._pending = self._pool.submit(save.finish, on_commit)

    def check(self) -> None:
        """Raises if the last save has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        """Waits for the last save. Whether this returns or raises, no writer is left."""
        self._pool.shutdown()
        self.wait()


class _Save:
    """One checkpoint, from its folder to its commit."""

    def __init__(self, path: Path, trees: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
        self._path = path
        self._notes = json.dumps(notes)
        self._protocol = files.commit_protocol(path)
        self._names = list(trees)
        self._names_with_arrays = [name for name, tree in trees.items() if jax.tree.leaves(tree)]
        self._writer = orbax_io.OrbaxWriter(list(trees.values()))
        name, self._key = hosts.broadcast([together(self._begin), f"save-{uuid.uuid4().hex}"])
        self._staged = path.parent / name

    def _begin(self) -> str | None:
        with self._explained():
            return self._protocol.begin(self._path, self._names) if hosts.is_process_0() else None

    def start(self, trees: Mapping[str, Any]) -> None:
        with self._explained():
            for name, tree in trees.items():
                self._writer.start(self._staged / name, tree)

    def finish(self, on_commit: Callable[[], None]) -> None:
        try:
            together(self._wait, f"{self._key}-written")
            together(self._commit, f"{self._key}-committed")
        except Exception:
            self.abandon()
            raise
        if hosts.is_process_0():
            on_commit()

    def abandon(self) -> None:
        with contextlib.suppress(Exception):  # the first error is the one to report
            self._writer.wait()
        if hosts.is_process_0():
            self._protocol.abandon(self._staged)

    def _wait(self) -> None:
        with self._explained():
            self._writer.wait()
        release_freed()

    def _commit(self) -> None:
        if not hosts.is_process_0():
            return
        handlers = dict.fromkeys(self._names, _TREE_HANDLER) | {NOTES: _JSON_HANDLER}
        metadata = {"item_handlers": handlers, "commit_timestamp_nsecs": time.time_ns()}
        with self._explained():
            for name in self._names_with_arrays:
                storage.retrying(functools.partial(self._merge, self._staged / name), self._staged / name)
            storage.write(self._staged / NOTES_FILE, self._notes.encode())
            storage.write(self._staged / STEP_METADATA, json.dumps(metadata).encode())
            for name in handlers:  # by which Orbax's own readers know an item to be whole
                storage.write(self._staged / name / COMMITTED, b"")
            self._protocol.commit(self._staged, self._path)

    def _merge(self, tree: Path) -> None:
        self._writer.merge(tree)
        if "manifest.ocdbt" not in storage.sizes(tree):  # Orbax takes a failed listing for an empty one
            raise OSError(errno.EIO, "Its arrays could not be listed")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, MemoryError):
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds
            what = f"Step {self._path.name} could not be saved in {self._path.parent}"
            ours = files.write_error(error, what, "The checkpoints before it are intact. ")
            if ours is error:
                raise
            raise ours from error
