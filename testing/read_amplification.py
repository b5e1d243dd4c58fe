"""Read amplification: how much of a corpus in an emulated bucket a host fetches for the samples it reads."""

from typing import NamedTuple
from unittest import mock

import numpy as np

from llm import storage
from llm.data import block_cache
from llm.data.block_cache import CACHED_BLOCKS
from llm.data.corpus import Corpus
from llm.data.shuffle import BLOCK_TOKENS, WINDOW_BLOCKS, Shuffle
from llm.tokenizer import load_tokenizer
from testing import emulators
from testing.synthetic import prepare_texts

SEQ_LEN = 2048


class Fetched(NamedTuple):
    rows: int
    requests: int
    amplification: float
    """Bytes asked for, over bytes in the samples."""


def write_letters(url: str, blocks: int) -> None:
    """A corpus of that many shuffle blocks. Its shards are small, as an emulator reads them whole."""
    generator = np.random.default_rng(0)
    documents = range(blocks * BLOCK_TOKENS // 50_000)
    texts = (generator.integers(97, 123, 50_000, np.uint8).tobytes().decode() for _ in documents)
    prepare_texts(texts, load_tokenizer("bytes"), storage.resolve(url), part_bytes=1 << 22, validation=0.001)


def fetched(url: str, window_blocks: int, windows: int, hosts: int) -> Fetched:
    """By one host, over the first windows. The window and the cache are scaled down together."""
    with mock.patch.object(block_cache, "CACHED_BLOCKS", CACHED_BLOCKS * window_blocks // WINDOW_BLOCKS):
        corpus = Corpus(url)
    order = Shuffle((corpus.train_tokens - 1) // SEQ_LEN, BLOCK_TOKENS // SEQ_LEN, 0, "text", window_blocks)
    window = window_blocks * order.block_size
    spans = [
        (SEQ_LEN * order[draw], SEQ_LEN * (order[draw] + 1) + 1) for draw in range(0, windows * window, hosts)
    ]
    emulators.TRAFFIC.reset()
    ahead = window // 4 // hosts
    for n in range(-ahead, len(spans)):
        if n + ahead < len(spans):
            corpus.prefetch(*spans[n + ahead])
        if n >= 0:
            corpus.read_train(*spans[n])
    ranges = [request.range.removeprefix("bytes=").split("-") for request in emulators.TRAFFIC.requests]
    asked = sum(int(last) + 1 - int(first) for first, last in ranges)
    return Fetched(len(spans), len(ranges), asked / (len(spans) * SEQ_LEN * corpus.dtype.itemsize))
