"""The run's log, in `metrics.jsonl` and TensorBoard."""

import contextlib
import io
import itertools
import json
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from llm import storage
from llm.training.appending import AppendFile

Record = dict[str, Any]
METRICS = "metrics.jsonl"
_EVENTS = "tensorboard"
_UPLOAD_SECONDS = 300
_TAIL_BYTES = 1 << 16
_event_files = itertools.count()


def read_log(folder: Path) -> list[Record]:
    """Without the lines that are damaged, or still being written."""
    size = storage.sizes(folder).get(METRICS)
    return list(_records(storage.read(folder / METRICS, 0, size).splitlines())) if size else []


def newest_first(folder: Path) -> Iterator[Record]:
    """`read_log` backwards. It reads little more of the file than is asked for."""
    end, length, rest = storage.sizes(folder).get(METRICS, 0), _TAIL_BYTES, b""
    while end:
        start = max(0, end - length)
        lines = (storage.read(folder / METRICS, start, end) + rest).split(b"\n")
        rest = lines.pop(0) if start else b""
        yield from _records(reversed(lines))
        end, length = start, 2 * length


def last_logged_step(folder: Path) -> int:
    return next((record["step"] for record in newest_first(folder)), 0)


def _records(lines: Iterable[bytes]) -> Iterator[Record]:
    for line in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if isinstance((record := json.loads(line))["step"], int):
                yield record


class MetricsLog:
    """Opening it forgets the steps after `resumed`: they are about to be trained again.

    TensorBoard's `EventFileWriter` is not used: its thread dies of a failed write, and `flush` may then hang.
    """

    def __init__(self, folder: Path, resumed: int) -> None:
        path = folder / METRICS
        self._lines = AppendFile(path, storage.retrying(lambda: _end_of(path, resumed), path))
        storage.make_folder(folder / _EVENTS)
        # TensorBoard reads the files in the order of their names.
        name = f"{int(time.time()):010d}.{socket.gethostname()}.{os.getpid()}.{next(_event_files):06d}"
        self._events = AppendFile(folder / _EVENTS / f"events.out.tfevents.{name}")
        self._add(Event(wall_time=time.time(), file_version="brain.Event:2"))
        restart = SessionLog(status=SessionLog.START)
        self._add(Event(wall_time=time.time(), step=resumed + 1, session_log=restart))

    def write(self, record: Record) -> None:
        self._lines.append(json.dumps(record).encode() + b"\n")
        values = [
            Summary.Value(tag=k, simple_value=v) for k, v in record.items() if k not in ("step", "time")
        ]
        self._add(Event(wall_time=record["time"], step=record["step"], summary=Summary(value=values)))

    def sync(self) -> None:
        """Call before a save, so that a checkpoint never outlives the lines that led to it."""
        self._lines.sync()
        self._events.sync()

    def close(self) -> None:
        self._lines.close()
        self._events.close()

    def _add(self, event: Event) -> None:
        framed = io.BytesIO()
        RecordWriter(framed).write(event.SerializeToString())
        self._events.append(framed.getvalue())


def _end_of(path: Path, step: int) -> int:
    """Where the log's last whole line up to `step` ends."""
    end = 0
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                continue  # damaged or edited: it stays if a line after it does
            end = file.tell()
    return end


class MirroredLog(MetricsLog):
    """An object cannot grow, so the log is kept on this machine, and uploaded before saves and on a timer."""

    def __init__(self, folder: Path, resumed: int, check_allowed: Callable[[], None]) -> None:
        self._folder, self._check_allowed = folder, check_allowed
        self._staged, self._uploaded = Path(tempfile.mkdtemp(prefix="llm-")), time.monotonic()
        if size := storage.sizes(folder).get(METRICS):
            storage.write(self._staged / METRICS, storage.read(folder / METRICS, 0, size))
        super().__init__(self._staged, resumed)

    def write(self, record: Record) -> None:
        super().write(record)
        if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self.sync()

    def sync(self) -> None:
        super().sync()
        self._upload()

    def close(self) -> None:
        super().close()
        try:
            self._upload()
        finally:
            shutil.rmtree(self._staged, ignore_errors=True)

    def _upload(self) -> None:
        self._check_allowed()
        for path in (self._lines.path, self._events.path):
            storage.upload(path, self._folder / path.relative_to(self._staged).as_posix())
        self._uploaded = time.monotonic()
