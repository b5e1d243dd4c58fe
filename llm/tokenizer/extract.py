"""The start, delimiter and extract tokens that frame a decoder's input for a head (Radford et al. 2018)."""

import json

from llm.tokenizer import frames
from llm.tokenizer.base import BOS, Tokenizer
from llm.tokenizer.huggingface import HuggingFace
from llm.tokenizer.translation import added_tokens, specification

# Part of the stored formats. A decoder's pretraining uses none of the spare ones.
_SPARE = {"start": BOS, "delimiter": "<sep>", "extract": "<cls>"}
_NEW = {"start": "<|start|>", "delimiter": "<|delimiter|>", "extract": "<|extract|>"}


def is_extended(tokenizer: Tokenizer) -> bool:
    return _NEW["extract"] in tokenizer.special_tokens


def extract_frame(tokenizer: Tokenizer) -> frames.Frame | None:
    """None if it has no tokens for that."""
    special = tokenizer.special_tokens
    if is_extended(tokenizer):
        return tokenizer.frame
    if special.keys() >= set(_SPARE.values()):
        return frames.named("extract", {role: special[name] for role, name in _SPARE.items()})
    return None


def marks(tokenizer: Tokenizer) -> tuple[int, ...]:
    """The ids of the three, if it has them."""
    frame = extract_frame(tokenizer)
    return tuple(i for i, _ in frame.pair if isinstance(i, int)) if frame else ()


def extended(tokenizer: Tokenizer, start: int | None = None) -> Tokenizer:
    """With the tokens after its last id, and a post-processor that puts them in. Text encodes as before.

    `start` is a token with which the model's texts open already.
    """
    new = [role for role in _NEW if role != "start" or start is None]
    roles = {role: tokenizer.vocab_size + n for n, role in enumerate(new)}
    ids = {_NEW[role]: i for role, i in roles.items()}
    spec, pieces = specification(tokenizer), [*tokenizer.vocabulary(), *ids]
    spec["added_tokens"] = [*spec.get("added_tokens", ()), *added_tokens(ids, ids, spaced=False)]
    spec["post_processor"] = frames.written(frames.named("extract", {"start": start or 0} | roles), pieces)
    return HuggingFace(json.dumps(spec, ensure_ascii=False), pieces[tokenizer.eos], "The extended tokenizer")
