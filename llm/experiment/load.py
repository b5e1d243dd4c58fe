"""From a recipe's name or file to a `Recipe`. Only a recipe that starts from a model imports JAX."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llm import hub, schema, storage
from llm.errors import UserError, expand_home
from llm.experiment import continuing, pretrained
from llm.experiment.recipe import RECIPE_FILE, Recipe
from llm.experiment.run import RECORD, Run, is_run
from llm.tokenizer import find_recorded

log = logging.getLogger(__name__)

Location = str | os.PathLike[str]


def load_recipe(source: Location, overrides: Sequence[str] = (), *, out: Location | None = None) -> Recipe:
    """Reads a bundled name, a YAML file or a run folder, then applies `dotted.key=value` overrides.

    If `out` holds a run to resume, what would come from `init_from` or `tokenizer` comes from that run.
    """
    name = expand_home(source)
    if "://" in name:
        name = str(Run(storage.resolve(name)).local)
    if name not in schema.bundled_recipes() and storage.is_file(Path(name, RECIPE_FILE)):
        name = os.path.join(name, RECIPE_FILE)
    of_a_run = Path(name).name == RECIPE_FILE and storage.is_file(Path(name).with_name(RECORD))
    resumed = _resumed(out) if out else None

    def derive(written: schema.Written) -> dict[str, Any]:
        if not of_a_run:
            return derived_settings(written, resumed)
        if not written.is_own("init_from"):
            return {}  # it has every key, and outlives the model that it began from
        if written.get("finetune"):  # its lengths and its rate were settled for its task
            return {"model": derived_settings(written, resumed).get("model", {})}
        return derived_settings(written, resumed)

    recipe, origins = schema.load_with_origins(Recipe, name, overrides, derive, inherited=of_a_run)
    if ("optimizer", "learning_rate") not in origins:
        recipe.optimizer.model_fields_set.discard("learning_rate")  # for `resuming`, where `out` is not given
    if of_a_run and recipe.train != recipe.train.pinned():
        recipe = Run(Path(name).parent).continued_by(recipe)  # as from a release that lacked those keys
    return resuming(recipe, resumed) if resumed else recipe


def derived_settings(written: schema.Written, resumed: Run | None = None) -> dict[str, Any]:
    """What a recipe takes from `init_from`; or from the run that resumes, which took it before."""
    location, finetunes = written.get("init_from"), isinstance(written.get("finetune"), dict)
    continues = written.extends(continuing.NAME) and not finetunes
    if not isinstance(location, str):
        if continues:
            raise UserError(
                f"The recipe '{continuing.NAME}' has no model of its own. Add init_from=MODEL: a run folder, "
                "a converted or Hugging Face folder, or hf:NAME."
            )
        return {}
    if resumed and finetunes == bool(resumed.recipe.finetune):
        if continues:
            return continuing.for_resumed_run(resumed.recipe)
        return _as_the_run_has_them(written, resumed.recipe)
    if finetunes:
        return pretrained.for_finetuning(written, location)
    if continues:
        return continuing.for_new_run(written, location)
    return pretrained.for_pretraining(written, location)


def _as_the_run_has_them(written: schema.Written, recipe: Recipe) -> dict[str, Any]:
    found: dict[str, Any] = {"model": recipe.model.model_dump()}
    if pretrained.inherits_rate(written):
        found["optimizer"] = {"learning_rate": recipe.optimizer.learning_rate}
    if (
        recipe.objective.family == "encoder-decoder"
        and written.get("objective.kind") == recipe.objective.kind
    ):
        found["objective"] = {"framing": recipe.objective.framing}
    if recipe.finetune:
        found |= {"data": {"seq_len": recipe.data.seq_len}} | pretrained.finetuning_defaults(written)
    return found


def resuming(recipe: Recipe, run: Run) -> Recipe:
    """With the run's learning rate in place of a derived one, and its tokenizer if that is not at hand."""
    if "learning_rate" not in recipe.optimizer.model_fields_set:
        rate = run.recipe.optimizer.learning_rate
        recipe = recipe.replace(optimizer=recipe.optimizer.replace(learning_rate=rate))
    name, own = recipe.tokenizer, run.record.tokenizer
    if not name or name == "bytes":
        return recipe
    path = Path(name)
    at_hand = not (name.startswith(hub.PREFIX) or "://" in name) and storage.status(path)
    folder = path.parent if path.name == "tokenizer.json" else path
    # The settings beside that file may give other ids than the run was trained on.
    if not at_hand or find_recorded(folder, run.record.fingerprint):
        log.info("The run goes on with its own copy of the tokenizer, and does not read %s.", name)
        recipe = recipe.replace(tokenizer=own if own == "bytes" else str(run.local / own))
    return recipe


def finetuning_recipe(model: str, lora: bool, out: Location | None = None) -> str:
    """The bundled recipe that `llm finetune` uses for a model."""
    resumed = _resumed(out) if out else None
    if resumed and resumed.recipe.finetune:
        family = resumed.recipe.model.family
    else:
        from llm.experiment.models import open_model

        stored = open_model(model, quiet=True)
        stored.check_has_a_stack()
        family = stored.config.family
    return f"finetuning/{'lora' if lora else family}"


def _resumed(out: Location) -> Run | None:
    """The run in `out`, if it will resume."""
    if str(out).startswith("s3://") or not is_run(folder := storage.resolve(out)):
        return None
    run = Run(folder)
    return run if run.has_saved() else None
