"""Settles the `auto` of `mesh.data`, `train.microbatch_size` and `execution.remat` for the devices at hand.

Every host goes through all of it, and all choose alike.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from llm.config import limits
from llm.config.limits import gib
from llm.config.recipe import Recipe
from llm.distributed import hosts, sharding
from llm.distributed.watchdog import heartbeat
from llm.training import build
from llm.training.build import mesh_for
from llm.training.inputs import with_known_vocabulary
from llm.training.layout import search
from llm.training.layout.estimate import memory_bytes
from llm.training.layout.search import (
    check_batch_fits,
    check_state,
    check_step,
    out_of_memory,
    peak_bytes,
    refused_bytes,
)
from llm.training.layout.workload import (
    Devices,
    Layout,
    LocalDevices,
    Workload,
    explicit_settings,
    local_devices,
)
from llm.training.record import Chosen, Launch
from llm.training.trainer import Trainer

log = logging.getLogger(__name__)


_CPU_TOKENS = 4096  # on a device; more only takes memory
_UNESTIMATED_TOKENS = 32_768  # on an accelerator, to begin with, for a model whose memory has no estimate
_HEADROOM = 0.95  # of the limit, for the compiled step; batches that wait their turn need the rest
_UNKNOWN_EXCESS = 1.5  # assumed of a step that the compiler refuses without a figure

Describe = Callable[[Recipe, Devices], Workload]


def resolve_layout(recipe: Recipe, mesh: Mesh | None = None) -> Recipe:
    """With the mesh, the microbatch and remat that the estimate chooses. It compiles nothing."""
    mesh = mesh or mesh_for(recipe)
    fixed = explicit_settings(recipe)
    if len(fixed) == 2:
        return Layout(**mesh.shape, **fixed).applied_to(recipe)
    sized = recipe if recipe.model.vocab_size else with_known_vocabulary(recipe)
    return Choice(sized, mesh.shape, local_devices(list(mesh.devices.flat))).best().applied_to(recipe)


def fit_trainer(
    recipe: Recipe,
    mesh: Mesh,
    make_trainer: Callable[[Recipe], Trainer],
    describe: Describe = Workload,
    step: int | None = None,
    earlier: Launch | None = None,
) -> Trainer:
    """A trainer with nothing left `auto`. Call it inside `jax.set_mesh(mesh)`.

    With `step`, a run that cannot fit is refused, and a choice is compiled for that step and gives way to a
    smaller one if it needs too much. `earlier` is the last start of a run that resumes.
    """
    limits.check_sizes(recipe)
    chooses = len(explicit_settings(recipe)) < 2
    devices, kept = local_devices(list(mesh.devices.flat)), _masks_microbatch(recipe, earlier)
    choice = Choice(recipe, mesh.shape, devices, describe, kept, must_fit=step is not None)
    while True:
        layout = choice.best()
        trainer = make_trainer(layout.applied_to(recipe) if chooses else recipe)
        if choice.learn_kernel(build.execution_of(trainer).attention) and choice.best() != layout:
            continue
        if step is None:
            break
        check_state(trainer.abstract_state, devices)
        trainer.compiled, needed = _compiled(trainer, step, devices)
        if needed <= _HEADROOM * devices.usable_bytes:
            break
        problem = f"{_described(layout)} needs {gib(needed)} of a device's"
        if choice.rule_out(layout, needed):
            log.warning("The step with %s %s. Trying a smaller one.", problem, gib(devices.usable_bytes))
            continue
        if not trainer.compiled or needed > devices.capacity_bytes:
            available = devices.capacity_bytes if trainer.compiled else devices.usable_bytes
            raise out_of_memory(f"{'even ' if chooses else ''}{problem} {gib(available)}")
        log.warning("Memory may run out: the step with %s %s.", problem, gib(devices.usable_bytes))
        break
    if chooses:
        log.info(
            "Chose %s for %s, with %s each.", _described(layout), devices.name, gib(devices.usable_bytes)
        )
    if kept and kept != layout.microbatch:
        log.warning(
            "The run's microbatch of %d does not suit these devices, so dropout's masks change.", kept
        )
    return trainer


def check_fits(trainer: Trainer, step: jax.stages.Compiled | None = None) -> None:
    """Refuses a state, or a compiled `step`, that the devices cannot hold. Every host must call it."""
    devices = local_devices(list(trainer.mesh.devices.flat))
    check_state(trainer.abstract_state, devices)
    if step and (needed := peak_bytes(step)) > devices.capacity_bytes:
        raise out_of_memory(f"the step needs {gib(needed)} of a device's {gib(devices.capacity_bytes)}")


def chosen(trainer: Trainer) -> Chosen:
    """For the run's record."""
    sizes, options = dict(trainer.mesh.shape), build.execution_of(trainer)
    return Chosen(mesh=sizes, microbatch_size=trainer.recipe.train.microbatch, execution=options)


