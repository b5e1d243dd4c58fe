"""The rendezvous of a job's processes: `jax.distributed.initialize`, from the environment's variables."""

import contextlib
import ctypes
import functools
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

from llm.errors import Fault, UserError

COORDINATOR = "LLM_COORDINATOR"
PROCESSES = "LLM_PROCESSES"
PROCESS_ID = "LLM_PROCESS_ID"
JOIN_SECONDS = "LLM_JOIN_SECONDS"
HEARTBEAT_SECONDS = "LLM_HEARTBEAT_SECONDS"

_DEFAULT_JOIN = 1800  # one host may still be pulling its image
# JAX beats twice in this time, so a pause of half of it can end a job. Over a network, it is JAX's default.
_DEFAULT_HEARTBEAT = 100
_HEARTBEAT_ON_LOOPBACK = 20
_GRPC_PROXIES = ("grpc_proxy", "https_proxy", "http_proxy")

_abort_is_delayed = False


class Member(NamedTuple):
    coordinator: str
    processes: int
    rank: int

    @property
    def host(self) -> str:
        return self.coordinator.rpartition(":")[0].strip("[]")


def member(with_coordinator: bool = True) -> Member:
    """This process's job and rank. On TPUs, `auto` waits to find the coordinator, if that is wanted."""
    address = os.environ[COORDINATOR]
    if address == "auto":
        return _detected(with_coordinator)
    processes = os.environ.get(PROCESSES, "")
    rank = os.environ.get(PROCESS_ID, "")
    port = address.partition(":")[2].rpartition(":")[2]
    if not all(map(str.isdecimal, (port, processes, rank))) or int(rank) >= int(processes):
        raise UserError(
            f"{COORDINATOR}={address} {PROCESSES}={processes} {PROCESS_ID}={rank} "
            "describes no process. They are HOST:PORT, the number of processes, and this one's number from 0."
        )
    return Member(address, int(processes), int(rank))


def _detected(with_coordinator: bool) -> Member:
    """JAX's detection, without its choice of devices, which is one GPU for each process."""
    from jax._src.clusters import ClusterEnv

    given = os.environ.get("JAX_COORDINATOR_ADDRESS") if with_coordinator else ""
    seconds = _seconds(JOIN_SECONDS, _DEFAULT_JOIN)
    problem = "JAX detects no Slurm step, Open MPI, Cloud TPU or Kubernetes job here"
    try:
        address, processes, rank, _ = ClusterEnv.auto_detect_unset_distributed_params(
            given, None, None, None, None, seconds
        )
        if address is not None and processes is not None and rank is not None:
            return Member(address, processes, rank)
    except ValueError as error:
        problem = str(error).rstrip(".")
    except RuntimeError as error:
        raise Fault(f"JAX could not detect the cluster: {error}") from None
    raise UserError(
        f"{COORDINATOR}=auto describes no job: {problem}. Set {COORDINATOR}=HOST:PORT, {PROCESSES} and "
        f"{PROCESS_ID}."
    )


def join(interrupted: Callable[[], bool]) -> None:
    """Waits for all the job's processes.

    JAX's wait cannot be cancelled, and ends in an abort. So another thread waits, and this one may exit.
    """
    seconds = _seconds(JOIN_SECONDS, _DEFAULT_JOIN)
    if os.environ[COORDINATOR] != "auto" and member().processes == 1:
        return
    if _is_loopback(os.environ[COORDINATOR]) and hasattr(os, "SCHED_BATCH"):
        # Gloo's threads spin. With few cores, one that wakes must not preempt the one that it waits for.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from `deferred_signals`
    jax.config.update("jax_check_proxy_envs", False)  # it warns of what `_bypass_proxy` prevents
    delay_abort()
    deadline = time.monotonic() + seconds
    attempt = _Attempt(seconds)
    attempt.start()
    while attempt.is_alive():
        if interrupted():
            _exit("Stopped by a signal while waiting for the other hosts.", os.EX_TEMPFAIL)
        if time.monotonic() > deadline:
            _exit(
                f"Stopped after {seconds} s, as {attempt.obstacle}. Nothing was changed. Start the job "
                f"again, or raise {JOIN_SECONDS}.",
                os.EX_TEMPFAIL,
            )
        if abort_is_pending():
            _exit("Error: This process could not join its job. JAX gives the cause above.", os.EX_UNAVAILABLE)
        attempt.join(0.1)
    if attempt.error:
        raise attempt.error


