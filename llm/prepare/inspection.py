"""Inspecting a prepared corpus: `llm data verify` and `llm data stats`."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from llm.data.corpus import Corpus
from llm.data.corpus_format import damaged, read_index
from llm.errors import UserError
from llm.prepare.validation import MAX_VALIDATION_DOCUMENTS, MAX_VALIDATION_TOKENS

PERCENTILES = (1, 10, 50, 90, 99)
_ENTRIES = 1 << 21  # at once; whole pairs


def find_damage(corpus: Corpus, progress: Callable[[int], None] = lambda shards: None) -> list[str]:
    """Reads every byte, and goes on past damage, so that all the files to replace are named at once."""
    found = []

    @contextlib.contextmanager
    def collecting() -> Iterator[None]:
        try:
            yield
        except UserError as error:
            found.append(str(error))

    with collecting():
        if corpus.tokenizer().fingerprint != corpus.manifest.fingerprint:
            raise damaged(
                corpus.path / corpus.manifest.tokenizer, "is not the tokenizer that made the corpus"
            )
    for number, shard in enumerate(corpus.manifest.shards):
        with collecting():
            corpus.files.audit(number)
        with collecting():
            corpus.files.open(shard.index).close()
        progress(number + 1)
    return found


def corpus_stats(corpus: Corpus) -> dict[str, Any]:
    """From the indexes alone. Lengths are in tokens, without the end-of-text id."""
    sides = ["lengths", "target_lengths"] if corpus.paired else ["lengths"]
    counts: list[collections.Counter[int]] = [collections.Counter() for _ in sides]
    for file in corpus.indexes():
        start = 0
        while len(ends := read_index(file, _ENTRIES)[::2]):
            lengths = np.diff(ends, prepend=start) - 1
            start = ends[-1]
            for side, counter in enumerate(counts):
                values, times = np.unique(lengths[side :: len(sides)], return_counts=True)
                counter.update(dict(zip(values.tolist(), times.tolist(), strict=True)))
    return {
        **totals(corpus),
        "bytes_per_token": corpus.bytes / corpus.tokens,
        "shards": len(corpus.manifest.shards),
        "vocab_size": corpus.manifest.vocab_size,
        **{side: _length_summary(counter) for side, counter in zip(sides, counts, strict=True)},
    }


def totals(corpus: Corpus) -> dict[str, Any]:
    return {
        "documents": corpus.documents,
        "tokens": corpus.tokens,
        "bytes": corpus.bytes,
        "validation_documents": len(corpus.held_out),
        "validation_tokens": corpus.tokens - corpus.train_tokens,
        "evaluated_documents": len(corpus.evaluated),
        "evaluated_tokens": corpus.evaluated_tokens,
        "validation_threshold": corpus.manifest.validation_threshold,
    }


def validation_warning(corpus: Corpus, fraction: float) -> str | None:
    """Why the held-out share is far from the `fraction` that was asked for, if it is."""
    held_out = corpus.tokens - corpus.train_tokens
    share = fraction * corpus.tokens
    capped = held_out >= MAX_VALIDATION_TOKENS or len(corpus.evaluated) >= MAX_VALIDATION_DOCUMENTS
    if held_out <= 2 * share and (capped or 4 * held_out >= share):
        return None
    outcome = f"to hold out {100 * fraction:g}%; {100 * held_out / corpus.tokens:.3g}% is held out."
    if corpus.paired:
        return f"{corpus.documents:,} pair(s) are too few, or too often have one source, {outcome}"
    advice = "For text files, see --split."
    return f"{corpus.documents:,} document(s) are too few, too long or too often the same {outcome} {advice}"


def _length_summary(counter: collections.Counter[int]) -> dict[str, float]:
    values, times = np.array(sorted(counter.items())).T
    ranks = np.cumsum(times)
    return {
        "mean": float(values @ times / ranks[-1]),
        "min": int(values[0]),
        **{f"p{p}": int(values[np.searchsorted(100 * ranks, p * ranks[-1])]) for p in PERCENTILES},
        "max": int(values[-1]),
    }
