"""Metrics: the run's log in `metrics.jsonl` and TensorBoard, with its throughput and MFU."""

import contextlib
import io
import itertools
import json
import logging
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from llm import outputs, storage
from llm.distributed import hosts
from llm.distributed.watchdog import heartbeat
from llm.errors import first_few

log = logging.getLogger(__name__)

Record = dict[str, Any]
METRICS = "metrics.jsonl"
_EVENTS = "tensorboard"
_UPLOAD_SECONDS = 300
_TAIL_BYTES = 1 << 16
_MOST_UNSYNCED = 1 << 20  # bytes
_event_files = itertools.count()


class MetricsLogger:
    """Logs a launch's steps. Every host has one, and that of process 0 writes and calls the callbacks."""

    def __init__(
        self,
        folder: Path,
        resumed_step: int,
        every: int,
        peak_flops: float | None,
        check_lock: Callable[[], None],
        track: Callable[[Record], None],
        on_log: Callable[[Record], None] | None,
    ) -> None:
        """`track` gets every line, and `on_log` those from step 1 on."""
        self._every, self._track, self._on_log = every, track, on_log
        self._file: MetricsLog | None = None
        if hosts.is_process_0():
            kept = resumed_step or -1  # a run that starts afresh evaluates step 0 again
            remote = storage.is_remote(folder)
            self._file = MirroredLog(folder, kept, check_lock) if remote else MetricsLog(folder, kept)
        self.throughput = Throughput(peak_flops)
        self.reports_mfu = bool(self._file and peak_flops)

    def log(self, record: Record, always: bool = False) -> None:
        """Writes the line if it is due, with the throughput since the last one."""
        step = record["step"]
        if not (always or step == 1 or (self._every and step % self._every == 0)):
            return
        heartbeat(f"logging step {step}")
        record = outputs.finite(record | self.throughput.report())
        if self._file:
            self._file.write(record)
            self._track(record)
            if self._on_log:
                self._on_log(record)

    def log_step_0(self, results: dict[str, float]) -> None:
        """The evaluation of a pretrained model, before any update."""
        if not results:
            return
        shown = [f"{key.removeprefix('eval/')} {value:.4f}" for key, value in results.items()]
        log.info("validation at step 0: %s", ", ".join(first_few(shown, 100)))
        if self._file:
            record = outputs.finite({"step": 0, "tokens": 0, "time": time.time(), **results})
            self._file.write(record)
            self._track(record)

    def sync(self) -> None:
        """Call before a save, so that a checkpoint never outlives the lines that led to it."""
        if self._file:
            self._file.sync()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._file:
            self._file.close()


class Throughput:
    """Tokens a second, model FLOPs utilization (MFU) and the wait for data, since the last report."""

    def __init__(self, peak: float | None) -> None:
        self._peak = peak
        self._tokens = self._flops = 0
        self._seconds = self._data_wait = 0.0
        self.resume()

    def resume(self) -> None:
        """Leaves out the time since the last step, which went to evaluating or saving."""
        self._since = time.perf_counter()

    def count(self, tokens: int, flops: int) -> None:
        self._tokens += tokens
        self._flops += flops
        self._seconds += time.perf_counter() - self._since
        self.resume()

    def count_wait(self, seconds: float) -> None:
        """For which the devices had no data."""
        self._data_wait += seconds

    def report(self) -> dict[str, float]:
        rates = {"tokens_per_second": self._tokens / self._seconds}
        if self._peak:
            rates["mfu"] = self._flops / self._seconds / self._peak
        rates["data_wait_fraction"] = self._data_wait / self._seconds
        self._tokens, self._flops, self._seconds, self._data_wait = 0, 0, 0.0, 0.0
        return rates


class MetricsLog:
    """The log's two files. Opening them drops the steps after `resumed`, which will be trained again.

    TensorBoard's `EventFileWriter` is not used: its thread dies of a failed write, and `flush` may then hang.
    TensorBoard is imported only here, so that building a trainer or reading a log does not need it.
    """

    def __init__(self, folder: Path, resumed: int) -> None:
        path = folder / METRICS
        self._lines = AppendFile(path, storage.retrying(lambda: _end_of(path, resumed), path))
        storage.make_folder(folder / _EVENTS)
        # TensorBoard reads the files in the order of their names.
        name = f"{int(time.time()):010d}.{socket.gethostname()}.{os.getpid()}.{next(_event_files):06d}"
        self._events = AppendFile(folder / _EVENTS / f"events.out.tfevents.{name}")
        self._add_event(wall_time=time.time(), file_version="brain.Event:2")
        self._add_event(wall_time=time.time(), step=resumed + 1, session_log={"status": "START"})

    def write(self, record: Record) -> None:
        self._lines.append(json.dumps(record).encode() + b"\n")
        values = [{"tag": k, "simple_value": v} for k, v in record.items() if k not in ("step", "time")]
        self._add_event(wall_time=record["time"], step=record["step"], summary={"value": values})

    def sync(self) -> None:
        self._lines.sync()
        self._events.sync()

    def close(self) -> None:
        self._lines.close()
        self._events.close()

    def _add_event(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        framed = io.BytesIO()
        RecordWriter(framed).write(Event(**fields).SerializeToString())
        self._events.append(framed.getvalue())


class MirroredLog(MetricsLog):
    """The log of a run in a bucket. An object cannot grow, so it is uploaded before saves and on a timer."""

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


class AppendFile:
    """An append-only file, first cut to `length`. A retried write neither repeats bytes nor leaves a gap.

    After a failed write or fsync, the kernel may have dropped any page that was not yet synced. So the bytes
    since the last fsync are kept, and a retry writes them all again, at their own offsets.
    """

    def __init__(self, path: Path, length: int = 0) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._synced, self._unsynced = length, bytearray()
        self._written = 0  # of the unsynced bytes

        def create() -> None:
            with path.open("ab") as file:
                file.truncate(length)

        storage.retrying(create, path)

    def append(self, data: bytes) -> None:
        """Readers see `data` at once."""
        self._unsynced += data
        storage.retrying(lambda: self._flush(len(self._unsynced) > _MOST_UNSYNCED), self.path)

    def sync(self) -> None:
        storage.retrying(lambda: self._flush(True), self.path)

    def close(self) -> None:
        """Only `sync` promises anything, so this never fails."""
        descriptor, self._descriptor, self._written = self._descriptor, None, 0
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _flush(self, sync: bool) -> None:
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self.path, os.O_WRONLY)
            while rest := self._unsynced[self._written :]:
                self._written += os.pwrite(self._descriptor, rest, self._synced + self._written)
            if sync:
                os.fsync(self._descriptor)
                self._synced, self._unsynced, self._written = self._synced + self._written, bytearray(), 0
        except OSError as error:
            error.filename = str(self.path)
            self.close()
            raise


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
