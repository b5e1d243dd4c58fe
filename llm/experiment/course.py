"""Which rows each step of a run takes, through every change of batch and mixture. Part of the run format."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from llm.data.config import CorpusConfig
from llm.data.mixture import Mixing
from llm.experiment.recipe import Recipe
from llm.experiment.record import Start
from llm.training.schedule import Phase, Timeline

EXAMPLES = "train"  # in fine-tuning, they are the one corpus


class Past(NamedTuple):
    """What a run has behind it at a checkpoint. By default, nothing."""

    phases: tuple[Phase, ...] = ()
    step: int = 0
    row: int = 0
    mixing: Mixing = Mixing()
    languages: tuple[str, ...] = ()
    sizes: Mapping[str, int] = MappingProxyType({})
    """Of all the corpora that it has had."""

    def go_on(self, recipe: Recipe, sizes: Mapping[str, int]) -> "Course":
        """The recipe decides the steps after the checkpoint. `sizes` has its corpora's training tokens."""
        data = recipe.data.replace(corpora={EXAMPLES: CorpusConfig()}) if recipe.finetune else recipe.data
        known = {**self.sizes, **sizes}
        return Course(
            Timeline(recipe.train, recipe.data.seq_len, self.phases, self.step, self.row),
            self.mixing.then(self.row, data, sizes),
            recipe.data.languages or (),
            self.sizes if known == self.sizes else known,  # so that many restarts hold one copy
        )


class Course(NamedTuple):
    timeline: Timeline
    mixing: Mixing
    languages: tuple[str, ...]
    sizes: Mapping[str, int]

    def until(self, step: int, skipped_through: int | None = None) -> Past:
        """With `skipped_through`, the rows of the steps up to that one count as drawn too."""
        row, mixing = self.timeline.rows(step + 1).start, self.mixing
        if skipped_through:
            mixing = mixing.skipping(row, self.timeline.rows(skipped_through).stop)
        phases = tuple(phase for phase in self.timeline.phases if phase.first_step <= step)
        return Past(phases, step, row, mixing, self.languages, self.sizes)

    def new_data(self) -> set[int]:
        """For each change of mixture, the steps with its first row and with its first whole batch."""
        timeline, steps = self.timeline, set()
        for row in self.mixing.changes():
            step = timeline.first_step_with((row + 1) * timeline.seq_len)
            steps |= {step, step + (timeline.rows(step).start < row)}
        return steps


class Leg(NamedTuple):
    """A start that still counts: no later one began from its checkpoint or an earlier one."""

    start: Start
    past: Past
    course: Course


class History:
    def __init__(self, starts: Iterable[Start] = ()) -> None:
        self.legs: list[Leg] = []
        for start in starts:
            past = self.past(start.step, start.skipped_through)
            while self.legs and self.legs[-1].start.step >= start.step:
                self.legs.pop()
            self.legs.append(Leg(start, past, past.go_on(start.recipe, start.sizes)))

    @property
    def timeline(self) -> Timeline:
        """The run's steps as its last start has them. Their number is the run's length."""
        return self.legs[-1].course.timeline

    def leg(self, step: int) -> Leg:
        """The one that trained `step`, or will."""
        return next(leg for leg in reversed(self.legs) if leg.start.step < step)

    def data_position(self, step: int) -> dict[str, Any]:
        """The samples that the weights of `step` have been trained on. Each checkpoint holds this."""
        start, _, course = self.leg(step)
        past = course.until(step)
        return {"seed": start.recipe.train.seed, "samples": past.row, "drawn": past.mixing.drawn(past.row)}

    def past(self, step: int, skipped_through: int | None = None) -> Past:
        """At the checkpoint of `step`. A rewind to it stays in force."""
        if not step:
            return Past()
        if skipped_through:
            return self.legs[-1].course.until(step, skipped_through)
        leg = self.leg(step + 1)
        return leg.past if leg.start.step == step else leg.course.until(step)
