"""Prints the tables of many devices in docs/performance.md, from steps that are compiled and not run.

    python -m tools.pods [CHIP]

Needs the chip's compiler. Exits 1 if a step sends more than 1.2 times the least that its mesh allows.
"""

import functools
import math
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from llm import load_recipe
from llm.config.recipe import Recipe
from llm.distributed.chips import CHIPS
from llm.distributed.mesh import make_mesh
from llm.distributed.runtime import stay_on_cpu
from llm.distributed.sharding import MOST_FOR_BFLOAT16_SUMS
from llm.model.transformer import PLAIN
from llm.planning.counts import plan
from llm.planning.plan import compile_for
from llm.planning.targets import Target, absent_devices, parse_target
from llm.training import optimizer, zero
from llm.training.build import build_objective
from llm.training.inputs import make_collator
from llm.training.layout.estimate import sent_bytes, traffic_seconds
from llm.training.layout.search import EFFICIENCY, WORK, peak_bytes
from llm.training.layout.workload import MESH_AXES, Layout, Workload
from llm.training.step import TrainState, abstract_state, shardings
from testing.collectives import Collective, collectives

ALLOWED = 1.2
_BYTES = 2


class Step(NamedTuple):
    recipe: Recipe
    target: Target
    layout: Layout
    collectives: list[Collective]
    state: int
    peak: int
    lines: int
    seconds: float
    """To lower and compile."""

    @property
    def sent(self) -> float:
        return sum(each.sent for each in self.collectives)

    @property
    def least(self) -> float:
        """What a device must send for a decoder that recomputes its layers, in bfloat16 and on rings.

        A large mesh sums its gradients in float32.
        """
        recipe, (data, fsdp, sequence, tensor, microbatch, _) = self.recipe, self.layout
        weights, sharers = _BYTES * plan(recipe)["parameters"] / tensor, fsdp * sequence
        tokens = microbatch * recipe.data.seq_len / (data * sharers)
        streams = _BYTES * tokens * recipe.model.width * recipe.model.decoder.layers
        table = _BYTES * recipe.model.vocab_size * recipe.model.width / tensor
        gradients = weights * (2 if data * sharers > MOST_FOR_BFLOAT16_SUMS else 1)
        # Layers are gathered for each pass and the table once; and the gradients are scattered.
        each = (2 * weights - table + gradients) * (sharers - 1) / sharers
        # A layer sums two outputs, recomputes one of them, and sums two gradients.
        each += 5 * streams * 2 * (tensor - 1) / tensor
        # Queries, keys, values and outputs change hands forward, on recomputing, and backward.
        each += 12 * streams / tensor * (sequence - 1) / sequence
        # Replicas scatter the gradients, and gather the weights, once a step.
        once = (gradients + weights) / sharers * (data - 1) / data
        return recipe.train.batch_size // microbatch * each + once


def _target(chip: str, devices: int) -> Target:
    return parse_target(f"{chip}-{devices * (2 if chip in ('v4', 'v5p') else 1)}")


