"""All the fits of one set of runs, what they predict for a budget, and the compute-optimal recipe."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from llm.config import schema
from llm.config.recipe import Recipe
from llm.errors import UserError
from llm.scaling.config import SweepConfig
from llm.scaling.design import MAX_WIDTH, ScalingRules, counts, nearest_root, token_flops, total_tokens
from llm.scaling.folder import RESULTS, CorpusCache, SweepFolder
from llm.scaling.laws import (
    KAPLAN_AXES,
    EnvelopeFit,
    Estimates,
    IsoFlopFit,
    IsoFlopProfile,
    KaplanFit,
    UnsupportedFit,
    fit_envelope,
    fit_isoflop,
    fit_kaplan,
    interval,
    isoflop_profiles,
)
from llm.scaling.parametric import ParametricFit, fit_parametric
from llm.scaling.points import Points
from llm.training.inputs import with_known_vocabulary

log = logging.getLogger(__name__)


ChinchillaFit = ParametricFit | IsoFlopFit | EnvelopeFit
T = TypeVar("T", bound=ChinchillaFit | KaplanFit)

_WIDEST_INTERVAL = 0.6  # for the exponent a; a wider one says nothing
_MAX_WIDTH_SHARDS = 128  # more would leave too few sizes to choose from


@dataclasses.dataclass(frozen=True)
class Fits:
    points: Points
    curves: Points | None
    profiles: list[IsoFlopProfile]
    parametric: ParametricFit | UnsupportedFit
    isoflop: IsoFlopFit | UnsupportedFit
    envelope: EnvelopeFit | UnsupportedFit
    kaplan: dict[str, KaplanFit | UnsupportedFit]

    @property
    def chinchilla(self) -> dict[str, ChinchillaFit | UnsupportedFit]:
        """In order of preference. The first alone predicts a loss."""
        return {"parametric": self.parametric, "isoflop": self.isoflop, "envelope": self.envelope}

    @property
    def any_supported(self) -> bool:
        fits = [*self.chinchilla.values(), *self.kaplan.values()]
        return not all(isinstance(fit, UnsupportedFit) for fit in fits)

    def summary(self, budget: float | None) -> dict[str, Any]:
        """What `llm scaling fit --json` prints."""
        summary: dict[str, Any] = {"points": len(self.points.loss)}
        summary |= {name: _summarize_fit(fit) for name, fit in self.chinchilla.items()}
        summary["kaplan"] = {axis: _summarize_fit(fit) for axis, fit in self.kaplan.items()}
        if not isinstance(self.parametric, UnsupportedFit):
            summary["parametric"]["objective"] = self.parametric.objective
        summary["isoflop"]["budgets"] = [_summarize_profile(profile) for profile in self.profiles]
        for name, fit in self.chinchilla.items():
            if budget and not isinstance(fit, UnsupportedFit):
                prediction = _with_intervals(fit.optimum(budget))
                summary[name]["prediction"] = prediction
                summary.setdefault("prediction", {"flops": budget, "approach": name, **prediction})
        return summary


def fit_all(points: Points, curves: Points | None = None) -> Fits:
    def attempt(fit: Callable[..., T], *data: Any) -> T | UnsupportedFit:
        try:
            found = fit(*data, np.random.default_rng(0))
        except UnsupportedFit as reason:
            return reason
        low, high = interval(found.estimates().get("a", np.zeros(1))) or (0, 0)
        if high - low > _WIDEST_INTERVAL:
            return UnsupportedFit(
                f"the runs leave a anywhere from {low:.2f} to {high:.2f}; add sizes and budgets"
            )
        return found

    # Sorted, so that the resamples do not depend on the file's order.
    points = points.take(np.lexsort((points.loss, points.tokens, points.parameters)))
    profiles = isoflop_profiles(points)
    return Fits(
        points,
        curves,
        profiles,
        parametric=attempt(fit_parametric, points),
        isoflop=attempt(fit_isoflop, profiles),
        envelope=attempt(fit_envelope, points, curves),
        kaplan={axis: attempt(fit_kaplan, points, axis) for axis in KAPLAN_AXES},
    )


def _with_intervals(estimates: Estimates) -> dict[str, Any]:
    values = {name: float(samples[0]) for name, samples in estimates.items()}
    return {**values, "intervals": {name: interval(samples) for name, samples in estimates.items()}}


def _summarize_fit(fit: ChinchillaFit | KaplanFit | UnsupportedFit) -> dict[str, Any]:
    return {"unsupported": str(fit)} if isinstance(fit, UnsupportedFit) else _with_intervals(fit.estimates())


def _summarize_profile(profile: IsoFlopProfile) -> dict[str, Any]:
    summary = {"flops": profile.budget, "runs": len(profile.points.loss)}
    if profile.problem:
        return summary | {"unsupported": profile.problem}
    return summary | {name: float(x[0]) for name, x in profile.minimum(profile.points.loss[None]).items()}


def optimal_recipe(
    base: Recipe | SweepFolder, fits: Fits, parameters: float, budget: float, devices: int = 1
) -> tuple[Recipe, dict[str, Any]]:
    """`base` at the nearest size that keeps its head dimension, for the tokens that the budget buys.

    Also returns that recipe's own parameters, tokens, FLOPs and predicted loss.
    """
    if isinstance(base, Recipe):
        rules, anchor = ScalingRules(with_known_vocabulary(base), SweepConfig(budgets=(budget,))), None
    else:
        rules, anchor = _rules_of_best_run(base, fits)

    def log_excess(width: int) -> float:
        return math.log(counts(rules.at_width(width)).parameters / parameters)

    step = math.lcm(rules.width_step(), math.gcd(devices, _MAX_WIDTH_SHARDS))
    width = nearest_root(range(step, MAX_WIDTH + 1, step), log_excess)
    recipe = _recipe_for_devices(rules, devices, width, budget / token_flops(rules.at_width(width)), anchor)
    _warn_of_repeats(recipe)

    size, tokens = counts(recipe).parameters, total_tokens(recipe)
    summary = {"parameters": size, "tokens": tokens, "flops": tokens * token_flops(recipe)}
    if not isinstance(fits.parametric, UnsupportedFit):
        summary |= _with_intervals({"loss": fits.parametric.loss(float(size), float(tokens))})
    return recipe, summary


def _rules_of_best_run(sweep: SweepFolder, fits: Fits) -> tuple[ScalingRules, Recipe | None]:
    """With its grid settings. If those tuned the optimizer or the batch size, its recipe is the anchor."""
    name = str(fits.points.run[np.argmin(fits.points.loss)])
    best = sweep.entries().get(name)
    if not best:
        raise UserError(f"{sweep.path / RESULTS} has a run '{name}' that the sweep lacks. Give a --recipe.")
    varied = schema.flatten(best.settings)
    rules = ScalingRules(best.base, best.config, [key for key in varied if schema.is_within(key, ["model"])])
    tuned = any(schema.is_within(key, ["optimizer", "train.batch_size"]) for key in varied)
    return rules, best.recipe if tuned else None


def _recipe_for_devices(
    rules: ScalingRules, devices: int, width: int, tokens: float, anchor: Recipe | None
) -> Recipe:
    """With a batch size that the devices divide. The microbatch is left for `auto` or `llm plan`."""
    auto_microbatch = rules.base.train.microbatch_size == "auto"
    if devices > 1:
        train = rules.base.train.replace(microbatch_size=None, ramp=None, stages=None)
        rules = dataclasses.replace(rules, base=rules.base.replace(train=train))
    recipe = rules.recipe(width, tokens, anchor)
    wanted = recipe.train.batch_size
    if wanted % devices:
        rules = dataclasses.replace(rules, config=rules.config.replace(batch_multiple=devices))
        recipe = rules.recipe(width, tokens, anchor)
    if recipe.train.batch_size > 2 * wanted:
        log.warning(
            f"{devices} devices need a batch size of {recipe.train.batch_size}, where the scaling rules give "
            f"{wanted}. The loss may be higher than predicted; use fewer devices."
        )
    return recipe.replace(train=recipe.train.replace(microbatch_size="auto")) if auto_microbatch else recipe


def _warn_of_repeats(recipe: Recipe) -> None:
    try:
        epochs = CorpusCache().epochs(recipe)
    except UserError as error:  # a sweep is often fitted on another machine
        log.warning("Check the recipe's corpora before training it. %s", error)
        return
    for name, count in epochs.items():
        if count > 1:
            log.warning(f"The recipe repeats '{name}' for {count:,.1f} epochs; the laws assume fresh text.")
