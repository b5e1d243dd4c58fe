"""The watchdog: ends a job in which a host has failed or stalled, with one message that names it.

A host that waits for another is inside a collective, where no exception can reach it. So the process exits.
"""

import atexit
import contextlib
import functools
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

from llm.distributed import hosts
from llm.distributed.rendezvous import abort_is_pending

STALL_SECONDS = 1800  # unless a recipe says otherwise
_TICK = 1.0
_SILENT_TICKS = 6  # before JAX ends the job, which names only a task's number
_GRACE_TICKS = 5  # for process 0, which sees all the hosts, to report a stall first
# Keys in the coordinator's store.
_FAILURE = "llm/failure"
_STATUS = "llm/status/"
_CLOSED = -1  # the beat of a host that is exiting in order

before_exit: set[Callable[[], None]] = set()
"""What must be undone even though the process skips its `finally` blocks. Each gets a moment."""
_exiting = threading.Event()


class HostStatus(NamedTuple):
    progress: int
    """Calls of `heartbeat`. All hosts make the same ones, so the one that is behind has made the fewest."""
    activity: str
    name: str
    beat: int
    """Rises with every tick while the process lives, even if it makes no progress."""


class _Watchdog:
    def __init__(self) -> None:
        self.own = HostStatus(0, "starting", hosts.name(), 0)
        self.stall_seconds: float | None = None
        self._others: dict[str, HostStatus] = {}
        self._closing = threading.Event()
        # Two threads, since a call to a frozen coordinator does not return.
        jobs = [self._monitor, self._exchange_statuses] if hosts.count() > 1 else [self._monitor]
        self._threads = [threading.Thread(target=job, name="watchdog", daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()
        atexit.register(self._close)

    def _close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join(5 * _TICK)

    def _exchange_statuses(self) -> None:
        """Process 0 follows every host, and the others only process 0, so traffic is linear in hosts."""
        store = hosts.store()
        beat = 0
        while hosts.store() and beat != _CLOSED:
            beat = _CLOSED if self._closing.is_set() else beat + 1
            with contextlib.suppress(RuntimeError):  # JAX itself deals with a lost coordinator
                status = json.dumps(self.own._replace(beat=beat))
                store.key_value_set(f"{_STATUS}{hosts.index()}/now", status, allow_overwrite=True)
                if beat != _CLOSED:
                    self._others = _others(_STATUS if hosts.is_process_0() else f"{_STATUS}0/")
                    _exit(int(store.key_value_try_get(_FAILURE)))  # the get raises if no host has failed
            self._closing.wait(_TICK)

    def _monitor(self) -> None:
        """It counts ticks and not seconds, so a job that was suspended as a whole has not stalled."""
        seen: dict[str, tuple[int, int]] = {}

        def unchanged_ticks(name: str, value: int) -> int:
            before, ticks = seen.get(name, (None, 0))
            seen[name] = value, ticks + 1 if value == before else 0
            return seen[name][1]

        while not self._closing.wait(_TICK):
            if abort_is_pending() and not _exiting.is_set():
                _say(
                    f"Error on {hosts.name()}: another host or a device has failed, and JAX gives the cause "
                    "above. Run the same command to go on from the last checkpoint."
                )
                _exit(os.EX_UNAVAILABLE, linger=False)
            # Other threads replace these.
            own, others, limit = self.own, list(self._others.values()), self.stall_seconds
            for other in others:
                if unchanged_ticks(other.name, other.beat) == _SILENT_TICKS and limit:
                    _say(f"Warning: {other.name} does not answer. It was {other.activity}.")
            waited = unchanged_ticks("", own.progress) - (0 if hosts.is_process_0() else _GRACE_TICKS)
            if limit and waited * _TICK >= limit:
                fail(_stall_message([own, *others], limit), os.EX_UNAVAILABLE)


def _others(folder: str = _STATUS) -> dict[str, HostStatus]:
    statuses = (HostStatus(*json.loads(text)) for _, text in hosts.store().key_value_dir_get(folder))
    return {each.name: each for each in statuses if each.name != hosts.name()}


def _stall_message(statuses: list[HostStatus], seconds: float) -> str:
    last = min(status.progress for status in statuses)
    behind = [status for status in statuses if status.progress == last]
    if len(behind) == len(statuses) > 1:
        who = "every host is"
    else:
        who = ", ".join(status.name for status in behind[:3])
        if len(behind) > 3:
            who += f" and {len(behind) - 3} more"
        who += " are" if len(behind) > 1 else " is"
    return (
        f"Error: The job has stalled for {seconds:g} s: {who} still {behind[0].activity}. Run the same "
        "command to go on from the last checkpoint. If that work takes so long, raise faults.stall_seconds."
    )


_watchdog = functools.cache(_Watchdog)


def listen() -> None:
    """From now on, this process exits when another host of its job fails."""
    if hosts.count() > 1:
        _watchdog()


@contextlib.contextmanager
def armed(seconds: float | None) -> Iterator[None]:
    """Inside, `seconds` without a call of `heartbeat` end the job."""
    if not seconds:
        yield
        return
    _watchdog().stall_seconds = seconds
    try:
        heartbeat("starting")
        yield
    finally:
        _watchdog().stall_seconds = None


def heartbeat(activity: str) -> None:
    """Reports progress, and what the host does next. All hosts must make the same calls in order."""
    if _watchdog.cache_info().currsize:
        watchdog = _watchdog()
        watchdog.own = watchdog.own._replace(progress=watchdog.own.progress + 1, activity=activity)


def fail(message: str, status: int) -> NoReturn:
    """Ends every host. Only the first to fail prints, and all exit with its status.

    A dead host can surface in the others as any error. So the status is 69 unless all hosts still answer.
    """
    outcome = (message, status)

    def announce() -> None:
        nonlocal outcome
        with contextlib.suppress(RuntimeError):
            silent = None if status == os.EX_UNAVAILABLE else _silent_host()
            if silent:
                outcome = f"{message}\nThe likely cause: {silent} does not answer.", os.EX_UNAVAILABLE
            else:
                outcome = message, status
            try:
                hosts.store().key_value_set(_FAILURE, str(outcome[1]))
            except RuntimeError:  # another host has failed first
                outcome = "", int(hosts.store().key_value_try_get(_FAILURE))

    if hosts.count() > 1:
        outcome = message, os.EX_UNAVAILABLE  # if the coordinator does not answer
        ticks = 3 if status == os.EX_UNAVAILABLE else 3 + 2 * _SILENT_TICKS
        _run_briefly(announce, ticks * _TICK)
    text, code = outcome
    if text:
        _say(text)
    _exit(code)


def _silent_host() -> str | None:
    """Waits for a beat of each other host. Returns the name of one that gives none."""
    waiting = {name: status.beat for name, status in _others().items() if status.beat != _CLOSED}
    for _ in range(2 * _SILENT_TICKS):
        if not waiting:
            break
        time.sleep(_TICK)
        waiting = {name: now.beat for name, now in _others().items() if waiting.get(name) == now.beat}
    return min(waiting, default=None)


def _run_briefly(job: Callable[[], None], seconds: float) -> None:
    thread = threading.Thread(target=job, daemon=True)
    thread.start()
    thread.join(seconds)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # the log may be on the disk that is full
        print(text, file=sys.stderr, flush=True)


def _exit(status: int, linger: bool = True) -> NoReturn:
    """Lingers for the message to be printed, and for the others to hear before the coordinator goes."""
    _exiting.set()
    if linger and hosts.count() > 1:
        time.sleep(_TICK * (3 if hosts.is_process_0() else 1))
    for undo in list(before_exit):
        _run_briefly(undo, 2 * _TICK)
    os._exit(status)
