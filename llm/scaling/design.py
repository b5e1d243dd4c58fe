"""One dial for a model's shape: its width.

A recipe at another size and length. Each rule starts from the recipe's own values.

Porian et al. 2024 trace Kaplan's exponent to three errors: FLOPs without the output layer, a warm-up that
is too long for small models, and one learning rate, batch and beta2 for all sizes.

The runs that a sweep stands for.

Under warm-up-stable-decay, runs that differ only in length take the same steps until one decays.
"""

import bisect
import dataclasses
import hashlib
import itertools
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pydantic

from llm.config import loader, schema
from llm.config.model import ModelConfig, StackConfig
from llm.config.recipe import Recipe
from llm.config.schema import Key
from llm.data.schedule import batch_schedule
from llm.errors import UserError
from llm.planning.counts import Counts, count
from llm.scaling.config import MAX_RUNS, Sweep, SweepConfig
from llm.training.inputs import with_known_vocabulary
from llm.training.schedule import rate_factor

_RUNGS = 3  # in a doubling of the width, which makes each about twice as large as the last
MAX_WIDTH = 1 << 16

_RATE_POWER = -0.36  # their fit
_SMALL_BATCH, _SMALL_BATCH_BETA2 = 192 * 2048, 0.99
_LONGEST_WARMUP = 0.2
_EVALUATIONS = 8
_AUTO_UNIT = 32  # of larger batches, so that `auto` has microbatches to choose from

_counted: dict[str, Counts] = {}

_SIZES, _TOKENS_PER_PARAMETER = 5, 20

_OF_THE_LENGTH: Any = {"train": {"steps", "tokens"}, "schedule": {"decay_tokens"}, "eval": {"every"}}


def nearest_multiple(value: float, of: int) -> int:
    return of * max(1, round(value / of))


