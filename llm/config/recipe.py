"""A whole recipe. Importing it does not import JAX."""

import operator
from typing import Any, Self

import pydantic

from llm import failures
from llm.config import schema
from llm.config.data import DataConfig
from llm.config.finetune import TuningConfig
from llm.config.model import Execution, ModelConfig
from llm.config.objective import ObjectiveConfig
from llm.config.training import (
    CheckpointConfig,
    EvalConfig,
    FaultConfig,
    LogConfig,
    MeshConfig,
    OptimizerConfig,
    ScheduleConfig,
    TrainConfig,
)
from llm.errors import UserError

RECIPE_FILE = "recipe.yaml"  # in a run folder
_PRETRAINING = (
    "tokenizer",
    "data.corpora",
    "data.temperature",
    "train.tokens",
    "train.ramp",
    "train.stages",
    "eval.tasks",
)


class Recipe(schema.Config):
    """Everything that defines a run. Made by `llm.load_recipe`."""

    paths = ("tokenizer", "init_from")

    tokenizer: str | None = None
    """A SentencePiece model, a `tokenizer.json`, a model's folder, `hf:NAME` or `bytes`. Unset: the one
    in the corpora."""
    init_from: str | None = None
    """A model whose weights start this run: a run folder, a converted or Hugging Face folder, or `hf:NAME`.
    It also brings its architecture, and a learning rate that suits it, for the keys that you do not set. The
    optimizer and the data start afresh."""
    init_partial: bool = False
    """Start from `init_from` even if it has another vocabulary than the corpora, so that the token tables
    start afresh, or if most of the layers' weights would be new or left out."""
    model: ModelConfig
    """The architecture."""
    objective: ObjectiveConfig = ObjectiveConfig()
    """What the model learns to predict."""
    finetune: TuningConfig | None = None
    """A task to learn from labelled files, in place of `data.corpora`. `llm finetune` fills it in."""
    data: DataConfig
    """The rows."""
    train: TrainConfig
    """The run's length and batch."""
    optimizer: OptimizerConfig
    """The update."""
    schedule: ScheduleConfig = ScheduleConfig()
    """The learning rate, as a function of tokens."""
    mesh: MeshConfig = MeshConfig()
    """How the work is split over devices."""
    execution: Execution = Execution()
    """How the model is computed. None of it changes a checkpoint."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    """Saving."""
    faults: FaultConfig = FaultConfig()
    """Divergence and stalls."""
    eval: EvalConfig = EvalConfig()
    """Validation loss during training."""
    log: LogConfig = LogConfig()
    """Metrics."""

    @pydantic.model_validator(mode="after")
    def _rows_fit(self) -> Self:
        for key, length in (("seq_len", self.data.seq_len), ("target_len", self.data.target_len or 0)):
            if length > (self.model.max_positions or length):
                raise ValueError(
                    f"data.{key} ({length}) is over model.max_positions ({self.model.max_positions})"
                )
        return self

    @pydantic.model_validator(mode="after")
    def _one_kind_of_work(self) -> Self:
        if bool(self.finetune) != (self.objective.kind == "finetune"):
            raise ValueError("objective.kind=finetune and the section finetune go together")
        if self.finetune:
            for key in _PRETRAINING:
                if operator.attrgetter(key)(self):
                    raise ValueError(f"{key} is for pretraining; leave it out when fine-tuning")
            if not self.init_from:
                raise ValueError("finetune needs a model to start from; set init_from")
        return self


def model_config(recipe: Recipe) -> ModelConfig:
    """The recipe's model, with nothing left open."""
    if recipe.model.vocab_size is None:
        raise UserError("The recipe gives no vocabulary. Set tokenizer=FILE or model.vocab_size=N.")
    return recipe.model.replace(max_positions=recipe.model.max_positions or recipe.data.longest)


def with_vocabulary(recipe: Recipe, size: int) -> Recipe:
    return recipe.replace(model=recipe.model.replace(vocab_size=size))


def without_secrets(recipe: Recipe) -> Recipe:
    """As a run stores it: the files of fine-tuning and of tasks may be signed URLs."""

    def redacted(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(redacted, value))
        return failures.redacted(value) if isinstance(value, str) and "://" in value else value

    def section(config: Any) -> Any:
        return config.model_copy(update={key: redacted(getattr(config, key)) for key in config.paths})

    tasks = {name: section(task) for name, task in recipe.eval.tasks.items()}
    finetune = recipe.finetune and section(recipe.finetune)
    return recipe.replace(finetune=finetune, eval=recipe.eval.replace(tasks=tasks))
