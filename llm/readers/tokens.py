"""Pretokenized files: Megatron's .bin and .idx pairs, llm.c's shards, and flat files such as nanoGPT's."""

import bisect
import collections
import dataclasses
import functools
import itertools
import logging
import re
import struct
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from llm.errors import UserError
from llm.readers.base import Document, Input, LazyRecord
from llm.readers.sources import READ_AHEAD, Source
from llm.tokenizer import Tokenizer

log = logging.getLogger(__name__)


MAX_TOKENS = 1 << 27  # in a document
_HEAD = 1 << 16  # tokens looked at on opening
_BLOCK = 1 << 18  # tokens read at once
_PIECE = 1 << 16  # tokens decoded at once; libraries need tens of bytes for each
_CONTEXT = 32  # tokens on either side of a cut between pieces

_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_HEADER = struct.Struct("<9sQBQ")
# Megatron-LM, GPT-NeoX and fairseq agree on these; 9 and 10 are fairseq's alone. 6 and 7 are floats.
_INDEX_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_INDEX_BLOCK = 1 << 16  # entries read at once
_MEGATRON_NAME = re.compile(r"_(document|sentence)\.bin$", re.IGNORECASE)

# By magic number and version: the ids' type, whose tokenizer llm.c uses, and that one's separator.
_LLMC = {(20240520, 1): ("<u2", "GPT-2", 50256), (20240801, 7): ("<u4", "Llama 3", 128000)}
_LLMC_HEADER = 1024

_TOKEN_TYPES = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", ""))
_OTHER_FILES = {
    b"PK\3\4": "a zip archive, such as a PyTorch model",
    b"\x80\x02\x8a\x0a": "a PyTorch model",
    b"\x93NUMPY": "a NumPy .npy file",
}
_SAMPLE = 1 << 16  # bytes that decide a flat file's type
_MIN_EVIDENCE = 16  # ids that must fit a wide type to rule out the narrower ones

_ROUND_TRIP = 4096  # tokens that are decoded and encoded again, to check the tokenizer
_MAX_CHANGED = 0.01  # the share of those that may differ
_MAX_WORD = 16  # tokens that a first word is taken to have at most


class _IndexArray(NamedTuple):
    """One of the index's arrays, which may be too long to hold."""

    source: Source
    start: int
    width: int
    length: int

    def read(self, first: int, count: int) -> list[int]:
        start = self.start + first * self.width
        end = start + min(count, self.length - first) * self.width
        return np.frombuffer(self.source.read(start, end), f"<i{self.width}").tolist()

    def at(self, index: int) -> int:
        return self.read(index, 1)[0]

    def values(self, first: int) -> Iterator[int]:
        for index in range(first, self.length, _INDEX_BLOCK):
            yield from self.read(index, _INDEX_BLOCK)


