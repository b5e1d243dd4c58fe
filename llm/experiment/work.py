"""What a run trains on and how it is judged: here for pretraining, and in `tuning` for fine-tuning."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from jax.sharding import Mesh

from llm.convert import files
from llm.convert.stored import StoredModel
from llm.data import workers
from llm.data.loader import MOST_WORKERS, DataLoader
from llm.data.validation_set import FULL_SHARES, ValidationSet
from llm.experiment.build import build_objective, build_trainer
from llm.experiment.course import Past
from llm.experiment.donor import Donor, check_vocabulary
from llm.experiment.estimate.devices import Devices
from llm.experiment.estimate.workload import Workload
from llm.experiment.inheriting import open_run_inputs
from llm.experiment.inputs import Inputs, Opened
from llm.experiment.load import resuming
from llm.experiment.models import exact_name, open_on_all_hosts
from llm.experiment.recipe import Recipe
from llm.experiment.run import ORIGIN, Run
from llm.experiment.shares import mixture_table
from llm.model.config import NO_STACK
from llm.objectives.base import Objective
from llm.objectives.config import KINDS
from llm.training.best import Best
from llm.training.loop import Evaluation
from llm.training.trainer import Trainer
from llm.types import Params


class Work(Protocol):
    @property
    def inputs(self) -> Opened: ...

    def workload(self, recipe: Recipe, devices: Devices) -> Workload:
        """For the estimate of a step's memory."""

    def trainer(self, recipe: Recipe, mesh: Mesh) -> Trainer:
        """Makes the last checks, and says what is about to be trained. `recipe` has its layout settled."""

    def feeding(self, trainer: Trainer) -> Trainer:
        """With this work's rows, in place of those of one that was opened at another step."""

    def donor(self, wanted: Params) -> Donor | None: ...

    def pretrained(self) -> str | None:
        """What `donor` loads, as `hf:NAME@COMMIT` or `PATH, step N`. None for a start that loads nothing.

        All hosts must have called `trainer`.
        """

    def untrained_loss(self) -> float:
        """About the highest loss that a model with random weights has on any batch."""

    def evaluation(self, trainer: Trainer) -> Evaluation: ...

    def best(self, notes: Mapping[str, Any]) -> Best | None:
        """From a checkpoint's notes."""

    def store(self, folder: Path) -> None:
        """What a new run folder needs besides the tokenizer."""


def data_loader(inputs: Inputs, at_once: bool = False) -> DataLoader:
    """All hosts call it. `at_once` starts as many workers as it could come to, without waiting for need."""
    cores, limit = workers.cores(), inputs.recipe.data.workers
    if limit is None:
        limit = min(cores, MOST_WORKERS) if cores > 1 else 0
    else:
        at_once = True
    return DataLoader(inputs.stream, inputs.feed.batch, limit if at_once else 0, limit)


class Pretraining:
    def __init__(
        self, recipe: Recipe, past: Past, objective: type[Objective] | None, resumed: Run | None = None
    ) -> None:
        recipe = resuming(recipe, resumed) if resumed else recipe
        self.inputs, self._past, self._objective = open_run_inputs(recipe, past, resumed), past, objective
        self._resumed = resumed

    @functools.cached_property
    def _pretrained(self) -> StoredModel | None:
        location = self.inputs.recipe.init_from
        return open_on_all_hosts(location) if location and not self._resumed else None

    def workload(self, recipe: Recipe, devices: Devices) -> Workload:
        return Workload(recipe, devices, build_objective(recipe, self.inputs.feed, custom=self._objective))

    def trainer(self, recipe: Recipe, mesh: Mesh) -> Trainer:
        if self._pretrained and not recipe.init_partial:  # before the step is compiled
            check_vocabulary(self._pretrained, self.inputs.tokenizer)
        stream = self.inputs.stream
        mixture_table(recipe, stream.corpora, stream.shape, self._past)
        return build_trainer(recipe, self.inputs.feed, stream.rows, mesh, self._objective)

    def feeding(self, trainer: Trainer) -> Trainer:
        stream, timeline = self.inputs.stream, self.inputs.course.timeline
        announce = stream.announce if stream.remote else None
        # A user's class may live in a script or a notebook, which a worker cannot import.
        loader = None if self._objective else data_loader(self.inputs)
        return dataclasses.replace(
            trainer, rows=stream.rows, timeline=timeline, announce=announce, loader=loader
        )

    def donor(self, wanted: Params) -> Donor | None:
        stored, tokenizer = self._pretrained, self.inputs.tokenizer
        if not stored:
            return None
        keeps_all_rows = self.inputs.inherited and tokenizer.vocab_size <= stored.need_tokenizer().vocab_size
        rows = stored.config.vocab_size if keeps_all_rows else None
        return Donor(stored, self.inputs.recipe, wanted, tokenizer, rows)

    def pretrained(self) -> str | None:
        return exact_name(self._pretrained) if self._pretrained else None

    def untrained_loss(self) -> float:
        objective, coin = self.inputs.recipe.objective, math.log(2)
        if objective.kind in KINDS[NO_STACK] and objective.negatives:
            return (1 + objective.negatives) * coin
        loss = math.log(self.inputs.tokenizer.vocab_size)
        if objective.kind == "replaced_token":
            return loss + objective.discriminator_weight * coin
        return loss + coin if objective.sentence_task else loss

    def evaluation(self, trainer: Trainer) -> Evaluation:
        recipe = self.inputs.recipe
        if not recipe.eval.every:
            return lambda params: {}
        measures_text = recipe.objective.kind == "causal"  # only a loss on every token does
        held_out = ValidationSet(self.inputs.stream, recipe.eval.tokens, measures_text)
        if len(held_out) > FULL_SHARES:  # each corpus's last microbatch is padded
            trainer = trainer.with_microbatch_near(held_out.samples / len(held_out))
        if held_out:
            rows, _ = next(iter(held_out.values()))
            trainer.compile_evaluation(rows)
        return lambda params: trainer.evaluate(params, held_out)

    def best(self, notes: Mapping[str, Any]) -> None:
        return None

    def store(self, folder: Path) -> None:
        if self._pretrained and self.inputs.inherited and self.inputs.inherited.tokenizer_files:
            (folder / ORIGIN).mkdir()
            files.copy_companions(self._pretrained.folder, folder / ORIGIN)
