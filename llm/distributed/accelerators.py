"""The accelerator check: a job that was given GPUs or TPUs uses all of them, or stops.

Left alone, JAX logs a backend that fails and goes on with the CPU.
"""

import collections
import importlib.util
import logging
import os
import pkgutil
import re
from typing import Any, NamedTuple

import jax
from jax._src import hardware_utils, xla_bridge

from llm.distributed import gpus, hosts
from llm.distributed.hosts import ACCELERATORS
from llm.errors import Fault, UserError, install_hint

log = logging.getLogger(__name__)

_MIN_DRIVER = {12: 525, 13: 580}  # by CUDA's major version

_plugin_errors: list[str] = []
_waived = False


class Allocated(NamedTuple):
    """The accelerators that the scheduler, or the machine, has given this process."""

    platform: str
    devices: int | None
    """How many, where that is known."""
    evidence: str
    """What shows it, for messages."""


def waive() -> None:
    """Keeps this process on the CPU, whatever it was given."""
    global _waived
    _waived = True
    jax.config.update("jax_platforms", "cpu")


def check(on_all_hosts: bool = False) -> None:
    """Starts JAX's backends. Raises `UserError` where no restart can help, and else `Fault`."""
    check_not_alone_on_a_pod()
    if _platforms()[:1] == ["cpu"]:
        if _declared() and not _waived:
            log.warning("JAX_PLATFORMS=cpu leaves this job's accelerators unused.")
        _check_equal(True, on_all_hosts)
        return
    given = _declared() or _inferred()
    try:
        devices = jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if it has skipped every platform
        if given is None:
            raise UserError(f"JAX cannot start: {error}") from None
        raise _unusable(given, str(error)) from None
    if given and devices[0].platform != given.platform:
        raise _unusable(given, "")
    if gpus.sharers > 1 and gpus.visible() % gpus.sharers:
        raise UserError(
            f"{gpus.sharers} processes cannot have equal shares of this host's {gpus.visible()} GPUs. Start "
            "one process on each host, or a number that divides its GPUs."
        )
    has_all = bool(given and given.devices and len(devices) >= given.devices)
    _check_equal(has_all, on_all_hosts)
    if given and given.devices and not has_all:
        raise _too_few(given, len(devices))


def check_not_alone_on_a_pod() -> None:
    if hosts.left_a_pod and not _waived:
        raise UserError(
            "This command runs on one host, and a TPU pod starts only on all of its hosts at once. Run it "
            "without a launcher on a TPU of one host, or set JAX_PLATFORMS=cpu."
        )


def _platforms() -> list[str]:
    return [name for name in (jax.config.values["jax_platforms"] or "").split(",") if name]


def _declared() -> Allocated | None:
    """What a launcher, or the user, says in LLM_ACCELERATORS."""
    text = os.environ.get(ACCELERATORS)
    if not text:
        return None
    if not re.fullmatch(r"gpu(:[1-9]\d*)?|tpu", text):
        raise UserError(f"{ACCELERATORS}={text} is not valid. Give gpu, tpu, or gpu:N for this process's N.")
    platform, _, count = text.partition(":")
    return Allocated(platform, int(count) if count else _own_gpus(), f"{ACCELERATORS}={text}")


def _inferred() -> Allocated | None:
    """What JAX's settings, Slurm's variables or the machine itself suggest."""

    def gpu(variable: str) -> Allocated:
        return Allocated("gpu", _own_gpus(), f"{variable}={os.environ.get(variable, _platforms())}")

    first = next(iter(_platforms()), None)
    if first in ("gpu", "cuda", "rocm"):
        return gpu("JAX_PLATFORMS")
    if first == "tpu" or (not first and hardware_utils.num_available_tpu_chips_and_device_id()[0]):
        return Allocated("tpu", None, "a TPU machine")
    if first:
        return None
    if os.environ.get("SLURM_GPUS_ON_NODE", "") not in ("", "0"):  # a count
        return gpu("SLURM_GPUS_ON_NODE")
    for variable in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):  # lists of indices
        if os.environ.get(variable):
            return gpu(variable)
    named = gpus.named()
    if named is not None:
        return gpu("CUDA_VISIBLE_DEVICES") if named else None
    files = gpus.device_files()
    return Allocated("gpu", _own_gpus(), f"there is a {files[0]}") if files else None


def _own_gpus() -> int | None:
    """How many GPUs this process has been told to take."""
    chosen = jax.config.values["jax_cuda_visible_devices"]
    return gpus.named() if chosen == "all" else len(chosen.split(","))


