"""A vocabulary of whole words, in lower case, as a `tokenizer.json`."""

import collections
import json
import unicodedata
from collections.abc import Iterable

import regex

from llm.errors import UserError
from llm.tokenizer.base import BOS, CONTROL, EOS, PAD, UNK
from llm.tokenizer.training import VocabularyTooLarge, sample
from llm.tokenizer.translation import added_tokens

_SPECIAL = (PAD, UNK, BOS, EOS, *CONTROL)
# A run of letters and digits; or by itself, a Chinese character or any other mark.
_WORD = r"(?:(?!\p{Han})[\p{L}\p{M}\p{N}])+|\S"
_UP_TO_A_SPACE = r".{1,2048}(?!\S)|.{2048}"


def train(documents: Iterable[str], vocab_size: int, sample_chars: int) -> bytes:
    """The commonest words of a seeded sample, in that order. All others are unknown."""
    if vocab_size <= len(_SPECIAL):
        raise UserError(f"Special tokens take {len(_SPECIAL)} ids; use a larger --vocab-size.")
    spaced: collections.Counter[str] = collections.Counter()
    for passage in sample(documents, sample_chars, _UP_TO_A_SPACE):
        spaced.update(regex.findall(r"\S+", passage))
    counts: collections.Counter[str] = collections.Counter()
    for text, count in spaced.items():
        # A character at a time, as the library does it: Python would give a last sigma its own form.
        for word in regex.findall(_WORD, "".join(map(str.lower, unicodedata.normalize("NFKC", text)))):
            counts[word] += count
    if not counts:
        raise UserError("The input holds too little text to train a tokenizer on.")
    pieces = [*_SPECIAL, *sorted(counts, key=lambda word: (-counts[word], word))][:vocab_size]
    if len(pieces) < vocab_size:
        raise VocabularyTooLarge(vocab_size, len(pieces))
    ids = {piece: i for i, piece in enumerate(pieces)}
    spec = {
        "version": "1.0",
        "added_tokens": added_tokens({piece: ids[piece] for piece in _SPECIAL}, _SPECIAL, spaced=False),
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, {"type": "Lowercase"}]},
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"Regex": _WORD},
            "behavior": "Removed",
            "invert": True,
        },
        "model": {"type": "WordLevel", "unk_token": UNK, "vocab": ids},
    }
    return json.dumps(spec, ensure_ascii=False).encode()
