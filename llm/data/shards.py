"""Tokenizing documents into the files of one shard, a little at a time."""

import collections
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llm.data import checksums, special_tokens, validation
from llm.data.layout import CANDIDATES, INDEX_DTYPE, CandidateFile, Shard, StoredFile, id_dtype
from llm.errors import UserError
from llm.readers.base import Document
from llm.tokenizer import Tokenizer

_BATCH_CHARS = 1 << 20  # each turn to other work costs a fast tokenizer what it had in the CPU's caches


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


class Written(NamedTuple):
    shard: Shard
    candidates: CandidateFile


def write(
    folder: Path,
    stem: str,
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    paired: bool,
    parse: bool,
    threads: int,
    wrote: Callable[[int], None],
) -> Written | None:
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
        sha256, sums = checksums.compute(iter(functools.partial(file.read, checksums.PAGE << 9), b""))
    stored = StoredFile(name=ids_path.name, size=ids_path.stat().st_size, sha256=sha256)
    (folder / checksums.name(stored)).write_bytes(sums)
    shard = Shard(
        documents=count,
        tokens=tokens,
        bytes=size,
        inner_ends=inner_ends,
        ids=stored,
        index=describe(index_path),
    )
    return Written(shard, candidates.write(folder / f"{stem}{CANDIDATES}"))


def describe(path: Path) -> StoredFile:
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
