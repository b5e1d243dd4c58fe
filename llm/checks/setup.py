"""The set-up under test, and the smaller model that stands in for the recipe's."""

import dataclasses
import functools
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from llm import sharding
from llm.experiment import runtime, settings
from llm.experiment.build import build_objective, build_trainer, execution_of
from llm.experiment.changes import check_hosts_agree
from llm.experiment.estimate.workload import Workload
from llm.experiment.inheriting import open_run_inputs
from llm.experiment.inputs import Inputs
from llm.experiment.recipe import Recipe
from llm.model.config import StackConfig
from llm.objectives.base import Objective
from llm.training.config import FaultConfig, MeshConfig, ScheduleConfig
from llm.training.state import TrainState, fresh_state
from llm.training.trainer import Trainer


@dataclasses.dataclass(frozen=True, eq=False)
class SetUp:
    inputs: Inputs
    mesh: Mesh
    recipe: Recipe
    """With every `auto` chosen, so that a smaller model runs as the whole one would. Without fp8, whose
    scales depend on the whole microbatch."""
    out: str | None

    @classmethod
    def open(cls, recipe: Recipe, out: str | None = None) -> "SetUp":
        """Refuses what `llm train` would."""
        inputs = open_run_inputs(recipe)
        check_hosts_agree(inputs, None)
        runtime.configure(on_all_hosts=True)
        mesh = settings.mesh_for(recipe)
        with jax.set_mesh(mesh):
            trainer = settings.fitted(
                inputs.recipe,
                mesh,
                lambda settled: build_trainer(settled, inputs.feed, inputs.stream.rows, mesh),
                lambda open_, devices: Workload(open_, devices, build_objective(open_, inputs.feed)),
            )
        options = execution_of(trainer).replace(fp8=False)
        chosen = inputs.recipe.replace(train=trainer.train, mesh=MeshConfig(**mesh.shape), execution=options)
        return cls(inputs, mesh, chosen, out)

    @property
    def rows(self) -> int:
        """The smallest microbatch that the mesh takes."""
        return sharding.ways("batch", self.mesh)

    @property
    def coarse(self) -> bool:
        """Whether to allow for bfloat16's rounding. float32's limits are untried on accelerators."""
        return self.recipe.execution.dtype == "bfloat16" or self.mesh.devices.flat[0].platform != "cpu"

    @functools.cached_property
    def shallow(self) -> Recipe:
        """Layers repeat, so two of them, or one of each window, run all the code that more would."""

        def cut(stack: StackConfig) -> StackConfig:
            return stack.replace(layers=min(stack.layers, max(2, len(stack.windows))))

        model = self.recipe.model
        stacks = {name: cut(stack) for name, stack in model.stacks.items()}
        return self.recipe.replace(model=model.replace(**stacks), init_from=None)

    @functools.cached_property
    def small(self) -> Recipe:
        """The shallow model, in a run of six steps of two of the smallest microbatches."""
        batch = {"batch_size": 2 * self.rows, "microbatch_size": self.rows, "ramp": None, "stages": None}
        return self.shallow.replace(
            train=self.recipe.train.replace(steps=6, tokens=None, **batch),
            schedule=ScheduleConfig(),  # in a warm-up, the weights would hardly move
            faults=FaultConfig(stall_seconds=self.recipe.faults.stall_seconds),
        )

    def objective(self, recipe: Recipe) -> Objective:
        return build_objective(recipe, self.inputs.feed, recipe.execution)

    def trainer(self, recipe: Recipe, mesh: Mesh | None = None) -> Trainer:
        return build_trainer(recipe, self.inputs.feed, self.inputs.stream.rows, mesh or self.mesh)


def first_state(trainer: Trainer) -> TrainState:
    return fresh_state(trainer.objective, trainer.optimizer, trainer.abstract_state, trainer.train.seed)


def placed(tree: Any, mesh: Mesh) -> Any:
    """Arrays that every host has whole, split by their rows."""

    def place(x: Any) -> jax.Array:
        split = sharding.named(mesh, ("batch", *[None] * (x.ndim - 1)), x.shape)
        return jax.make_array_from_callback(x.shape, split, lambda part: x[part])

    return jax.tree.map(place, tree)


def replicated(mesh: Mesh) -> NamedSharding:
    """For a result that every host reads."""
    return NamedSharding(mesh, PartitionSpec())
