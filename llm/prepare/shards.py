"""Tokenizing documents into the files of one shard, a little at a time.

Which parts of the input are in a corpus that is still being prepared.
"""

import collections
import contextlib
import fnmatch
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydantic

from llm import storage
from llm.data.corpus_format import (
    CANDIDATES,
    INDEX_DTYPE,
    PAGE,
    RECEIPT,
    CandidateFile,
    Shard,
    StoredFile,
    checksums_name,
    checksums_size,
    compute_checksums,
    id_dtype,
)
from llm.errors import UserError
from llm.prepare import special_tokens, validation
from llm.prepare.output import REQUESTS_AT_ONCE
from llm.readers.base import Document, ReadStats
from llm.readers.parts import Plan
from llm.tokenizer import Tokenizer
from llm.tokenizer.prompts import MarkerCount

_BATCH_CHARS = 1 << 20  # each turn to other work costs a fast tokenizer what it had in the CPU's caches

Place = tuple[int, int]
"""A part's group and stretch."""


class _Batch(NamedTuple):
    """Many short documents, or a part of a long one."""

    pieces: list[str | np.ndarray]
    ends: list[int]
    """The pieces that are the end-of-text id after a document."""
    texts: list[str]
    """Those documents."""


class _Encoded(NamedTuple):
    ids: np.ndarray
    ends: np.ndarray
    hashes: list[int]
    sizes: list[int]
    inner_ends: int


class WrittenShard(NamedTuple):
    shard: Shard
    candidates: CandidateFile


def write_shard(
    folder: Path,
    stem: str,
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    paired: bool,
    parse: bool,
    threads: int,
    wrote: Callable[[int], None],
) -> WrittenShard | None:
    """Writes nothing if there is no document. `wrote` is told of each batch's tokens."""
    batches = _batches(documents, tokenizer, parse)
    if (first := next(batches, None)) is None:
        return None
    ids_path, index_path = folder / f"{stem}.tokens", folder / f"{stem}.index"
    count = tokens = size = inner_ends = 0
    encode = functools.partial(_encode, tokenizer)
    candidates = validation.ShardCandidates(2 if paired else 1)
    with ids_path.open("wb") as ids, index_path.open("wb") as index:
        for batch in _in_threads(encode, itertools.chain([first], batches), threads):
            ids.write(batch.ids.data)
            entries = np.column_stack([tokens + batch.ends, size + np.cumsum(batch.sizes, dtype=np.int64)])
            index.write(entries.astype(INDEX_DTYPE).tobytes())
            candidates.add(batch.hashes, entries)
            count, tokens, size = count + len(batch.ends), tokens + len(batch.ids), size + sum(batch.sizes)
            inner_ends += batch.inner_ends
            wrote(len(batch.ids))
    with ids_path.open("rb") as file:
        sha256, sums = compute_checksums(iter(functools.partial(file.read, PAGE << 9), b""))
    stored = StoredFile(name=ids_path.name, size=ids_path.stat().st_size, sha256=sha256)
    (folder / checksums_name(stored)).write_bytes(sums)
    shard = Shard(
        documents=count,
        tokens=tokens,
        bytes=size,
        inner_ends=inner_ends,
        ids=stored,
        index=describe_shard(index_path),
    )
    return WrittenShard(shard, candidates.write(folder / f"{stem}{CANDIDATES}"))


def describe_shard(path: Path) -> StoredFile:
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return StoredFile(name=path.name, size=path.stat().st_size, sha256=sha256)


def _batches(documents: Iterable[Document], tokenizer: Tokenizer, parse: bool) -> Iterator[_Batch]:
    batch, chars = _Batch([], [], []), 0
    end_of_text = np.array([tokenizer.eos])
    for document in documents:
        for text in (document.text,) if document.target is None else (document.text, document.target):
            ids = document.ids
            if parse and ids is None and tokenizer.find_special(text):
                ids = special_tokens.parse(text, tokenizer)
            for piece in tokenizer.pieces(text) if ids is None else (ids,):
                if chars >= _BATCH_CHARS:
                    yield batch
                    batch, chars = _Batch([], [], []), 0
                batch.pieces.append(piece)
                chars += len(piece) + 16  # an array has a cost even if it is short
            batch.ends.append(len(batch.pieces))
            batch.pieces.append(end_of_text)
            batch.texts.append(text)
    if batch.pieces:
        yield batch


