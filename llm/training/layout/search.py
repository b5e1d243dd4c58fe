"""Chooses the mesh, the microbatch and remat.

Out-of-memory checks that compile and allocate nothing. They use lower bounds, so what fits passes.

The compiler's own figure for a step's memory.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from llm.config import limits
from llm.config.limits import gib
from llm.config.recipe import Recipe
from llm.errors import UserError
from llm.training.layout.estimate import memory_bytes, traffic_seconds
from llm.training.layout.workload import MESH_AXES, Layout, LocalDevices, Workload, explicit_settings

MARGIN = 0.8  # of the usable memory, so that a layout still fits if its estimate is 20% too low
_AS_FAST = 1.01
EFFICIENCY = 0.6  # of the peak rate, while a device computes
WORK = {"none": 1.0, "dots": 1.05, "full": 4 / 3}
_READING = 256  # tokens that take as long to multiply by a matrix as the matrix takes to read
_ACCUMULATING = 18  # bytes moved for a weight in each microbatch: to cast it, and to add up its gradient

_EXACT = ("weights", "optimizer", "batch")
_CERTAIN = 0.4  # of the other kinds, which the estimate may overstate and the compiler may recompute
_TOKEN_BYTES = 4

# The two ways in which the TPU's compiler says how much a step needed: XLA's error E1000.
_NEEDED = re.compile(r"(?:space hbm\. Used|Core Hbm usage:?) ([\d.]+)([KMGT])")


def choose(work: Workload, fixed: Mapping[str, Any]) -> Layout:
    """The best of each mesh's best, so that `auto` on the chosen mesh comes to the same."""
    time, usable = functools.partial(seconds, work), work.target.usable_bytes
    winners = {}
    for mesh in _meshes(work, fixed):
        layouts = on_mesh(work.recipe, mesh, fixed)
        if peaks := {layout: sum(memory_bytes(work, layout).values()) for layout in layouts}:
            winner = best(peaks, time, usable)
            winners[winner] = peaks[winner]
    if not winners:
        raise _impossible(work, fixed)
    return best(winners, time, usable)


def best(peaks: Mapping[Layout, float], time: Callable[[Layout], float], usable: int) -> Layout:
    """Of the fastest layouts that fit, with a margin if any can, the smallest. Else the smallest of all."""
    least, limits = min(peaks.values()), (share * usable for share in (MARGIN, 0.9, 1))
    limit = next((limit for limit in limits if least <= limit), least)
    times = {layout: time(layout) for layout, peak in peaks.items() if peak <= limit}
    enough = _AS_FAST * min(times.values())
    return min((layout for layout, taken in times.items() if taken <= enough), key=peaks.__getitem__)


def seconds(work: Workload, layout: Layout) -> float:
    """For a full batch's sequences, if nothing overlaps. Good for ranking layouts, and not for forecasts."""
    target, recipe = work.target, work.recipe
    flops = work.flops_per_row * recipe.train.batch_size * WORK[layout.remat]
    tokens = layout.rows * recipe.data.seq_len / layout.sequence
    rate = EFFICIENCY * target.devices * target.chip.teraflops * 1e12 * tokens / (tokens + _READING)
    moved = _ACCUMULATING * work.shares(layout).replica * recipe.train.batch_size / layout.microbatch
    step = flops / rate + moved / (target.chip.memory_gb * 1e9) + sum(traffic_seconds(work, layout).values())
    return step * work.padding(layout.microbatch)


def on_mesh(recipe: Recipe, mesh: Mapping[str, int], fixed: Mapping[str, Any]) -> Iterator[Layout]:
    for microbatch in _among(fixed, "microbatch", _divisors(recipe.train.batch_size)):
        if microbatch % (mesh["data"] * mesh["fsdp"]) == 0:
            for remat in _among(fixed, "remat", list(WORK)):
                yield Layout(**mesh, microbatch=microbatch, remat=remat)


def _meshes(work: Workload, fixed: Mapping[str, Any]) -> Iterator[dict[str, int]]:
    target = work.target
    heads = math.gcd(*(stack.heads for stack in work.model.stacks.values()))
    for tensor, sequence, data in itertools.product(
        _among(fixed, "tensor", _divisors(heads)),
        _among(fixed, "sequence", _divisors(work.recipe.data.seq_len)),
        _among(fixed, "data", _divisors(target.devices)),
    ):
        fsdp, left = divmod(target.devices, data * sequence * tensor)
        if left or not _among(fixed, "fsdp", [fsdp]) or (target.platform == "tpu" and data % target.islands):
            continue
        if sequence > 1 and heads % (sequence * tensor) and "sequence" not in fixed:
            continue  # attention would compute empty heads
        if target.platform == "gpu" and target.island % tensor and "tensor" not in fixed:
            continue  # every layer would wait for the network
        yield {"data": data, "fsdp": fsdp, "sequence": sequence, "tensor": tensor}


