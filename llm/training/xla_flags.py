"""XLA flags for the training step: the defaults for each platform, and those that a recipe may set.

`execution.xla_options` wins over the defaults here, and `XLA_FLAGS` and `LIBTPU_INIT_ARGS` win over both.
All go to the compiler with the step, and none into those variables, where an unknown flag ends the process.
"""

import functools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from llm.config.model import Execution
from llm.config.training import TrainConfig
from llm.distributed.chips import tpu_of
from llm.distributed.mesh import slice_count
from llm.errors import UserError, did_you_mean

log = logging.getLogger(__name__)


XlaValue = bool | int | str
XlaOptions = dict[str, XlaValue]

PLATFORMS: dict[str, XlaOptions] = {
    "cpu": {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_cpu_copy_insertion_use_region_analysis": True,  # or the optimizer's state is copied in each step
        "xla_disable_hlo_passes": "cse_barrier_expander",  # which would keep what was meant to be recomputed
    },
    # cuBLASLt then takes every matmul, and adds its bias and activation to it.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
}
# NVIDIA's advice for JAX: overlap collectives with matmuls, and start a scanned layer's an iteration early.
SEVERAL_GPUS: XlaOptions = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_pipelined_all_gather": True,
    "xla_gpu_enable_pipelined_reduce_scatter": True,
    "xla_gpu_enable_pipelined_all_reduce": True,
    # XLA's 30 MB would split a layer into many collectives, each with the network's latency.
    "xla_gpu_all_gather_combine_threshold_bytes": 256 << 20,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 128 << 20,
    "xla_gpu_all_reduce_combine_threshold_bytes": 256 << 20,
    "xla_gpu_enable_command_buffer": "",  # no CUDA graphs, as in NVIDIA's and MaxText's runs on several GPUs
}
# Two layers in an iteration of the scan, so that weights which were gathered early need not be copied.
SCANNED_ON_GPUS: XlaOptions = {"xla_gpu_enable_while_loop_double_buffering": True}
# XLA would merge the matmuls that make queries, keys and values, and then not see that they have 8 bits.
FP8: XlaOptions = {"xla_gpu_dot_merger_threshold_mb": 0}
_ASYNC_GATHERS: XlaOptions = {
    "xla_enable_async_all_gather": True,
    "xla_tpu_overlap_compute_collective_tc": True,
}
_FUSED_GATHERS: XlaOptions = _ASYNC_GATHERS | {
    "xla_tpu_enable_async_collective_fusion": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
    "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
}
# Collectives overlap with matmuls, in the way that a chip's `overlap` names.
_SEVERAL_TPUS: dict[str, XlaOptions] = {
    "async_permute": {"xla_enable_async_all_gather": True, "xla_enable_async_collective_permute": True},
    "async_gather": _ASYNC_GATHERS,
    "fused_gather": _FUSED_GATHERS,
}
# The next layer's weights are gathered an iteration early.
_SCANNED_ON_TPUS: XlaOptions = {
    "xla_tpu_enable_ici_ag_pipelining": True,
    "xla_should_allow_loop_variant_parameter_in_chain": "ENABLED",
    "xla_should_add_loop_invariant_op_in_chain": "ENABLED",
}
# Gradients cross the data centre's network while the backward pass goes on.
_SEVERAL_SLICES: XlaOptions = {
    "xla_tpu_enable_data_parallel_all_reduce_opt": True,
    "xla_tpu_data_parallel_opt_different_sized_ops": True,
}


def step_options(mesh: Mesh, execution: Execution, train: TrainConfig | None = None) -> XlaOptions:
    """The options for the training step, as far as the mesh's compiler takes them. Nothing may be `auto`."""
    options = wanted(mesh, execution)
    if train and train.batch_size > train.microbatch and not train.batch_grows:
        # XLA would double a static loop over microbatches too, and hold the activations of two.
        own = parse_options(execution.xla_options, mesh.devices.flat[0].platform)
        options = {name: x for name, x in options.items() if name not in SCANNED_ON_GPUS} | own
    return accepted(mesh, {name: x for name, x in options.items() if not set_by_user(name)})


