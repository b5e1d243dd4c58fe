"""What a training file decides of a task: its fields, and the labels of its head."""

import logging
from collections.abc import Iterator
from typing import Any

from llm.errors import UserError
from llm.finetuning import entities, labels
from llm.finetuning.config import FinetuneConfig
from llm.finetuning.examples import Examples
from llm.model.config import HeadConfig
from llm.readers.fields import listed

log = logging.getLogger(__name__)


def settled(config: FinetuneConfig, train: Examples, head: HeadConfig | None = None) -> FinetuneConfig:
    """With what the training file decides. `head` is one that is kept."""
    changes: dict[str, Any] = {}
    if columns := train.columns:
        label = columns.label or config.label_field
        changes = {"text_fields": columns.texts, "choice_fields": columns.choices, "label_field": label}
    if train.label_format:
        changes["label_format"] = train.label_format
    if config.task == "span" and config.unanswerable is None:
        changes["unanswerable"] = any(example.label == () for example in train)
    if config.task in ("classify", "tag"):
        changes["labels"] = (
            named(config.labels, head.labels) if head else config.labels or _found(config, train)
        )
        if len(changes["labels"]) < 2:
            raise UserError(
                f"{config.task} needs two labels or more, and has only {listed(changes['labels'])}."
            )
    return config.replace(**changes)


def fits(config: FinetuneConfig, train: Examples, head: HeadConfig) -> bool:
    """Whether a head for the same task has an output for each label."""
    if config.task not in ("classify", "tag"):
        return config.task != "regress" or len(head.labels) == 1
    if config.labels:
        return len(config.labels) == len(head.labels)
    outputs = labels.Outputs(head.labels)
    return len(head.labels) > 1 and all(outputs.find(label) is not None for label, _ in _labels(train))


def _labels(examples: Examples) -> Iterator[tuple[str, str]]:
    for example in examples:
        for label in [example.label] if isinstance(example.label, str) else example.label or ():
            yield label, example.where


def _found(config: FinetuneConfig, train: Examples) -> tuple[str, ...]:
    if not train.labelled:
        raise UserError("The model's labels are not known. Name them with finetune.labels.")
    names = labels.classes(_labels(train), config.label_map.values())
    if config.task == "tag" and names[0] == "0":
        log.warning(
            "The tags are numbers, so no entity is scored. Name them, as in finetune.labels=O,B-PER,I-PER."
        )
    return entities.inventory(names) if config.task == "tag" and entities.marks_entities(names) else names


def named(given: tuple[str, ...], own: tuple[str, ...]) -> tuple[str, ...]:
    """Given names replace a head's own. They cannot reorder its outputs."""
    if given and len(given) != len(own):
        raise UserError(
            f"finetune.labels has {len(given)} names, and the model's head {len(own)}: {listed(own)}."
        )
    same = {name.casefold(): name for name in given}
    if same.keys() == {name.casefold() for name in own}:
        return tuple(same[name.casefold()] for name in own)
    return given or own