def _encode(tokenizer: Tokenizer, batch: _Batch) -> _Encoded:
    arrays = [tokenizer.encode_piece(piece) if isinstance(piece, str) else piece for piece in batch.pieces]
    ids = np.concatenate(arrays, dtype=id_dtype(tokenizer.vocab_size), casting="unsafe")
    inner_ends = int(np.count_nonzero(ids == tokenizer.eos)) - len(batch.ends)
    for piece, array in zip(batch.pieces, arrays, strict=True) if inner_ends else ():
        if isinstance(piece, str) and tokenizer.eos in array:
            raise UserError(
                f"The tokenizer turns part of the text {piece[:60]!r}... into its end-of-text token. "
                "Use a tokenizer that keeps that token for itself."
            )
    ends = np.cumsum(list(map(len, arrays)))[batch.ends]
    # After the encoding, which has left each string's UTF-8 in Python's cache.
    measures = [validation.hash_and_size(text) for text in batch.texts]
    hashes, sizes = [each[0] for each in measures], [each[1] for each in measures]
    return _Encoded(ids, ends, hashes, sizes, inner_ends)


def _in_threads(
    encode: Callable[[_Batch], _Encoded], batches: Iterator[_Batch], threads: int
) -> Iterator[_Encoded]:
    """For too few shards to keep the cores busy. Both tokenizer libraries release the interpreter lock."""
    if threads == 1:
        yield from map(encode, batches)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: collections.deque[Future[_Encoded]] = collections.deque()
        for batch in batches:
            pending.append(pool.submit(encode, batch))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


class DoneMarker(pydantic.BaseModel):
    """Written once a part's files are in place."""

    key: str
    group: int
    stretch: int
    following: int | None
    written: WrittenShard | None
    tally: ReadStats
    markers: MarkerCount

    @property
    def files(self) -> dict[str, int]:
        if self.written is None:
            return {}
        shard, candidates = self.written
        return {
            shard.ids.name: shard.ids.size,
            shard.index.name: shard.index.size,
            checksums_name(shard.ids): checksums_size(shard.ids),
            candidates.name: candidates.size,
        }


def stem(plan: Plan, group: int, stretch: int) -> str:
    """How many stretches a compressed file has is known only once it is read, so numbers may have gaps."""
    return f"{stretch * len(plan.groups) + group:05d}"


def keys(plan: Plan, fingerprint: str, parse: bool) -> list[str]:
    """For each group, a hash of all that its shards depend on."""
    shared = [fingerprint, parse, plan.part_bytes, len(plan.groups)]
    groups = ([(each.name, each.stamp) for each in group.inputs] for group in plan.groups)
    return [hashlib.sha256(json.dumps([shared, inputs]).encode()).hexdigest()[:32] for inputs in groups]


def read_marker(out: Path, group_keys: Sequence[str], skip_bad: bool) -> tuple[dict[Place, DoneMarker], int]:
    """The receipts that hold for this command, and the number of others."""
    found = storage.sizes(out)

    def valid(name: str) -> DoneMarker | None:
        with contextlib.suppress(pydantic.ValidationError, IndexError, FileNotFoundError):
            receipt = DoneMarker.model_validate_json(storage.read(out / name, 0, found[name]))
            same = receipt.key == group_keys[receipt.group] and (skip_bad or not receipt.tally.skipped)
            return receipt if same and receipt.files.items() <= found.items() else None
        return None

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        receipts = list(pool.map(valid, fnmatch.filter(found, f"*{RECEIPT}")))
    return {(each.group, each.stretch): each for each in receipts if each}, receipts.count(None)


def in_order(receipts: dict[Place, DoneMarker], groups: Iterable[int]) -> list[DoneMarker] | None:
    """All the parts of some groups, or None if one is missing: each receipt names the next."""
    chain = []
    for group in groups:
        stretch: int | None = 0
        while stretch is not None:
            if (receipt := receipts.get((group, stretch))) is None:
                return None
            chain.append(receipt)
            stretch = receipt.following
    return chain