class _Attempt(threading.Thread):
    """Connects to the coordinator. `obstacle` says what it is waiting for."""

    def __init__(self, seconds: int) -> None:
        super().__init__(name="joining", daemon=True)
        self._seconds = seconds
        self.obstacle = "the coordinator was not found"
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            own = member()
            if own.processes > 1:
                self._connect(own)
        except Exception as error:
            self.error = error

    def _connect(self, own: Member) -> None:
        import jax

        loopback = _is_loopback(own.coordinator)
        heartbeat = _seconds(HEARTBEAT_SECONDS, _HEARTBEAT_ON_LOOPBACK if loopback else _DEFAULT_HEARTBEAT)
        _bypass_proxy(own.host)
        self.obstacle = f"the coordinator's name, {own.host}, does not resolve"
        while not _resolves(own.host):  # Kubernetes publishes a pod's name once the pod runs
            time.sleep(1)
        self.obstacle = f"not all {own.processes} hosts have come to {own.coordinator}"
        limit = self._seconds + 60  # JAX's own limits are to run out after ours
        with _registration_limit(limit):
            jax.distributed.initialize(
                coordinator_address=own.coordinator,
                num_processes=own.processes,
                process_id=own.rank,
                cluster_detection_method="deactivate",
                coordinator_bind_address=own.coordinator if loopback else None,
                initialization_timeout=limit,
                heartbeat_timeout_seconds=heartbeat,
            )


@contextlib.contextmanager
def _registration_limit(seconds: int) -> Iterator[None]:
    """The coordinator has a limit of its own, of an hour, which `initialize` does not pass on."""
    from jax._src.lib import _jax

    make = _jax.get_distributed_runtime_service
    _jax.get_distributed_runtime_service = functools.partial(make, cluster_register_timeout=seconds)
    try:
        yield
    finally:
        _jax.get_distributed_runtime_service = make


def _bypass_proxy(host: str) -> None:
    """Only gRPC reads `no_grpc_proxy`, which it takes in place of `no_proxy`."""
    if any(os.environ.get(name) for name in _GRPC_PROXIES):
        others = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112
        os.environ["no_grpc_proxy"] = f"{others},{host}" if others else host  # noqa: SIM112


def _resolves(host: str) -> bool:
    try:
        socket.getaddrinfo(host, None)
    except socket.gaierror:
        return False
    return True


def _is_loopback(address: str) -> bool:
    return address.startswith(("127.", "localhost:", "[::1]:"))


def _seconds(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not (text.isdecimal() and 0 < int(text) < 1 << 30):
        raise UserError(f"{variable}={text} is not valid. Give whole seconds, such as {default}.")
    return int(text)


def _exit(message: str, status: int) -> NoReturn:
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)
    os._exit(status)


def delay_abort() -> None:
    """Delays abort(3), so that the watchdog can exit in its place, with a status and a message.

    JAX aborts the survivors of a dead host, and its callback for that case cannot be given from Python:
    jaxlib 0.10 to 0.12 fail to convert the argument. A Python handler would not run either, as abort ends the
    process once the C handler returns. So the handler is libc's `sleep`, which takes the signal's number, 6,
    for its seconds. It needs neither the heap nor the GIL, and if nothing exits in that time the abort goes
    ahead. A handler of the program's own is left in place.
    """
    global _abort_is_delayed
    libc = ctypes.CDLL(None)
    if sys.platform == "linux" and hasattr(libc, "sysv_signal") and not _has_handler():
        libc.sysv_signal(signal.SIGABRT, libc.sleep)  # System V resets a handler when it is entered
        _abort_is_delayed = True


def abort_is_pending() -> bool:
    """Whether a thread is in a delayed abort."""
    return _abort_is_delayed and not _has_handler()


def _has_handler() -> bool:
    action = (ctypes.c_void_p * 32)()  # room for struct sigaction, which begins with the handler
    ctypes.CDLL(None).sigaction(signal.SIGABRT, None, action)
    return action[0] is not None
