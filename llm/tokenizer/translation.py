"""Any of our tokenizers as the contents of a Hugging Face `tokenizer.json`."""

import base64
import re
from collections.abc import Container, Mapping
from typing import Any

from llm.errors import UserError
from llm.tokenizer.base import PLACEHOLDERS, Tokenizer
from llm.tokenizer.huggingface import HuggingFace
from llm.tokenizer.sentencepiece import SPACE, SentencePiece, parse

_NEVER = -1e4  # the score of a piece that SentencePiece does not match in text


def specification(tokenizer: Tokenizer) -> dict[str, Any]:
    if isinstance(tokenizer, HuggingFace):
        return tokenizer.specification
    pieces, special = tokenizer.vocabulary(), tokenizer.special_tokens
    spec = {
        "version": "1.0",
        "added_tokens": added_tokens(special, special, spaced=isinstance(tokenizer, SentencePiece)),
        "decoder": decoder(spaces=False, prefixed=False),
        "model": _byte_pairs(pieces, [], "<unk>", byte_fallback=True),
    }
    return spec | _sentence_pieces(tokenizer) if isinstance(tokenizer, SentencePiece) else spec


def added_tokens(ids: Mapping[str, int], special: Container[str], spaced: bool) -> list[dict[str, Any]]:
    """The entries for tokens that are matched before the text is split.

    If pieces are `spaced`, a mask stands for a word with the space before it, and so takes that space too.
    """
    return [
        {"id": i, "content": token, "normalized": token not in special, "special": token in special}
        | {"single_word": False, "lstrip": spaced and token.startswith(PLACEHOLDERS), "rstrip": False}
        for token, i in sorted(ids.items(), key=lambda item: item[1])
    ]


def replace(pattern: str, content: str, kind: str = "String") -> dict[str, Any]:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def decoder(spaces: bool, prefixed: bool) -> dict[str, Any]:
    """For byte fallback, with SentencePiece's `spaces`, and its dummy prefix if `prefixed`."""
    first = [replace(SPACE, " ")] if spaces else []
    last = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if prefixed else []
    return {"type": "Sequence", "decoders": [*first, {"type": "ByteFallback"}, {"type": "Fuse"}, *last]}


def _byte_pairs(pieces: list[str], merges: list[Any], unknown: str, byte_fallback: bool) -> dict[str, Any]:
    vocab = {piece: i for i, piece in enumerate(pieces)}
    options = {"unk_token": unknown, "fuse_unk": True, "byte_fallback": byte_fallback}
    return {"type": "BPE", **options, "vocab": vocab, "merges": merges}


def _sentence_pieces(tokenizer: SentencePiece) -> dict[str, Any]:
    proto = parse(tokenizer.serialised)
    trainer, rules, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
    pieces = tokenizer.vocabulary()
    scores = {each.piece: each.score for each in proto.pieces if each.type == kinds.NORMAL}
    unknown = next(i for i, each in enumerate(proto.pieces) if each.type == kinds.UNKNOWN)
    whole = sorted(
        (each.piece for each in proto.pieces if each.type == kinds.USER_DEFINED), key=len, reverse=True
    )

    if trainer.model_type == trainer.BPE:
        # SentencePiece joins the pair that makes the best piece, and of equal ones the leftmost.
        merges = [
            [piece[:cut], piece[cut:]]
            for piece in sorted(scores, key=lambda piece: -scores[piece])
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in scores and piece[cut:] in scores
        ]
        model = _byte_pairs(pieces, merges, pieces[unknown], trainer.byte_fallback) | {
            "ignore_merges": bool(whole)
        }
    elif trainer.model_type == trainer.UNIGRAM:
        scores |= dict.fromkeys(whole, 0.0)
        vocab = [[piece, scores.get(piece, _NEVER)] for piece in pieces]
        model = {"type": "Unigram", "unk_id": unknown, "byte_fallback": trainer.byte_fallback, "vocab": vocab}
    else:
        raise UserError("A tokenizer.json can stand only for a BPE or a unigram SentencePiece model.")

    steps: list[dict[str, Any]] = []
    if rules.precompiled_charsmap:
        charsmap = base64.b64encode(rules.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": charsmap})
    if rules.remove_extra_whitespaces:
        steps += [replace(r"\A +| +\z", "", "Regex"), replace(" {2,}", " ", "Regex")]
    prefix = [{"type": "Prepend", "prepend": SPACE}] if rules.add_dummy_prefix else []
    symbols = {"Regex": "|".join(map(re.escape, whole))}
    isolate = {"type": "Split", "pattern": symbols, "behavior": "Isolated", "invert": False}
    return {
        "pre_tokenizer": isolate if whole else None,
        "normalizer": {"type": "Sequence", "normalizers": [*steps, *prefix, replace(" ", SPACE)]},
        "decoder": decoder(spaces=True, prefixed=bool(prefix)),
        "model": model,
    }
