"""The base of a fine-tuning task."""

import abc
import dataclasses
import logging
from collections.abc import Iterable, Sequence, Sized
from typing import Any, ClassVar, NamedTuple

import numpy as np

from llm.config.finetune import TaskConfig
from llm.errors import UserError
from llm.evaluation.metrics import Estimate
from llm.finetune.examples import Examples
from llm.finetune.template import TaskTemplate
from llm.inference.batching import round_up
from llm.tokenizer import prompts
from llm.types import Batch

log = logging.getLogger(__name__)


Prediction = dict[str, Any]


class Encoded(NamedTuple):
    batch: Batch
    example_of: np.ndarray
    """The index of each sample's example. A long example may have several samples."""
    alignments: Sequence[Any] = ()
    """For each sample, what ties its tokens to the example's words or characters."""


@dataclasses.dataclass(frozen=True)
class FinetuneTask(abc.ABC):
    config: TaskConfig
    """With the fields and the labels inferred."""
    template: TaskTemplate
    seq_len: int | None = None
    """None: the model's context."""
    target_len: int | None = None

    generates: ClassVar[bool] = False
    """If so, its outputs are the texts that the model writes after `prompts`, and not a head's logits."""

    def __post_init__(self) -> None:
        model = self.template.model
        longest = max(self.seq_len or 0, self.target_len or 0)
        if model.max_positions and longest > model.max_positions and model.last.positions == "learned":
            raise UserError(
                f"The model has {model.max_positions} positions, too few for sequences of {longest}."
            )

    @property
    def max_len(self) -> int:
        return self.seq_len or self.template.context

    @property
    @abc.abstractmethod
    def main_metric(self) -> str:
        """The metric that picks the best step. More is better."""

    @property
    def head_labels(self) -> tuple[str, ...]:
        return self.config.labels

    def field(self, text: str) -> str:
        """A file's text, as part of a prompt."""
        return prompts.fixed(text) if self.config.special_tokens == "parse" else text

    def field_ids(self, text: str) -> list[int]:
        return prompts.encode(self.template.tokenizer, self.field(text))

    @abc.abstractmethod
    def encode(self, examples: Examples) -> Encoded:
        """Sequences are padded to `padded_len`. Without labels, targets and weights are 0."""

    @abc.abstractmethod
    def predictions(self, examples: Examples, encoded: Any, outputs: Any) -> list[Prediction]:
        """One for each example, in JSON's types."""

    @abc.abstractmethod
    def metrics(self, examples: Examples, predictions: Sequence[Prediction]) -> dict[str, Estimate]: ...

    def prompts(self, examples: Examples) -> list[list[int]]:
        """For text-to-text: each example's prompt, without the template's special tokens."""
        raise NotImplementedError

    @property
    def max_tokens(self) -> int:
        """To generate after each of the `prompts`."""
        raise NotImplementedError


def padded_len(sequences: Iterable[Sized], max_len: int) -> int:
    return min(max_len, round_up(max(map(len, sequences)), 8))


def warn_about_examples(examples: Examples, indices: Iterable[int], what: str) -> None:
    if distinct := set(indices):
        first = examples.items[min(distinct)].where
        log.warning(f"{len(distinct):,} of {len(examples):,} examples {what}. The first is at {first}.")


def with_targets(batch: Batch, targets: np.ndarray, weights: np.ndarray, **extras: np.ndarray) -> Batch:
    terms = {"task": weights.astype(np.float32), **batch.weights}
    return batch._replace(targets=targets, weights=terms, extras=(extras | (batch.extras or {})) or None)


def softmax(logits: np.ndarray) -> np.ndarray:
    raised = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return raised / raised.sum(-1, keepdims=True)
