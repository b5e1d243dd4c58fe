"""I/O fault injection: makes file operations under one folder fail, in processes that a test starts.

An LD_PRELOAD library stands between those processes and libc, so it also reaches TensorStore's C++. The rules
are in a file that all of them map: they can change at any time, and their counts cover all the processes.

    faults = Faults(folder)
    trainer = subprocess.Popen(command, env=os.environ | faults.env)
    with faults.failing("run/checkpoints/*", "open read", errno.EIO, after=3, times=1) as rule:
        ...
    assert rule.failed == 1

It needs 64-bit Linux, glibc and `cc`. It cannot fail a page fault in a file that is already mapped.
"""

import atexit
import contextlib
import ctypes
import functools
import mmap
import multiprocessing
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

# `open` is for reading and `create` for writing. `read` includes mmap, `write` ftruncate, and `unlink` rmdir.
KINDS = ("open", "create", "read", "write", "fsync", "rename", "mkdir", "unlink", "stat", "opendir")
READS = "open read stat opendir"
WRITES = "create write fsync rename mkdir"

_Text = ctypes.c_char * 2048


class Rule(ctypes.Structure):
    """`seen` counts the calls that matched, and `failed` those of them that it failed."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("kinds", "error", "after", "times", "seen", "failed")),
        ("pattern", _Text),
    )


class _Control(ctypes.Structure):
    _fields_ = (("recording", ctypes.c_int64), ("folder", _Text), ("log", _Text), ("rules", Rule * 32))


class Call(NamedTuple):
    kind: str
    path: str  # from the folder, which is itself "."; of a rename, the source
    error: int  # the errno that was injected, or 0


class Faults:
    """The rules for one folder. They act on the processes that have `env` in their environment."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        descriptor, name = tempfile.mkstemp(dir=_library().parent)
        os.ftruncate(descriptor, ctypes.sizeof(_Control))
        self._control = _Control.from_buffer(mmap.mmap(descriptor, 0))
        os.close(descriptor)
        self._log = Path(f"{name}.log")
        self._control.folder, self._control.log = bytes(self.folder), bytes(self._log)
        self.env = {"LD_PRELOAD": str(_library()), "IO_FAULTS": name}

    def fail(self, pattern: str, kinds: str, error: int, after: int = 0, times: int | None = None) -> Rule:
        """Lets `after` matching calls pass, then fails `times` of them, or all, with the errno `error`.

        `pattern` is a glob for paths from the folder; `*` also matches `/`. `kinds` is words of `KINDS`.
        """
        rule = next(rule for rule in self._control.rules if not rule.kinds)
        rule.pattern, rule.error, rule.after = os.fsencode(pattern), error, after
        rule.times, rule.seen, rule.failed = -1 if times is None else times, 0, 0
        rule.kinds = sum(1 << KINDS.index(kind) for kind in set(kinds.split()))  # last, as it starts the rule
        return rule

    def clear(self) -> None:
        """Ends every rule. A rule's counts can be read until the next one is made."""
        for rule in self._control.rules:
            rule.kinds = 0

    @contextlib.contextmanager
    def failing(
        self, pattern: str, kinds: str, error: int, after: int = 0, times: int | None = None
    ) -> Iterator[Rule]:
        """`fail`, for the length of a block."""
        rule = self.fail(pattern, kinds, error, after, times)
        try:
            yield rule
        finally:
            rule.kinds = 0

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Call]]:
        """When the block ends, the list holds the calls that were made under the folder, in order."""
        calls: list[Call] = []
        self._log.write_bytes(b"")
        self._control.recording = True
        try:
            yield calls
        finally:
            self._control.recording = False
            for line in os.fsdecode(self._log.read_bytes()).split("\0")[:-1]:
                kind, error, path = line.split(" ", 2)
                calls.append(Call(KINDS[int(kind)], path, int(error)))

    def worker(self) -> ProcessPoolExecutor:
        """One process under the rules, for many cases: `worker.submit(function, *arguments).result()`."""
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, self.env):
            pool.submit(int).result()  # the first task starts the process
        return pool


@functools.cache
def _library() -> Path:
    library = Path(tempfile.mkdtemp(prefix="io-faults-"), "io_faults.so")
    atexit.register(shutil.rmtree, library.parent, ignore_errors=True)
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-o", library, source, "-ldl"], check=True)
    return library
