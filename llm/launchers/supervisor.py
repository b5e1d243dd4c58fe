"""Child processes that cannot outlive this one.

Watches a job's processes, finds out which failure came first, and starts them again after a fault.

The supervisor in each Kubernetes pod, which tells JobSet by its exit status whether to restart.

JobSet's own count of restarts never resets. So the pods count faults in the run folder, by the checkpoint
that each came after, and exit with 75, which JobSet does not count.
"""

import contextlib
import dataclasses
import logging
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from llm import storage
from llm.errors import UserError
from llm.launchers.job import saved_step

log = logging.getLogger(__name__)


STOPPED, FAULT = os.EX_TEMPFAIL, os.EX_UNAVAILABLE
_ABORTED = 128 + signal.SIGABRT
_SAME_MOMENT = 2.0

RESTARTS, RUN, JOBSET, ATTEMPT = "LLM_POD_RESTARTS", "LLM_POD_RUN", "LLM_POD_JOBSET", "LLM_POD_ATTEMPT"
FINAL = 1
"""The status that ends the JobSet."""
_OWN_FAILURE = os.EX_SOFTWARE  # the command's own 1, since JAX also exits with 1 when it loses a peer


class Group:
    """A process group of its own, so Ctrl-C reaches only the launcher.

    Its leader kills it once our end of a pipe closes, which happens even if we die by SIGKILL.
    """

    def __init__(self) -> None:
        script = "trap '' HUP INT TERM; read -r _; kill -s KILL 0"
        self._leader = subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, process_group=0)
        self._members: list[subprocess.Popen[bytes]] = []

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        self._members.append(subprocess.Popen(command, process_group=self._leader.pid, **options))
        return self._members[-1]

    def close(self) -> None:
        self._leader.communicate()
        for member in self._members:
            member.kill()  # in case something else has killed the leader
            member.wait()


# Seconds that the rest get to say why they stop, or to finish writing, by the status of the first.
_PATIENCE = {STOPPED: 60.0, 1: 10.0, 2: 10.0}


class Failure(NamedTuple):
    time: float
    who: str
    status: int  # as in a shell: 128 plus the number of a fatal signal

    def __str__(self) -> str:
        with contextlib.suppress(ValueError):
            return f"{self.who} was ended by {signal.Signals(self.status - 128).name}"
        return f"{self.who} exited with {self.status}"


class Attempt(Protocol):
    """One start of all the processes."""

    failures: list[Failure]

    def running(self) -> bool:
        """Also brings `failures` up to date."""

    def terminate(self) -> None:
        """Asks the processes to save and stop."""

    def close(self) -> None:
        """Kills what is left."""

    def saved(self) -> bool:
        """Once closed: whether it saved a new checkpoint."""

    def lacked_a_host(self) -> bool:
        """Once closed: whether a host was away from the start, so that the others could only wait."""


def cause(failures: Sequence[Failure]) -> Failure:
    """The first failure, unless it could be an echo of one that was seen a moment later.

    A process that loses a peer exits with 69, or JAX ends it with 1 or SIGABRT.
    """
    echoes = (FAULT, _ABORTED, 1)
    first = min(failures, key=lambda f: (f.time, echoes.index(f.status) if f.status in echoes else -1))
    if first.status not in echoes:
        return first
    return next(
        (f for f in failures if f.status not in echoes and f.time - first.time <= _SAME_MOMENT), first
    )


def supervise(start: Callable[[], Attempt], restarts: int) -> int:
    """Returns the job's exit status. It gives up after `restarts` restarts that saved no checkpoint."""
    used = 0
    with signals() as received:
        while True:
            with contextlib.closing(start()) as attempt:
                failure = _watch(attempt, received)
            if failure is None:
                return 0
            if failure.status in (STOPPED, FAULT) and not received and attempt.lacked_a_host():
                log.warning("%s while a host was away. Waiting for it costs no restart.", failure)
                continue
            if failure.status == STOPPED:
                return STOPPED
            if received:
                log.warning("%s, so the job stopped without saving.", failure)
                return failure.status
            if failure.status != FAULT and failure.status <= 128:
                log.info("%s, which a restart would not mend.", failure)
                return failure.status
            used = 1 if attempt.saved() else used + 1
            if used > restarts:
                log.warning("%s, and no restart is left. Run the same command to go on.", failure)
                return FAULT
            log.warning("%s. Restart %d of %d.", failure, used, restarts)