def wanted(mesh: Mesh, execution: Execution) -> XlaOptions:
    """The defaults, and the recipe's over them."""
    devices = list(mesh.devices.flat)
    slices = slice_count(devices)
    options = defaults(devices[0].platform, devices[0].device_kind, mesh.size, slices, execution)
    return options | parse_options(execution.xla_options, devices[0].platform)


def defaults(platform: str, device_kind: str, devices: int, slices: int, execution: Execution) -> XlaOptions:
    options = dict(PLATFORMS.get(platform, {}))
    scanned = execution.layers == "scan"
    if platform == "gpu":
        if execution.fp8:
            options |= FP8
        if devices > 1:
            options |= SEVERAL_GPUS
        if devices > 1 and scanned:
            options |= SCANNED_ON_GPUS
    if platform == "tpu":
        tpu = tpu_of(device_kind)
        if tpu and tpu.vmem_limit_kib:
            options["xla_tpu_scoped_vmem_limit_kib"] = tpu.vmem_limit_kib
        if tpu and tpu.overlap and devices > 1:
            options |= _SEVERAL_TPUS[tpu.overlap]
        if devices > 1 and scanned:
            options |= _SCANNED_ON_TPUS
        if slices > 1:
            options |= _SEVERAL_SLICES
    return options


_SWITCH = "true|false"
_NUMBER = "[0-9]{1,12}"
_STATE = "ENABLED|DISABLED|AUTO"
_COMMAND = "FUSION|CUBLAS|CUBLASLT|CUDNN|CUSTOM_CALL|COLLECTIVES|CONDITIONAL|WHILE"

# What a recipe may set: by platform, each option with a pattern for its values. Recipes and run folders are
# passed around, and other options make XLA read, write or run files. So the list is closed, and no value on
# it is free text.
ALLOWED = {
    "cpu": {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_(MEMORY|CONCURRENCY)_OPTIMIZED",
        "xla_cpu_copy_insertion_use_region_analysis": _SWITCH,
        "xla_cpu_prefer_vector_width": "128|256|512",
    },
    "gpu": {
        "xla_gpu_enable_triton_gemm": _SWITCH,
        "xla_gpu_enable_cublaslt": _SWITCH,
        "xla_gpu_dot_merger_threshold_mb": _NUMBER,
        "xla_gpu_enable_command_buffer": f"(({_COMMAND})(,({_COMMAND}))*)?",
        "xla_gpu_enable_latency_hiding_scheduler": _SWITCH,
        "xla_gpu_memory_limit_slop_factor": _NUMBER,
        "xla_gpu_enable_while_loop_double_buffering": _SWITCH,
        "xla_gpu_enable_pipelined_all_gather": _SWITCH,
        "xla_gpu_enable_pipelined_reduce_scatter": _SWITCH,
        "xla_gpu_enable_pipelined_all_reduce": _SWITCH,
        "xla_gpu_all_gather_combine_threshold_bytes": _NUMBER,
        "xla_gpu_reduce_scatter_combine_threshold_bytes": _NUMBER,
        "xla_gpu_all_reduce_combine_threshold_bytes": _NUMBER,
        "xla_gpu_enable_all_gather_combine_by_dim": _SWITCH,
        "xla_gpu_enable_reduce_scatter_combine_by_dim": _SWITCH,
    },
    "tpu": {
        "xla_tpu_scoped_vmem_limit_kib": _NUMBER,
        "xla_enable_async_all_gather": _SWITCH,
        "xla_enable_async_collective_permute": _SWITCH,
        "xla_tpu_enable_async_collective_fusion": _SWITCH,
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather": _SWITCH,
        "xla_tpu_enable_async_collective_fusion_multiple_steps": _SWITCH,
        "xla_tpu_overlap_compute_collective_tc": _SWITCH,
        "xla_tpu_enable_ici_ag_pipelining": _SWITCH,
        "xla_should_allow_loop_variant_parameter_in_chain": _STATE,
        "xla_should_add_loop_invariant_op_in_chain": _STATE,
        "xla_tpu_enable_data_parallel_all_reduce_opt": _SWITCH,
        "xla_tpu_data_parallel_opt_different_sized_ops": _SWITCH,
    },
}


