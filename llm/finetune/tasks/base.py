"""What every task offers."""

import abc
import dataclasses
import logging
from collections.abc import Iterable, Sequence, Sized
from typing import Any, ClassVar, NamedTuple

import numpy as np

from llm.config.finetune import FinetuneConfig
from llm.errors import UserError
from llm.evaluation.metrics import Estimate
from llm.finetune.examples import Examples
from llm.finetune.template import Template
from llm.tokenizer import prompts
from llm.types import Batch

log = logging.getLogger(__name__)


Prediction = dict[str, Any]


class Encoded(NamedTuple):
    batch: Batch
    owners: np.ndarray
    """Each row's example. A long one may have several rows."""
    notes: Sequence[Any] = ()
    """For each row, what ties its tokens to the example's words or characters."""


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    config: FinetuneConfig
    """Settled."""
    template: Template
    seq_len: int | None = None
    """The most tokens in a row. None: the model's limit."""
    target_len: int | None = None

    generates: ClassVar[bool] = False
    """If so, its outputs are the texts that the model writes after `prompts`, and not a head's logits."""

    def __post_init__(self) -> None:
        model, longest = self.template.model, max(self.seq_len or 0, self.target_len or 0)
        if longest > (model.max_positions or longest) and model.last.positions == "learned":
            raise UserError(f"The model has {model.max_positions} positions, too few for rows of {longest}.")

    @property
    def longest(self) -> int:
        return self.seq_len or self.template.limit

    @property
    @abc.abstractmethod
    def main(self) -> str:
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
        """Rows are padded to the longest, rounded up to 8. Without labels, targets and weights are 0."""

    @abc.abstractmethod
    def predictions(self, examples: Examples, encoded: Any, outputs: Any) -> list[Prediction]:
        """One for each example, in JSON's types."""

    @abc.abstractmethod
    def metrics(self, examples: Examples, predictions: Sequence[Prediction]) -> dict[str, Estimate]: ...

    def prompts(self, examples: Examples) -> list[list[int]]:
        """Without their framing."""
        raise NotImplementedError

    @property
    def max_tokens(self) -> int:
        """To generate after each of the `prompts`."""
        raise NotImplementedError


def width(rows: Iterable[Sized], most: int) -> int:
    return min(most, -(-max(1, *map(len, rows)) // 8) * 8)


def warn_of(examples: Examples, owners: Iterable[int], what: str) -> None:
    if numbers := sorted(set(owners)):
        first = examples.items[numbers[0]].where
        log.warning(f"{len(numbers):,} of {len(examples):,} examples {what}. The first is at {first}.")


def with_targets(batch: Batch, targets: np.ndarray, weights: np.ndarray, **extras: np.ndarray) -> Batch:
    terms = {"task": weights.astype(np.float32), **batch.weights}
    return batch._replace(targets=targets, weights=terms, extras=extras | (batch.extras or {}) or None)


def softmax(logits: np.ndarray) -> np.ndarray:
    raised = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return raised / raised.sum(-1, keepdims=True)
