"""Console output. Results go to standard output, and logs and progress to standard error."""

import contextlib
import functools
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from llm import failures
from llm.distributed import hosts

if TYPE_CHECKING:
    from llm.readers.base import ReadStats

_STATUS_SECONDS = 10


def say(text: str) -> None:
    """Prints to standard error, without secrets, and only on process 0."""
    if hosts.is_process_0():
        print(printable(failures.redacted(text)), file=sys.stderr, flush=True)


def say_left_out(stats: "ReadStats", paired: bool) -> None:
    if stats.empty:
        say(f"Left out {stats.empty:,} {'pair(s) with an empty side' if paired else 'empty document(s)'}.")
    if stats.skipped:
        say(f"Warning: Skipped {stats.skipped:,} bad record(s). The first: {stats.first_skipped}")


def keep_stdout_for_results() -> None:
    """Collectives write to it too: Gloo a greeting for each group of devices, and NCCL its debug log."""
    import jax

    sys.stdout.flush()
    sys.stdout = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_WRONLY) if jax.default_backend() == "cpu" else 2, 1)


def print_json(value: Any) -> None:
    print(json.dumps(value))


def print_table(rows: Sequence[Sequence[str]], left: int = 1) -> None:
    """The first `left` columns are aligned left, and the rest right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [f"{cell:{'<' if n < left else '>'}{widths[n]}}" for n, cell in enumerate(row)]
        print("  ".join(cells).rstrip())


def short(count: float) -> str:
    """1234567 as 1.23M."""
    for suffix in ("", "k", "M", "B"):
        if count < 999.5:
            return f"{count:.3g}{suffix}"
        count /= 1000
    return f"{count:,.3g}T"


def size(count: int) -> str:
    """Bytes, in decimal units."""
    number, unit = re.findall(r"([^kMBT]+)(.?)", short(count))[0]
    return f"{number} {unit.replace('B', 'G')}B"


def printable(text: str) -> str:
    """A model can emit, and its files can hold, any byte; and a terminal obeys control characters."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def _redacting(make: Callable[..., logging.LogRecord], *arguments: Any, **options: Any) -> logging.LogRecord:
    """Libraries have handlers of their own, and the hub's client logs the signed URL of a failed download."""
    record = make(*arguments, **options)
    with contextlib.suppress(TypeError, ValueError):  # its handler reports a malformed message
        message = record.getMessage()
        clean = failures.redacted(message)
        if clean != message:
            record.msg, record.args = clean, ()
        if record.exc_info:
            record.exc_text = failures.redacted(logging.Formatter().formatException(record.exc_info))
    return record


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    logger = logging.getLogger("llm")
    handler = _ConsoleHandler()
    make_record = logging.getLogRecordFactory()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    logging.setLogRecordFactory(functools.partial(_redacting, make_record))
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)
        logger.removeHandler(handler)
        logger.propagate = True


@contextlib.contextmanager
def progress(total: int | None = None) -> Iterator[Callable[[int, str], None]]:
    """A progress bar, which yields `update(done, text)`.

    Off a terminal each update is a line; without a `total`, only one every few seconds.
    """
    if not sys.stderr.isatty():
        last = time.monotonic()

        def line(done: int, text: str) -> None:
            nonlocal last
            if total or time.monotonic() - last > _STATUS_SECONDS:
                last = time.monotonic()
                say(text)

        yield line
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, transient=not total) as bar:
        task = bar.add_task("", total=total, visible=False)
        yield lambda done, text: bar.update(task, completed=done, description=text, visible=True)
