"""What a stored model becomes for a task: its layout, head and tokenizer, and the weights that it keeps."""

from typing import NamedTuple

from llm.convert import exporting
from llm.convert.architecture import Head
from llm.convert.stored import Description, StoredModel
from llm.convert.templates import template_in
from llm.errors import UserError
from llm.experiment.recipe import Recipe
from llm.finetuning.config import FinetuneConfig, TaskConfig
from llm.finetuning.examples import Examples
from llm.finetuning.settling import fits, settled
from llm.finetuning.tasks import TASKS, Task
from llm.finetuning.template import Template
from llm.model.config import UNLIMITED, HeadConfig, ModelConfig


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
    config = settled(recipe.finetune, train, kept)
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
