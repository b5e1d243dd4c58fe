"""Starts a sweep's runs: on this machine, each in a process of its own, or as a Slurm array.

Trains runs of a sweep in this process, and records how each ends.
"""

import collections
import contextlib
import dataclasses
import itertools
import logging
import os
import shutil
import signal
import subprocess
import time
import traceback
from collections.abc import Callable, Mapping, Sequence

from llm import failures, lock, storage
from llm.config.recipe import Recipe
from llm.distributed import hosts
from llm.distributed.hosts import ACCELERATORS
from llm.errors import Diverged, Fault, Preempted, UserError
from llm.launchers import local, slurm
from llm.launchers.job import Job, this_program
from llm.launchers.preflight import check_devices
from llm.launchers.supervisor import STOPPED, Failure, Group, signals
from llm.scaling.design import Trial, shared_steps
from llm.scaling.folder import LOGS, Entry, Folder, Outcome
from llm.training import tracking
from llm.training.checkpoints import list_checkpoints
from llm.training.metrics import read_log
from llm.training.run_dir import CHECKPOINTS

log = logging.getLogger(__name__)


Families = Sequence[Sequence[Trial]]
_GRACE, _RESTARTS = 300, 3

Train = Callable[[Recipe, str, int | None], None]
"""Takes the run folder, and the step at which to stop."""


def slurm_script(
    folder: Folder, families: Families, jobs: int | None, processes: int, options: Mapping[str, str | None]
) -> str:
    """A task for each family."""
    if "array" in options:
        raise UserError("--option array cannot be set. To limit the tasks that run at once, use --jobs.")
    hardware = slurm.hardware(processes, options)
    for trial in itertools.chain(*families):
        try:
            check_devices(trial.recipe, hardware, memory=True)
        except UserError as error:
            raise UserError(f"Run {trial.name}: {error}") from None
    array = f"0-{len(families) - 1}" + (f"%{jobs}" if jobs else "")
    tasks = [",".join(trial.name for trial in family) for family in families]
    command = [*this_program(), "scaling", "work", str(folder.path), "--array", *tasks]
    job = Job(command, {}, _RESTARTS, name="scaling work", out=str(folder.path))
    logs = f"{str(folder.path / LOGS).replace('%', '%%')}/slurm-%A_%a.log"
    return slurm.script(
        job, processes, _GRACE, {"job-name": "llm-sweep", "array": array, "output": logs, **options}
    )


@dataclasses.dataclass
class _Slot:
    """A share of the machine, which takes a family at a time."""

    environment: Mapping[str, str]
    cores: set[int]
    left: collections.deque[Trial] = dataclasses.field(default_factory=collections.deque)
    process: subprocess.Popen[bytes] | None = None

    def start(self, folder: Folder, group: Group) -> None:
        trial, trunk = self.left[0], self.left[-1]
        command = [*this_program(), "scaling", "work", str(folder.path), trial.name, "--trunk", trunk.name]
        with folder.log(trial).open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = group.start(command, env={**os.environ, **self.environment}, **streams)
        if self.cores:  # long before it counts them, to size its thread pools
            os.sched_setaffinity(self.process.pid, self.cores)


def _slots(jobs: int) -> list[_Slot]:
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    each = len(cores) // jobs if jobs > 1 else 0
    slots = []
    for n, gpus in enumerate(local.gpu_shares(os.environ, jobs)):
        # Not JAX_LOCAL_DEVICE_IDS, which only a process that joins others reads.
        share = {"CUDA_VISIBLE_DEVICES": ",".join(gpus), ACCELERATORS: f"gpu:{len(gpus)}"}
        slots.append(_Slot(share if gpus and jobs > 1 else {}, set(cores[n * each : (n + 1) * each])))
    return slots


