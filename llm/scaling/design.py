"""The runs that a sweep stands for."""

import bisect
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pydantic

from llm import schema
from llm.errors import UserError
from llm.experiment.plan import with_known_vocabulary
from llm.experiment.recipe import Recipe, timeline
from llm.scaling.config import MAX_RUNS, Sweep, SweepConfig
from llm.scaling.rules import Rules, counts, length, token_flops
from llm.schema import Key

_SIZES, _TOKENS_PER_PARAMETER = 5, 20


class Trial(pydantic.BaseModel):
    """One run. Part of the sweep's stored format."""

    name: str
    budget: float | None
    settings: dict[str, Any]
    """Its values of the grid's keys."""
    base: Recipe
    """With those, before the rules."""
    recipe: Recipe
    parameters: int
    non_embedding_parameters: int
    tokens: int
    flops: float

    @property
    def steps(self) -> int:
        return timeline(self.recipe).steps

    def order(self) -> tuple[float, int]:
        return self.budget or self.flops, self.parameters


def trials(sweep: Sweep, begun: Sequence[Trial] = ()) -> list[Trial]:
    """The cheapest first. `begun` are the runs that the sweep's folder has already."""
    config = sweep.config
    lengths = config.budgets or config.tokens or config.tokens_per_parameter or [None]
    sizes = config.sizes or len(config.widths or ()) or (_SIZES if config.budgets else 1)
    if (runs := math.prod(map(len, sweep.grid.values())) * len(lengths) * sizes) > MAX_RUNS:
        raise UserError(f"The sweep has {runs:,} runs, and the limit is {MAX_RUNS:,}. Split it up.")
    found: dict[str, Trial] = {}
    for values in itertools.product(*sweep.grid.values()):
        for trial in _of_one_setting(sweep, dict(zip(sweep.grid, values, strict=True)), begun):
            if trial.name in found:
                raise UserError(f"Two of the sweep's values make the same run, {trial.name}. Remove one.")
            found[trial.name] = trial
    return sorted(found.values(), key=Trial.order)


def _of_one_setting(sweep: Sweep, values: Mapping[Key, Any], begun: Sequence[Trial]) -> Iterator[Trial]:
    base = schema.overlay(sweep.base, values, sweep.origins, "sweep.grid")
    if base.init_from and base.init_from != sweep.base.init_from:
        sweep = sweep.starting_from(base.init_from)
        base = schema.overlay(sweep.base, values, sweep.origins, "sweep.grid")
    base = with_known_vocabulary(base)
    known = schema.flatten(base.model_dump(mode="json"))
    settings = {
        (dotted := ".".join(key)): value and known.get(dotted, value) for key, value in values.items()
    }
    if begun:
        # A run's name comes from its settings, which format 1 stored as they were typed within a section.
        settings = next((old.settings for old in begun if _typed(old.settings) == settings), settings)
        earlier = next((old for old in begun if old.settings == settings), begun[0]).base
        base = _following(base, earlier)
        derived_rate = sweep.derived_rate and ("optimizer", "learning_rate") not in values
        if derived_rate and earlier.init_from == base.init_from:  # its runs keep the rate that they had
            rate = earlier.optimizer.learning_rate
            base = base.replace(optimizer=base.optimizer.replace(learning_rate=rate))
    rules = Rules(base, sweep.config, schema.flatten(settings).keys())
    for name, budget, recipe in _sized(rules):
        if not recipe.eval.every:
            raise UserError("A sweep compares validation losses, so eval.every cannot be 0.")
        size, parts = counts(recipe), [name, *itertools.starmap(_label, settings.items())]
        name = "-".join(filter(None, parts))
        yield Trial(
            name=name if len(name) < 100 else f"{name[:90]}-{_digest(name)}",
            budget=budget,
            settings=settings,
            base=base,
            recipe=recipe,
            parameters=size.parameters,
            non_embedding_parameters=size.parameters - size.embedding_parameters,
            tokens=length(recipe),
            flops=length(recipe) * token_flops(recipe),
        )


def _typed(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: schema.typed(Recipe, tuple(key.split(".")), value) for key, value in settings.items()}


def _following(base: Recipe, earlier: Recipe) -> Recipe:
    """A sweep that has begun keeps what decides its batches. The rules round them by a fixed microbatch."""
    if base.train.microbatch_size == "auto":
        kept: dict[Key, Any] = {("train", "microbatch_size"): earlier.train.microbatch_size}
        base = schema.overlay(base, kept, {}, "With the microbatch that the sweep began with")
    return base.replace(train=base.train.following(earlier.train))


def _sized(rules: Rules) -> Iterator[tuple[str, float | None, Recipe]]:
    config = rules.config
    if not config.resizes:
        yield "", None, rules.base
    elif config.budgets:
        for budget in config.budgets:
            for width in _widths_for(rules, config, budget):
                recipe = rules.recipe(width, budget / token_flops(rules.shaped(width)))
                yield f"flops{_number(budget)}-width{width}", budget, recipe
    else:
        for width in config.widths or [rules.base.model.width]:
            size = counts(rules.shaped(width)).parameters
            lengths: dict[str, float] = {f"-tokens{_number(n)}": n for n in config.tokens or ()}
            lengths |= {f"-ratio{_number(n)}": n * size for n in config.tokens_per_parameter or ()}
            for name, tokens in (lengths or {"": length(rules.base)}).items():
                yield f"width{width}{name}", None, rules.recipe(width, tokens)


def _widths_for(rules: Rules, config: SweepConfig, budget: float) -> Sequence[int]:
    """Neighbours on the ladder, around the one at which the budget buys the wanted tokens per parameter."""
    ladder, wanted = rules.ladder(), (config.tokens_per_parameter or [_TOKENS_PER_PARAMETER])[0]
    sizes = config.sizes or (len(ladder) if config.widths else _SIZES)

    def excess(width: int) -> float:
        recipe = rules.shaped(width)
        return math.log(wanted * counts(recipe).parameters * token_flops(recipe) / budget)

    above = bisect.bisect(ladder, 0.0, key=excess)
    near = range(max(0, above - 1), min(len(ladder), above + 1))
    middle = min(near, key=lambda n: abs(excess(ladder[n])))
    first = max(0, min(middle - sizes // 2, len(ladder) - sizes))
    return ladder[first : first + sizes]


def _number(value: float) -> str:
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:g}")


def _label(key: str, value: Any) -> str:
    """For a folder's name."""
    text = _number(value) if isinstance(value, float) else json.dumps(value, sort_keys=True).strip('"')
    name = re.sub(r"\W", "", key.rpartition(".")[2], flags=re.ASCII)
    if not re.fullmatch(r"[-a-z0-9._]{1,20}", text):
        words = re.findall(r"[a-z0-9][-a-z0-9.]*", re.sub(r'"[^"]*":', "", text).lower())
        text = f"{'_'.join(words)[-20:]}_{_digest(text)}"
    return f"{name}_{text}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]
