"""Deduplication (exact, and MinHash LSH) and decontamination, both on hashed n-grams of words.

Duplicates are documents that share a key: a hash of the text, or of a band of its MinHash signature.
datatrove merges the sorted keys into pairs. Its signatures leave out short texts, and its clusters are held
in memory and ignore the seed, so those two steps are here.
"""

import hashlib
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import regex
from datatrove.io import DataFolder
from datatrove.pipeline.dedup.minhash import MinhashConfig, MinhashDedupBuckets
from datatrove.utils.hashing import HashConfig
from fsspec.implementations.local import LocalFileSystem

from llm.curation.config import CurationConfig, Decontamination, Matching
from llm.data.rows import splitmix64

# In scripts that put no space between words, each character stands for one.
_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_UNSPACED = "[[" + "".join(rf"\p{{{script}}}" for script in _SCRIPTS) + r"]&&[\p{L}\p{M}]]"
WORD = regex.compile(rf"[^\s{_UNSPACED}]+|\S", regex.V1)
_PUNCTUATION = regex.compile(r"[\p{P}\p{S}\p{Cf}]+")

_BANDS = 24
BUCKETS = 1 + _BANDS  # the first has the hashes of whole texts
_CHUNK = 1 << 18  # documents or pairs in memory at once


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def hash_words(text: str) -> np.ndarray:
    """A hash of each word, in lower case and without punctuation."""
    found = WORD.findall(_PUNCTUATION.sub("", text.lower()))
    return splitmix64(np.fromiter(map(zlib.crc32, map(utf8, found)), np.uint64, len(found)))


def word_spans(text: str) -> np.ndarray:
    """Where each word of `hash_words` starts and ends, with its punctuation."""
    found = [word.span() for word in WORD.finditer(text) if not _PUNCTUATION.fullmatch(word[0])]
    return np.array(found, np.int64).reshape(-1, 2)


def ngrams(words: np.ndarray, n: int) -> np.ndarray:
    """A hash for each run of n words. Fewer than n words make one run."""
    n = max(1, min(n, len(words)))
    grams = np.zeros(len(words) - n + 1, np.uint64)
    for start in range(n):
        grams = grams * 0x9E3779B97F4A7C15 + words[start : start + len(grams)]
    return splitmix64(grams)


def _rows_per_band(threshold: float) -> int:
    """LSH's r, such that half of the pairs at the threshold share a band."""
    return round(math.log(1 - 0.5 ** (1 / _BANDS)) / math.log(threshold))


def data_folder(path: Path) -> DataFolder:
    """Takes the path as it is, where fsspec would look for a URL in it."""
    return DataFolder(str(path), fs=LocalFileSystem())


class DuplicateKeys:
    """The keys of the documents in one part: one in each bucket for each document."""

    def __init__(self, settings: CurationConfig) -> None:
        self._exact, self._near = settings.exact_duplicates, settings.near_duplicates
        shape = (_BANDS, _rows_per_band(self._near.threshold) if self._near else 0)
        rng = np.random.default_rng(settings.seed)
        self._multipliers = rng.integers(1 << 64, size=shape, dtype=np.uint64) | 1  # odd, so each permutes
        self._keys, self._documents = bytearray(), bytearray()

    def add(self, document: int, text: str, words: np.ndarray) -> None:
        keys = np.zeros(BUCKETS, "<u8")  # 0 is no key
        if self._exact:
            keys[0] = int.from_bytes(hashlib.sha1(utf8(text)).digest()[:8])
        if self._near and len(words):
            grams = ngrams(words, self._near.ngram)
            chunks = (grams[start : start + 256, None, None] for start in range(0, len(grams), 256))
            signature = np.min([(chunk * self._multipliers).min(0) for chunk in chunks], axis=0)
            keys[1:] = splitmix64(signature).sum(1)
        self._keys += (keys >> 3).tobytes()  # datatrove reads keys of up to 61 bits
        self._documents += document.to_bytes(4, "little")

    def files(self, part: int) -> Iterator[tuple[str, bytes]]:
        """Names and contents, as datatrove's first MinHash step would write them."""
        documents = np.frombuffer(self._documents, "<u4")
        for bucket, keys in enumerate(np.frombuffer(self._keys, "<u8").reshape(-1, BUCKETS).T):
            order = np.argsort(keys, kind="stable")[np.count_nonzero(keys == 0) :]
            if len(order):
                entries = np.rec.fromarrays([keys[order], documents[order]])
                yield f"bucket_{bucket:03d}/{part}.minhash.sig", entries.tobytes()


def find_pairs(keys: Path, pairs: Path, bucket: int) -> None:
    config = MinhashConfig(num_buckets=BUCKETS, hashes_per_bucket=1, hash_config=HashConfig(hash_fc="sha1"))
    step = MinhashDedupBuckets(data_folder(keys), data_folder(pairs), config=config, lines_to_buffer=256)
    step.run(None, bucket, BUCKETS)


