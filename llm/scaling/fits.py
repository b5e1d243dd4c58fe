"""Every approach on one set of runs, and what they predict.

The recipe for a budget.
"""

import bisect
import dataclasses
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import yaml

from llm.config import schema
from llm.config.recipe import Recipe
from llm.errors import UserError
from llm.scaling import laws, parametric
from llm.scaling.config import SweepConfig
from llm.scaling.design import MAX_WIDTH, Rules, counts, length, token_flops
from llm.scaling.folder import RESULTS, Data, Folder
from llm.scaling.laws import (
    AXES,
    Envelope,
    Figures,
    IsoFlop,
    Profile,
    Single,
    Unsupported,
    fit_envelope,
    fit_isoflop,
    fit_kaplan,
    interval,
)
from llm.scaling.points import Points
from llm.training.inputs import with_known_vocabulary

log = logging.getLogger(__name__)


_WIDEST = 0.6  # of an interval for a that still says something

Approach = parametric.Parametric | IsoFlop | Envelope

_MOST_WAYS = 128  # to split the width; more would leave too few sizes to choose from
T = TypeVar("T", bound=Approach | Single)


@dataclasses.dataclass(frozen=True)
class Fits:
    points: Points
    curves: Points | None
    profiles: list[Profile]
    parametric: parametric.Parametric | Unsupported
    isoflop: IsoFlop | Unsupported
    envelope: Envelope | Unsupported
    kaplan: dict[str, Single | Unsupported]

    @property
    def approaches(self) -> dict[str, Approach | Unsupported]:
        """The first alone predicts a loss."""
        return {"parametric": self.parametric, "isoflop": self.isoflop, "envelope": self.envelope}

    def summary(self, budget: float | None) -> dict[str, Any]:
        found: dict[str, Any] = {"points": len(self.points.loss)}
        found |= {name: _described(fit) for name, fit in self.approaches.items()}
        found["kaplan"] = {axis: _described(fit) for axis, fit in self.kaplan.items()}
        if not isinstance(self.parametric, Unsupported):
            found["parametric"]["objective"] = self.parametric.objective
        found["isoflop"]["budgets"] = [_of_a_budget(profile) for profile in self.profiles]
        for name, fit in self.approaches.items():
            if budget and not isinstance(fit, Unsupported):
                found[name]["prediction"] = with_intervals(fit.best(budget))
                found.setdefault(
                    "prediction", {"flops": budget, "approach": name, **found[name]["prediction"]}
                )
        return found


def fit_all(points: Points, curves: Points | None = None) -> Fits:
    def attempt(fit: Callable[..., T], *data: Any) -> T | Unsupported:
        try:
            found = fit(*data, np.random.default_rng(0))
        except Unsupported as reason:
            return reason
        low, high = interval(found.figures().get("a", np.zeros(1))) or (0, 0)
        if high - low > _WIDEST:
            return Unsupported(
                f"the runs leave a anywhere from {low:.2f} to {high:.2f}; add sizes and budgets"
            )
        return found

    points = points.take(
        np.lexsort((points.loss, points.tokens, points.parameters))
    )  # whatever the file's order
    profiles = laws.profiles(points)
    return Fits(
        points,
        curves,
        profiles,
        attempt(parametric.fit, points),
        attempt(fit_isoflop, profiles),
        attempt(fit_envelope, points, curves),
        {axis: attempt(fit_kaplan, points, axis) for axis in AXES},
    )


def with_intervals(figures: Figures) -> dict[str, Any]:
    estimates: Mapping[str, Any] = {name: float(samples[0]) for name, samples in figures.items()}
    return {**estimates, "intervals": {name: interval(samples) for name, samples in figures.items()}}


def _described(fit: Approach | Single | Unsupported) -> dict[str, Any]:
    return {"unsupported": str(fit)} if isinstance(fit, Unsupported) else with_intervals(fit.figures())


def _of_a_budget(profile: Profile) -> dict[str, Any]:
    found = {"flops": profile.budget, "runs": len(profile.points.loss)}
    if profile.problem:
        return found | {"unsupported": profile.problem}
    return found | {name: float(x[0]) for name, x in profile.minimum(profile.points.loss[None]).items()}


def recipe_for(
    start: Recipe | Folder, fits: Fits, size: float, budget: float, devices: int = 1
) -> tuple[Recipe, dict[str, Any]]:
    """The nearest size that keeps the width of a head, for the tokens that the budget buys."""
    rules, anchor = _rules(start, fits, budget)

    def excess(width: int) -> float:
        return math.log(counts(rules.shaped(width)).parameters / size)

    step = math.lcm(rules.width_step(), math.gcd(devices, _MOST_WAYS))
    widths = range(step, MAX_WIDTH + 1, step)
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