def _among(fixed: Mapping[str, Any], name: str, values: list[Any]) -> list[Any]:
    return [value for value in values if fixed.get(name, value) == value]


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _impossible(work: Workload, fixed: Mapping[str, Any]) -> UserError:
    target, train = work.target, work.recipe.train
    keys = {axis: f"mesh.{axis}" for axis in MESH_AXES} | {"microbatch": "train.microbatch_size"}
    given = " ".join(f"{key}={fixed[name]}" for name, key in keys.items() if name in fixed)
    heads = " and ".join(sorted({str(stack.heads) for stack in work.model.stacks.values()}))
    rules = [
        f"its sizes must multiply to {target.devices}",
        f"data x fsdp must divide the microbatch, and that the batch ({train.batch_size} rows)",
        f"sequence x tensor must divide the heads ({heads})",
    ]
    if target.islands > 1:
        slices = f"data must be a multiple of the {target.islands} slices"
        rules.append(slices if target.platform == "tpu" else "tensor must stay within a node")
    return UserError(
        f"No mesh spreads the recipe over {target.name}{given and f' with {given}'}: {'; '.join(rules)}. "
        f"Change {given and 'those settings, '}train.batch_size or the target."
        + f" Any multiple of {target.devices} rows would do."
        * (not given)
    )


def out_of_memory(cause: str, advice: str = "") -> UserError:
    usual = (
        "Set train.microbatch_size=auto and execution.remat=auto if they are not, lower the microbatch, or "
        "use more devices. On GPUs, XLA_PYTHON_CLIENT_MEM_FRACTION is the share of each that the run may "
        "take."
    )
    return UserError(f"The run does not fit in device memory ({cause}). {advice or usual}")


def check_batch_fits(recipe: Recipe, work: Workload | None, hosts: int, on_cpu: bool) -> None:
    """A host collates its share of a whole step at once, whatever the microbatch."""
    each = work.bytes_per_row if work else _TOKEN_BYTES * (1 if recipe.finetune else recipe.data.seq_len)
    rows = math.ceil(recipe.train.batch_size / hosts)
    needed = rows * each * (2 if on_cpu else 1)  # there, a step's batch is held while the next is made
    if needed > (available := limits.process_bytes()):
        raise UserError(
            f"train.batch_size is {recipe.train.batch_size:,}: a host's {rows:,} sequences of {each:,} bytes "
            f"need at least {gib(needed)} of its memory, and it has {gib(available)}. Lower "
            "train.batch_size, which counts sequences and not tokens."
        )


def least_bytes(work: Workload, layout: Layout) -> dict[str, int]:
    """On a device, by kind."""
    kinds = memory_bytes(work, layout)
    return {kind: size if kind in _EXACT else int(_CERTAIN * size) for kind, size in kinds.items()}


def check_step(work: Workload, mesh: Mapping[str, int], devices: LocalDevices) -> None:
    """Refuses a recipe that fits with no microbatch and remat that it leaves open."""

    def smallest(fixed: Mapping[str, Any]) -> dict[str, int]:
        every = (least_bytes(work, layout) for layout in on_mesh(work.recipe, mesh, fixed))
        return min(every, key=lambda kinds: sum(kinds.values()))

    kinds, available = smallest(explicit_settings(work.recipe)), devices.capacity_bytes
    if (needed := sum(kinds.values())) <= available:
        return
    state = kinds["weights"] + kinds["optimizer"]
    parts = {"the weights and optimizer state": state, "the batch": kinds["batch"]}
    parts["gradients and activations"] = needed - sum(parts.values())
    listed = ", ".join(f"{gib(size)} for {name}" for name, size in parts.items() if size >= needed / 100)
    cause = f"each of {devices.name} has {gib(available)}, and needs at least {gib(needed)}: {listed}"
    if sum(smallest({}).values()) <= available:
        raise out_of_memory(cause)
    fix = "Take a smaller model" if state > available else "Lower data.seq_len or the model's size"
    if needed - kinds["batch"] <= available:
        fix = "Lower train.batch_size"
    raise out_of_memory(
        cause,
        f"No microbatch or remat would do. {fix}, or use more devices: `llm plan RECIPE --target T` finds a "
        "mesh for them.",
    )


def check_state(abstract_state: Any, devices: LocalDevices) -> None:
    """The weights and optimizer state alone, which are known for every model."""
    leaves = jax.tree.leaves(abstract_state)
    needed = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
    if needed > devices.capacity_bytes:
        raise out_of_memory(
            f"each of {devices.name} has {gib(devices.capacity_bytes)}, and needs {gib(needed)} for the "
            "weights and optimizer state",
            "Take a smaller model, or use more devices.",
        )


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """The larger of the most that is live at once, and what is allocated, which a TPU may report as 0."""
    memory: Any = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return max(memory.peak_memory_in_bytes, held + memory.temp_size_in_bytes)


def refused_bytes(error: Exception) -> int | None:
    """The TPU's compiler refuses a step that does not fit, but says what it needed."""
    needed = _NEEDED.findall(str(error).partition("\n\n")[0])
    return int(sum(float(number) * 1024 ** (1 + "KMGT".index(unit)) for number, unit in needed)) or None
