"""A process pool whose workers report progress as they go, and never outlive their parent."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

from llm import failures
from llm.errors import Fault

Worker = Callable[[int, Callable[[int], None]], None]
"""Gets its number, and a function that adds to the progress count."""

_REPORT_SECONDS = 0.1


def run(worker: Worker, numbers: Sequence[int], report: Callable[[int], None]) -> None:
    """`report` gets the count so far, and may raise to stop the work. A single worker is this process."""
    count = 0

    def add(more: int) -> None:
        nonlocal count
        count += more
        report(count)

    if len(numbers) == 1:
        return worker(numbers[0], add)

    # Not a ProcessPoolExecutor: it can miss the death of the last process that it spawned, and wait for ever.
    context = multiprocessing.get_context("spawn")  # storage clients and JAX do not survive a fork
    with contextlib.ExitStack() as stack:
        pipes: list[Connection] = []
        for number in numbers:
            ours, theirs = context.Pipe()
            with theirs:
                process = context.Process(target=_worker_main, args=(number, theirs))
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(stack.enter_context(ours))
        pickled = pickle.dumps(worker)
        for pipe in pipes:  # as an argument, a large `worker` would make them start one at a time
            with contextlib.suppress(ConnectionError):
                pipe.send_bytes(pickled)
        while pipes:
            add(0)
            for pipe in cast(list[Connection], wait(pipes, _REPORT_SECONDS)):
                more = _receive(pipe)
                if more is None:
                    pipes.remove(pipe)
                add(more or 0)


def _receive(pipe: Connection) -> int | None:
    """A count to add, or None from a worker that has finished. A worker's error is raised here."""
    try:
        message = pipe.recv()
    except (EOFError, ConnectionError):
        raise Fault(
            "A worker was killed or has crashed. The same command goes on from here; if memory ran out, "
            "give it fewer --workers."
        ) from None
    if isinstance(message, Exception):
        raise message
    return message


def _worker_main(number: int, pipe: Connection) -> None:
    for each in (signal.SIGINT, signal.SIGTERM):  # the parent decides
        signal.signal(each, signal.SIG_IGN)

    def exit_with_parent() -> None:
        cast(BaseProcess, multiprocessing.parent_process()).join()
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    outcome = None
    try:
        worker = pipe.recv()
        worker(number, pipe.send)
    except Exception as error:
        outcome = failures.for_another_process(error, f"worker {number}")
    with contextlib.suppress(ConnectionError):
        pipe.send(outcome)