@dataclasses.dataclass(frozen=True)
class MegatronIndex:
    """The .idx file of Megatron's `IndexedDataset`, which says where the documents of a .bin are."""

    source: Source
    dtype: np.dtype
    tokens: int
    lengths: _IndexArray
    """Each sequence's tokens."""
    pointers: _IndexArray
    """Each sequence's first byte."""
    document_starts: _IndexArray
    """Each document's first sequence, and then the end. Sequences past the last entry stand alone."""

    @classmethod
    def open(cls, source: Source, tokens: Source) -> "MegatronIndex":
        head = source.read(0, _INDEX_HEADER.size + 8)
        if head.startswith(b"TNTIDX"):
            raise UserError(
                f"{source.name} was made with --dataset-impl lazy or cached, which cannot be read. "
                "Make it again with --dataset-impl mmap, or give the text."
            )
        if not _INDEX_MAGIC.startswith(head[: len(_INDEX_MAGIC)]):
            raise UserError(f"{source.name} is not a Megatron index. Leave it out, or move it away.")
        _, version, code, count, documents = struct.unpack(f"{_INDEX_HEADER.format}Q", head.ljust(34, b"\0"))
        start = _INDEX_HEADER.size + 8
        if source.size == _INDEX_HEADER.size + 12 * count:  # fairseq's, which knows nothing of documents
            start, documents = _INDEX_HEADER.size, 0
        expected = start + 12 * count + 8 * documents
        if source.size != expected:
            raise UserError(
                f"{source.name} has {source.size:,} bytes where its header calls for {expected:,}. "
                "It is cut short, or holds more than text. Copy it again, or give the text."
            )
        if version != 1 or code not in _INDEX_DTYPES:
            raise UserError(
                f"{source.name} has version {version} and type code {code}. "
                "Only version 1 with integer ids can be read; give the text instead."
            )
        dtype = np.dtype(_INDEX_DTYPES[code])
        lengths = _IndexArray(source, start, 4, count)
        pointers = _IndexArray(source, start + 4 * count, 8, count)
        document_starts = _IndexArray(source, start + 12 * count, 8, documents)
        index = cls(source, dtype, tokens.size // dtype.itemsize, lengths, pointers, document_starts)
        end = pointers.at(count - 1) + lengths.at(count - 1) * dtype.itemsize if count else 0
        if end != tokens.size:
            raise UserError(
                f"{tokens.name} has {tokens.size:,} bytes, and {source.name} describes {end:,}. "
                "One is cut short, or they are not a pair. Copy both again."
            )
        if (count and pointers.at(0)) or (documents and document_starts.at(0)):
            raise index._damaged(0)
        return index

    def spans(self, token: int) -> Iterator[tuple[int, int]]:
        """Where documents start and end, in tokens, from the last that starts before `token`."""
        count, width = self.lengths.length, self.dtype.itemsize
        before = max(0, bisect.bisect_left(range(count), token * width, key=self.pointers.at) - 1)
        listed = range(self.document_starts.length)
        document = bisect.bisect_right(listed, before, key=self.document_starts.at) - 1 if before else 0
        first = self.document_starts.at(document) if before and document + 1 in listed[1:] else before
        if not 0 <= first <= before:
            raise self._damaged(before)
        sequences = zip(self.lengths.values(first), self.pointers.values(first), strict=True)
        end = self.pointers.at(first) // width if count else 0
        ends = self.document_starts.values(document + 1)
        # Old merging tools left the list of documents short, which trainers that read sequences never saw.
        while (last := next(ends, None if first == count else first + 1)) is not None:
            if not first <= last <= count:
                raise self._damaged(first)
            start = end
            for length, pointer in itertools.islice(sequences, last - first):
                if not 0 <= length <= self.tokens - end or pointer != end * width:
                    raise self._damaged(first)
                end += length
            yield start, end
            first = last

    def _damaged(self, sequence: int) -> UserError:
        return UserError(f"{self.source.name} is damaged near sequence {sequence:,}. Copy or make it again.")


@dataclasses.dataclass(frozen=True)
class TokenFile:
    """Token ids as documents: cut at the separators, checked and decoded.

    An offset is the byte at which a document's ids start, not counting the header.
    """

    source: Source
    tokenizer: Tokenizer
    separators: tuple[int, ...]
    dtype: np.dtype
    header: int = 0
    index: MegatronIndex | None = None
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
        return f"{self.source.stamp} {index} {self.dtype.name} {self.separators} {self.tokenizer.fingerprint}"

    def head(self) -> np.ndarray:
        """The first ids, checked."""
        return self._checked(self.source.read(self.header, self.header + _HEAD * self.dtype.itemsize), 0)

    def records(self, start: int = 0) -> Iterator[LazyRecord]:
        width = self.dtype.itemsize
        token = -(-start // width)
        spans = self.index.spans(token) if self.index else [(0, self.size // width)]
        with self.source.open(READ_AHEAD) as file:
            for first, end in spans:
                for at, ids in self._documents(file, first, end, token):
                    yield LazyRecord(at * width, functools.partial(self._load, ids))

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
                start, rest = block + cut + 1, cut + 1
                previous = ids[cut]
                held = []
            if start >= token:
                held.append(ids[rest:])
        if token <= start < end:
            ids = np.concatenate(held)
            held.clear()  # or a long document would be in memory twice
            yield start, ids

    def _read(self, file: IO[bytes], first: int, end: int) -> np.ndarray:
        file.seek(self.header + first * self.dtype.itemsize)
        size = (end - first) * self.dtype.itemsize
        data = file.read(size)
        if len(data) < size:
            raise UserError(f"{self.name} ends before token {end:,}. Copy it again.")
        return self._checked(data, first)

    def _checked(self, data: bytes, first: int) -> np.ndarray:
        ids, limit = np.frombuffer(data, self.dtype), self.tokenizer.vocab_size
        # Not a record to skip: the ids that fit another tokenizer are no more right than this one.
        if len(ids) and (ids.max() >= limit or ids.min() < 0):
            at = int(((ids >= limit) | (ids < 0)).argmax())
            flat = "" if self.index or self.header else f", and its --token-type if not {self.dtype.name}"
            raise UserError(
                f"{self.name}: token {first + at:,} has the id {ids[at]}, and the tokenizer's ids are "
                f"0 to {limit - 1}. Give the --tokenizer that made the file{flat}."
            )
        return ids.astype(np.int32)

    def _load(self, ids: np.ndarray) -> Document:
        texts, start = [], 0
        while start < len(ids):
            end = self._safe_cut(ids, start + _PIECE)
            texts.append(self.tokenizer.decode(ids[start:end].tolist()))
            start = end
        return Document("".join(texts), ids=ids)

    def _safe_cut(self, ids: np.ndarray, near: int) -> int:
        """An index where a cut is seen not to change the text, as one inside a character would."""
        decode = self.tokenizer.decode
        for at in range(near, min(len(ids), near + 8 * _CONTEXT)):
            left, right = ids[at - _CONTEXT : at].tolist(), ids[at : at + _CONTEXT].tolist()
            text = decode(left)
            if not text.endswith("\ufffd") and text + decode(right) == decode(left + right):
                return at
        return near + 8 * _CONTEXT


def open_token_files(
    sources: Sequence[Source], tokenizer: Tokenizer, token_type: str | None = None, trust: bool = False
) -> list[Input]:
    """Opens .bin and .idx files, a pair only once. `token_type` is for files that do not state theirs.

    With `trust`, ids that the tokenizer would not give for their text are accepted.
    """
    if token_type is not None and token_type.lower() not in _TOKEN_TYPES:
        raise UserError(f"--token-type {token_type} is not one of {', '.join(_TOKEN_TYPES)}.")
    given = np.dtype(token_type.lower()).newbyteorder("<") if token_type else None
    # Corpora have no start-of-text ids. llm.c's Llama 3 files have nothing else between documents.
    special = tokenizer.special_tokens
    start_ids = set(tokenizer.opening) & set(special.values())
    separators = tuple(sorted({tokenizer.eos, special.get("<|begin_of_text|>", tokenizer.eos), *start_ids}))

    files: dict[str, TokenFile] = {}
    for source in sources:
        if source.compression:
            raise UserError(f"{source.name} is compressed, and token files cannot be. Unpack it first.")
        if source.pipe:
            raise UserError(f"{source.name} is a pipe, and token files cannot be. Save it first.")
        tokens = source if source.suffix != ".idx" else _other_of_pair(source, ".bin")
        if tokens is None:
            raise UserError(f"{source.name} has no .bin of the same name beside it, which holds the tokens.")
        if tokens.name in files:
            continue
        index_file = source if source.suffix == ".idx" else _other_of_pair(source, ".idx")
        if index_file:
            index = MegatronIndex.open(index_file, tokens)
            files[tokens.name] = TokenFile(tokens, tokenizer, separators, index.dtype, index=index)
        else:
            head = tokens.read(0, _SAMPLE)
            files[tokens.name] = _open_llmc(tokens, head, tokenizer, separators) or TokenFile(
                tokens, tokenizer, separators, _infer_dtype(tokens, head, tokenizer, given)
            )
    if not trust:
        _check_tokenizer(list(files.values()))
    return list(files.values())


def _other_of_pair(source: Source, suffix: str) -> Source | None:
    bare = source.bare_path
    stem, query = bare[: -len(suffix)], source.path[len(bare) :]
    return source.sibling(stem + suffix + query) or source.sibling(stem + suffix.upper() + query)


def _open_llmc(
    source: Source, head: bytes, tokenizer: Tokenizer, separators: tuple[int, ...]
) -> TokenFile | None:
    magic, version, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if (magic, version) not in _LLMC:
        if magic // 10_000 == 2024 and not any(head[_LLMC_HEADER // 2 : _LLMC_HEADER]):
            raise UserError(
                f"{source.name} is llm.c's (magic {magic}, version {version}), but holds a model, a "
                "tokenizer or test questions, or is too new. Leave it out."
            )
        return None
    code, model, separator = _LLMC[magic, version]
    file = TokenFile(source, tokenizer, separators, np.dtype(code), _LLMC_HEADER)
    if file.size != count * file.dtype.itemsize:
        raise UserError(
            f"{source.name} has {source.size:,} bytes, where its header's {count:,} tokens call for "
            f"{_LLMC_HEADER + count * file.dtype.itemsize:,}. Copy it again."
        )
    # Forks of llm.c keep its header for other tokenizers, so the header alone proves nothing.
    ids = file.head()
    if separator not in separators and separator in (ids[:1] if np.isin(separators, ids).any() else ids):
        raise UserError(
            f"{source.name} has {model}'s id {separator} before its documents, and the tokenizer does not "
            f"use that id to separate them. Give {model}'s as --tokenizer."
        )
    return file


def _infer_dtype(source: Source, head: bytes, tokenizer: Tokenizer, given: np.dtype | None) -> np.dtype:
    """A flat file's type: the widest in which all its first ids are in the vocabulary.

    Ids fit a wider type than their own only if every other one is next to zero, and text is not so.
    """
    for magic, what in _OTHER_FILES.items():
        if head.startswith(magic):
            raise UserError(f"{source.name} is {what}, not a file of tokens. Leave it out.")
    if given is None and _MEGATRON_NAME.search(source.path):
        raise UserError(
            f"{source.name} is named like a Megatron file, but has no .idx beside it. Copy that too; "
            "or give --token-type, to cut the documents at end-of-text ids alone."
        )
    limit, fitting = tokenizer.vocab_size, []
    for width in (8, 4, 2):
        ids = np.frombuffer(head, f"<u{width}", len(head) // width)
        if limit <= 1 << 8 * width and ids.max(initial=0) < limit:
            fitting.append((ids.dtype, np.count_nonzero(ids) >= _MIN_EVIDENCE))
    widest, sure = fitting[0] if fitting else (None, False)
    if given and widest and sure and widest.itemsize > given.itemsize:
        raise UserError(
            f"{source.name} holds {widest.name} ids: read as {given.name}, they are padded with zeros. "
            f"Give --token-type {widest.name}."
        )
    if given is None and head:
        if widest is None:
            raise UserError(
                f"{source.name} holds no uint16 or uint32 ids of this tokenizer, which has {limit:,}. "
                "If it is a file of tokens, give the --tokenizer that made it, and its --token-type."
            )
        # Text, or ids of one byte, can fit too, but lacks the low bytes that small ids have.
        if not (sure and re.search(rb"[\0-\x08]", head)):
            raise UserError(
                f"{source.name} does not show the type of its ids. If it is a file of tokens, give "
                "--token-type; nanoGPT's are uint16."
            )
    chosen = given or widest or np.dtype("<u4")
    if source.size % chosen.itemsize:
        raise UserError(
            f"{source.name} has {source.size:,} bytes, which is no whole number of {chosen.name} ids. "
            "Copy it again, or give the right --token-type."
        )
    return chosen


def _check_tokenizer(files: Sequence[TokenFile]) -> None:
    """By a round trip through text, since a wrong tokenizer can have the right range of ids."""
    unbroken = []
    for file in files:
        ids = file.head()
        share = _changed_share(file, ids[:_ROUND_TRIP])
        if share > _MAX_CHANGED:
            raise UserError(
                f"{file.name}: {share:.0%} of its first ids change when their text is encoded again, so "
                "another tokenizer made it. Give that one as --tokenizer. If this one made it, with BPE "
                "dropout or from pieces of words, add --trust-tokenizer."
            )
        if not file.index and len(ids) == _HEAD and not np.isin(file.separators, ids).any():
            unbroken.append(file)
    if unbroken:  # no sign of a wrong tokenizer: nanoGPT's Shakespeare is one text
        log.warning(
            f"{unbroken[0].name}: its first {_HEAD:,} tokens have no end-of-text id "
            f"({unbroken[0].tokenizer.eos}), and are one document."
        )


def _changed_share(file: TokenFile, ids: np.ndarray) -> float:
    """The share of the file's first `ids` that a round trip through text does not give back."""
    tokenizer = file.tokenizer
    special = np.isin(ids, [*tokenizer.special_tokens.values()]).nonzero()[0]
    ends = itertools.accumulate(file.index.lengths.read(0, len(ids)) if file.index else [])
    seen = changed = 0
    for run in np.split(ids, sorted({*special, *(special + 1), *ends})):
        inner = run[_first_word_length(run[:_MAX_WORD].tolist(), tokenizer) : -1].tolist()
        if inner:
            again = tokenizer.encode(tokenizer.decode(run.tolist())).tolist()
            seen += len(inner)
            changed += (collections.Counter(inner) - collections.Counter(again)).total()
    return changed / max(seen, _ROUND_TRIP // 4)


def _first_word_length(ids: list[int], tokenizer: Tokenizer) -> int:
    """A run may start inside a word, as after <unk>, and that part alone has other pieces."""
    return next((n for n in range(1, len(ids)) if " " in tokenizer.decode(ids[: n + 1]).lstrip()), len(ids))
