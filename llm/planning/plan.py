"""The real training step, lowered and compiled from shapes alone.

A recipe on a target: its layout, memory, traffic, time and cost.
"""

import logging
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from llm.api import load_recipe
from llm.config.recipe import Recipe, with_vocabulary
from llm.data.schedule import batch_schedule
from llm.distributed import sharding
from llm.errors import UserError
from llm.planning import roofline
from llm.planning.counts import plan
from llm.planning.targets import CUDA_PLUGIN, Target, absent_devices, assuming_cudnn
from llm.training.build import build_trainer, mesh_for
from llm.training.inputs import make_collator
from llm.training.layout import auto, search
from llm.training.layout.estimate import memory_bytes, sent_bytes, traffic_seconds
from llm.training.layout.search import peak_bytes, refused_bytes
from llm.training.layout.workload import Workload, insisted
from llm.training.step import StepInput

log = logging.getLogger(__name__)


def step_input(recipe: Recipe, mesh: Mesh) -> StepInput:
    """Its shapes and shardings."""
    collator, microbatch = make_collator(recipe, {}), recipe.train.microbatch
    rows, whole = (recipe.train.batch_size // microbatch, microbatch), NamedSharding(mesh, PartitionSpec())

    def describe(row: Any) -> jax.ShapeDtypeStruct:
        x = jax.ShapeDtypeStruct((*rows, *row.shape[1:]), row.dtype)
        return x.update(sharding=sharding.microbatch_shardings(mesh, x))

    scalars = (jax.ShapeDtypeStruct((), t, sharding=whole) for t in ("int32", "float32", "uint32", "uint32"))
    inputs = StepInput(jax.tree.map(describe, collator.batch(collator.example())), *scalars)
    return inputs if recipe.train.batch_grows else inputs._replace(microbatches=None)


def lower(recipe: Recipe, devices: Sequence[Any]) -> jax.stages.Lowered:
    collator, mesh = make_collator(recipe, {}), mesh_for(recipe, devices)
    recipe = auto.resolve_layout(recipe, mesh)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        trainer = build_trainer(recipe, collator, lambda positions: collator.example(len(positions)), mesh)
        return trainer.lower(step_input(recipe, mesh))


def compile_for(recipe: Recipe, target: Target) -> jax.stages.Compiled:
    devices = absent_devices(target)
    with assuming_cudnn(target.compute_capability):
        lowered = lower(recipe, devices)
    try:
        return lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "deviceless cuDNN" in str(error):
            raise UserError(
                f"jax {jax.__version__} cannot compile cuDNN's attention without a GPU. "
                f"In an environment of its own, run: pip install '{CUDA_PLUGIN}'."
            ) from None
        raise


def compiled_figures(recipe: Recipe, target: Target) -> tuple[int, dict[str, float] | None]:
    """The bytes on one device, and for a GPU the roofline's seconds. `recipe` has its layout settled."""
    try:
        compiled = compile_for(recipe, target)
    except jax.errors.JaxRuntimeError as error:
        if not (needed := refused_bytes(error)):
            raise
        return needed, None
    if target.platform != "gpu":
        return peak_bytes(compiled), None
    microbatches = recipe.train.batch_size // recipe.train.microbatch
    return peak_bytes(compiled), roofline.seconds(compiled.as_text() or "", target.chip, microbatches)


def plan_for(
    source: str, overrides: Sequence[str], target: Target, mfu: float, price: float, compiled: bool
) -> dict[str, Any]:
    """`price` is that of one device for an hour."""
    written = load_recipe(source, overrides)
    work = Workload(with_vocabulary(written, int(plan(written)["vocab_size"])), target)
    layout = search.choose(work, insisted(written, source, overrides, target))
    recipe = layout.applied_to(work.recipe)
    counts, kinds = plan(recipe), memory_bytes(work, layout)

    peak, compiled_peak, roofline = sum(kinds.values()), None, None
    if compiled:
        log.info("Compiling the step for %s, which may take minutes.", target.name)
        settled = recipe.replace(execution=work.execution.replace(remat=layout.remat))
        compiled_peak, roofline = compiled_figures(settled, target)
        peak = compiled_peak

    rate = mfu * target.devices * target.chip.teraflops * 1e12
    hours = counts["exact_train_flops"] / rate / 3600
    figures = counts | {
        "target": target.name,
        "devices": target.devices,
        "mesh": layout.mesh,
        "microbatch_size": layout.microbatch,
        "remat": layout.remat,
        "attention": work.execution.attention,
        "overrides": layout.overrides(),
        "memory": kinds,
        "estimated_bytes_per_device": sum(kinds.values()),
        "compiled_bytes_per_device": compiled_peak,
        "peak_bytes_per_device": peak,
        "usable_bytes_per_device": target.usable_bytes,
        "fits": peak <= target.usable_bytes,
        "sent_bytes_per_step": sent_bytes(work, layout),
        "communication_seconds": sum(traffic_seconds(work, layout).values()),
        "roofline_seconds": roofline,
        "mfu": mfu,
        "step_seconds": 3600 * hours * recipe.train.batch_size * recipe.data.seq_len / counts["tokens"],
        "tokens_per_second": counts["tokens"] / (3600 * hours),
        "days": hours / 24,
        "device_hours": hours * target.devices,
        "price": price,
        "cost": hours * target.devices * price,
    }
    _warn(figures, target, recipe)
    return figures


def _warn(figures: dict[str, Any], target: Target, recipe: Recipe) -> None:
    if (extra := batch_schedule(recipe).padding(recipe.train.microbatch) - 1) >= 0.01:
        log.warning(
            "Padding smaller batches to whole microbatches adds %.0f%% to the time shown.", 100 * extra
        )
    if figures["communication_seconds"] > figures["step_seconds"]:
        log.warning("Communication alone takes longer than a step at this MFU, so expect a lower one.")
    tight = figures["peak_bytes_per_device"] > search.MARGIN * target.usable_bytes
    if tight and figures["fits"] and figures["compiled_bytes_per_device"] is None:
        log.warning("It fits by less than the estimate's error. Check with --compile.")
