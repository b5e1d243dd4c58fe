"""An export's tokenizer: a `tokenizer.json` that gives our ids, with the special-token template."""

import json
from pathlib import Path
from typing import Any

from llm import hub
from llm.convert import files
from llm.convert.stored import StoredModel
from llm.convert.templates import stored_template
from llm.errors import UserError
from llm.tokenizer import Tokenizer, frames
from llm.tokenizer.extract import extract_frame
from llm.tokenizer.huggingface import HuggingFace
from llm.tokenizer.template import GENERATION_CONFIG, TokenTemplate
from llm.tokenizer.translation import specification

SAMPLES = (
    "It was late when the ferry came in, and nobody on the quay had thought to bring a lamp.",
    'Prices rose 3.5% in 1987 -- or so they said -- and "experts" didn\'t agree (see p. 12).',
    "def mean(xs):\n    return sum(xs) / len(xs)  # no check\n\n\tprint(mean([1, 2]))",
    "Über Nacht fiel Schnee; l'été suivant, el niño volvió. Ночью выпал снег. Χιόνισε.",
    "昨夜、雪が降った。昨晚下雪了。어젯밤 눈이 왔다. رات برف پڑی۔ रात बर्फ़ गिरी। หิมะตก 🙂",
)
_ANY_CLASS = "PreTrainedTokenizerFast"  # reads tokenizer.json as it is, in both versions


def _template(model: StoredModel) -> TokenTemplate:
    """What the model's texts were framed with in training, or by a head's fine-tuning."""
    known, tokenizer = model.description, model.need_tokenizer()
    is_custom = known.objective is None or (known.objective.kind == "custom" and not known.task)
    if is_custom and not (known.template or known.origin):  # only its author knows how it framed them
        bare = TokenTemplate.for_decoder(tokenizer)
        return bare.replace(start=bare.roles.get("pad"))
    template = stored_template(model)
    if model.config.family == "decoder" and known.head and known.task and not model.has_imported_tokenizer:
        # transformers finds the extract token as the last that is not padding.
        roles = {"pad": tokenizer.eos, "bos": tokenizer.eos} | template.roles
        return template.replace(frame=extract_frame(tokenizer) or template.frame, roles=roles)
    return template


def token_ids(model: StoredModel) -> dict[str, Any]:
    """For the config, unless an imported one has them. An id that was left out would get a default."""
    known = model.description
    if not model.tokenizer or (known.origin and (model.has_imported_tokenizer or not known.head)):
        return {}
    template = _template(model)
    ids: dict[str, Any] = {f"{role}_token_id": template.roles.get(role) for role in ("pad", "bos", "eos")}
    if template.ends:
        ids["eos_token_id"] = list(template.ends) if template.ends[1:] else template.ends[0]
    if len(model.config.stacks) == 2:
        ids |= {"decoder_start_token_id": template.start, "forced_eos_token_id": None}
    return ids


def write(model: StoredModel, folder: Path) -> None:
    if model.has_imported_tokenizer:
        files.copy_companions(model.folder, folder)
        _make_portable(folder / hub.TOKENIZER_CONFIG)
    elif model.tokenizer:
        _write_own(model, model.tokenizer, folder)


def _make_portable(path: Path) -> None:
    """Two things that transformers 5 saves would stop version 4."""
    saved = hub.read_settings(path)
    settings = dict(saved)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = _ANY_CLASS
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings != saved:
        files.write_json(path, settings)


def _write_own(model: StoredModel, tokenizer: Tokenizer, folder: Path) -> None:
    pieces, template = tokenizer.vocabulary(), _template(model)
    layouts = [part for layout in template.frame for part in layout]
    frames_text = any(isinstance(part, int) for part, _ in layouts)
    post_processor = frames.written(template.frame, pieces) if frames_text else None
    spec = specification(tokenizer) | {"post_processor": post_processor}
    source = json.dumps(spec, ensure_ascii=False)
    written = HuggingFace(source, pieces[tokenizer.eos], "The exported tokenizer")
    for text in SAMPLES:
        if written.encode(text).tolist() != tokenizer.encode(text).tolist():
            raise UserError(
                f"No tokenizer.json that we can write encodes as this model's tokenizer does; they differ on "
                f"{text!r}. --to safetensors keeps the tokenizer as it is."
            )
    (folder / HuggingFace.stored_name).write_text(source, encoding="utf-8")
    inputs = ["input_ids", "attention_mask"]
    if model.config.family == "encoder" and any(token_type for _, token_type in layouts):
        inputs.insert(1, "token_type_ids")
    settings: dict[str, Any] = {
        "tokenizer_class": _ANY_CLASS,
        **{f"{role}_token": pieces[i] for role, i in template.roles.items() if i < len(pieces)},
        "model_input_names": inputs,
        "model_max_length": model.config.max_positions,
        "padding_side": "left" if template.family == "encoder" and not template.opening else "right",
        "clean_up_tokenization_spaces": False,
    }
    if template.chat.keys() - {"default"}:
        settings["chat_template"] = [{"name": name, "template": text} for name, text in template.chat.items()]
    elif template.chat:
        settings["chat_template"] = template.chat["default"]
    files.write_json(folder / hub.TOKENIZER_CONFIG, settings)
    if template.generation:
        files.write_json(folder / GENERATION_CONFIG, template.generation)
