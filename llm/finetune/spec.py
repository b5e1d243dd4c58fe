"""Fine-tuning as the work of a run."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from llm.config.finetune import TuningConfig
from llm.config.model import Execution
from llm.config.recipe import Recipe
from llm.convert import files
from llm.convert.opening import exact_name, open_on_all_hosts, weightless
from llm.convert.stored import flat, nested
from llm.data.noise import Vocabulary
from llm.data.schedule import EXAMPLES, DataState
from llm.data.shuffle import permute
from llm.distributed.mesh import describe_mesh
from llm.distributed.watchdog import heartbeat
from llm.finetune import batches
from llm.finetune import batches as finetune_batches
from llm.finetune.evaluator import TaskEvaluator
from llm.finetune.examples import Examples, check_overlap, read_examples
from llm.finetune.heads import adapt, inheritance
from llm.finetune.objective import FineTune
from llm.inference.loading import inference_options
from llm.model import flops
from llm.model.lora import Lora
from llm.model.transformer import PLAIN, Transformer
from llm.objectives.collators.base import Collator
from llm.pretrained.weights import PretrainedWeights
from llm.readers.fields import listed
from llm.training import build
from llm.training.checkpoints import BestStep
from llm.training.device_loader import DeviceLoader
from llm.training.inputs import RunInputs
from llm.training.layout.workload import Devices, Workload
from llm.training.run_dir import MODEL, ORIGIN, Run
from llm.training.spec import TrainSpec
from llm.training.step import TrainState, trained
from llm.training.trainer import Evaluator, Trainer
from llm.training.xla_flags import step_options
from llm.types import Batch

log = logging.getLogger(__name__)


VALID = "valid"
_PADDED = 4  # rows that are this many times the mean example deserve a word


def _with_length(recipe: Recipe, length: int) -> Recipe:
    return recipe.model_copy(update={"data": recipe.data.replace(seq_len=length)})


def _as_begun(config: TuningConfig, stored: TuningConfig | None) -> TuningConfig:
    """A run goes on reading special tokens as it began to. `stored` is its own config."""
    if not stored:
        return config.replace(parse_prefix=config.parse_prefix is not False)
    if config.parse_prefix is None:
        config = config.replace(parse_prefix=stored.parse_prefix)
    if config.special_tokens in (None, stored.special_tokens or "text"):
        config = config.replace(special_tokens=stored.special_tokens)
    return config


class FineTuning(TrainSpec):
    def __init__(self, recipe: Recipe, data_state: DataState, resumed: Run | None) -> None:
        assert recipe.finetune and recipe.init_from
        stored = resumed.recipe.finetune if resumed else None
        config = _as_begun(recipe.finetune, stored)
        by_record = bool(stored and not stored.label_format)
        train = read_examples(
            config.train_files, config, True, config.train_targets, stored, training=True, by_record=by_record
        )
        if resumed and stored:
            self._base = weightless(resumed)
        else:
            self._base = open_on_all_hosts(recipe.init_from, [config.from_step] if config.from_step else ())
        self._loads_weights = not resumed and not config.from_scratch
        self._adapted = adapt(self._base, recipe.replace(finetune=config), train)
        task = self._adapted.task
        valid: Examples | None = None
        if config.valid_files:
            own = config.replace(label_format=None)  # the training files' holds, where it fits
            valid = read_examples(
                config.valid_files, own, True, config.valid_targets, task.config, by_record=by_record
            )
        if not stored:  # the examples of a run cannot change
            train.check_special_tokens(task.template.tokenizer, config)
            if valid:
                valid.check_special_tokens(task.template.tokenizer, config)
                check_overlap(train, valid)
        if config.hold_out:  # the questions about one context give each other away
            train, valid = train.split(config.hold_out, slice(1 if config.task == "span" else 0, None))
            log.info("Held out %s examples for validation.", f"{len(valid):,}")
        self._batch, self._valid, digests = task.encode(train).batch, None, {EXAMPLES: train.digest}
        if valid:
            self._valid, digests[VALID] = (valid, task.encode(valid)), valid.digest

        self._count, self._examples = len(self._batch.targets), len(train)
        recipe = self._settled(recipe)
        self._read = self._batch.source or self._batch.tokens
        # `data.seq_len` only limits a row. Tokens are counted as they are, those of each choice too.
        sizes, counted = {EXAMPLES: self._read.ids.size}, _with_length(recipe, self._read.ids[0].size)
        schedule = data_state.schedule_for(counted, sizes)
        # Nothing is inherited, since the description of the model has it all.
        self.inputs = RunInputs(recipe, task.template.tokenizer, schedule, digests, sizes, inherited=None)

    def _settled(self, recipe: Recipe) -> Recipe:
        """With nothing left for the files to decide, so that the run's own recipe means the same."""
        config: Any = self._adapted.task.config
        epoch = self._count / recipe.train.batch_size
        steps = math.ceil(config.epochs * epoch) if config.epochs else recipe.train.steps
        every = recipe.eval.every
        if "every" not in recipe.eval.model_fields_set:
            every = min(every, math.ceil(epoch))
        return recipe.replace(
            model=self._adapted.description.model,
            finetune=config.replace(epochs=None),
            train=recipe.train.replace(steps=steps),
            eval=recipe.eval.replace(every=every),
        )

    def _rows(self, positions: Sequence[int]) -> Batch:
        mixture, seed = self.inputs.data_schedule.mixture, self.inputs.recipe.train.seed
        draws = (divmod(mixture[position][1], self._count) for position in positions)
        rows = [permute(place, self._count, "examples", seed, epoch) for epoch, place in draws]
        return batches.take(self._batch, np.array(rows))

    def _objective(self, model: Transformer) -> FineTune:
        recipe, (task, description, _) = self.inputs.recipe, self._adapted
        assert recipe.finetune
        lora = Lora(recipe.finetune.lora, task.template.marks) if recipe.finetune.lora else None
        collator = Collator(recipe.objective, recipe.data, Vocabulary(self.inputs.tokenizer))
        weight = recipe.finetune.lm_weight if task.template.layout == "extract" else 0.0
        return FineTune(model, collator, description.head, weight, lora)

    def workload(self, recipe: Recipe, devices: Devices) -> Workload:
        objective, row = (
            self._objective(build.build_model(recipe, PLAIN)),
            batches.take(self._batch, slice(1)),
        )
        return Workload(_with_length(recipe, self._read.ids[0].size), devices, objective, row)

    def build_trainer(self, recipe: Recipe, mesh: Mesh) -> Trainer:
        batches = self.inputs.data_schedule.batches
        build.check_split(_with_length(recipe, self._read.ids.shape[-1]), mesh)

        def objective_with(options: Execution) -> FineTune:
            return self._objective(build.build_model(recipe, options))

        options = build.resolve_execution(recipe, self._batch, mesh.devices.flat[0], objective_with)
        objective = objective_with(options)
        self._announce(objective, mesh)
        loader = DeviceLoader(objective, recipe, mesh, batches, self._rows)
        return Trainer(objective, recipe, mesh, loader, step_options(mesh, options, recipe.train))

    def _announce(self, objective: FineTune, mesh: Mesh) -> None:
        (task, description, kept), batches = self._adapted, self.inputs.data_schedule.batches
        shapes, width = objective.shapes(None), self._read.ids.shape[-1]
        mean = float(finetune_batches.lengths(self._read).mean())
        log.info(
            "Examples: %s, in rows of %d tokens (mean %.0f), for %.3g epochs.",
            *(f"{self._examples:,}", width, mean, batches.rows(batches.steps).stop / self._count),
        )
        if width > max(_PADDED * mean, 64):
            log.warning("Most of each row is padding. A lower data.seq_len would cut the longest examples.")
        way = "text to text" if task.generates else f"{'its own' if kept else 'a new'} head"
        labels = f", labels {listed(task.config.labels)}" * bool(task.config.labels)
        log.info("Task: %s, with %s%s.", task.config.task, way, labels)
        log.info(
            "Model: %s, %s parameters, of which %s train. Devices: %s.",
            description.model.family,
            *(f"{flops.parameters(each):,}" for each in (shapes, trained(objective, shapes))),
            describe_mesh(mesh),
        )
        if not self._valid:
            log.warning("There is neither --valid nor --hold-out, so the last step is the result.")

    def init_state(self, trainer: Trainer) -> TrainState:
        recipe, tokenizer, wanted = self.inputs.recipe, self.inputs.tokenizer, trainer.abstract_state.params
        if not self._loads_weights:
            return trainer.init_state()
        base = inheritance(self._base, self._adapted, set(flat(wanted)))
        expected = {n: x for n, x in flat(wanted).items() if n in base.weights or n.startswith("backbone/")}
        # With the same tokenizer, even the rows that pad a table stay as they are.
        ids = base.config.vocab_size if tokenizer is self._base.tokenizer else None
        weights = PretrainedWeights(base, recipe, nested(expected), tokenizer, ids)
        state = trainer.init_state()
        return state._replace(params=weights.load_into(state.params))

    def pretrained_name(self) -> str | None:
        return exact_name(self._base) if self._loads_weights else None

    def untrained_loss(self) -> float:
        config, targets = self.inputs.recipe.finetune, np.asarray(self._batch.targets)
        assert config
        guess = math.log(self.inputs.tokenizer.vocab_size)  # no head has more outputs, as a rule
        task = max(guess, float(np.square(targets).max())) if config.task == "regress" else guess
        return task + config.lm_weight * guess if self._adapted.task.template.layout == "extract" else task

    def evaluators(self, trainer: Trainer) -> list[Evaluator]:
        if not self._valid:
            return []
        config = self._adapted.description.model
        objective = self._objective(
            Transformer(config, inference_options(config, self.inputs.recipe.execution))
        )
        evaluator = TaskEvaluator(
            self._adapted.task, objective, trainer.mesh, lambda done, total: heartbeat("validating")
        )
        validate = evaluator.validation(*self._valid)
        return [lambda params: {f"eval/{VALID}/{name}": value for name, value in validate(params).items()}]

    def best_step(self) -> BestStep | None:
        if not self._valid:
            return None
        return BestStep(f"eval/{VALID}/{self._adapted.task.main}", f"eval/{VALID}/loss")

    def write_files(self, folder: Path) -> None:
        description = self._adapted.description
        (folder / MODEL).write_text(description.model_dump_json(indent=1), encoding="utf-8")
        if not description.tokenizer:
            (folder / ORIGIN).mkdir()
            files.copy_companions(self._base.folder, folder / ORIGIN)
