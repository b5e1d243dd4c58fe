"""Executors: each runs a phase's tasks, here or through datatrove on Slurm or Ray, and raises errors."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

from datatrove.executor import RayPipelineExecutor, SlurmPipelineExecutor
from datatrove.pipeline.base import PipelineStep
from loguru import logger

from llm import failures, storage
from llm.curation.dedup import data_folder
from llm.curation.job import CurationJob
from llm.distributed import hosts
from llm.errors import Fault, UserError
from llm.prepare import workers

logger.disable("datatrove")  # each worker imports this module, to unpickle its step

Phase = Callable[[CurationJob, int, int], None]
"""Gets the job, its task's rank, and the number of tasks."""

_OUR_OPTIONS = {"array", "chdir", "dependency", "error", "job-name", "ntasks", "output", "wait", "wrap"}


class _PhaseStep(PipelineStep):
    type = name = "llm data curate"

    def __init__(self, phase: Phase, job: CurationJob) -> None:
        super().__init__()
        self.phase, self.job, self._folder = phase, job, os.getcwd()

    def run(self, data: None, rank: int = 0, world_size: int = 1) -> None:
        """An error goes into a file, since a cluster would not pass it on."""
        try:
            with contextlib.suppress(FileNotFoundError):
                os.chdir(self._folder)  # Ray's workers start elsewhere, and the inputs may be relative
            self.phase(self.job, rank, world_size)
        except Exception as error:
            ours = failures.translated(error)
            if isinstance(ours, Fault):
                kind, message = "fault", str(ours)
            elif isinstance(ours, UserError):
                kind, message = "mistake", str(ours)
            else:
                kind, message = "bug", traceback.format_exc()
            self.job.save("failure.json", [kind, failures.redacted(message)])


@dataclasses.dataclass(frozen=True)
class Executor:
    kind: str = "local"
    tasks: int | None = None
    workers: int | None = None
    options: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    """For sbatch."""

    def check(self, work: Path) -> None:
        if self.options and self.kind != "slurm":
            raise UserError("--option is for sbatch. Add --executor slurm, or leave it out.")
        if reserved := self.options.keys() & _OUR_OPTIONS:
            name = min(reserved)
            raise UserError(f"--option {name} cannot be set, since curation relies on its own. Leave it out.")
        if self.kind == "slurm" and not shutil.which("sbatch"):
            raise UserError("sbatch is not on the PATH. Run this where it is, or leave out --executor slurm.")
        if self.kind == "slurm" and ("\\" in str(work) or not str(work).isprintable()):
            raise UserError("Slurm cannot log to a path with a backslash or a line break. Change --out.")
        if self.kind == "ray" and not importlib.util.find_spec("ray"):
            raise UserError("--executor ray needs Ray. Run: pip install ray")
        earlier = work / "slurm"
        if earlier.exists() and shutil.which("squeue"):
            name = earlier.read_text()
            if _is_queued(name):
                raise UserError(
                    f"Slurm still has jobs of an earlier launch. Wait for them, or run: scancel --name={name}"
                )

    def run(self, phase: Phase, job: CurationJob, max_tasks: int, on_progress: Callable[[], None]) -> None:
        """Returns once the phase is done. `on_progress` is called now and then meanwhile."""
        default = hosts.cores() if self.kind == "local" else max_tasks
        tasks = min(max_tasks, self.tasks or self.workers or default)
        at_once = min(tasks, self.workers or default)
        step = _PhaseStep(phase, job)
        unfinished = None
        if self.kind != "local":
            unfinished = self._on_cluster(step, tasks, at_once, on_progress)
        elif at_once == 1:
            _in_background(lambda: _run_tasks(step, tasks, 1, 0), on_progress)
        else:  # datatrove's own pool would wait for ever for a worker that was killed
            worker = functools.partial(_run_tasks, step, tasks, at_once)
            workers.run(worker, range(at_once), lambda count: on_progress())
        if (job.work / "failure.json").exists():
            kind, message = job.load("failure.json")
            raise {"mistake": UserError, "fault": Fault, "bug": RuntimeError}[kind](message)
        if unfinished:
            raise unfinished

    def _on_cluster(
        self, step: _PhaseStep, tasks: int, at_once: int, on_progress: Callable[[], None]
    ) -> Fault | None:
        # New and private, so the pickle that a Slurm task loads from it is the one written just now.
        logs = Path(tempfile.mkdtemp(prefix=f"logs-{step.phase.__name__}-", dir=step.job.work))
        shared = {"tasks": tasks, "workers": at_once, "logging_dir": data_folder(logs)}
        if self.kind == "slurm":
            name = f"llm-curate-{uuid.uuid4().hex[:8]}"
            (step.job.work / "slurm").write_text(name)
            executor = _SlurmExecutor(
                [step], time="", partition="", job_name=name, sbatch_args=self.options, **shared
            )
            try:
                _run_on_slurm(executor, on_progress)
            finally:  # they hold the inputs' URLs, which may be signed
                storage.remove(logs.glob("executor.*"))
        else:
            _connect_to_ray()
            executor = RayPipelineExecutor([step], **shared)
            _in_background(executor.run, on_progress)
        unfinished = executor.get_incomplete_ranks()
        if not unfinished:
            return None
        return Fault(
            f"{len(unfinished)} of {tasks} task(s) ended early, perhaps for want of time or memory; "
            f"see {logs}. The same command goes on from here."
        )