def _watch(attempt: Attempt, received: list[int]) -> Failure | None:
    forwarded, deadline = False, math.inf
    while attempt.running() and time.monotonic() < deadline:
        if received.count(signal.SIGINT) > 1:
            return Failure(time.monotonic(), "The launcher", 128 + signal.SIGINT)
        if received and not forwarded:
            log.info("Asking the job to stop. A second Ctrl-C kills it.")
            attempt.terminate()
            forwarded = True
        if attempt.failures:
            first = cause(attempt.failures)
            deadline = first.time + _PATIENCE.get(first.status, _SAME_MOMENT)
        time.sleep(0.02)
    return cause(attempt.failures) if attempt.failures else None


@contextlib.contextmanager
def signals() -> Iterator[list[int]]:
    """Collects those that ask a launcher to stop."""
    received: list[int] = []
    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, lambda got, _: received.append(got)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@dataclasses.dataclass(frozen=True)
class Ledger:
    """An empty file for how each attempt of one JobSet ended. Any number of pods may write the same one."""

    run: str | None
    jobset: str
    attempt: str

    def note_stop(self) -> None:
        """An eviction or a wait for nodes excuses the faults that it goes on to cause in the other pods."""
        with contextlib.suppress(UserError, OSError):
            if saved_step(self.run) is not None and not any(self.attempt == each for each, _ in self._read()):
                self._write("stopped")

    def note_fault(self) -> int | None:
        """The faults since the newest checkpoint, with this one. None if they cannot be counted."""
        if (step := saved_step(self.run)) is None:
            return None
        try:
            self._write(f"fault-after-{step}")
            ends = self._read()
        except (UserError, OSError):
            return None
        return sum(end == f"fault-after-{step}" and (each, "stopped") not in ends for each, end in ends)

    def _folder(self) -> Path:
        return storage.resolve(self.run or "") / "restarts" / self.jobset

    def _read(self) -> set[tuple[str, str]]:
        return {name.partition(".")[::2] for name in storage.sizes(self._folder())}

    def _write(self, end: str) -> None:
        name = f"{self.attempt}.{end}"
        if name not in storage.sizes(self._folder()):  # a bucket allows a write a second to one name
            storage.make_folder(self._folder())
            storage.write(self._folder() / name, b"")


@contextlib.contextmanager
def supervised() -> Iterator[None]:
    """In a pod, the body runs in a child process. Elsewhere this does nothing."""
    restarts = os.environ.pop(RESTARTS, None)  # so that the command's own children are not supervised
    if restarts is None:
        yield
        return
    with signals() as received:
        if child := os.fork():
            ledger = Ledger(os.environ.get(RUN), os.environ.get(JOBSET, ""), os.environ.get(ATTEMPT, ""))
            status = _wait(child, received, ledger)
            sys.exit(verdict(status, bool(received), ledger, int(restarts)))
    try:
        yield
    except SystemExit as stop:
        sys.exit(_OWN_FAILURE if stop.code == 1 else stop.code)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(_OWN_FAILURE)


def _wait(child: int, received: list[int], ledger: Ledger) -> int:
    forwarded = False
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if received and not forwarded:
            os.kill(child, signal.SIGTERM)
            forwarded = True
            ledger.note_stop()  # now, as a Spot node is gone in seconds
        time.sleep(0.1)
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


def verdict(status: int, signalled: bool, ledger: Ledger, restarts: int) -> int:
    """The pod's exit status, given the command's."""
    if status in (0, 2):
        return status
    if status == _OWN_FAILURE:
        return FINAL
    if signalled or status == STOPPED:
        ledger.note_stop()
        return STOPPED
    failure, faults = Failure(0, "The command", status), ledger.note_fault()
    if faults is None:
        return FAULT
    if faults > restarts:
        log.warning("%s, and no restart is left. Launch the same command to go on.", failure)
        return FINAL
    log.warning("%s. Restart %d of %d.", failure, faults, restarts)
    return STOPPED
