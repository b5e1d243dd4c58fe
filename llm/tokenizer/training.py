"""Training a tokenizer on a sample of the text: lossless SentencePiece, or a vocabulary of whole words."""

import collections
import heapq
import io
import json
import random
import re
import unicodedata
from collections.abc import Iterable

import regex
import sentencepiece

from llm.errors import UserError
from llm.tokenizer.base import BOS, CONTROL, EOS, PAD, UNK
from llm.tokenizer.huggingface import added_tokens
from llm.tokenizer.sentencepiece import SPACE, parse_proto

_SPECIAL = (PAD, UNK, BOS, EOS, *CONTROL)
_RESERVED = 256 + len(_SPECIAL)  # with byte fallback
_MIN_LEARNED = 16
_SENTENCE = 2048  # characters in one training sentence

# A run of letters and digits; or by itself, a Chinese character or any other mark.
_WORD = r"(?:(?!\p{Han})[\p{L}\p{M}\p{N}])+|\S"
_UP_TO_A_SPACE = r".{1,2048}(?!\S)|.{2048}"


class VocabularyTooLarge(UserError):
    def __init__(self, asked: int, most: int) -> None:
        super().__init__(f"The text is too short for {asked} pieces; use --vocab-size {most} or add text.")
        self.most = most


def train_sentencepiece(
    documents: Iterable[str], vocab_size: int, algorithm: str = "bpe", sample_chars: int = 100_000_000
) -> bytes:
    """Trains a BPE or unigram SentencePiece model, and returns the file's contents."""
    if vocab_size < _RESERVED + _MIN_LEARNED:
        raise UserError(
            f"Bytes and special tokens take {_RESERVED} ids; "
            f"use --vocab-size {_RESERVED + _MIN_LEARNED} or more."
        )
    sentences = _sample_text(documents, sample_chars, f".{{1,{_SENTENCE}}}")
    size = vocab_size
    # A smaller size changes the alphabet, so the size that the error advises is one that was seen to work.
    while isinstance(result := _train(sentences, size, algorithm), int):
        size = result
        if size < _RESERVED + _MIN_LEARNED:
            raise UserError("The input holds too little text to train a tokenizer on.")
    if size < vocab_size:
        raise VocabularyTooLarge(vocab_size, size)
    return result


def _train(passages: list[str], vocab_size: int, algorithm: str) -> bytes | int:
    """The model, or the smaller size that the text has pieces for."""
    sentences = _limit_alphabet(passages, (vocab_size - _RESERVED) // 2)
    if not sentences:
        return 0
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*sentences, " "]),
            model_writer=model,
            model_type=algorithm,
            vocab_size=vocab_size,
            max_sentence_length=4 * _SENTENCE,
            # Together these make decoding return the exact text.
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            required_chars=SPACE,  # as bytes, a space would decode to U+2581
            split_digits=True,
            pad_id=0,
            unk_id=1,
            bos_id=2,
            eos_id=3,
            pad_piece=PAD,
            unk_piece=UNK,
            bos_piece=BOS,
            eos_piece=EOS,
            control_symbols=list(CONTROL),  # unlike user-defined symbols, never produced from text
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if most := re.search(r"too high.*<= (\d+)", str(error)):
            return int(most[1])
        raise UserError(f"SentencePiece could not train on this text: {error}") from None
    return _with_exact_sums(model.getvalue()) if algorithm == "unigram" else model.getvalue()


def _with_exact_sums(model: bytes) -> bytes:
    """Rounds the scores to sixteenths of a nat.

    SentencePiece sums them along a text in float32, and a tokenizer.json in float64. Unless both sums are
    exact, rounding decides between near-equal splits, and an export would now and then give other ids.
    """
    proto = parse_proto(model)
    for piece in proto.pieces:
        piece.score = round(piece.score * 16) / 16
    return proto.SerializeToString()


def _limit_alphabet(sentences: list[str], size: int) -> list[str]:
    """Leaves all but the commonest characters to byte fallback, so that any script fits any vocabulary."""
    counts: collections.Counter[str] = collections.Counter()
    for sentence in sentences:
        counts.update(sentence)
    # U+2585 is the trainer's own mark for an unknown character: it drops sentences that hold one.
    rare = [SPACE, "\u2585", "\0", *(char for char, _ in counts.most_common()[size:])]
    boundary = re.compile(f"[{re.escape(''.join(rare))}]")
    return [part for sentence in sentences for part in boundary.split(sentence) if part]


def train_words(documents: Iterable[str], vocab_size: int, sample_chars: int) -> bytes:
    """A word-level `tokenizer.json`: the commonest words in lower case, in that order. Others are unknown."""
    if vocab_size <= len(_SPECIAL):
        raise UserError(f"Special tokens take {len(_SPECIAL)} ids; use a larger --vocab-size.")
    spaced: collections.Counter[str] = collections.Counter()
    for passage in _sample_text(documents, sample_chars, _UP_TO_A_SPACE):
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


def _sample_text(documents: Iterable[str], chars: int, passage: str) -> list[str]:
    """Seeded reservoir sampling of about `chars` characters, in matches of the pattern `passage`."""
    generator = random.Random(0)
    kept: list[tuple[float, str]] = []
    size = 0
    for document in documents:
        for sentence in (match[0] for match in re.finditer(passage, document, re.DOTALL)):
            heapq.heappush(kept, (generator.random(), sentence))
            size += len(sentence)
            while size > chars and len(kept) > 1:
                size -= len(heapq.heappop(kept)[1])
    return [sentence for _, sentence in kept]