def _run_tasks(step: _PhaseStep, tasks: int, at_once: int, worker: int, add_count: object = None) -> None:
    for rank in range(worker, tasks, at_once):
        step.run(None, rank, tasks)


def _in_background(run: Callable[[], object], on_progress: Callable[[], None]) -> None:
    """Not in a pool, which would hold up Ctrl-C until the work is done."""
    result: futures.Future[object] = futures.Future()

    def work() -> None:
        try:
            result.set_result(run())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    while futures.wait([result], timeout=0.2).not_done:
        on_progress()
    result.result()


class _SlurmExecutor(SlurmPipelineExecutor):
    """datatrove's own script has paths unquoted, needs its commands on the PATH, and names a partition."""

    def get_launch_file_contents(self, sbatch_args: dict[str, Any], run_script: str) -> str:
        folder = self.logging_dir.path
        options = {"job-name": self.job_name, "array": sbatch_args["array"], **self._sbatch_args}
        options["output"] = folder.replace("%", "%%") + "/%A_%a.out"
        lines = ["#!/bin/sh"]
        for name, value in options.items():
            quoted = "" if value is None else '="' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
            lines.append(f"#SBATCH --{name}{quoted}")
        command = [sys.executable, "-P", "-c", "import dill, sys; dill.load(sys.stdin.buffer).run()"]
        return "\n".join([*lines, f"exec {shlex.join(command)} < {shlex.quote(folder)}/executor.pik\n"])

    def launch_merge_stats(self) -> None:
        """The report has the counts, so this job is not needed."""


def _is_queued(name: str) -> bool:
    """A controller that does not answer may still be running them."""
    listed = subprocess.run(["squeue", "--noheader", "--all", f"--name={name}"], capture_output=True)
    return bool(listed.returncode or listed.stdout.strip())


def _run_on_slurm(executor: _SlurmExecutor, on_progress: Callable[[], None]) -> None:
    try:
        executor.launch_job()
        started = time.monotonic()
        while _is_queued(executor.job_name):
            on_progress()
            time.sleep(min(30, 0.3 + (time.monotonic() - started) / 20))
    except subprocess.CalledProcessError:
        raise UserError("sbatch refused the job, for the reason above. Set its options with -o.") from None
    except KeyboardInterrupt:
        subprocess.run(["scancel", f"--name={executor.job_name}"])
        raise


def _connect_to_ray() -> None:
    import ray

    try:
        if not ray.is_initialized():
            ray.init(os.environ.get("RAY_ADDRESS", "auto"), log_to_driver=False, logging_level="error")
    except ConnectionError:
        raise UserError("There is no Ray cluster. Set RAY_ADDRESS, or run: ray start --head") from None
