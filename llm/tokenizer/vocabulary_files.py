"""The vocabulary of a Hugging Face folder that has no `tokenizer.json`."""

import base64
from pathlib import Path
from typing import Any

from llm import hub
from llm.errors import UserError
from llm.tokenizer import classes, translation
from llm.tokenizer.classes import Settings, Spec
from llm.tokenizer.huggingface import token_text
from llm.tokenizer.sentencepiece import SPACE, SentencePiece, parse

_WORD_PIECES, _IDS, _MERGES = "vocab.txt", "vocab.json", "merges.txt"
_MODELS = (SentencePiece.stored_name, "spiece.model", "sentencepiece.bpe.model")


def exist(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (_WORD_PIECES, _MERGES, *_MODELS))


def guess_class(folder: Path) -> str | None:
    """For a folder that names neither a class nor a model type."""
    if (folder / _WORD_PIECES).is_file():
        return "Bert"
    if "Ġ" in (ids := hub.read_settings(folder / _IDS)):
        return "Roberta" if "</s>" in ids else "GPT2"
    return None


def read(folder: Path, name: str, settings: Settings) -> tuple[Spec, dict[str, Any]]:
    """What the class `name` finds of a `tokenizer.json`, and `settings` with what the files imply."""
    kind = classes.CLASSES[name].model if name in classes.CLASSES else {}
    path = next((folder / each for each in _MODELS if (folder / each).is_file()), None)
    if kind.get("type") == "WordPiece" and (folder / _WORD_PIECES).is_file():
        model: Spec = {"vocab": {piece.rstrip(): i for i, piece in enumerate(_lines(folder / _WORD_PIECES))}}
    elif kind.get("type") == "BPE" and (folder / _MERGES).is_file() and (folder / _IDS).is_file():
        lines = [line for line in _lines(folder / _MERGES) if line and not line.startswith("#version")]
        model = {"vocab": hub.read_settings(folder / _IDS), "merges": [line.split(" ") for line in lines]}
    elif path and (name in ("Llama", "Gemma") or kind.get("type") == "Unigram"):
        return _for_class(parse(SentencePiece.read(path).serialised), name, settings)
    elif path and path.name == SentencePiece.stored_name and not kind:
        return _generic(SentencePiece.read(path), settings)
    else:
        raise UserError(
            f'{folder} has no tokenizer.json, and not the vocabulary files of its "tokenizer_class". '
            f"Set that in {hub.TOKENIZER_CONFIG}."
        )
    return {"version": "1.0", "model": model}, dict(settings)


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8-sig").rstrip("\n").split("\n")


def _merges(pieces: list[str]) -> list[list[str]]:
    """Every way to make a piece of two others, the first piece's first."""
    known = set(pieces)
    pairs = ([piece[:cut], piece[cut:]] for piece in pieces for cut in range(1, len(piece)))
    return [pair for pair in pairs if known.issuperset(pair)]


def _symbols(proto: Any, user_defined: bool) -> dict[str, Any]:
    """The setting that makes added tokens of the control symbols."""
    kinds = [proto.SentencePiece.CONTROL, *[proto.SentencePiece.USER_DEFINED] * user_defined]
    tokens = [
        {"content": each.piece, "normalized": False, "special": each.type == kinds[0]}
        for each in proto.pieces
        if each.type in kinds
    ]
    return {"additional_special_tokens": tokens}


def _for_class(proto: Any, name: str, settings: Settings) -> tuple[Spec, dict[str, Any]]:
    trainer, charsmap = proto.trainer_spec, proto.normalizer_spec.precompiled_charsmap
    pieces = [each.piece for each in proto.pieces]
    scored = [[each.piece, each.score] for each in proto.pieces]
    if trainer.model_type == trainer.BPE and name in ("Llama", "Gemma"):
        model = {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(pieces)}}
        model["merges"] = _merges(pieces)
    elif name == "T5":
        sentinels = [[f"<extra_id_{n}>", 0.0] for n in range(settings.get("extra_ids", 100))]
        model = {"type": "Unigram", "unk_id": trainer.unk_id, "vocab": scored + sentinels[::-1]}
    elif name == "XLMRoberta":  # it keeps the ids of fairseq's dictionary
        named = {**classes.CLASSES[name].tokens, **settings}
        roles = ("bos", "pad", "eos", "unk", "mask")
        *first, last = ([token_text(named[f"{role}_token"]), 0.0] for role in roles)
        model = {"type": "Unigram", "vocab": [*first, *scored[3:], last]}
    else:
        model = {"type": "Unigram", "unk_id": trainer.unk_id, "vocab": scored}
    precompiled = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
    spec = {"version": "1.0", "normalizer": precompiled if charsmap else None, "model": model}
    return spec, {**settings, **_symbols(proto, user_defined=model["type"] == "BPE")}


def _generic(tokenizer: SentencePiece, settings: Settings) -> tuple[Spec, dict[str, Any]]:
    """The model's own rules. Unless `legacy`, only the start of the text gets the dummy prefix."""
    proto, spec = parse(tokenizer.serialised), translation.specification(tokenizer)
    spec["added_tokens"] = []
    if "merges" in spec["model"]:
        normal = [each for each in proto.pieces if each.type == each.NORMAL]
        spec["model"]["merges"] = _merges([each.piece for each in sorted(normal, key=lambda e: -e.score)])
    if proto.normalizer_spec.add_dummy_prefix:
        legacy = settings.get("legacy", True)
        steps = [step for step in spec["normalizer"]["normalizers"] if step["type"] != "Prepend"]
        if legacy:  # Metaspace adds nothing before a space
            steps.append(translation.replace(rf"\A{SPACE}", 2 * SPACE, "Regex"))
        spec["normalizer"]["normalizers"] = steps
        prefix = classes.metaspace("always" if legacy else "first", split=False)
        splits = [prefix, *classes.find_steps(spec["pre_tokenizer"], "Split")]
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splits}
    pieces, roles = tokenizer.vocabulary(), tokenizer.roles
    named = {f"{role}_token": pieces[roles[role]] for role in ("bos", "eos", "unk") if role in roles}
    return spec, {**named, **settings, **_symbols(proto, user_defined=False)}
