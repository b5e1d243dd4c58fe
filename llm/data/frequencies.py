"""How often each id occurs in training text. Part of the run format, like `order.py`."""

import functools
from collections.abc import Mapping

import numpy as np

from llm.data.config import DataConfig
from llm.data.corpus import Corpus
from llm.data.mixture import Stages
from llm.data.order import BLOCK_TOKENS
from llm.data.rows import unmarked
from llm.data.stream import sizes

_BLOCKS = 256  # of a larger corpus, so many are counted, evenly spaced


@functools.lru_cache(maxsize=64)
def of_corpus(corpus: Corpus) -> np.ndarray:
    step = max(BLOCK_TOKENS, -(-corpus.train_tokens // _BLOCKS))
    spans = [(n, min(n + BLOCK_TOKENS, corpus.train_tokens)) for n in range(0, corpus.train_tokens, step)]
    for span in spans:
        corpus.prefetch(*span)
    counts = np.zeros(corpus.manifest.vocab_size)
    for span in spans:
        counts += np.bincount(unmarked(corpus.read_train(*span), corpus.manifest.eos), minlength=len(counts))
    return counts / counts.sum()


def of_mixture(config: DataConfig, corpora: Mapping[str, Corpus]) -> np.ndarray:
    """Where the weights have a schedule, each of its stages counts alike."""
    shares = Stages(config, sizes(corpora)).mean_shares()
    return functools.reduce(np.add, (shares[name] * of_corpus(corpora[name]) for name in sorted(shares)))
