"""What a training file decides of a task: its fields, and the labels of its head.

What a stored model becomes for a task: its layout, head and tokenizer, and the weights that it keeps.
"""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from llm.config.finetune import FinetuneConfig, TaskConfig
from llm.config.model import UNLIMITED, HeadConfig, ModelConfig
from llm.config.recipe import Recipe
from llm.convert import exporting
from llm.convert.architectures.base import Head
from llm.convert.stored import Description, StoredModel
from llm.convert.tokenizers import template_in
from llm.errors import UserError
from llm.finetune import labels
from llm.finetune.examples import Examples
from llm.finetune.labels import marks_entities
from llm.finetune.tasks import TASKS
from llm.finetune.tasks.base import Task
from llm.finetune.template import Template
from llm.readers.fields import listed

log = logging.getLogger(__name__)


def infer_labels(config: FinetuneConfig, train: Examples, head: HeadConfig | None = None) -> FinetuneConfig:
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
    return labels.inventory(names) if config.task == "tag" and marks_entities(names) else names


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


class Adapted(NamedTuple):
    task: Task
    description: Description
    keeps_head: bool


def template_of(stored: StoredModel, config: FinetuneConfig, model: ModelConfig) -> Template:
    stored.check_has_a_stack()
    known, special = stored.description, template_in(stored, (config.language, config.target_language), model)
    origin = known.origin.config if known.origin else None
    template = Template.of(
        stored.need_tokenizer(), model, special, config, known.objective, origin, known.head
    )
    if template.layout == "text" and not stored.has_output_layer:
        raise UserError(f"{stored.name} was saved without its output layer, so it cannot write text.")
    return template


def head_kind(task: str) -> str:
    """A score is a classifier's one output, as in transformers."""
    return "classify" if task == "regress" else task


def adapt(base: StoredModel, recipe: Recipe, train: Examples) -> Adapted:
    """Applied to its own result it changes nothing, so a run resumes without the model that it began from."""
    assert recipe.finetune
    model, data, known = recipe.model, recipe.data, base.description
    if not model.max_positions and data.longest > UNLIMITED:
        model = model.replace(max_positions=data.longest)
    template = template_of(base, recipe.finetune, model)
    writes, kind = template.layout == "text", head_kind(recipe.finetune.task)
    if data.target_len and not writes:
        raise UserError("data.target_len is for a model that writes its answer, and this one gets a head.")
    kept = known.head if known.head and known.head.task == kind and not writes else None
    kept = kept if kept and fits(recipe.finetune, train, kept) else None
    config = infer_labels(recipe.finetune, train, kept)
    task = TASKS[config.task](config, template, data.seq_len, data.target_len)
    head = None if writes else (kept or _new_head(base, kind, template)).replace(labels=task.head_labels)

    assert model.vocab_size
    ours = not base.has_imported_tokenizer or template.tokenizer is not base.tokenizer
    description = Description(
        model=model.replace(vocab_size=model.vocab_size + template.added_tokens),
        head=head,
        task=TaskConfig.of(config, data.seq_len, data.target_len),
        objective=known.objective,
        dropout=recipe.train.dropouts,
        languages=known.languages,
        tokenizer=template.tokenizer.stored_name if ours else None,
        fingerprint=template.tokenizer.fingerprint,
        origin=known.origin and known.origin.replace(spellings={}),
        template=template.special if known.origin or known.template else None,
    )
    return Adapted(task, description, bool(kept))


def _new_head(base: StoredModel, kind: str, template: Template) -> HeadConfig:
    """That of the nearest architecture in transformers, so that the model can be exported."""
    bare = base.changed(base.weights, head=None)
    heads = exporting.nearest(bare).architecture.heads if base.config.attends else {}
    if kind in ("tag", "span"):
        return heads.get(kind, Head("")).config(kind, ())
    form = heads.get(kind) or heads.get("classify") or Head("")
    return form.config(kind, ()).replace(place=template.place)


def inheritance(base: StoredModel, adapted: Adapted, wanted: set[str]) -> StoredModel:
    """The weights that go on. A new head takes over the hidden layer of the old one, or BERT's pooler."""
    head, old, weights = adapted.description.head, base.description.head, dict(base.weights)
    if head and not adapted.keeps_head:
        alike = old and (old.activation, old.place) == (head.activation, head.place)
        pooled = (head.activation, head.place) == ("tanh", "first")
        source = "head/hidden/" if alike else "sentence/hidden/" if pooled else "/"
        hidden = {
            f"head/hidden/{n.removeprefix(source)}": x for n, x in weights.items() if n.startswith(source)
        }
        weights = {name: x for name, x in weights.items() if not name.startswith("head/")} | hidden
    return base.changed({name: x for name, x in weights.items() if name in wanted})
