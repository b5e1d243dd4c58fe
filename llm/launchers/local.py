"""The local launcher: several processes on this machine, joined over loopback, like torchrun."""

import logging
import os
import socket
import subprocess
import time
from collections.abc import Mapping

from llm.distributed.hosts import ACCELERATORS
from llm.distributed.rendezvous import COORDINATOR, PROCESS_ID, PROCESSES
from llm.errors import UserError
from llm.launchers.job import Hardware, JobSpec, query
from llm.launchers.supervisor import Failure, ProcessGroup, saved_step, shell_status, supervise

log = logging.getLogger(__name__)


def run(job: JobSpec, processes: int) -> int:
    """Returns the job's exit status."""
    return supervise(lambda: _LocalAttempt(_per_process(job, processes), job.run_folder), job.restarts)


def script(job: JobSpec, processes: int) -> str:
    """What `run` starts, as a shell script."""
    return "".join(f"{each.for_bash()} &\n" for each in _per_process(job, processes)) + "wait\n"


def hardware(job: JobSpec, processes: int) -> Hardware:
    environment = {**os.environ, **job.variables}
    if processes == 1 and environment.keys() & {"JAX_LOCAL_DEVICE_IDS", "JAX_CUDA_VISIBLE_DEVICES"}:
        return Hardware(1, None)  # the user has chosen some of the GPUs
    return Hardware(processes, len(split_gpus(environment, processes)[0]) or None)


def _per_process(job: JobSpec, processes: int) -> list[JobSpec]:
    """The job with each process's own variables, and a coordinator on a port that is free now."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {COORDINATOR: f"127.0.0.1:{free.getsockname()[1]}", PROCESSES: str(processes)}
    gpus = hardware(job, processes).devices_per_host
    jobs = []
    for rank in range(processes):
        own = {**shared, PROCESS_ID: str(rank)}
        if gpus:
            own[ACCELERATORS] = f"gpu:{gpus}"
        if gpus and processes > 1:
            # Not CUDA_VISIBLE_DEVICES: NCCL needs to see a peer's GPU to reach it directly.
            own["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, range(rank * gpus, (rank + 1) * gpus)))
        jobs.append(job.with_defaults(own))
    return jobs


def split_gpus(environment: Mapping[str, str], processes: int) -> list[list[str]]:
    """Each process's GPUs, as CUDA_VISIBLE_DEVICES names them. Left alone, each would take them all."""
    gpus = _visible_gpus(environment)
    if gpus and processes > 1 and "JAX_LOCAL_DEVICE_IDS" in environment:
        raise UserError("JAX_LOCAL_DEVICE_IDS gives all processes the same GPUs. Use CUDA_VISIBLE_DEVICES.")
    if len(gpus) % processes:
        available = "1 GPU" if len(gpus) == 1 else f"{len(gpus)} GPUs"
        raise UserError(
            f"{processes} processes cannot have equal shares of {available}. "
            "Change their number, choose GPUs with CUDA_VISIBLE_DEVICES, or set JAX_PLATFORMS=cpu."
        )
    each = len(gpus) // processes
    return [gpus[rank * each : (rank + 1) * each] for rank in range(processes)]


def _visible_gpus(environment: Mapping[str, str]) -> list[str]:
    platforms = (environment.get("JAX_PLATFORMS") or "gpu").split(",")
    if "cuda" not in platforms and "gpu" not in platforms:
        return []
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]
    listing = query(["nvidia-smi", "--list-gpus"]).stdout
    return [str(n) for n in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


class _LocalAttempt:
    """Implements `Attempt`."""

    def __init__(self, jobs: list[JobSpec], run_folder: str | None) -> None:
        self.failures: list[Failure] = []
        self._run_folder = run_folder
        self._first_step = saved_step(run_folder) or 0
        self._group = ProcessGroup()
        self._alive = {}
        for rank, job in enumerate(jobs):
            # Reading a terminal from another process group would suspend the whole group.
            stdin = subprocess.DEVNULL if rank or os.isatty(0) else None
            environment = {**os.environ, **job.variables}
            self._alive[rank] = self._group.start(job.command, env=environment, stdin=stdin)
            log.info("Process %d has pid %d.", rank, self._alive[rank].pid)

    def running(self) -> bool:
        now = time.monotonic()
        for rank, process in list(self._alive.items()):
            returncode = process.poll()
            if returncode is not None:
                del self._alive[rank]
            if returncode:
                self.failures.append(Failure(now, f"Process {rank}", shell_status(returncode)))
        return bool(self._alive)

    def terminate(self) -> None:
        for process in self._alive.values():
            process.terminate()

    def close(self) -> None:
        self._group.close()

    def saved_checkpoint(self) -> bool:
        return (saved_step(self._run_folder) or 0) > self._first_step

    def lacked_a_host(self) -> bool:
        return False
