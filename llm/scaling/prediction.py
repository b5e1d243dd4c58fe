"""The recipe for a budget."""

import bisect
import dataclasses
import logging
import math
from typing import Any

import numpy as np
import yaml

from llm import schema
from llm.errors import UserError
from llm.experiment.plan import with_known_vocabulary
from llm.experiment.recipe import Recipe
from llm.scaling import shapes
from llm.scaling.checking import Data
from llm.scaling.config import SweepConfig
from llm.scaling.fits import Fits, with_intervals
from llm.scaling.folder import RESULTS, Folder
from llm.scaling.lines import Unsupported
from llm.scaling.rules import Rules, counts, length, token_flops

log = logging.getLogger(__name__)

_MOST_WAYS = 128  # to split the width; more would leave too few sizes to choose from


def recipe_for(
    start: Recipe | Folder, fits: Fits, size: float, budget: float, devices: int = 1
) -> tuple[Recipe, dict[str, Any]]:
    """The nearest size that keeps the width of a head, for the tokens that the budget buys."""
    rules, anchor = _rules(start, fits, budget)

    def excess(width: int) -> float:
        return math.log(counts(rules.shaped(width)).parameters / size)

    step = math.lcm(rules.width_step(), math.gcd(devices, _MOST_WAYS))
    widths = range(step, shapes.MAX_WIDTH + 1, step)
    above = bisect.bisect(widths, 0.0, key=excess)
    width = min(widths[max(0, above - 1) : above + 1], key=lambda width: abs(excess(width)))
    recipe = _spread(rules, devices, width, budget / token_flops(rules.shaped(width)), anchor)
    parameters, tokens = counts(recipe).parameters, length(recipe)
    figures = {"parameters": parameters, "tokens": tokens, "flops": tokens * token_flops(recipe)}
    if not isinstance(fits.parametric, Unsupported):
        figures |= with_intervals({"loss": fits.parametric.loss(float(parameters), float(tokens))})
    _warn_of_repeats(recipe)
    return recipe, figures


def _spread(rules: Rules, devices: int, width: int, tokens: float, anchor: Recipe | None) -> Recipe:
    """With as many rows on each device. The microbatch is left for `auto` or `llm plan` to choose."""
    chooses = rules.base.train.microbatch_size == "auto"
    if devices > 1:
        train = rules.base.train.replace(microbatch_size=None, ramp=None, stages=None)
        rules = dataclasses.replace(rules, base=rules.base.replace(train=train))
    recipe = rules.recipe(width, tokens, anchor)
    if (rows := recipe.train.batch_size) % devices:
        rules = dataclasses.replace(rules, config=rules.config.replace(batch_multiple=devices))
        recipe = rules.recipe(width, tokens, anchor)
    if recipe.train.batch_size > 2 * rows:
        log.warning(
            "%d devices need a batch of %d rows, where the rules give %d. The loss may be higher than "
            "predicted; use fewer devices.",
            *(devices, recipe.train.batch_size, rows),
        )
    return recipe.replace(train=recipe.train.replace(microbatch_size="auto")) if chooses else recipe


def _rules(start: Recipe | Folder, fits: Fits, budget: float) -> tuple[Rules, Recipe | None]:
    """Of a sweep with a grid: with the settings of its best run, whose learning rate and batch then scale."""
    if isinstance(start, Recipe):
        return Rules(with_known_vocabulary(start), SweepConfig(budgets=(budget,))), None
    name = str(fits.points.run[np.argmin(fits.points.loss)])
    if not (best := start.entries().get(name)):
        raise UserError(f"{start.path / RESULTS} has a run '{name}' that the sweep lacks. Give a --recipe.")
    varied = schema.flatten(best.settings)
    rules = Rules(best.base, best.config, [key for key in varied if schema.is_within(key, ["model"])])
    tuned = any(schema.is_within(key, ["optimizer", "train.batch_size"]) for key in varied)
    return rules, best.recipe if tuned else None


def _warn_of_repeats(recipe: Recipe) -> None:
    try:
        shares = Data().shares(recipe)
    except UserError as error:  # a sweep is often fitted on another machine
        log.warning("Check the recipe's corpora before training it. %s", error)
        return
    for name, share in shares.items():
        if share.epochs > 1:
            epochs = f"{share.epochs:,.1f}"
            log.warning("The recipe repeats '%s' for %s epochs; the laws assume fresh text.", name, epochs)


def as_yaml(recipe: Recipe) -> bytes:
    values = recipe.model_dump(mode="json", exclude_defaults=True)
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True).encode()
