"""The devices that an estimate is for: a target of `llm plan`, or those at hand.

How a step is spread over devices: the settings that a plan may choose.

What the estimates need to know of a recipe, whatever its layout.
"""

import dataclasses
import functools
import math
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
from jax.sharding import AbstractMesh

from llm.config import loader
from llm.config.limits import process_bytes
from llm.config.model import ModelConfig, StackConfig
from llm.config.recipe import Recipe, model_config
from llm.config.training import MeshConfig
from llm.data.schedule import batch_schedule
from llm.distributed import hosts, sharding
from llm.distributed.chips import CHIPS, Chip, Tpu, chip_of
from llm.distributed.mesh import slices_or_nodes
from llm.errors import UserError, expand_home
from llm.model import execution
from llm.objectives.base import Objective
from llm.objectives.collators.base import Collator
from llm.objectives.collators.xlnet import PermutationCollator
from llm.training import optimizer, zero
from llm.training.build import attention_needs, build_objective
from llm.training.inputs import make_collator
from llm.training.step import trained
from llm.types import Batch

_CPU_SHARE = 0.5  # the rest is for the compiler, the data loader and a save's copy of the state
_ACCELERATOR_SHARE = 0.9
_ASSUMED_GIB = 16  # of an unknown chip that reports no limit
_MOST_BYTES = 1 << 40  # that such a chip could have
_STAND_INS = {"tpu": "v5e", "gpu": "a100", "cpu": "a100"}

MESH_AXES = tuple(MeshConfig.model_fields)


class Devices(Protocol):
    """It can also stand for one of its devices when execution options are chosen."""

    @property
    def name(self) -> str: ...
    @property
    def chip(self) -> Chip: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def islands(self) -> int: ...
    @property
    def island(self) -> int: ...
    @property
    def devices(self) -> int: ...
    @property
    def usable_bytes(self) -> int: ...
    @property
    def platform(self) -> str: ...
    @property
    def device_kind(self) -> str: ...
    @property
    def compute_capability(self) -> str | None: ...


