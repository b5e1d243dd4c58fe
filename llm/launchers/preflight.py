"""Preflight checks: what can be known of a job on the machine that submits it.

A recipe against the files and the devices of its job, by the checks that the trainer makes.
"""

import difflib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic
from jax.sharding import AbstractMesh

from llm.api import load_recipe
from llm.config import loader
from llm.config.loader import absent_file, known_values
from llm.config.recipe import RECIPE_FILE, Recipe, with_vocabulary
from llm.config.training import MeshConfig, TrainConfig
from llm.data.corpus import open_all
from llm.data.dataset import open_corpora
from llm.distributed import sharding
from llm.distributed.chips import CHIPS
from llm.distributed.mesh import mesh_sizes
from llm.errors import UserError, expand_home
from llm.launchers.job import Hardware, Paths, is_remote
from llm.training import build, run_dir
from llm.training.inputs import make_collator, matching_tokenizer
from llm.training.layout.auto import quietly
from llm.training.layout.search import check_step
from llm.training.layout.workload import Workload, of_chips
from llm.training.run_dir import RECORD, Run, is_run

_SMALLEST_VOCABULARY = 256  # where it is unknown, so that the estimate is a lower bound


def may_resume(out: str | None, paths: Paths) -> bool:
    """Whether `out` holds a run, or might. Refuses a folder that holds something else."""
    if out is None:
        return False
    if is_remote(out) or not paths.sees_files:
        return True
    return os.access(expand_home(out), os.R_OK) and is_run(run_dir.writable(out))


def read(
    source: str | None, overrides: Sequence[str], out: str | None, paths: Paths, partly: bool = False
) -> tuple[Recipe | dict[str, Any], bool]:
    """The recipe, or else those of its values that can be known here; and whether its file was read.

    `source` is None if it is unknown. `partly` says that the command will add keys of its own.
    """
    source = source and expand_home(source)
    if source and source not in loader.bundled_recipes() and os.path.isfile(Path(source, RECIPE_FILE)):
        source = os.path.join(source, RECIPE_FILE)
    if source is None or not _is_readable(source, paths):
        return known_values(Recipe, None, overrides), False
    values = known_values(Recipe, source, overrides)
    if partly:
        return values, True
    if out and _resumes_here(out, paths):
        return load_recipe(source, overrides, out=out), True
    is_a_run = Path(source).name == RECIPE_FILE and Path(source).with_name(RECORD).exists()
    # A model brings its architecture, and the length of a run that continues it depends on the corpora.
    model = values.get("init_from")
    if model and not (is_a_run and model == known_values(Recipe, source, ()).get("init_from")):
        seen = [paths.is_here(model, "the model of init_from", required=not may_resume(out, paths))]
        for name, entry in ((values.get("data") or {}).get("corpora") or {}).items():
            if entry.get("path"):
                seen.append(paths.is_here(entry["path"], f"the corpus '{name}'"))
        if not all(seen):
            return values, True
    return load_recipe(source, overrides), True


def _resumes_here(out: str, paths: Paths) -> bool:
    """Whether `out` is a run here that will resume, and so needs no `init_from`."""
    if is_remote(out) or not paths.sees_files or not may_resume(out, paths):
        return False
    return Run(run_dir.writable(out)).has_saved()


def _is_readable(source: str, paths: Paths) -> bool:
    absent = source if is_remote(source) else absent_file(Recipe, source)
    if absent is None:
        return True
    name = Path(absent).name
    misspelt = not name.endswith((".yaml", ".yml")) and not is_remote(source) and _is_nearly_bundled(name)
    if misspelt and not os.path.isabs(absent):
        return True  # so that loading it names the nearest
    return paths.is_here(str(absent), "the recipe")


def _is_nearly_bundled(name: str) -> bool:
    """A run folder is often called after its recipe, as in `gpt-tiny-run`, and that is no misspelling."""
    near = difflib.get_close_matches(name, loader.bundled_recipes(), cutoff=0.8)
    return bool(near) and not any(each in name for each in near)


def with_inputs_checked(recipe: Recipe, paths: Paths, resumes: bool) -> Recipe:
    """With the size of its vocabulary, or the least that it can be."""
    if recipe.finetune:
        return recipe
    entries = recipe.data.corpora
    if not entries or not all(entry.path for entry in entries.values()):
        open_corpora(recipe.data)  # which refuses that before it opens any
    given = {name: str(entry.path) for name, entry in entries.items()}
    corpora = open_all(
        {name: path for name, path in given.items() if paths.is_here(path, f"the corpus '{name}'")}
    )
    named = recipe.tokenizer
    if named and named != "bytes" and not paths.is_here(named, "the tokenizer", required=not resumes):
        named = None
    if not corpora:
        return with_vocabulary(recipe, recipe.model.vocab_size or _SMALLEST_VOCABULARY)
    tokenizer = matching_tokenizer(recipe.replace(tokenizer=named), corpora)
    recipe = with_vocabulary(recipe, tokenizer.vocab_size)
    if len(corpora) == len(entries):
        make_collator(recipe, corpora, tokenizer)
    return recipe


def check_mesh(mesh: MeshConfig, hardware: Hardware, width: int = 1) -> dict[str, int]:
    """Returns the size of each axis."""
    count = hardware.devices(size for _, size in mesh)
    wanted = mesh.sizes(count, hardware.slices, width)
    return mesh_sizes(wanted, count, hardware.slices, "device(s) that the job asks for")


def check_devices(recipe: Recipe, hardware: Hardware, memory: bool) -> None:
    sizes = check_mesh(recipe.mesh, hardware, recipe.model.width)
    mesh: Any = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    if recipe.finetune:  # the length of its sequences comes from its examples
        build.check_batch(recipe.train, sharding.shard_count("batch", mesh))
        return
    build.check_split(recipe, mesh)
    if memory and hardware.devices_per_host and hardware.chip in CHIPS and recipe.model.attends:
        devices = of_chips(CHIPS[hardware.chip], mesh.size, hardware.slices)
        with quietly():
            work = Workload(recipe, devices)
        check_step(work, sizes, devices)


def check_known_sizes(values: dict[str, Any], hardware: Hardware, whole: bool) -> None:
    """Of a recipe that cannot be loaded here. `whole` says that its file was read, so defaults apply."""
    try:
        mesh, train = MeshConfig(**values.get("mesh") or {}), values.get("train") or {}
    except pydantic.ValidationError:  # the unknown file may set the other axes
        return
    if whole:
        sizes = check_mesh(mesh, hardware)
        if isinstance(train.get("batch_size"), int):
            try:
                config = TrainConfig.model_validate({"steps": None if train.get("tokens") else 1} | train)
            except pydantic.ValidationError as error:
                raise UserError(f"train: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
            build.check_batch(config, sizes["data"] * sizes["fsdp"])
        return
    # Any axis that is not given may take the rest.
    given = {axis: size for axis, size in mesh if axis in mesh.model_fields_set and size != -1}
    free = next((axis for axis in MeshConfig.model_fields if axis not in given), None)
    check_mesh(MeshConfig(**{"fsdp": 1} | given | ({free: -1} if free else {})), hardware)
