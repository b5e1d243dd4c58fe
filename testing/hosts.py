"""The processes of one job on loopback, with no launcher to end or restart them."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self


class Hosts:
    """`before` has Python for some hosts to run first, and `own` has arguments that only they get."""

    def __init__(
        self,
        arguments: Sequence[Any],
        count: int = 2,
        devices: int = 1,
        before: Mapping[int, str] | None = None,
        own: Mapping[int, Sequence[Any]] | None = None,
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared = {"LLM_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}", "LLM_PROCESSES": str(count)}
        shared |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        self._logs = tempfile.TemporaryDirectory()
        self.processes = []
        for n in range(count):
            program = f"{(before or {}).get(n, '')}\nfrom llm.cli import main\nmain()"
            command = [sys.executable, "-c", program, *map(str, [*arguments, *(own or {}).get(n, ())])]
            environment = os.environ | shared | {"LLM_PROCESS_ID": str(n)}
            with (
                open(f"{self._logs.name}/{n}.out", "w") as out,
                open(f"{self._logs.name}/{n}.err", "w") as err,
            ):
                self.processes.append(subprocess.Popen(command, env=environment, stdout=out, stderr=err))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
        if error[0]:
            print(*(f"Host {n}:\n{self.log(n)[-3000:]}" for n in range(len(self.processes))), file=sys.stderr)
        self._logs.cleanup()

    def log(self, host: int, stream: str = "err") -> str:
        return Path(f"{self._logs.name}/{host}.{stream}").read_text()

    def until(self, condition: Callable[[], Any], seconds: float = 300) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            assert all(process.poll() is None for process in self.processes), "a host has exited"
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def statuses(self, seconds: float = 300) -> list[int]:
        deadline = time.monotonic() + seconds
        return [process.wait(max(0, deadline - time.monotonic())) for process in self.processes]


def losses(run: Path) -> dict[int, float]:
    """By step, also while the log is being written."""
    log = run / "metrics.jsonl"
    lines = map(json.loads, log.read_text().split("\n")[:-1] if log.exists() else ())
    return {line["step"]: line["loss"] for line in lines}


def saving(run: Path) -> bool:
    """Whether a checkpoint is being written or deleted."""
    # Not the trial rename, which has step 0; nor the empty file that a failed save leaves.
    return any(not path.name.isdecimal() and path.is_dir() for path in run.glob("checkpoints/[1-9]*"))