@dataclasses.dataclass(frozen=True)
class LocalDevices:
    device_kind: str
    platform: str
    compute_capability: str | None
    chip: Chip
    """Its rates only rank layouts, so a known chip's will do for an unknown one."""
    shape: tuple[int, ...]
    """Of one TPU slice or GPU node."""
    devices: int
    usable_bytes: int
    """Of the device that has least, on any host."""
    hard_limit: bool
    """Whether the devices report that limit themselves."""

    @property
    def capacity_bytes(self) -> int:
        """More than this cannot fit on a device."""
        if self.hard_limit:
            return self.usable_bytes
        return int(self.usable_bytes / _CPU_SHARE) if self.platform == "cpu" else _MOST_BYTES

    @property
    def name(self) -> str:
        return f"{self.devices} x {self.device_kind}"

    @property
    def island(self) -> int:
        return math.prod(self.shape)

    @property
    def islands(self) -> int:
        return max(1, self.devices // self.island)


def local_devices(devices: Sequence[Any]) -> LocalDevices:
    """Every host must call it, and all get the same. It reads limits, and never what happens to be free."""
    first, known = devices[0], chip_of(devices[0].device_kind)
    own = [device for device in devices if device.process_index == hosts.index()] or list(devices)
    reported = [_reported_limit(device) for device in own]
    if first.platform == "cpu":
        processes = hosts.gather(socket.gethostname()).count(socket.gethostname())
        limit = int(_CPU_SHARE * process_bytes(processes) / len(own))
    else:
        nominal = int(_ACCELERATOR_SHARE * 2**30 * (known.memory_gib if known else _ASSUMED_GIB))
        limit = min(each or nominal for each in reported)
    limits, hard = zip(*hosts.gather([limit, first.platform != "cpu" and all(reported)]), strict=True)
    chip, capability = known or CHIPS[_STAND_INS[first.platform]], getattr(first, "compute_capability", None)
    shape = _shape(slices_or_nodes(devices)[0], chip)
    return LocalDevices(
        first.device_kind, first.platform, capability, chip, shape, len(devices), min(limits), all(hard)
    )


def of_chips(chip: Chip, count: int, slices: int) -> LocalDevices:
    """Those that a job has asked for, with all their memory. The shape is good only for memory estimates."""
    platform, shape = "gpu" if chip.capability else "tpu", (count // slices,)
    return LocalDevices(
        chip.kinds[0], platform, chip.capability, chip, shape, count, chip.memory_gib << 30, True
    )


def _reported_limit(device: Any) -> int | None:
    try:
        return (device.memory_stats() or {}).get("bytes_limit")
    except RuntimeError:  # a device that can only be compiled for
        return None


def _shape(island: Sequence[Any], chip: Chip) -> tuple[int, ...]:
    if not isinstance(chip.design, Tpu):
        return (len(island),)
    sides = [len(set(axis)) for axis in zip(*(device.coords for device in island), strict=True)]
    while len(sides) > chip.design.axes and sides[-1] == 1:
        sides.pop()
    within = len(island) // math.prod(sides)
    return (*sides, within) if within > 1 else tuple(sides)


class Layout(NamedTuple):
    data: int
    fsdp: int
    sequence: int
    tensor: int
    microbatch: int
    remat: str

    @property
    def mesh(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in MESH_AXES}

    @property
    def rows(self) -> int:
        """Of a microbatch, on one device."""
        return self.microbatch // (self.data * self.fsdp)

    def overrides(self) -> list[str]:
        mesh = [f"mesh.{axis}={size}" for axis, size in self.mesh.items()]
        return [*mesh, f"train.microbatch_size={self.microbatch}", f"execution.remat={self.remat}"]

    def applied_to(self, recipe: Recipe) -> Recipe:
        return recipe.replace(
            mesh=MeshConfig(**self.mesh),
            train=recipe.train.replace(microbatch_size=self.microbatch),
            execution=recipe.execution.replace(remat=self.remat),
        )


def explicit_settings(recipe: Recipe) -> dict[str, Any]:
    """The microbatch and remat, where they are not `auto`."""
    fixed: dict[str, Any] = {}
    if not recipe.train.chooses_microbatch:
        fixed["microbatch"] = recipe.train.microbatch
    if recipe.execution.remat != "auto":
        fixed["remat"] = recipe.execution.remat
    return fixed


def insisted(recipe: Recipe, source: str, overrides: Sequence[str], target: Devices) -> dict[str, Any]:
    """The fields of a `Layout` that the user wrote. A bundled recipe's stay open."""
    mesh = {axis: size for axis, size in recipe.mesh if axis in recipe.mesh.model_fields_set}
    if {-1, "auto"} & set(mesh.values()):
        slices = target.islands if target.platform == "tpu" else 1
        mesh = recipe.mesh.sizes(target.devices, slices, recipe.model.width)
    own = explicit_settings(recipe)
    if source not in loader.bundled_recipes() and not Path(expand_home(source)).is_file():
        return mesh | own  # a run, whose recipe has every key

    # The loader lets these replace a bundled file's values, but not the user's.
    other = "full" if recipe.execution.remat == "none" else "none"
    probe = recipe.model_dump(exclude={"mesh"})
    probe["train"]["microbatch_size"], probe["execution"]["remat"] = "auto", other
    after = explicit_settings(loader.load(Recipe, source, overrides, lambda _: probe))
    return mesh | {name: value for name, value in own.items() if after.get(name) == value}


class Pass(NamedTuple):
    """One row's way through one stack."""

    path: tuple[str, str]
    """Of the stack's weights."""
    model: ModelConfig
    stack: StackConfig
    queries: int
    keys: int
    source: int = 0
    """Keys of its attention to the encoder."""
    parts: int = 1
    """Into how many shorter rows a row is cut. The lengths are those of one."""

    @property
    def causal(self) -> bool:
        return self.path[1] == "decoder"

    @property
    def attentions(self) -> list[int]:
        """The keys of each attention in a block."""
        twice = self.causal and self.stack.block == "evolved"
        return [keys for keys in (self.keys, self.source) if keys] * (2 if twice else 1)

    @property
    def mlps(self) -> int:
        """An evolved cell's convolutions count as one."""
        return 2 if self.stack.block == "evolved" else 1

    @property
    def sublayers(self) -> int:
        return len(self.attentions) + self.mlps


class Shares(NamedTuple):
    """One device's part of the weights, in numbers."""

    stored: int
    """Between steps."""
    statistics: int
    """What the optimizer keeps for them."""
    replica: int
    """Of its data replica's copy: before `mesh.data` splits them."""
    trained: int
    """The part of `replica` that is not frozen."""
    gathered: int
    """What it computes with: its own and those of the devices with other tokens."""
    layers: dict[tuple[str, ...], int]
    """The part of `gathered` that is one layer, for each stack."""


class Workload:
    def __init__(
        self, recipe: Recipe, target: Devices, objective: Objective | None = None, row: Batch | None = None
    ) -> None:
        """`objective` takes the place of the recipe's, and `row` that of a batch of one example."""
        if not recipe.model.attends:
            raise UserError("Memory and traffic are estimated only for Transformers. Leave out --target.")
        self.recipe, self.target, self.model = recipe, target, model_config(recipe)
        self._objective = objective or build_objective(recipe, make_collator(recipe, {}))
        self.padding = functools.cache(batch_schedule(recipe).padding)
        self._shares = functools.cache(self._count_shares)

        collator = self._objective._collator
        row = row or self._objective.batch(collator.example())
        self.separable = self._objective.separable
        self.flops_per_row = self._objective.flops(row)
        self.bytes_per_row = sum(x.nbytes for x in jax.tree.leaves(row))
        self.predictions = row.targets.size
        self.passes = _passes(self.model, collator, row)
        self.ranked = row.tokens.ranks is not None
        lengths = None if recipe.objective.kind in ("custom", "finetune") else collator.lengths
        needs = attention_needs(recipe, row, lengths)
        self.dense_mask = needs.segments or needs.ranks
        self.execution = execution.resolve(recipe.execution, self.model, needs, target)
        self.itemsize = 2 if self.execution.dtype == "bfloat16" else 4

    def shares(self, layout: Layout) -> Shares:
        return self._shares(layout.data, layout.fsdp, layout.sequence, layout.tensor)

    def _count_shares(self, *sizes: int) -> Shares:
        mesh: Any = AbstractMesh(sizes, MESH_AXES)
        weights = jax.tree.leaves_with_path(self._objective.shapes(mesh))
        parts = jax.tree.leaves(zero.stored(self._objective, mesh))
        stored = statistics = replica = unfrozen = gathered = 0
        layers: dict[tuple[str, ...], int] = dict.fromkeys((each.path for each in self.passes), 0)
        for (path, weight), part in zip(weights, parts, strict=True):
            copies, factors = self._statistics.get(path, (0, 0))
            axes = sharding.joined(*weight.sharding.spec) or ()
            own, copied = (math.prod(x.sharding.shard_shape(x.shape)) for x in (part, weight))
            used = weight.size // (mesh.shape["tensor"] if "tensor" in axes else 1)
            stored, statistics, gathered = stored + own, statistics + copies * own + factors, gathered + used
            replica += copied
            unfrozen += copied if path in self._statistics else 0
            keys = tuple(getattr(step, "key", "") for step in path)
            if keys[:2] in layers and keys[2:3] == ("layers",):
                layers[keys[:2]] += used // weight.shape[0]
        return Shares(stored, statistics, replica, unfrozen, gathered, layers)

    @functools.cached_property
    def _statistics(self) -> dict[Any, tuple[int, int]]:
        """By a trained weight's path: the optimizer's arrays of its shape, and its factored ones' numbers."""
        params = trained(self._objective, self._objective.shapes(None))
        init = functools.partial(optimizer.init, self.recipe.optimizer, self._objective.param_infos())
        parts = [part for part in jax.eval_shape(init, params).values() if isinstance(part, dict)]
        tree: Any = jax.tree.structure(params)
        counts = []
        for kept in zip(*map(tree.flatten_up_to, parts), strict=True):
            factored = [x for x in kept if isinstance(x, dict)]
            counts.append((len(kept) - len(factored), sum(x.size for x in jax.tree.leaves(factored))))
        return {
            path: count for (path, _), count in zip(jax.tree.leaves_with_path(params), counts, strict=True)
        }


def _passes(model: ModelConfig, collator: Collator, row: Batch) -> list[Pass]:
    if isinstance(collator, PermutationCollator):
        queries, keys = collator.lengths
        return [Pass(("backbone", "encoder"), model, model.last, queries, keys, parts=collator.config.parts)]
    length, source = row.tokens.ids.shape[-1], row.source.ids.shape[-1] if row.source else 0
    choices = row.tokens.ids.size // length  # in fine-tuning, an example may be several sequences
    passes = [Pass(("backbone", list(model.stacks)[-1]), model, model.last, length, length, source, choices)]
    if model.encoder and source:
        passes.insert(0, Pass(("backbone", "encoder"), model, model.encoder, source, source, parts=choices))
    if collator.config.kind == "replaced_token":
        generator = collator.config.generator(model)
        passes.insert(0, Pass(("generator", "encoder"), generator, generator.last, length, length))
    return passes
