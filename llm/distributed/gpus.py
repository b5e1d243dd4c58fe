"""The NVIDIA GPUs of this machine, as seen without starting CUDA, and a process's share of them."""

import ctypes
import functools
import hashlib
import itertools
import os
import socket
import subprocess
from pathlib import Path

MEMORY_FRACTION = 0.9  # JAX's own is 0.75. The rest is for NCCL's buffers and the libraries' kernels
_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_DEVICES = Path("/dev")

sharers = 1
"""The processes of this job that see the same GPUs as this one, itself included."""


def set_memory_fraction() -> None:
    """Sets the share of each GPU's memory that JAX takes, which it reads when a device is first used."""
    # JAX refuses to start with both variables.
    if not any(os.environ.get(name) for name in _FRACTION_VARIABLES):
        os.environ[_FRACTION_VARIABLES[0]] = str(MEMORY_FRACTION)


def named() -> int | None:
    """How many GPUs CUDA_VISIBLE_DEVICES names, if it is set. CUDA stops reading at an invalid entry."""
    text = os.environ.get("CUDA_VISIBLE_DEVICES")
    if text is None:
        return None
    entries = [entry.strip() for entry in text.split(",")]
    valid = itertools.takewhile(
        lambda entry: entry.isdecimal() or entry.startswith(("GPU-", "MIG-")), entries
    )
    return len(list(valid))


def visible() -> int:
    """How many GPUs CUDA will show this process."""
    count = named()
    return len(_listed()) if count is None else count


def device_files() -> list[Path]:
    return sorted(_DEVICES.glob("nvidia[0-9]*"))


def are_denied() -> bool:
    """Whether there are GPUs and this process may open none, as in a Slurm job that asked for none."""
    for path in device_files():
        try:
            os.close(os.open(path, os.O_RDONLY))
        except PermissionError:
            continue
        except OSError:
            pass
        return False
    return bool(device_files())


def driver_cuda() -> int | None:
    """The major version of the newest CUDA that the driver runs, or None if its library is not found."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def fingerprint() -> str | None:
    """Equal for processes that see the same GPUs. None if this one wants none, or has been told which.

    CUDA_VISIBLE_DEVICES alone would not do: where Slurm confines each task to its own GPU, each has 0.
    """
    if os.environ.get("JAX_PLATFORMS") == "cpu" or os.environ.get("JAX_LOCAL_DEVICE_IDS") or not visible():
        return None
    seen = _listed() or socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return hashlib.sha256(repr(seen).encode()).hexdigest()[:16]


def share(fingerprints: list[str | None], index: int) -> None:
    """Deals out the GPUs that several processes see. `accelerators.check` refuses unequal shares."""
    global sharers
    own = fingerprints[index]
    sharers = fingerprints.count(own) if own else 1
    if sharers > 1 and visible() >= sharers:
        import jax

        # Not CUDA_VISIBLE_DEVICES: NCCL needs to see a peer's GPU to reach it directly.
        each = visible() // sharers
        first = each * fingerprints[:index].count(own)
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, range(first, first + each))))


@functools.cache
def _listed() -> list[str]:
    """A line for each GPU that this process may open, with its UUID."""
    try:
        done = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [line for line in done.stdout.splitlines() if line.startswith("GPU ")]