def parse_options(texts: Sequence[str], platform: str) -> XlaOptions:
    """Parses `execution.xla_options`. It checks them all, and returns those that are for the platform."""
    patterns = {name: pattern for options in ALLOWED.values() for name, pattern in options.items()}
    options: XlaOptions = {}
    for text in texts:
        name, equals, value = text.removeprefix("--").partition("=")
        if name not in patterns:
            raise UserError(
                f"execution.xla_options: {name!r} is not among the performance options that a recipe may "
                f"set.{did_you_mean(name, patterns)} Give any other in XLA_FLAGS, or on a TPU "
                "in LIBTPU_INIT_ARGS."
            )
        if not equals or not re.fullmatch(patterns[name], value):
            raise UserError(
                f"execution.xla_options: {text!r} has no valid value. Write {name}=VALUE, with a value that "
                f"matches {patterns[name]}."
            )
        if name in ALLOWED.get(platform, {}):
            options[name] = _typed(value)
    return options


def format_options(options: XlaOptions) -> list[str]:
    """The inverse of `parse_options`."""
    return [f"{name}={_text(value)}" for name, value in options.items()]


def _text(value: XlaValue) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _typed(text: str) -> XlaValue:
    if text in ("true", "false"):
        return text == "true"
    return int(text) if text.isdecimal() else text


_RENAMED = {  # from jax 0.11.1
    f"xla_gpu_enable_pipelined_{kind}": f"xla_gpu_pipeline_{kind}"
    for kind in ("all_gather", "reduce_scatter", "all_reduce")
}


def set_by_user(name: str) -> bool:
    """Whether the environment has a value for the option."""
    flags = os.environ.get("XLA_FLAGS", "")
    if os.path.isfile(flags):  # XLA then reads the flags from it
        flags = Path(flags).read_text()
    words = f"{flags} {os.environ.get('LIBTPU_INIT_ARGS', '')}".split()
    given = {word.lstrip("-").partition("=")[0] for word in words}
    return not given.isdisjoint({name, f"no{name}", _RENAMED.get(name, name)})


def accepted(mesh: Mesh, options: XlaOptions) -> XlaOptions:
    """Those that the compiler knows. XLA retires options without notice, and refuses to compile with one."""
    spellings = {name: _spellings(name, value) for name, value in options.items()}
    usual = tuple(each[0] for each in spellings.values())
    if _compiles(mesh, usual):
        return dict(usual)
    chosen: tuple[tuple[str, XlaValue], ...] = ()
    for name, value in options.items():
        found = next((each for each in spellings[name] if _compiles(mesh, (*chosen, each))), None)
        if found:
            chosen = (*chosen, found)
        else:
            log.warning(
                "The compiler of jax %s refuses the option %s=%s, so it is left out. The step may be slower.",
                jax.__version__,
                name,
                _text(value),
            )
    return dict(chosen)


def _spellings(name: str, value: XlaValue) -> list[tuple[str, XlaValue]]:
    if name in _RENAMED:
        return [(name, value), (_RENAMED[name], f"COLLECTIVE_PIPELINING_MODE_{'ON' if value else 'OFF'}")]
    if name in ALLOWED["tpu"]:  # libtpu parses text, and some of its switches have three states
        return [(name, _text(value)), (name, value)]
    return [(name, value)]


@functools.cache
def _compiles(mesh: Mesh, options: tuple[tuple[str, XlaValue], ...]) -> bool:
    """Asks the mesh's own compiler, which under `llm plan --compile` is not this machine's."""
    x = jax.ShapeDtypeStruct((), "float32", sharding=NamedSharding(mesh, PartitionSpec()))
    try:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            jax.jit(lambda x: x, compiler_options=dict(options)).lower(x).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
