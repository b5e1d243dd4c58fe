"""Finding test sets in documents, to drop those as MassiveText does or to cut them as GPT-3 does."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from llm.curation import words
from llm.curation.settings import Decontamination, Matching


def passages(text: str) -> set[str]:
    """Nothing says where the examples in a plain text file end, so each paragraph and each line is one."""
    return {*re.split(r"\n\s*\n", text), *text.splitlines()}


class TestIndex(NamedTuple):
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
    def build(cls, hashed: Iterable[np.ndarray], rules: Matching) -> "TestIndex":
        each, lengths = [], {rules.ngram}
        for passage in hashed:
            each.append(np.unique(words.ngrams(passage, rules.ngram)))
            if rules.shortest <= len(passage) < rules.ngram:
                lengths.add(len(passage))
        grams, sizes = np.concatenate(each), np.array([len(found) for found in each])
        order = np.argsort(grams, kind="stable")
        owners = np.repeat(np.arange(len(each)), sizes)[order]
        bloom = np.zeros(16 * len(grams), bool)
        bloom[grams % len(bloom)] = True
        return cls(grams[order], owners, sizes, np.array(sorted(lengths)), bloom)

    def find(self, hashed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each match in a document's words: its first and last word, and its first place in the index."""
        spans, places = [], []
        for n in np.unique(np.minimum(self.lengths, len(hashed))):
            grams = words.ngrams(hashed, n)
            (starts,) = np.nonzero(self.bloom[grams % len(self.bloom)])
            nearest = np.minimum(self.grams.searchsorted(grams[starts]), len(self.grams) - 1)
            equal = self.grams[nearest] == grams[starts]
            spans.append(starts[equal, None] + [0, n - 1])
            places.append(nearest[equal])
        return np.concatenate(spans), np.concatenate(places)

    def overlap(self, hashed: np.ndarray) -> float:
        """The largest share of one passage's n-grams that is in a document's words.

        It is never less than their Jaccard similarity, and does not fall when a page surrounds the passage.
        """
        firsts = np.unique(self.find(hashed)[1])
        if not len(firsts):
            return 0.0
        ends = self.grams.searchsorted(self.grams[firsts], "right")
        owners = np.concatenate([self.owners[first:end] for first, end in zip(firsts, ends, strict=True)])
        owners, shared = np.unique(owners, return_counts=True)
        return float((shared / self.sizes[owners]).max())


def cut(text: str, matches: np.ndarray, rules: Decontamination) -> tuple[list[str], str | None]:
    """The pieces around matches, each a first and a last word; or none, and the rule that took them."""
    spans, pieces, position = words.spans(text), [], 0
    for first, last in sorted(matches.tolist()):
        pieces.append(text[position : max(0, spans[first, 0] - rules.window)])
        position = max(position, spans[min(last, len(spans) - 1), 1] + rules.window)
    pieces = [piece for piece in [*pieces, text[position:]] if piece.strip()]
    if len(pieces) > rules.max_pieces:
        return [], "too_many_pieces"
    pieces = [piece for piece in pieces if len(piece) >= rules.min_piece]
    return pieces, None if pieces else "contaminated"