class Choice:
    """The layouts that a recipe leaves open on one mesh, and what has been learnt of their memory."""

    def __init__(
        self,
        recipe: Recipe,
        mesh: Any,
        devices: LocalDevices,
        describe: Describe = Workload,
        kept: int | None = None,
        must_fit: bool = False,
    ) -> None:
        """`mesh` maps each axis to its size. `kept` is a microbatch that wins wherever it fits."""
        build.check_batch(recipe.train, mesh["data"] * mesh["fsdp"])
        self._recipe, self._devices, self._describe, self._kept = recipe, devices, describe, kept
        self._work = self._described(recipe)
        check_batch_fits(recipe, self._work, hosts.count(), devices.platform == "cpu")
        if must_fit and self._work:
            check_step(self._work, dict(mesh), devices)
        self._left: set[str] = set()  # kernels that the estimate assumed before
        self._scale = 1.0 if self._work else 0.0  # bytes for each unit of `_size`
        layouts = list(search.on_mesh(recipe, dict(mesh), explicit_settings(recipe)))
        most = _CPU_TOKENS if devices.platform == "cpu" else math.inf if self._work else _UNESTIMATED_TOKENS
        length = (self._work.recipe if self._work else recipe).data.seq_len
        rows = max(min(each.rows for each in layouts), most * mesh["sequence"] / length)
        self._layouts = [each for each in layouts if each.rows <= rows or each.microbatch == kept]

    def best(self) -> Layout:
        peaks = {layout: self._scale * self._size(layout) for layout in self._layouts}
        usable = self._devices.usable_bytes
        keeping = {
            each: peak for each, peak in peaks.items() if each.microbatch == self._kept and peak <= usable
        }
        return search.best(keeping or peaks, self._seconds, usable)

    def learn_kernel(self, attention: str) -> bool:
        """Whether it is another than the estimate assumed, as when a kernel has failed its check."""
        if not self._work or attention in (self._work.execution.attention, *self._left):
            return False
        self._left.add(self._work.execution.attention)
        options = self._recipe.execution.replace(attention=attention)
        self._work = self._described(self._recipe.replace(execution=options))
        return True

    def rule_out(self, layout: Layout, needed: int) -> bool:
        """Corrects the estimates by the compiler's figure for one layout. Whether a smaller one is left."""
        size = self._size(layout)
        self._scale = needed / size
        self._layouts = [other for other in self._layouts if self._size(other) < size]
        return bool(self._layouts)

    def _described(self, recipe: Recipe) -> Workload | None:
        with quietly():  # the trainer says the same
            return self._describe(recipe, self._devices) if recipe.model.attends else None

    def _size(self, layout: Layout) -> int:
        return sum(memory_bytes(self._work, layout).values()) if self._work else layout.microbatch

    def _seconds(self, layout: Layout) -> float:
        if self._work:
            return search.seconds(self._work, layout)
        return search.WORK[layout.remat] / layout.microbatch


def _masks_microbatch(recipe: Recipe, earlier: Launch | None) -> int | None:
    """A run that draws its masks from Threefry keeps them, and they depend on the microbatch."""
    train = recipe.train
    drawn = train.chooses_microbatch and train.dropout_generator == "threefry" and any(train.dropouts)
    return earlier.microbatch if earlier and drawn else None


def _compiled(trainer: Trainer, step: int, devices: LocalDevices) -> tuple[jax.stages.Compiled | None, int]:
    """The step, unless some host could not compile it for lack of memory; and the most bytes on any."""
    started = time.perf_counter()
    try:
        compiled = trainer.compile(step)
        needed = peak_bytes(compiled)
        log.info(
            "Compiled in %.1f s. The step needs %s on a device.", time.perf_counter() - started, gib(needed)
        )
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        log.warning("The step did not compile: %s", str(error).splitlines()[0])
        compiled, needed = None, refused_bytes(error) or int(_UNKNOWN_EXCESS * devices.usable_bytes)
        needed = max(needed, devices.usable_bytes + 1)
    heartbeat("waiting for the other hosts to compile")
    done, figures = zip(*hosts.gather([compiled is not None, needed]), strict=True)
    return compiled if all(done) else None, max(figures)


def explain_padding(trainer: Trainer, first_step: int) -> None:
    """Says what a small batch costs on many devices."""
    batches, ways = trainer.loader.batch_schedule, sharding.shard_count("batch", trainer.mesh)
    if (rows := len(batches.rows(first_step))) < ways:
        later = (p.first_step for p in batches.phases if p.first_step > first_step and p.batch_size >= ways)
        log.warning(
            "The mesh splits a batch %d ways, but step %d has %d sequences. Until step %d, some devices "
            "compute only padding. No result changes, but more devices do not speed those steps up.",
            *(ways, first_step, rows, min(next(later) - 1, batches.steps)),
        )
    if (extra := batches.padding(trainer.recipe.train.microbatch) - 1) >= 0.01:
        log.info("Padding smaller batches to whole microbatches adds %.0f%% to the run's work.", 100 * extra)


def _described(layout: Layout) -> str:
    return f"train.microbatch_size={layout.microbatch} execution.remat={layout.remat}"


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Logs only errors."""
    logger = logging.getLogger("llm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turns XLA's error into one that names the settings to change."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise out_of_memory(str(error).splitlines()[0]) from None
