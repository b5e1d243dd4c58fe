"""The TPU VM launcher: a process on each worker of a slice, through `gcloud compute tpus tpu-vm ssh`."""

import contextlib
import json
import logging
import posixpath
import re
import shlex
import subprocess
import sys
import threading
import time
import uuid
from typing import Any

from llm.distributed.chips import TPUS
from llm.errors import Fault, UserError
from llm.launchers.job import (
    CARRIER_PREFIX,
    Hardware,
    JobSpec,
    SchedulerOptions,
    as_flags,
    carrier_environment,
    is_node_local,
    query,
    render_template,
    require_program,
)
from llm.launchers.supervisor import SAVED_LINE, Failure, ProcessGroup, supervise

log = logging.getLogger(__name__)


RECONNECT_SECONDS = 30
_KILL_SECONDS = 120
_GCLOUD = ("gcloud", "compute", "tpus", "tpu-vm")
_GCLOUD_WIDE_OPTIONS = ("zone", "project", "account", "configuration", "impersonate-service-account")
_GONE_STATES = ("PREEMPTED", "TERMINATED", "STOPPED", "DELETING")


class TpuVm:
    """A TPU that exists, as gcloud reaches it."""

    def __init__(self, name: str, options: SchedulerOptions) -> None:
        if not re.fullmatch(r"(\w[\w.-]*@)?\w[\w-]*", name):
            raise UserError(f"--tpu takes a TPU's NAME or USER@NAME, not {name!r}.")
        reserved = options.keys() & {"command", "worker", "output-directory"}
        if reserved:
            raise UserError(
                f"--option {min(reserved)} cannot be set: the launcher follows all the workers itself."
            )
        self.name = name.rpartition("@")[2]
        self.workers = 0
        """The most that have answered in one attempt."""
        self._login = name
        self._options = options

    def ssh(self, commands: str, *more_flags: str) -> list[str]:
        """The command line that runs shell `commands` on all the workers."""
        flags = [*as_flags(self._options), *more_flags, "--worker=all", f"--command={commands}"]
        return [*_GCLOUD, "ssh", self._login, *flags]

    def hardware(self) -> Hardware:
        """One host with unknown devices, if gcloud does not say."""
        node = self._describe()
        workers = len(node.get("networkEndpoints", ())) or 1
        kind, _, size = node.get("acceleratorType", "").rpartition("-")
        kind = next((name for name, tpu in TPUS.items() if tpu.gcloud_name == kind), kind)
        design = TPUS.get(kind)
        if design is None or not size.isdecimal():
            return Hardware(workers, None)
        # The name counts TensorCores, of which the chips with three axes have two.
        chips = int(size) // (2 if design.axes == 3 else 1)
        return Hardware(workers, chips * design.devices // workers, chip=kind)

    def is_gone(self) -> bool:
        return self._describe().get("state") in _GONE_STATES

    def _describe(self) -> dict[str, Any]:
        options = {name: value for name, value in self._options.items() if name in _GCLOUD_WIDE_OPTIONS}
        answer = query([*_GCLOUD, "describe", self.name, *as_flags(options), "--format=json"])
        if answer.returncode and "NOT_FOUND" in answer.stderr:
            return {"state": "DELETING"}
        try:
            return dict(json.loads(answer.stdout))
        except (ValueError, TypeError):
            return {}


def run(job: JobSpec, tpu: TpuVm) -> int:
    """Returns the job's exit status."""
    require_program("gcloud")
    return supervise(lambda: _TpuAttempt(job.concealed(), tpu), job.restarts)


def script(job: JobSpec, tpu: TpuVm) -> str:
    """What `run` starts, as a shell script."""
    carriers = [f"{CARRIER_PREFIX}{name}=${{{name}?}}" for name in job.secrets]
    return " ".join([*carriers, shlex.join(_start_command(job, tpu, _new_attempt_name()))]) + "\n"


def check_out_is_shared(out: str | None, workers: int) -> None:
    if out is None or "://" in out or workers == 1:
        return
    if not posixpath.isabs(out) or is_node_local(out):
        raise UserError(
            f"--out {out} is on each worker's own disk, and this TPU has {workers} workers. Give "
            "gs://BUCKET/FOLDER, or the full path of a folder on a mount that they share."
        )


def _new_attempt_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def _start_command(job: JobSpec, tpu: TpuVm, attempt: str) -> list[str]:
    carriers = " ".join(CARRIER_PREFIX + name for name in job.secrets)
    commands = render_template("tpu-vm.sh", attempt=attempt, command=job.for_bash(), carriers=carriers)
    if carriers:
        return tpu.ssh(commands, f"--ssh-flag=-oSendEnv={CARRIER_PREFIX}*")
    return tpu.ssh(commands)


class _TpuAttempt:
    """Implements `Attempt`. gcloud returns only the lowest failed worker's status, so each prints its own."""

    def __init__(self, job: JobSpec, tpu: TpuVm) -> None:
        self.failures: list[Failure] = []
        self._job = job
        self._tpu = tpu
        self._name = _new_attempt_name()
        self._group = ProcessGroup()
        self._connected: set[str] = set()
        self._saved = False
        self._stopping = False
        self._reconnect_at: float | None = None
        log.info("Each worker keeps its output and pid in ~/.llm-launch/%s.", self._name)
        self._connect()

    def _connect(self) -> None:
        """Starts the command on each worker, or follows it where it has started."""
        self._gcloud = self._group.start(
            _start_command(self._job, self._tpu, self._name),
            env=carrier_environment(self._job.secrets),
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        self._reader = threading.Thread(target=self._follow_stderr, daemon=True)
        self._reader.start()
        self._reconnect_at = None

    def _follow_stderr(self) -> None:
        assert self._gcloud.stderr
        with self._gcloud.stderr as lines:
            for raw in lines:
                line = raw.decode(errors="replace")
                self._saved |= bool(re.search(SAVED_LINE, line))
                if match := re.search(r"llm launch: (\S+) (?:is connected|exited with (\d+))$", line):
                    line = line[: match.start()]
                    self._connected.add(match[1])
                    self._tpu.workers = max(self._tpu.workers, len(self._connected))
                    if status := int(match[2] or 0):
                        self.failures.append(Failure(time.monotonic(), f"Worker {match[1]}", status))
                with contextlib.suppress(OSError):  # the terminal may be gone
                    print(line, end="", file=sys.stderr, flush=True)

    def running(self) -> bool:
        status = self._gcloud.poll()
        if status is None:
            return True
        self._reader.join(10)
        if not status or self.failures:
            return False
        if not self._tpu.workers:
            raise UserError("gcloud could not reach the workers, and says why above.")
        # gcloud gives up after ten lost connections, however far apart. The job may be healthy.
        if self._reconnect_at is None:
            if self._tpu.is_gone():
                raise Fault(f"{self._tpu.name} is gone. Create it again, and run the same command to go on.")
            log.warning("The connection to the workers is lost. Trying again in %d s.", RECONNECT_SECONDS)
            self._reconnect_at = time.monotonic() + RECONNECT_SECONDS
        elif time.monotonic() >= self._reconnect_at:
            self._connect()
            if self._stopping:
                self.terminate()
        return True

    def _send_signal(self, signal: str, output: int) -> subprocess.Popen[bytes]:
        commands = render_template("tpu-vm-signal.sh", attempt=self._name, signal=signal, saved=SAVED_LINE)
        return self._group.start(self._tpu.ssh(commands), stdin=subprocess.DEVNULL, stdout=output)

    def terminate(self) -> None:
        self._stopping = True
        self._send_signal("TERM", subprocess.DEVNULL)

    def close(self) -> None:
        # Ending gcloud would not end the commands. If it ended by itself, a cut-off worker may still run one.
        status = self._gcloud.poll()
        if status is None or (status and self._tpu.workers):
            with contextlib.suppress(subprocess.TimeoutExpired):
                output, _ = self._send_signal("KILL", subprocess.PIPE).communicate(timeout=_KILL_SECONDS)
                self._saved |= bool(re.search(SAVED_LINE, output.decode(errors="replace"), re.MULTILINE))
        self._group.close()

    def saved_checkpoint(self) -> bool:
        return self._saved

    def lacked_a_host(self) -> bool:
        # By number, since a worker that is replaced may have another name.
        return len(self._connected) < self._tpu.workers
