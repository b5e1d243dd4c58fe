"""The files of a stored corpus. `docs/data.md` describes them.

Checksums with which any span of a shard is verified without reading the rest.

They are the file's running CRC-32 at its start, and at the end of each page. So one call checks any run of
pages. Each is XORed with the start of the file's SHA-256, which ties them to the manifest.
"""

import hashlib
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Literal

import numpy as np
import pydantic

from llm.errors import Damaged

FORMAT = 2  # only a corpus with `inner_ends` needs it; the others are written as format 1
MANIFEST = "corpus.json"
UNFINISHED = "UNFINISHED"  # present from the first byte written until the manifest is in place
RECEIPT = ".receipt"  # beside each finished shard of an unfinished corpus
CANDIDATES = ".candidates"  # likewise: its documents that may be held out
HELD_OUT = "validation.index"
TOKENIZER_FILES = ("tokenizer.*", "tokenizer_config.json")
INDEX_DTYPE = np.dtype("<i8")

PAGE = 1 << 11
WIDTH = 4
SUFFIX = ".checksums"


class StoredFile(pydantic.BaseModel):
    name: str = pydantic.Field(pattern=r"^\w[\w.]*$")
    size: int
    sha256: str = pydantic.Field(pattern="^[0-9a-f]{64}$")


class Shard(pydantic.BaseModel):
    """Whole documents, each followed by the end-of-text id."""

    documents: int
    tokens: int
    bytes: int
    inner_ends: int = 0
    """End-of-text ids that end no document, such as those after a conversation's turns."""
    ids: StoredFile
    index: StoredFile
    """For each document: where it ends in the shard's tokens, and in its bytes of text."""


class CandidateFile(pydantic.BaseModel):
    name: str = pydantic.Field(pattern=r"^\w[\w.]*$")
    size: int
    limit: int
    """It lists all the shard's documents whose hash is at most this."""


class Manifest(pydantic.BaseModel):
    format: int = 1
    dtype: str = pydantic.Field(pattern="^<u[24]$")
    tokenizer: str
    fingerprint: str
    vocab_size: int
    eos: int
    paired: bool = False
    """Whether the documents are a source, its target, the next source, and so on. No shard splits a pair."""
    special_tokens: Literal["text", "parse"] = "text"
    """How a special token that the input spelled was read."""
    special_token_records: int | None = None
    """How many of the input's records spelled one, if they were counted."""
    shards: list[Shard]
    validation: StoredFile
    """For each held-out document or pair, in evaluation order: first token, end token, bytes of text."""
    evaluated: int | None = pydantic.Field(default=None, ge=0)
    """How many of those are evaluated; None is all. The rest are copies, or too long."""
    validation_threshold: str | None = pydantic.Field(default=None, pattern="^[0-9a-f]{16}$")
    """The highest hash that is held out. None if nothing is, or if the documents were drawn at random."""


def id_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def read_index(file: IO[bytes], count: int | None = None) -> np.ndarray:
    """The next `count` entries, or all. `np.fromfile` would take a read error for the end of the file."""
    return np.frombuffer(file.read(-1 if count is None else count * INDEX_DTYPE.itemsize), INDEX_DTYPE)


def damaged(path: Path, how: str) -> Damaged:
    return Damaged(f"{path} {how}. The corpus is damaged: copy or prepare it again.")


def checksums_name(file: StoredFile) -> str:
    return file.name.partition(".")[0] + SUFFIX


def checksums_size(file: StoredFile) -> int:
    return WIDTH * (1 + -(-file.size // PAGE))


def compute_checksums(chunks: Iterable[bytes]) -> tuple[str, bytes]:
    """A file's SHA-256 and checksums. Each chunk but the last is whole pages."""
    digest, sums = hashlib.sha256(), [0]
    for chunk in (memoryview(each) for each in chunks):
        digest.update(chunk)
        for start in range(0, len(chunk), PAGE):
            sums.append(zlib.crc32(chunk[start : start + PAGE], sums[-1]))
    return digest.hexdigest(), (np.array(sums) ^ _salt(digest.hexdigest())).astype("<u4").tobytes()


def checksums_match(file: StoredFile, pages: bytes, sums: bytes) -> bool:
    """`sums` go from the start of the first page to the end of the last."""
    salt = _salt(file.sha256)
    before, after = int.from_bytes(sums[:WIDTH], "little"), int.from_bytes(sums[-WIDTH:], "little")
    return zlib.crc32(pages, before ^ salt) == after ^ salt


def _salt(sha256: str) -> int:
    return int(sha256[:8], 16)