def read_pairs(pairs: Path, bucket: int, starts: np.ndarray) -> Iterator[np.ndarray]:
    """Arrays of two columns. A document's number is its part's start plus its index in the part."""
    with (pairs / f"{bucket:05d}_00.dups").open("rb") as file:
        while chunk := file.read(16 * _CHUNK):
            found = np.frombuffer(chunk, "<u4").reshape(-1, 2, 2)
            yield starts[found[..., 0]] + found[..., 1]


class Clusters:
    """Union-find in a file. A cluster's root is its first member in an order that only the seed decides."""

    def __init__(self, path: Path, documents: int, seed: int, others: int) -> None:
        """The first `others` documents are another corpus's, and come before all of ours."""
        self._parents = np.memmap(path, np.int64, "w+", shape=max(1, documents))
        for start in range(0, documents, _CHUNK):
            self._parents[start : start + _CHUNK] = np.arange(start, min(documents, start + _CHUNK))
        self._salt = np.random.default_rng(seed).integers(1 << 64, dtype=np.uint64)
        self._others = others

    def roots(self, documents: np.ndarray) -> np.ndarray:
        parents, found = self._parents, documents
        while ((above := parents[found]) != found).any():
            parents[found] = parents[above]
            found = parents[found]
        return found

    def join(self, pairs: np.ndarray) -> None:
        while len(pairs):
            pairs = self.roots(pairs)
            pairs = pairs[pairs[:, 0] != pairs[:, 1]]
            order = splitmix64(pairs.astype(np.uint64) ^ self._salt)
            is_other = pairs < self._others
            first_wins = np.where(is_other[:, 0] == is_other[:, 1], order[:, 0] < order[:, 1], is_other[:, 0])
            winners, losers = np.where(first_wins, pairs.T, pairs.T[::-1])
            # Of a loser's several winners one takes effect, and the rest go round again.
            self._parents[losers] = winners


def passages(text: str) -> set[str]:
    """Nothing says where the examples in a plain text file end, so each paragraph and each line is one."""
    return {*re.split(r"\n\s*\n", text), *text.splitlines()}


class TestIndex(NamedTuple):
    """The n-grams of the test sets' passages, for decontamination."""

    grams: np.ndarray
    """Sorted. One that several passages have is there once for each."""
    owners: np.ndarray
    """The passage that each is from."""
    sizes: np.ndarray
    """The number of distinct n-grams in each passage."""
    lengths: np.ndarray
    """The values of n to look for. A passage that is shorter than the usual n is one n-gram, whole."""
    bloom: np.ndarray
    """A Bloom filter of the grams, with one hash. It spares most of a document the slower search."""

    @classmethod
    def build(cls, passages: Iterable[np.ndarray], rules: Matching) -> "TestIndex":
        """From each passage's `hash_words`."""
        by_passage = []
        lengths = {rules.ngram}
        for passage in passages:
            by_passage.append(np.unique(ngrams(passage, rules.ngram)))
            if rules.shortest <= len(passage) < rules.ngram:
                lengths.add(len(passage))
        grams = np.concatenate(by_passage)
        sizes = np.array([len(found) for found in by_passage])
        order = np.argsort(grams, kind="stable")
        owners = np.repeat(np.arange(len(by_passage)), sizes)[order]
        bloom = np.zeros(16 * len(grams), bool)
        bloom[grams % len(bloom)] = True
        return cls(grams[order], owners, sizes, np.array(sorted(lengths)), bloom)

    def find(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each match in a document's words: its first and last word, and its first index in `grams`."""
        spans, indices = [], []
        for n in np.unique(np.minimum(self.lengths, len(words))):
            grams = ngrams(words, n)
            (starts,) = np.nonzero(self.bloom[grams % len(self.bloom)])
            nearest = np.minimum(self.grams.searchsorted(grams[starts]), len(self.grams) - 1)
            equal = self.grams[nearest] == grams[starts]
            spans.append(starts[equal, None] + [0, n - 1])
            indices.append(nearest[equal])
        return np.concatenate(spans), np.concatenate(indices)

    def overlap(self, words: np.ndarray) -> float:
        """The largest share of one passage's n-grams that is in a document's words.

        It is never less than their Jaccard similarity, and does not fall when a page surrounds the passage.
        """
        firsts = np.unique(self.find(words)[1])
        if not len(firsts):
            return 0.0
        ends = self.grams.searchsorted(self.grams[firsts], "right")
        owners = np.concatenate([self.owners[first:end] for first, end in zip(firsts, ends, strict=True)])
        owners, shared = np.unique(owners, return_counts=True)
        return float((shared / self.sizes[owners]).max())


def cut_out(text: str, matches: np.ndarray, rules: Decontamination) -> tuple[list[str], str | None]:
    """The pieces around matches, each a first and a last word; or none, and the rule that took them."""
    spans = word_spans(text)
    pieces, position = [], 0
    for first, last in sorted(matches.tolist()):
        pieces.append(text[position : max(0, spans[first, 0] - rules.window)])
        position = max(position, spans[min(last, len(spans) - 1), 1] + rules.window)
    pieces = [piece for piece in [*pieces, text[position:]] if piece.strip()]
    if len(pieces) > rules.max_pieces:
        return [], "too_many_pieces"
    pieces = [piece for piece in pieces if len(piece) >= rules.min_piece]
    return pieces, None if pieces else "contaminated"
