"""Targets: hardware by name, as `v5p-1024`, two such slices as `v5p-1024x2`, or `h100-64`.

For ahead-of-time compilation, libtpu or JAX's CUDA plugin makes devices for a target that is not there.
"""

import contextlib
import itertools
import math
import os
import pkgutil
import re
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any
from unittest import mock

from jax.experimental import topologies

from llm.distributed.chips import CHIPS, Devices, Gpu, Tpu
from llm.errors import UserError

_CUBE = 4  # larger slices of the chips with two cores are made of cubes with this side
_PARTS_OF_A_CUBE = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)]
_FLAT = [(1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)]
_USABLE = {"tpu": 0.95, "gpu": 0.9}  # the rest is the runtime's, and the collectives' own buffers

_LIBTPU = {
    "TPU_SKIP_MDS_QUERY": "1",  # or it asks a metadata server which TPU this machine has
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_LOG_DIR": "disabled",
    "JAX_FORCE_TPU_INIT": "1",  # Pallas needs it from jax 0.12
}
CUDA_PLUGIN = "jax[cuda13-local]==0.10.2"  # that of 0.12 wants a GPU to compile cuDNN's attention
_CUDNN = (9, 12)


def parse_target(name: str) -> Devices:
    match = re.fullmatch(r"(.+)-([1-9]\d{0,5})(?:x([1-9]\d{0,2}))?", name.lower())
    if not match or match[1] not in CHIPS:
        raise UserError(
            f"'{name}' is not a target. Write CHIP-COUNT, as in v5p-1024 or h100-64, or v5e-256x4 for four "
            f"TPU slices. The chips are {', '.join(CHIPS)}."
        )
    family = match[1]
    count = int(match[2])
    slices = int(match[3] or 1)
    chip = CHIPS[family]
    design = chip.design
    usable_bytes = int(_USABLE[chip.platform] * chip.memory_gib * 2**30)
    if isinstance(design, Gpu):
        if match[3] or (count > design.node and count % design.node):
            whole = -(-count * slices // design.node) * design.node
            raise UserError(
                f"{name}: give the number of all the GPUs, in whole nodes of {design.node}, "
                f"as in {family}-{whole}."
            )
        return Devices.of(match[0], chip, (_nvlink_domain(design, count),), count, usable_bytes)

    shapes = _slice_shapes(design)
    if count not in shapes:
        near = sorted(sorted(shapes, key=lambda size: abs(size - count))[:2])
        raise UserError(
            f"There is no {family} slice of {count}. The nearest are {family}-{near[0]} and "
            f"{family}-{near[1]}; for several slices, write {family}-{near[1]}x2."
        )
    return Devices.of(match[0], chip, shapes[count], math.prod(shapes[count]) * slices, usable_bytes)


def _nvlink_domain(gpu: Gpu, count: int) -> int:
    """The most of `count` GPUs that NVLink joins, if they come in equal parts of whole nodes."""
    sizes = range(gpu.node, (gpu.rack or gpu.node) + 1, gpu.node)
    return max((size for size in sizes if count % size == 0), default=count)


def _slice_shapes(tpu: Tpu) -> dict[int, tuple[int, ...]]:
    """The squarest shape for each number in a name, which on three axes counts cores and not chips."""
    if tpu.axes == 2:
        return {math.prod(shape): shape for shape in _FLAT}
    sides = range(_CUBE, tpu.pod // _CUBE**2 + 1, _CUBE)
    shapes = [s for s in itertools.combinations_with_replacement(sides, 3) if math.prod(s) <= tpu.pod]
    within = (tpu.devices,) if tpu.devices > 1 else ()
    return {2 * math.prod(s): s + within for s in sorted(_PARTS_OF_A_CUBE + shapes, key=sum, reverse=True)}


def absent_devices(target: Devices) -> list[Any]:
    return _tpus(target) if target.platform == "tpu" else _gpus(target)


def _tpus(target: Devices) -> list[Any]:
    if not (find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
        raise _no_compiler(target, "libtpu", "jax[tpu]")
    for name, value in _LIBTPU.items():
        os.environ.setdefault(name, value)
    return topologies.get_topology_desc(platform="tpu", **tpu_topology(target)).devices


def tpu_topology(target: Devices) -> dict[str, Any]:
    """A target in libtpu's terms."""
    tpu = target.chip.design
    assert isinstance(tpu, Tpu)
    shape = target.shape[: tpu.axes]
    cubic = tpu.axes == 3
    # Whole cubes close into a torus; a flat slice does only along a side as long as the pod's.
    wrap = (min(shape) >= 4,) * 3 if cubic else (*(side == 16 for side in shape), False)
    return {
        "topology_name": f"{tpu.compiler_name}:{'x'.join(map(str, shape))}",
        "chip_config_name": "megacore" if cubic and tpu.devices == 1 else "default",
        "chips_per_host_bounds": (2, 2, 1) if target.slice_size > 1 else (1, 1, 1),
        "num_slices": target.slices,
        "wrap": wrap,
    }


def _gpus(target: Devices) -> list[Any]:
    plugins = find_spec("jax_plugins")
    found = pkgutil.iter_modules(plugins.submodule_search_locations) if plugins else ()
    if not any("cuda" in module.name for module in found):
        raise _no_compiler(target, "JAX's CUDA plugin", CUDA_PLUGIN)
    chip = target.chip
    gpu = chip.design
    assert isinstance(gpu, Gpu)
    major, minor = gpu.capability.split(".")
    cores = gpu.multiprocessors
    shared = gpu.shared_kib
    description = f"""
        platform_name: "CUDA"  device_description_str: "{chip.kinds[0]}"
        dnn_version_info {{ major: {_CUDNN[0]} minor: {_CUDNN[1]} }}  runtime_version {{ major: 13 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            device_memory_size: {chip.memory_gib << 30}  memory_bandwidth: {chip.memory_gb * 10**9}
            core_count: {cores}  fpus_per_core: 128  clock_rate_ghz: 1.7  l2_cache_size: {40 << 20}
            shared_memory_per_core: {shared << 10}  shared_memory_per_block_optin: {(shared - 1) << 10}
            shared_memory_per_block: {48 << 10}
            threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
            registers_per_block_limit: 65536  registers_per_core_limit: 65536
            block_dim_limit_x: {2**31 - 1}  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        }}"""
    nodes = f"{target.slices}x1x{target.slice_size}"
    return topologies.get_topology_desc(
        target.name, "cuda", target_config=description, topology=nodes
    ).devices


@contextlib.contextmanager
def assuming_cudnn(capability: str | None) -> Iterator[None]:
    """Before it lowers attention, JAX asks this machine for cuDNN's version and its GPU's generation."""
    if capability is None:
        yield
        return
    with mock.patch.multiple(
        "jax._src.cudnn.fused_attention_stablehlo",
        check_cudnn_version=lambda: 10000 * _CUDNN[0] + 100 * _CUDNN[1],
        check_compute_capability=lambda least: float(capability) >= float(least),
    ):
        yield


def _no_compiler(target: Devices, what: str, package: str) -> UserError:
    return UserError(
        f"Compiling for {target.name} needs {what}, which is not installed. On any x86 Linux machine, run: "
        f"pip install '{package}'. Or leave out --compile, for the estimate alone."
    )
