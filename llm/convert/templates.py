"""The special-token template of a stored model."""

import json
import logging
import re

from llm import hub
from llm.convert.stored import Description, StoredModel
from llm.data.vocabulary import Vocabulary
from llm.errors import UserError
from llm.model.config import ModelConfig
from llm.objectives.feeds.base import objective_template
from llm.tokenizer import Tokenizer, frames
from llm.tokenizer.huggingface import token_text
from llm.tokenizer.template import TokenTemplate, decoder_frame
from llm.tokenizer.translation import specification

log = logging.getLogger(__name__)

Languages = tuple[str | None, str | None]


def stored_template(stored: StoredModel, model: ModelConfig | None = None) -> TokenTemplate:
    """The one that it recorded; else that of its Hugging Face folder, or of the objective that trained it.

    `model` is the architecture that it is about to get.
    """
    known, tokenizer, model = stored.description, stored.need_tokenizer(), model or stored.config
    if known.template:
        return known.template
    if not known.origin:
        return objective_template(tokenizer, model.family, known.objective, model)
    frame = tokenizer.frame
    if frame is None and model.family == "decoder":
        frame = decoder_frame(tokenizer.opening)
    elif frame is None:
        frame = objective_template(tokenizer, model.family, None, model).frame
    return TokenTemplate.imported(tokenizer, model.family, frame, stored.folder, known.origin.config)


def migrate_finetuned(stored: StoredModel, own: Tokenizer) -> Description:
    """With the template and the tokenizer that a fine-tuning run in format 2 had. `own` is the run's copy.

    Such a run read only `tokenizer.json`, `eos_token` and `add_bos_token` of the model that it began from.
    """
    known, family = stored.description, stored.config.family
    assert known.origin
    settings, opening = hub.read_settings(stored.folder / hub.TOKENIZER_CONFIG), own.opening
    bos = own.special_tokens.get(token_text(settings.get("bos_token")))
    if settings.get("add_bos_token") is False:
        opening = []
    elif settings.get("add_bos_token") and bos is not None:
        opening = [bos]
    if family == "encoder":
        frame = own.frame or objective_template(own, family, None, stored.config).frame
    elif family == "decoder":
        frame = own.frame if own.frame and opening == own.opening else decoder_frame(opening)
    else:
        between = [own.eos] * (2 if opening else 1)
        frame = frames.untyped([*opening, "A", own.eos], [*opening, "A", *between, "B", own.eos])
    known = known.replace(
        template=TokenTemplate.imported(own, family, frame, stored.folder, known.origin.config)
    )
    today = stored.changed({}, fingerprint=None)
    if (
        today.tokenizer
        and _pipeline(today.tokenizer) == _pipeline(own)
        and stored_template(today).frame == frame
    ):
        return known
    return known.replace(tokenizer=own.stored_name)


def _pipeline(tokenizer: Tokenizer) -> tuple[str, list[str]]:
    """The fingerprint, and the kinds of its steps, since the fingerprint's few probes may miss one."""
    spec = specification(tokenizer)
    steps = json.dumps([spec.get("normalizer"), spec.get("pre_tokenizer")])
    return tokenizer.fingerprint, re.findall(r'"type": "(?!Sequence)(\w+)"', steps)


def template_in(
    stored: StoredModel, languages: Languages = (None, None), model: ModelConfig | None = None
) -> TokenTemplate:
    """For reading one language and writing another, if the model marks languages."""
    template, objective = stored_template(stored, model), stored.description.objective
    if (task := stored.description.task) and not any(languages):
        languages = task.language, task.target_language
    if not (objective and objective.marks_languages):
        if any(languages):
            raise UserError(f"{stored.name} was not trained to tell languages apart; name none.")
        return template
    source, target = _numbered(stored, languages)
    if objective.language_types:
        template = template.replace(types=(source[0], target[0]))
    if objective.framing == "language":
        vocabulary = Vocabulary(stored.need_tokenizer())
        template = template.with_languages(vocabulary.language_tag(*source), vocabulary.language_tag(*target))
    return template


def _numbered(stored: StoredModel, languages: Languages) -> list[tuple[int, str]]:
    """Of the input and the output. By default the first language; for a model of pairs, into the next."""
    known, objective = stored.description.languages or ("",), stored.description.objective
    source = languages[0] or known[0]
    others = [name for name in known if name != source and objective and objective.kind == "pairs"]
    target = languages[1] or (*others, source)[0]
    for name in (source, target):
        if name not in known:
            raise UserError(f"{stored.name} does not know the language '{name}'; it has {list(known)}.")
    if not all(languages) and len(known) > 1:
        log.info("Reading '%s' and writing '%s'; the languages are %s.", source, target, ", ".join(known))
    return [(known.index(name), name) for name in (source, target)]
