"""A fine-tuned model on users' files: its predictions, and their scores."""

import dataclasses
from collections.abc import Sequence

from llm import schema, sharding
from llm.convert.stored import StoredModel
from llm.data.config import DataConfig
from llm.data.vocabulary import Vocabulary
from llm.errors import UserError
from llm.evaluation.metrics import Result
from llm.experiment import runtime
from llm.experiment.adapting import head_kind, template_of
from llm.experiment.models import open_model
from llm.experiment.serving import load_for_inference
from llm.finetuning.config import OF_THE_FILES, FinetuneConfig
from llm.finetuning.examples import Examples, read_examples
from llm.finetuning.judge import Judge, Progress
from llm.finetuning.objective import FineTune
from llm.finetuning.settling import named
from llm.finetuning.tasks import TASKS, Task
from llm.finetuning.tasks.base import Prediction, warn_of
from llm.inference.placing import inference_options
from llm.model.transformer import Transformer
from llm.objectives.config import ObjectiveConfig
from llm.objectives.feeds import Feed
from llm.training.config import MeshConfig


class _Lengths(schema.Config):
    seq_len: schema.Count | None = None
    target_len: schema.Count | None = None


class _Settings(schema.Config):
    """Under the keys that they have in a recipe."""

    finetune: FinetuneConfig
    data: _Lengths = _Lengths()


@dataclasses.dataclass(frozen=True)
class Predictor:
    stored: StoredModel
    task: Task

    @classmethod
    def open(cls, location: str, step: int | None, name: str | None, overrides: Sequence[str]) -> "Predictor":
        """`name` is the task's. Reads no weight yet."""
        stored = open_model(location, () if step is None else (step,))
        settings, head = schema.amend(_as_trained(stored, name), overrides), stored.description.head
        config = settings.finetune
        template = template_of(stored, config, stored.config)
        if template.layout != "text":
            if (
                not head
                or head.task != head_kind(config.task)
                or _is_score(stored) != (config.task == "regress")
            ):
                has = f"its head is for {_task_of(stored)}" if head else "it has none"
                raise UserError(
                    f"{stored.name} has no head for {config.task}: {has}. `llm finetune` gives it one."
                )
            if config.task in ("classify", "tag"):
                config = config.replace(labels=named(config.labels, head.labels))
        elif config.task == "classify" and not config.labels:
            raise UserError(f"{stored.name} writes its labels as text. Name them: finetune.labels=a,b.")
        return cls(
            stored, TASKS[config.task](config, template, settings.data.seq_len, settings.data.target_len)
        )

    def read(self, names: Sequence[str], labelled: bool, targets: Sequence[str] = ()) -> Examples:
        examples = read_examples(names, self.task.config, labelled, targets, self.stored.description.task)
        examples.check_special_tokens(self.task.template.tokenizer, self.task.config)
        return examples

    def predict_rows(
        self, examples: Examples, sizes: MeshConfig, progress: Progress
    ) -> list[Prediction | None]:
        """None for a row that has no text."""
        asked = dataclasses.replace(examples, items=[each for each in examples if not each.empty])
        warn_of(
            examples, (n for n, each in enumerate(examples) if each.empty), "have no text, and no prediction"
        )
        found = iter(self.predict(asked, sizes, progress) if asked else ())
        return [None if each.empty else next(found) for each in examples]

    def predict(self, examples: Examples, sizes: MeshConfig, progress: Progress) -> list[Prediction]:
        runtime.configure()
        config, mesh, task = self.stored.config, sharding.make_mesh(dict(sizes)), self.task
        model = Transformer(config, inference_options(config))
        data = DataConfig(seq_len=task.longest)
        feed = Feed(ObjectiveConfig(kind="finetune"), data, Vocabulary(task.template.tokenizer))
        objective = FineTune(model, feed, None if task.generates else self.stored.description.head)
        params = load_for_inference(self.stored, model, objective.shapes(mesh))
        return Judge(task, objective, mesh, progress).predict(params, examples)

    def evaluate(self, examples: Examples, sizes: MeshConfig, progress: Progress) -> Result:
        predictions = self.predict(examples, sizes, progress)
        records = [
            {"where": example.where, "answer": example.label, "prediction": prediction}
            for example, prediction in zip(examples, predictions, strict=True)
        ]
        return Result(len(examples), self.task.metrics(examples, predictions), records)


def _is_score(stored: StoredModel) -> bool:
    head = stored.description.head
    return bool(head and head.task == "classify" and len(head.labels) == 1)


def _task_of(stored: StoredModel) -> str | None:
    known = stored.description
    return "regress" if _is_score(stored) else getattr(known.task or known.head, "task", None)


def _as_trained(stored: StoredModel, name: str | None) -> _Settings:
    trained, origin = stored.description.task, stored.description.origin
    if not (name := name or _task_of(stored)):
        raise UserError(
            f"{stored.name} has no head, and was not fine-tuned here. If it writes its answers, say for "
            "which task, as in --task seq2seq. Otherwise see `llm finetune`."
        )
    if not trained and origin and origin.config.get("problem_type") == "multi_label_classification":
        raise UserError(f"{stored.name} gives each text several labels, and we predict exactly one.")
    if not trained or trained.task != name:
        return _Settings.model_validate({"finetune": {"task": name, "parse_prefix": True}})
    # This file may be saved in another way. The names of the fields serve as a hint.
    kept = FinetuneConfig.model_fields.keys() - set(OF_THE_FILES)
    lengths = _Lengths(seq_len=trained.seq_len, target_len=trained.target_len)
    return _Settings(finetune=FinetuneConfig(**trained.model_dump(include=kept)), data=lengths)