def _check_equal(has_all: bool, on_all_hosts: bool) -> None:
    """Every host must have as many devices. `has_all`: this one is known to have all that it was given."""
    if hosts.count() == 1:
        return
    counts = collections.Counter(device.process_index for device in jax.devices())
    if len(set(counts.values())) == 1:
        return
    fewest = min(counts, key=lambda host: counts[host])
    most = max(counts, key=lambda host: counts[host])
    problem = f"Host {fewest} has {counts[fewest]} device(s), and host {most} has {counts[most]}."
    if on_all_hosts and all(hosts.gather(has_all)):
        raise UserError(f"{problem} Give every host the same number.")
    raise Fault(f"{problem} If they were given the same number, host {fewest} has lost a device.")


def _too_few(given: Allocated, found: int) -> Exception:
    problem = f"This process was given {given.devices} GPUs ({given.evidence}), and JAX finds {found}."
    own = _own_gpus()
    if own is not None and own < (given.devices or 0):
        return UserError(f"{problem} CUDA_VISIBLE_DEVICES or JAX_LOCAL_DEVICE_IDS hides the rest.")
    if given.evidence.startswith("CUDA_VISIBLE_DEVICES") and len(gpus.device_files()) == found:
        return UserError(f"{problem} This machine has no more: correct CUDA_VISIBLE_DEVICES.")
    return Fault(f"{problem} Check the node with nvidia-smi, or run the job on another.")


def _unusable(given: Allocated, error: str) -> Exception:
    name = "cuda" if given.platform == "gpu" else "tpu"
    reasons = [*_plugin_errors, xla_bridge._backend_errors.get(name), error]
    reason = next(filter(None, reasons), "")
    reason = re.sub(r" \((set|you may) .*", "", reason)  # JAX's advice, which is to fall back to the CPU
    reason = " ".join(reason.split())
    problem = f"This process was given {given.platform.upper()}s ({given.evidence}), and JAX cannot use them."
    if reason:
        problem += f" JAX says: {reason.rstrip('.?')}."
    fix = _gpu_fix(reason) if given.platform == "gpu" else _tpu_fix()
    if fix:
        return UserError(f"{problem}\n{fix}\nTo run on the CPU, set JAX_PLATFORMS=cpu.")
    return Fault(f"{problem} Check the node and what else runs on it, or run the job on another.")


def _gpu_fix(reason: str) -> str | None:
    """What the user must change, or None if the node itself may have failed."""
    needed = _plugin_cuda()
    if needed is None:
        return f"JAX's CUDA plugin is not installed. Run: {install_hint('cuda')}"
    driver = gpus.driver_cuda()
    if driver is None:
        return (
            "The driver's libcuda.so.1 is not found. Install the driver, give the container the GPUs, or add "
            "the library's folder to LD_LIBRARY_PATH; on GKE it is /usr/local/nvidia/lib64."
        )
    if driver < needed:
        least = f"version {_MIN_DRIVER[needed]} or later" if needed in _MIN_DRIVER else "a later one"
        return f"The driver runs CUDA {driver}, and JAX's plugin needs CUDA {needed}: install {least}."
    if gpus.named() == 0:
        return "CUDA_VISIBLE_DEVICES hides every GPU."
    if gpus.are_denied() or not gpus.device_files():
        return "It may open no GPU. Ask the scheduler for some, as with Slurm's --gpus-per-node."
    if re.search(r"Outdated|Is it installed|Please upgrade", reason):
        return f"Take other CUDA libraries off LD_LIBRARY_PATH, or run: {install_hint('cuda')}"
    return None


def _tpu_fix() -> str | None:
    if not (os.environ.get("TPU_LIBRARY_PATH") or importlib.util.find_spec("libtpu")):
        return f"libtpu is not installed. Run: {install_hint('tpu')}"
    if not hardware_utils.num_available_tpu_chips_and_device_id()[0]:
        return "This machine has no TPU chips."
    return None


def _plugin_cuda() -> int | None:
    """The major version of CUDA for which JAX's plugin is installed."""
    package: Any = xla_bridge.jax_plugins
    names = [module.name for module in pkgutil.iter_modules(package.__path__)] if package else []
    found = (re.fullmatch(r"xla_cuda(\d+)", name) for name in names)
    return min((int(match[1]) for match in found if match), default=None)


def _note_plugin_error(record: logging.LogRecord) -> bool:
    if record.exc_info:
        _plugin_errors.append(str(record.exc_info[1]))
    return True


# A plugin's failure is only logged, and only once, at whatever first uses a device.
logging.getLogger(xla_bridge.__name__).addFilter(_note_plugin_error)
