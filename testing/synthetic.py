"""Corpora from strings in memory, and of random ids, for tests and measurements."""

import dataclasses
import functools
import json
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from llm.data.corpus import Corpus
from llm.prepare.job import prepare
from llm.readers.base import Document, LazyRecord
from llm.tokenizer import Tokenizer
from llm.tokenizer.huggingface import HuggingFace


@dataclasses.dataclass
class Strings:
    """An input whose offsets count characters."""

    texts: Iterable[str]
    paired: bool = False
    name: str = "strings"
    size: int = 1 << 40
    stamp: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    seeks: bool = False

    def records(self, start: int = 0) -> Iterator[LazyRecord]:
        offset = 0
        for sides in zip(*[iter(self.texts)] * (1 + self.paired), strict=True):
            if offset >= start:
                yield LazyRecord(offset, functools.partial(Document, *sides))
            offset += sum(map(len, sides))


def prepare_texts(texts: Iterable[str], tokenizer: Tokenizer, out: Path, **options: Any) -> Corpus:
    """In this process. If `paired`, the texts are a source, its target, the next source, and so on."""
    return prepare([Strings(texts, options.get("paired", False))], tokenizer, out, cores=1, **options).corpus


class _RandomIds(HuggingFace):
    """A vocabulary of numbers. It encodes a document's number as random ids with Zipf's frequencies."""

    def __init__(self, vocab_size: int, mean_length: int, noise: bool) -> None:
        specials = ["<pad>", "<mask>", "<cls>", "<sep>", *(f"<extra_id_{n}>" for n in range(100))] * noise
        self._mean_length, self._ordinary = mean_length, vocab_size - len(specials)
        vocab = {token: n for n, token in enumerate([*map(str, range(self._ordinary)), *specials])}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
        added = [{"id": vocab[token], "content": token, **flags} for token in specials]
        model = {"type": "WordLevel", "vocab": vocab, "unk_token": "1"}
        super().__init__(json.dumps({"version": "1.0", "added_tokens": added, "model": model}), "0", "")

    def encode_piece(self, text: str) -> np.ndarray:
        generator = np.random.default_rng(int(text))
        draws = generator.random(generator.geometric(1 / self._mean_length))
        return (self._ordinary**draws).astype(np.int32)


def write_corpus(
    path: Path, tokens: int, vocab_size: int, mean_length: int = 600, noise: bool = False
) -> str:
    """Stores about `tokens` ids, and returns the override that makes them a recipe's only corpus.

    With `noise`, the last ids are the special tokens that masking and span corruption need.
    """
    tokenizer = _RandomIds(vocab_size, mean_length, noise)
    prepare_texts(map(str, range(tokens // mean_length)), tokenizer, path, special_tokens="text")
    return f"data.corpora={json.dumps({'random': {'path': str(path)}})}"
