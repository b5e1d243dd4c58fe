"""How a step is spread over devices: the settings that a plan may choose."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llm import schema
from llm.errors import expand_home
from llm.experiment.estimate.devices import Devices
from llm.experiment.recipe import Recipe
from llm.training.config import MeshConfig

MESH_AXES = tuple(MeshConfig.model_fields)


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


def written(recipe: Recipe) -> dict[str, Any]:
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
    own = written(recipe)
    if source not in schema.bundled_recipes() and not Path(expand_home(source)).is_file():
        return mesh | own  # a run, whose recipe has every key

    # The loader lets these replace a bundled file's values, but not the user's.
    other = "full" if recipe.execution.remat == "none" else "none"
    probe = recipe.model_dump(exclude={"mesh"})
    probe["train"]["microbatch_size"], probe["execution"]["remat"] = "auto", other
    after = written(schema.load(Recipe, source, overrides, lambda _: probe))
    return mesh | {name: value for name, value in own.items() if after.get(name) == value}
