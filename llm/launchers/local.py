"""Several processes on this machine, joined over loopback."""

import logging
import os
import socket
import subprocess
import time
from collections.abc import Mapping

from llm.distributed.hosts import ACCELERATORS
from llm.errors import UserError
from llm.launchers.job import Hardware, Job, ask, saved_step
from llm.launchers.supervisor import Failure, Group, supervise

log = logging.getLogger(__name__)


def run(job: Job, processes: int) -> int:
    return supervise(lambda: _Attempt(_members(job, processes), job.run), job.restarts)


def describe(job: Job, processes: int) -> str:
    return "".join(f"{member.for_bash()} &\n" for member in _members(job, processes)) + "wait\n"


def hardware(job: Job, processes: int) -> Hardware:
    environment = {**os.environ, **job.variables}
    if processes == 1 and environment.keys() & {"JAX_LOCAL_DEVICE_IDS", "JAX_CUDA_VISIBLE_DEVICES"}:
        return Hardware(1, None)  # the user has chosen some of the GPUs
    return Hardware(processes, len(gpu_shares(environment, processes)[0]) or None)


def _members(job: Job, processes: int) -> list[Job]:
    """The job once for each process, on a port that is free now."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"LLM_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}", "LLM_PROCESSES": str(processes)}
    gpus, members = hardware(job, processes).devices_per_host, []
    for n in range(processes):
        own = {**shared, "LLM_PROCESS_ID": str(n)}
        if gpus:
            own[ACCELERATORS] = f"gpu:{gpus}"
        if gpus and processes > 1:
            # Not CUDA_VISIBLE_DEVICES: NCCL needs to see a peer's GPU to reach it directly.
            own["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, range(n * gpus, (n + 1) * gpus)))
        members.append(job.with_defaults(own))
    return members


def gpu_shares(environment: Mapping[str, str], processes: int) -> list[list[str]]:
    """Each process's GPUs, as CUDA_VISIBLE_DEVICES names them. Left alone, each would take them all."""
    gpus = _gpus(environment)
    if gpus and processes > 1 and "JAX_LOCAL_DEVICE_IDS" in environment:
        raise UserError("JAX_LOCAL_DEVICE_IDS gives all processes the same GPUs. Use CUDA_VISIBLE_DEVICES.")
    if len(gpus) % processes:
        raise UserError(
            f"{processes} processes cannot have equal shares of {len(gpus)} GPU{'s' * (len(gpus) > 1)}. "
            "Change their number, choose GPUs with CUDA_VISIBLE_DEVICES, or set JAX_PLATFORMS=cpu."
        )
    each = len(gpus) // processes
    return [gpus[n * each : (n + 1) * each] for n in range(processes)]


def _gpus(environment: Mapping[str, str]) -> list[str]:
    if not {"cuda", "gpu"} & set((environment.get("JAX_PLATFORMS") or "gpu").split(",")):
        return []
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]
    listing = ask(["nvidia-smi", "--list-gpus"]).stdout
    return [str(n) for n in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


class _Attempt:
    def __init__(self, members: list[Job], run: str | None) -> None:
        self.failures: list[Failure] = []
        self._run, self._first_step = run, saved_step(run) or 0
        self._group = Group()
        self._alive = {}
        for n, member in enumerate(members):
            # Reading a terminal from another process group would suspend the whole group.
            stdin = subprocess.DEVNULL if n or os.isatty(0) else None
            environment = {**os.environ, **member.variables}
            self._alive[n] = self._group.start(member.command, env=environment, stdin=stdin)
            log.info("Process %d has pid %d.", n, self._alive[n].pid)

    def running(self) -> bool:
        now = time.monotonic()
        for n, process in list(self._alive.items()):
            if (status := process.poll()) is not None:
                del self._alive[n]
            if status:
                self.failures.append(Failure(now, f"Process {n}", status if status > 0 else 128 - status))
        return bool(self._alive)

    def terminate(self) -> None:
        for process in self._alive.values():
            process.terminate()

    def close(self) -> None:
        self._group.close()

    def saved(self) -> bool:
        return (saved_step(self._run) or 0) > self._first_step

    def lacked_a_host(self) -> bool:
        return False
