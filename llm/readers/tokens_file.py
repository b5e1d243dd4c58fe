"""A file of token ids as documents: cut at the separators, checked and decoded."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import IO

import numpy as np

from llm.errors import UserError
from llm.readers.base import Document, Record
from llm.readers.sources import REQUEST, Source
from llm.readers.tokens_megatron import Index
from llm.tokenizer import Tokenizer

MAX_TOKENS = 1 << 27
HEAD = 1 << 16  # tokens looked at on opening
_BLOCK = 1 << 18  # tokens read at once
_PIECE = 1 << 16  # tokens decoded at once; libraries need tens of bytes for each
_CONTEXT = 32


@dataclasses.dataclass(frozen=True)
class TokenFile:
    """An offset is the byte at which a document's ids start, not counting the header."""

    source: Source
    tokenizer: Tokenizer
    separators: tuple[int, ...]
    type: np.dtype
    header: int = 0
    index: Index | None = None
    seeks = True

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def size(self) -> int:
        return self.source.size - self.header

    @property
    def stamp(self) -> str:
        index = self.index.source.stamp if self.index else ""
        return f"{self.source.stamp} {index} {self.type.name} {self.separators} {self.tokenizer.fingerprint}"

    def head(self) -> np.ndarray:
        """The first ids, checked."""
        return self._checked(self.source.read(self.header, self.header + HEAD * self.type.itemsize), 0)

    def records(self, start: int = 0) -> Iterator[Record]:
        width = self.type.itemsize
        token = -(-start // width)
        spans = self.index.spans(token) if self.index else [(0, self.size // width)]
        with self.source.open(REQUEST) as file:
            for first, end in spans:
                for at, ids in self._documents(file, first, end, token):
                    yield Record(at * width, functools.partial(self._load, ids))

    def _documents(
        self, file: IO[bytes], first: int, end: int, token: int
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Those of a span that start at or after `token`."""
        if self.index and first >= token and end - first <= len(self.separators):
            ids = self._read(file, first, end)
            if set(ids.tolist()) <= set(self.separators):
                yield first, ids[:0]
                return
        held: list[np.ndarray] = []
        start, previous = max(first, token - 1), None
        for block in range(start, end, _BLOCK):
            ids = self._read(file, block, min(end, block + _BLOCK))
            cuts = functools.reduce(np.logical_or, (ids == each for each in self.separators)).nonzero()[0]
            if block + (cuts[0] if len(cuts) else len(ids)) - start > MAX_TOKENS:
                raise UserError(
                    f"{self.name}: more than {MAX_TOKENS:,} tokens in a row, from token {start:,}, have no "
                    f"end-of-text id ({self.tokenizer.eos}). Give the --tokenizer that made the file, "
                    "or put that id between the documents."
                )
            rest = 0
            for cut in cuts.tolist():
                # End-of-text and then start-of-text is one boundary; the same id twice is an empty document.
                if start >= token and (start < block + cut or ids[cut] == previous):
                    yield start, np.concatenate([*held, ids[rest:cut]]) if held else ids[rest:cut]
                start, held, previous, rest = block + cut + 1, [], ids[cut], cut + 1
            if start >= token:
                held.append(ids[rest:])
        if token <= start < end:
            ids, held = np.concatenate(held), []
            yield start, ids

    def _read(self, file: IO[bytes], first: int, end: int) -> np.ndarray:
        file.seek(self.header + first * self.type.itemsize)
        data = file.read(size := (end - first) * self.type.itemsize)
        if len(data) < size:
            raise UserError(f"{self.name} ends before token {end:,}. Copy it again.")
        return self._checked(data, first)

    def _checked(self, data: bytes, first: int) -> np.ndarray:
        ids, limit = np.frombuffer(data, self.type), self.tokenizer.vocab_size
        # Not a record to skip: the ids that fit another tokenizer are no more right than this one.
        if len(ids) and (ids.max() >= limit or ids.min() < 0):
            at = int(((ids >= limit) | (ids < 0)).argmax())
            flat = "" if self.index or self.header else f", and its --token-type if not {self.type.name}"
            raise UserError(
                f"{self.name}: token {first + at:,} has the id {ids[at]}, and the tokenizer's ids are "
                f"0 to {limit - 1}. Give the --tokenizer that made the file{flat}."
            )
        return ids.astype(np.int32)

    def _load(self, ids: np.ndarray) -> Document:
        texts, start = [], 0
        while start < len(ids):
            end = self._cut(ids, start + _PIECE)
            texts.append(self.tokenizer.decode(ids[start:end].tolist()))
            start = end
        return Document("".join(texts), ids=ids)

    def _cut(self, ids: np.ndarray, near: int) -> int:
        """A place where a cut is seen not to change the text, as one inside a character would."""
        decode = self.tokenizer.decode
        for at in range(near, min(len(ids), near + 8 * _CONTEXT)):
            left, right = ids[at - _CONTEXT : at].tolist(), ids[at : at + _CONTEXT].tolist()
            if not (text := decode(left)).endswith("\ufffd") and text + decode(right) == decode(left + right):
                return at
        return near + 8 * _CONTEXT
