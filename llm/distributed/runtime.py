"""JAX's runtime in a job: the devices, their memory, the compile cache, and stopping on all hosts at once.

The user's own settings of JAX win.
"""

import logging
import uuid
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from llm import storage
from llm.distributed import accelerators, hosts
from llm.distributed.gpus import set_memory_fraction
from llm.errors import UserError

log = logging.getLogger(__name__)


_COMPILE_TOGETHER = ("gpu",)  # platforms whose hosts share out XLA's autotuning, and wait for each other's
_cache_is_shared = False


def stay_on_cpu() -> None:
    """For a command that computes little, and may run beside a job that holds the accelerators."""
    accelerators.waive()


def configure(on_all_hosts: bool = False) -> None:
    """Sets JAX up, and raises unless it has all the accelerators that the job was given.

    Call it before the first use of a device. Only with `on_all_hosts` does it wait for the other hosts.
    """
    set_memory_fraction()
    if hosts.count() == 1:  # one CPU device then computes on the calling thread, which can keep its memory
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        # Not in the run folder: the cache holds machine code, and run folders are passed around.
        jax.config.update("jax_compilation_cache_dir", str(storage.cache_folder("jax")))
    accelerators.check(on_all_hosts)
    if hosts.count() > 1 and jax.default_backend() in _COMPILE_TOGETHER:
        _keep_cache_only_if_shared(on_all_hosts)


def _keep_cache_only_if_shared(on_all_hosts: bool) -> None:
    """Only process 0 writes the cache. If it alone had a cache hit, the rest would wait for it forever."""
    global _cache_is_shared
    enabled = jax.config.values["jax_enable_compilation_cache"]
    folder = jax.config.values["jax_compilation_cache_dir"] if enabled else ""
    if on_all_hosts:
        _cache_is_shared = _all_see(folder)
        if folder and not _cache_is_shared:
            log.info(
                "The compile cache is off, as the hosts do not share %s. To start faster, set "
                "JAX_COMPILATION_CACHE_DIR to a folder that they all see.",
                folder,
            )
    if not _cache_is_shared:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()  # JAX reads that setting only once


def _all_see(folder: str) -> bool:
    """Whether a file that process 0 writes to its cache appears in that of every host."""
    name = hosts.broadcast(_leave_marker(folder) if hosts.is_process_0() else None)
    if name is None:
        return False
    try:
        seen = bool(folder) and hosts.once_visible((storage.resolve(folder) / name).exists, "")
    except (UserError, OSError):
        seen = False
    everywhere = all(hosts.gather(seen))
    if hosts.is_process_0():
        storage.remove([storage.resolve(folder) / name])
    return everywhere


def _leave_marker(folder: str) -> str | None:
    """Writes an empty file. Returns its name, or None if there is no cache to write to."""
    if not folder:
        return None
    name = f"shared-{uuid.uuid4().hex}"
    try:
        path = storage.resolve(folder)
        if not storage.is_remote(path):
            path.mkdir(parents=True, exist_ok=True)
        storage.write(path / name, b"")
    except (UserError, OSError):
        return None
    return name


class AnyHost:
    """A logical-or all-reduce of a condition, such as a signal that reaches one host but must stop all.

    Each call returns the result of the call before, so it waits for no device.
    """

    def __init__(self, condition: Callable[[], bool], mesh: Mesh) -> None:
        self._condition = condition
        self._size = mesh.size
        self._sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._any = jax.jit(jnp.any, out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._pending: jax.Array | None = None

    def __call__(self) -> bool:
        previous = self._vote() if self._pending is None else self._pending
        self._pending = self._vote()
        return bool(previous)

    def _vote(self) -> jax.Array:
        vote = np.array([self._condition()])
        return self._any(jax.make_array_from_callback((self._size,), self._sharding, lambda _: vote))