def width_step(model: ModelConfig, tensor: int) -> int:
    """Widths that are multiples of it keep the width of a head."""
    return (
        math.lcm(
            *(max(2, model.width // stack.heads if stack.heads else 8) for stack in model.stacks.values())
        )
        * tensor
    )


def ladder(model: ModelConfig, tensor: int) -> Iterator[int]:
    step, last = width_step(model, tensor), 0
    for rung in range(-16 * _RUNGS, 16 * _RUNGS):
        if last < (width := nearest_multiple(model.width * 2 ** (rung / _RUNGS), step)) <= MAX_WIDTH:
            yield (last := width)


def resized(model: ModelConfig, width: int, depth_power: float, tensor: int) -> ModelConfig:
    if width == model.width:
        return model
    if width > MAX_WIDTH:
        raise UserError(f"sweep.widths: {width:,} is over the limit of {MAX_WIDTH:,}.")
    ratio = width / model.width

    def in_proportion(size: int | None) -> int | None:
        return size and nearest_multiple(size * ratio, math.gcd(size, width, 128))

    def stack(old: StackConfig) -> StackConfig:
        layers = nearest_multiple(old.layers * ratio**depth_power, len(old.windows))
        if old.recurrent:
            return old.replace(layers=layers)
        heads = _heads(old, width, old.heads * ratio, tensor)
        groups = [n for n in range(1, heads + 1) if heads % n == 0]
        wanted = 1 if old.kv_heads == 1 else heads * (old.kv_heads or 1) / old.heads
        return old.replace(
            layers=layers,
            heads=heads,
            kv_heads=old.kv_heads and min(groups, key=lambda n: abs(math.log(n / wanted))),
            mlp_width=in_proportion(old.mlp_width),
        )

    try:
        stacks = {name: stack(old) for name, old in model.stacks.items()}
        return model.replace(width=width, embedding_width=in_proportion(model.embedding_width), **stacks)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UserError(
            f"sweep.widths: at {width}, {problem}. Choose a multiple of {width_step(model, tensor)}."
        ) from None


def _heads(stack: StackConfig, width: int, wanted: float, tensor: int) -> int:
    def fits(heads: int) -> bool:
        wide = max(heads, min(2 * heads, 16)) if stack.block == "evolved" else heads
        return bool(stack.head_width) or width % (2 * heads) == width % wide == 0

    counts = filter(fits, range(tensor, max(width, tensor) + 1, tensor))
    if (found := min(counts, key=lambda heads: abs(math.log(heads / wanted)), default=None)) is None:
        raise UserError(
            f"sweep.widths: {width} does not split into heads. Choose a multiple of {2 * tensor}."
        )
    return found


def counts(recipe: Recipe) -> Counts:
    """Counting traces the model, and many runs share one."""
    shape: Any = {"model": True, "objective": True, "data": {"seq_len", "target_len"}}
    if (key := recipe.model_dump_json(include=shape)) not in _counted:
        _counted[key] = count(recipe)
    return _counted[key]


def length(recipe: Recipe) -> int:
    return batch_schedule(recipe).tokens(batch_schedule(recipe).steps)


def token_flops(recipe: Recipe) -> float:
    return counts(recipe).dense_row_flops / recipe.data.seq_len


@dataclasses.dataclass(frozen=True)
class Rules:
    base: Recipe
    config: SweepConfig
    fixed: Collection[str] = ()
    """Dotted keys that the grid has set."""

    @property
    def _tensor(self) -> int:
        return max(1, self.base.mesh.tensor)

    def ladder(self) -> list[int]:
        return sorted(self.config.widths or ladder(self.base.model, self._tensor))

    def width_step(self) -> int:
        return width_step(self.base.model, self._tensor)

    def shaped(self, width: int) -> Recipe:
        """Only the model changes."""
        base = self.base
        if base.init_from and width != base.model.width:
            raise UserError("A model that starts from init_from has one width. Sweep its tokens, or a grid.")
        model = resized(base.model, width, self.config.depth_power, self._tensor)
        if not (model.mup or model.init == "fan_in" or self._keeps("model.init_std")):
            model = model.replace(init_std=_rounded(model.init_std * (base.model.width / width) ** 0.5))
        return loader.overlay(base.replace(model=model), self._fixed_shape(), {}, f"At width {width}")

    def _fixed_shape(self) -> dict[schema.Key, Any]:
        model = schema.flatten(self.base.model.model_dump(), "model.")
        return {tuple(key.split(".")): model[key] for key in self.fixed if key in model}

    def recipe(self, width: int, tokens: float, anchor: Recipe | None = None) -> Recipe:
        """The learning rate and the batch start from those of `anchor`, by default the base."""
        shaped, anchor = self.shaped(width), anchor or self.base
        size, total = counts(shaped).parameters, length(self.base)
        growth = size / counts(anchor).parameters
        # Branches share their first steps, so their batch cannot depend on their length.
        batch = self._batch(anchor, growth if shaped.schedule.kind == "wsd" else tokens / length(anchor))
        step_tokens = batch * shaped.data.seq_len
        steps = max(1, round(tokens / step_tokens))
        tokens = steps * step_tokens

        rules: dict[str, Any] = {"train.steps": steps, "train.ramp": None, "train.stages": None}
        rules["train.batch_size"] = batch
        power = self.config.learning_rate_power
        power = (0 if shaped.model.mup else _RATE_POWER) if power is None else power
        rules["optimizer.learning_rate"] = _rounded(anchor.optimizer.learning_rate * growth**power)
        if step_tokens <= _SMALL_BATCH and "beta2" not in shaped.optimizer.unread(shaped.optimizer.kind):
            rules["optimizer.beta2"] = max(shaped.optimizer.beta2, _SMALL_BATCH_BETA2)
        if not any(f"schedule.warmup_{unit}" in self.fixed for unit in ("tokens", "steps", "fraction")):
            rules["schedule.warmup_tokens"] = min(size, round(_LONGEST_WARMUP * tokens))
        if decay := shaped.schedule.decay_tokens:
            rules["schedule.decay_tokens"] = max(1, round(decay * tokens / total))
        schedules: dict[tuple[str, ...], Any] = {}
        for name, corpus in shaped.data.corpora.items():
            if corpus.schedule:
                turns = {max(1, round(at * tokens / total)): weight for at, weight in corpus.schedule}
                schedules["data", "corpora", name, "schedule"] = [*turns.items()]
        shaped = loader.overlay(shaped, schedules, {}, "The corpora's schedules") if schedules else shaped
        rules["eval.every"] = -(-steps // _EVALUATIONS)
        values = {tuple(key.split(".")): value for key, value in rules.items() if not self._keeps(key)}
        return loader.overlay(shaped, values, {}, f"At width {width} and {tokens:,} tokens")

    def _batch(self, anchor: Recipe, growth: float) -> int:
        train, mesh = self.base.train, self.base.mesh
        if self._keeps("train.batch_size"):
            return train.batch_size
        wanted = anchor.train.batch_size * growth**self.config.batch_power
        ways = math.prod(size for size in (mesh.data, mesh.fsdp) if isinstance(size, int) and size > 0)
        unit = (
            math.gcd(train.batch_size, _AUTO_UNIT)
            if train.microbatch_size == "auto"
            else train.microbatch_size
        )
        smallest = min(unit or train.batch_size, train.batch_size)
        multiple = self.config.batch_multiple or math.lcm(math.gcd(smallest, 8), ways)
        batch = nearest_multiple(wanted, multiple)
        if unit and batch > unit:
            return nearest_multiple(wanted, math.lcm(unit, multiple))
        return batch

    def _keeps(self, key: str) -> bool:
        return schema.is_within(key, (*self.config.keep, *self.fixed))


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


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
        return batch_schedule(self.recipe).steps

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
    base = loader.overlay(sweep.base, values, sweep.origins, "sweep.grid")
    if base.init_from and base.init_from != sweep.base.init_from:
        sweep = sweep.starting_from(base.init_from)
        base = loader.overlay(sweep.base, values, sweep.origins, "sweep.grid")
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
        base = loader.overlay(base, kept, {}, "With the microbatch that the sweep began with")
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


def families(trials: Iterable[Trial]) -> list[list[Trial]]:
    """Each from its shortest run to its trunk. Most other schedules make families of one."""
    found: dict[str, list[Trial]] = {}
    for trial in trials:
        schedule = trial.recipe.schedule
        shares = schedule.kind in ("wsd", "constant", "inverse_sqrt") and not schedule.warmup_fraction
        key = trial.recipe.model_dump_json(exclude=_OF_THE_LENGTH) if shares else trial.name
        found.setdefault(key, []).append(trial)
    return [sorted(family, key=lambda trial: trial.tokens) for family in found.values()]


def shared_steps(branch: Trial, trunk: Trial) -> int:
    """The branch takes at least its last step itself, which evaluates it."""
    if branch is trunk:
        return 0
    ours, theirs = ((trial.recipe.schedule, batch_schedule(trial.recipe)) for trial in (branch, trunk))
    steps = range(1, branch.steps)
    return bisect.bisect_left(steps, True, key=lambda n: rate_factor(*ours, n) != rate_factor(*theirs, n))


def cost(family: Sequence[Trial]) -> dict[str, float]:
    """The FLOPs that each run adds."""
    shared = {
        trial.name: batch_schedule(trial.recipe).tokens(shared_steps(trial, family[-1])) for trial in family
    }
    return {trial.name: trial.flops * (1 - shared[trial.name] / trial.tokens) for trial in family}