@functools.cache
def step(chip: str, mesh: tuple[int, int, int, int], *overrides: str, name: str = "gpt3-1.3b") -> Step:
    """Of a GPT-3 with dense, scanned and recomputed layers. `mesh` is data, fsdp, sequence and tensor."""
    sizes = dict(zip(MESH_AXES, mesh, strict=True))
    target = _target(chip, math.prod(mesh))
    settings = ["model.decoder.windows=[null]", "execution={layers: scan, remat: full}", "train.ramp=null"]
    settings += [f"mesh.{axis}={size}" for axis, size in sizes.items()]
    recipe = load_recipe(name, [*settings, *rows(32), *overrides])
    started, train = time.perf_counter(), recipe.train
    compiled = compile_for(recipe, target)
    seconds, text = time.perf_counter() - started, compiled.as_text()
    return Step(
        recipe,
        target,
        Layout(*mesh, train.microbatch, "full"),
        collectives(text, train.batch_size // train.microbatch),
        compiled.memory_analysis().alias_size_in_bytes,
        peak_bytes(compiled),
        text.count("\n"),
        seconds,
    )


def muon_update(recipe: Recipe, devices: Sequence[Any]) -> jax.stages.Compiled:
    """The optimizer's part of a step, alone."""
    mesh, config = make_mesh(dict(recipe.mesh), devices), recipe.optimizer.replace(kind="muon")
    options = PLAIN.replace(dtype="bfloat16")
    objective = build_objective(recipe, make_collator(recipe, {}), options)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        state = abstract_state(objective, config, mesh)

        def update(state: TrainState, grads: Any) -> TrainState:
            like = zero.described(objective)
            return TrainState(
                *optimizer.update(config, objective.param_infos(), *state, grads, 1e-3, like)[:2]
            )

        jitted = jax.jit(update, donate_argnums=0, out_shardings=shardings(state))
        return jitted.lower(state, state.params).compile()


def rows(microbatch: int, batch: int = 0) -> tuple[str, str]:
    return f"train.microbatch_size={microbatch}", f"train.batch_size={batch or microbatch}"


def context(length: int) -> tuple[str, ...]:
    return *rows(8), f"data.seq_len={length}", f"model.max_positions={length}"


def projected(each: Step) -> tuple[float, float]:
    """Seconds of computing, and of sending at the links' full rates."""
    work, target = Workload(each.recipe, each.target), each.target
    flops = WORK[each.layout.remat] * work.flops_per_row * each.recipe.train.batch_size
    share = each.sent / sum(sent_bytes(work, each.layout).values())
    sending = share * sum(traffic_seconds(work, each.layout).values())
    return flops / (EFFICIENCY * target.devices * target.chip.teraflops * 1e12), sending


def _table(*header: str) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")


def _row(*cells: object) -> None:
    print("|", " | ".join(f"{x:,.2f}" if isinstance(x, float) else str(x) for x in cells), "|", flush=True)


def main(chip: str = "h100") -> int:
    stay_on_cpu()
    ratios = []
    _table("Mesh", "Microbatches", "Sent, GB", "Least, GB", "Ratio", "Peak, GB")
    meshes = [
        (1, 8, 1, 1),
        (8, 1, 1, 1),
        (2, 4, 1, 1),
        (1, 2, 1, 4),
        (1, 1, 1, 8),
        (1, 2, 4, 1),
        (2, 1, 2, 2),
    ]
    for mesh, count in [(mesh, 1) for mesh in meshes] + [(mesh, 4) for mesh in meshes[:3]]:
        each = step(chip, mesh, *rows(32, 32 * count))
        ratios.append(each.sent / each.least)
        _row("×".join(map(str, mesh)), count, each.sent / 1e9, each.least / 1e9, ratios[-1], each.peak / 1e9)

    _table(
        "Devices", "Rows on each", "State, GB", "Peak, GB", "Sent over least", "Computing, s", "Sending, s"
    )
    for devices in (8, 16, 64, 256, 1024):
        microbatch = min(1024, 8 * devices)
        each = step(chip, (1, devices, 1, 1), *rows(microbatch, 1024), name="gpt3-6.7b")
        ratios.append(each.sent / each.least)
        _row(devices, microbatch // devices, each.state / 1e9, each.peak / 1e9, ratios[-1], *projected(each))

    packed = ["execution.attention=cudnn_packed"] * bool(CHIPS[chip].capability)
    masks = {"No mask": [], "Document masks": ["data.mask_documents=true"]}
    masks |= {"The same, `cudnn_packed`": ["data.mask_documents=true", *packed]} if packed else {}
    masks |= {"`blocked`": ["execution.attention=blocked"]}
    lengths = 4096, 8192, 16384, 32768
    _table("Peak GB at length", *(f"{length:,}" for length in lengths))
    for label, overrides in masks.items():
        _row(label, *(step(chip, meshes[0], *context(n), *overrides).peak / 1e9 for n in lengths))

    _table("Muon's update", "Devices", "Sent, GB", "Scratch, GB")
    for name, devices in (("gpt3-1.3b", 8), ("gpt3-13b", 64), ("gpt3-13b", 1024), ("gpt3-175b", 64)):
        update: Any = muon_update(load_recipe(name), absent_devices(_target(chip, devices)))
        sent = sum(each.sent for each in collectives(update.as_text()))
        _row(name, devices, sent / 1e9, update.memory_analysis().temp_size_in_bytes / 1e9)

    _table("Layers", "Lines of compiled program", "Compiling, s")
    for layers in (6, 24, 96):
        each = step(chip, meshes[0], f"model.decoder.layers={layers}")
        _row(layers, each.lines, round(each.seconds))
    return int(max(ratios) > ALLOWED)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