def run_here(folder: Folder, families: Families, jobs: int, on_end: Callable[[Trial], None]) -> None:
    waiting, slots, asked = collections.deque(families), _slots(jobs), False
    with signals() as received, contextlib.closing(Group()) as group:
        while received.count(signal.SIGINT) < 2:
            for slot in slots:
                if slot.process and (status := slot.process.poll()) is not None:
                    slot.process = None
                    if status == STOPPED:
                        received.append(signal.SIGTERM)
                    elif not (received and status):
                        _note_a_crash(folder, slot.left[0], status)
                        on_end(slot.left.popleft())
                if not (slot.process or received) and (slot.left or waiting):
                    slot.left = slot.left or collections.deque(waiting.popleft())
                    slot.start(folder, group)
            if not (running := [slot.process for slot in slots if slot.process]):
                break
            if received and not asked:
                asked = True
                for process in running:
                    process.terminate()
            time.sleep(0.05)
    if waiting or any(slot.left for slot in slots):
        raise Preempted("The sweep has stopped. Run the same command to go on.")


def _note_a_crash(folder: Folder, trial: Trial, status: int) -> None:
    """A process that is killed, as for lack of memory, records nothing itself."""
    if not folder.outcome(trial):
        ended = Failure(0, "Its process", status if status >= 0 else 128 - status)
        folder.record(trial, Outcome(status="failed", reason=f"{ended}; see {folder.log(trial)}."))


def work(folder: Folder, names: Sequence[str], trunk_name: str, train: Train) -> None:
    """`names` are of one family, shortest first."""
    entries = folder.entries()
    if unknown := {*names, trunk_name} - entries.keys():
        raise UserError(f"The sweep in {folder.path} has no run {min(unknown)}.")
    with contextlib.ExitStack() as stack:
        if hosts.is_process_0():
            busy = f"Another process is training {trunk_name} or its branches."
            stack.callback(lock.acquire(folder.lock(trunk_name), busy).release)
        for name in names:
            if not hosts.broadcast(folder.is_settled(entries[name])):
                _one(folder, entries[name], entries[trunk_name], train)


def _one(folder: Folder, entry: Entry, trunk: Entry, train: Train) -> None:
    def record(outcome: Outcome | None) -> None:
        if hosts.is_process_0():
            folder.record(entry, outcome)

    log.info("Run %s.", entry.name)
    record(None)
    try:
        _branch(folder, entry, trunk, train)
        train(entry.recipe, str(folder.run(entry)), None)
    except Preempted:
        raise
    except Diverged as error:
        record(Outcome(status="diverged", reason=str(error)))
    except Exception as error:
        ours = failures.translated(error)
        log.info("%s", ours if isinstance(ours, UserError | OSError) else traceback.format_exc())
        record(Outcome(status="failed", reason=failures.redacted(str(ours)) or type(ours).__name__))
        # The other hosts may not have failed, and a restart may get past a fault.
        if hosts.count() > 1 or isinstance(ours, Fault):
            raise
    else:
        record(_finished(folder, entry))


def _branch(folder: Folder, entry: Entry, trunk: Entry, train: Train) -> None:
    """Takes the trunk to where they part, and copies it. If the trunk is past that, the run starts afresh."""
    step, ours, theirs = shared_steps(entry, trunk), folder.run(entry), folder.run(trunk)
    if not step or hosts.broadcast(storage.is_dir(ours)) or max(list_checkpoints(theirs), default=0) > step:
        return
    train(trunk.recipe, str(theirs), step)
    if hosts.is_process_0():
        partial = ours.with_name(f".{ours.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        left_out = shutil.ignore_patterns(CHECKPOINTS, tracking.FOLDER, *lock.NAMES)
        shutil.copytree(theirs, partial, ignore=left_out)
        shutil.copytree(theirs / CHECKPOINTS / str(step), partial / CHECKPOINTS / str(step))
        partial.rename(ours)
    hosts.gather()


def _finished(folder: Folder, entry: Entry) -> Outcome:
    evaluations = [record for record in read_log(folder.run(entry)) if entry.loss(record) is not None]
    if not evaluations or evaluations[-1]["step"] != entry.steps:
        return Outcome(status="diverged", reason="Its last validation loss is not finite.")
    return Outcome(status="finished", evaluations=evaluations)
