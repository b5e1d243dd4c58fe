"""The dataset: a run's samples by their position in it, and its validation set."""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from llm.config.data import DataConfig
from llm.data.corpus import Corpus, map_corpora, open_all
from llm.data.mixture import MixtureSchedule
from llm.data.packing import pack_pairs, pair_packing, truncate_pairs, validation_samples
from llm.data.rows import PADDING, Rows, SampleShape, hash_key, restore_eos
from llm.data.shuffle import BLOCK_TOKENS, Shuffle
from llm.errors import UserError, first_few

log = logging.getLogger(__name__)


EVAL_BUDGET_FACTOR = 32  # over all corpora, an evaluation reads at most this many times `eval.tokens`
_COUNTED_BLOCKS = 256


class SampleIndex(NamedTuple):
    """Where a sample comes from. `llm data show` prints these fields."""

    corpus: str
    row: int
    """Its index among the corpus's samples, before shuffling."""
    epoch: int


class Dataset:
    """A map-style dataset without an end: the mixture of the shuffled corpora, epoch after epoch.

    A corpus's documents are concatenated, with EOS after each, and sample `i` starts at token
    `i * shape.stride`. In a paired corpus, a sample holds as many whole pairs as fit.
    """

    def __init__(
        self,
        config: DataConfig,
        corpora: Mapping[str, Corpus],
        seed: int,
        shape: SampleShape,
        mixture: MixtureSchedule | None = None,
    ) -> None:
        self.corpora = corpora
        self.shape = shape
        self.mixture = mixture or MixtureSchedule().extended(0, config, corpus_sizes(corpora))
        self.remote = any(corpus.remote for corpus in corpora.values())
        self._seed = seed
        self._language_ids = config.language_ids()
        self._shuffles = {}
        self._pair_starts = {}  # kept here, so that a data loader's workers need not pack the pairs again
        for name, samples in samples_per_epoch(corpora, shape).items():
            corpus = corpora[name]
            if samples == 0 and config.corpora[name].has_weight:
                raise UserError(
                    f"The corpus '{name}' has {corpus.train_tokens} training tokens, too few for one sample "
                    f"of {shape.text}. Add text to it, or lower data.seq_len."
                )
            block_size = BLOCK_TOKENS // (shape.width if corpus.paired else shape.stride)
            self._shuffles[name] = Shuffle(samples, max(1, block_size), seed, name)
            if corpus.paired and shape.pairs:
                self._pair_starts[name] = pair_packing(corpus, shape.pairs).starts

    def sample_index(self, position: int) -> SampleIndex:
        """Which sample the run has at `position`."""
        name, draw = self.mixture[position]
        shuffle = self._shuffles[name]
        return SampleIndex(name, shuffle[draw], draw // shuffle.size)

    def rows(self, positions: Sequence[int]) -> Rows:
        """Reads the samples at `positions`."""
        samples = [self.sample_index(position) for position in positions]
        keys = [self._noise_key(sample) for sample in samples]
        width = self.shape.width
        ids = np.full((len(samples), width), PADDING, np.int32)
        others = np.full((len(samples), 2 * width), PADDING, np.int32) if self.shape.others else None
        for n, sample in enumerate(samples):
            text = self._read(sample)
            ids[n, : len(text)] = text
            if others is not None:
                span = self._random_span(sample.corpus, keys[n])
                text = self.corpora[sample.corpus].read_train(*span, scattered=True)
                others[n] = text if len(text) == 2 * width else np.resize(text, 2 * width)
        paired = [self.corpora[sample.corpus].paired for sample in samples]
        languages = [self._language_ids[sample.corpus] for sample in samples]
        return Rows(ids, np.array(keys, np.uint64), np.array(paired), np.array(languages, np.int32), others)

    def prefetch(self, positions: Sequence[int]) -> None:
        """Starts to download those of the samples that are in object storage."""
        for sample in map(self.sample_index, positions):
            corpus = self.corpora[sample.corpus]
            if corpus.remote:
                corpus.prefetch(*self._span(sample))
                if self.shape.others:
                    span = self._random_span(sample.corpus, self._noise_key(sample))
                    corpus.prefetch(*span, scattered=True)

    def held_out_samples(self, name: str, ids: np.ndarray) -> Rows:
        """Cuts a corpus's held-out tokens into samples. Their noise is the same in every run."""
        corpus, shape = self.corpora[name], self.shape
        eos = corpus.manifest.eos
        ids = ids.astype(np.int32)
        if not shape.inner_ends:
            ids = restore_eos(ids, eos)
        if corpus.paired:
            assert shape.pairs
            ids = pack_pairs(ids, eos, shape.pairs, shape.width)
        else:
            ids = validation_samples(ids, eos, shape)
        samples = Rows.of(ids, "validation", paired=corpus.paired)
        return samples._replace(languages=samples.languages + self._language_ids[name])

    def _read(self, sample: SampleIndex) -> np.ndarray:
        corpus = self.corpora[sample.corpus]
        ids = corpus.read_train(*self._span(sample))
        if not self.shape.inner_ends:
            ids = restore_eos(ids, corpus.manifest.eos)
        if corpus.paired and self.shape.pairs:
            ids = truncate_pairs(ids, corpus.manifest.eos, self.shape.pairs)
        return ids

    def _span(self, sample: SampleIndex) -> tuple[int, int]:
        """Where a sample starts and ends in its corpus's training text."""
        if self.corpora[sample.corpus].paired:
            start, end = self._pair_starts[sample.corpus][sample.row : sample.row + 2].tolist()
            return start, end
        start = sample.row * self.shape.stride
        return start, start + self.shape.text

    def _random_span(self, name: str, noise_key: int) -> tuple[int, int]:
        """The span of a sample's `Rows.others`."""
        tokens = self.corpora[name].train_tokens
        length = 2 * self.shape.width
        start = hash_key(noise_key, "elsewhere") % max(1, tokens - length)
        return start, min(tokens, start + length)

    def _noise_key(self, sample: SampleIndex) -> int:
        copies = self.shape.mask_copies
        return hash_key(
            self._seed, sample.corpus, sample.row, sample.epoch % copies if copies else sample.epoch
        )


def open_corpora(config: DataConfig) -> dict[str, Corpus]:
    if not config.corpora:
        raise UserError(
            "The recipe names no corpus. Make one with `llm data prepare`, "
            "and add it with data.corpora.NAME.path=FOLDER."
        )
    missing = [name for name, entry in config.corpora.items() if entry.path is None]
    if missing:
        raise UserError(
            f"No path is given for the corpora {', '.join(missing)}. "
            f"Set data.corpora.{missing[0]}.path=FOLDER, "
            f"drop one with data.corpora.{missing[0]}=null, or list your own under data.corpora in a file."
        )
    return open_all({name: str(entry.path) for name, entry in config.corpora.items()})


def corpus_sizes(corpora: Mapping[str, Corpus]) -> dict[str, int]:
    return {name: corpus.train_tokens for name, corpus in corpora.items()}


def samples_per_epoch(corpora: Mapping[str, Corpus], shape: SampleShape) -> dict[str, int]:
    """The samples in one epoch of each corpus. For a paired corpus, this reads its whole index."""

    def count(corpus: Corpus) -> int:
        if corpus.paired:
            assert shape.pairs
            return len(pair_packing(corpus, shape.pairs).starts) - 1
        return max(0, corpus.train_tokens - shape.overlap) // shape.stride

    return map_corpora(count, corpora)


@functools.lru_cache(maxsize=64)
def token_frequencies(corpus: Corpus) -> np.ndarray:
    """Unigram frequencies by id, from evenly spaced blocks. Word2Vec's make them part of the run format."""
    tokens = corpus.train_tokens
    stride = max(BLOCK_TOKENS, -(-tokens // _COUNTED_BLOCKS))
    spans = [(start, min(start + BLOCK_TOKENS, tokens)) for start in range(0, tokens, stride)]
    for span in spans:
        corpus.prefetch(*span)
    counts = np.zeros(corpus.manifest.vocab_size)
    for span in spans:
        counts += np.bincount(
            restore_eos(corpus.read_train(*span), corpus.manifest.eos), minlength=len(counts)
        )
    return counts / counts.sum()


class ValidationSet(Mapping[str, tuple[Rows, float | None]]):
    """By corpus: its held-out samples, and their bytes of text if the loss `measures_text`.

    All the text is read and checked here, so damage stops a run at its start, and no evaluation waits for
    storage. Only its ids are kept, as they are stored. A corpus's samples are made when they are asked for.
    """

    def __init__(self, dataset: Dataset, tokens: int, measures_text: bool) -> None:
        """`tokens` are wanted from each corpus. Very many corpora share one budget, and so give fewer."""
        self._dataset = dataset
        self._measures_text = measures_text
        corpora = {name: corpus for name, corpus in dataset.corpora.items() if corpus.evaluated_tokens}
        missing = [
            f"The corpus '{name}' holds out no document, so it has no validation loss."
            for name in dataset.corpora
            if name not in corpora
        ]
        for warning in first_few(missing):
            log.warning("%s", warning)
        held_out = [corpus.evaluated_tokens for corpus in corpora.values()]
        limit = validation_token_limit(held_out, tokens, dataset.shape.width)
        if limit < tokens:
            log.info(
                f"{len(corpora)} corpora share {EVAL_BUDGET_FACTOR} times eval.tokens, "
                f"so each is evaluated on up to {limit:,} tokens."
            )

        def read(corpus: Corpus) -> tuple[np.ndarray, float]:
            ids, text_bytes = corpus.read_validation(limit)
            if not corpus.has_inner_ends:  # `INNER_END` is negative, and the stored type unsigned
                ids = ids.astype(corpus.dtype)
            return ids, text_bytes

        self._texts = map_corpora(read, corpora)
        self.samples = sum(len(samples.ids) for samples, _ in self.values())
        """Of all the corpora."""

    def __getitem__(self, name: str) -> tuple[Rows, float | None]:
        ids, text_bytes = self._texts[name]
        return self._dataset.held_out_samples(name, ids), (text_bytes if self._measures_text else None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)


def validation_token_limit(held_out: list[int], wanted: int, minimum: int) -> int:
    """The most validation tokens that any corpus gives, if they hold out so many and `wanted` are asked for.

    Max-min fairness: the limit is the same for all, and what a small corpus leaves goes to the others.
    It is not lowered below `minimum`.
    """
    budget = EVAL_BUDGET_FACTOR * wanted
    for done, tokens in enumerate(sorted(held_out)):
        share = budget // (len(held_out) - done)
        if share < min(tokens, wanted):
            return min(wanted, max(share, minimum))
        budget -= min(tokens, wanted)
    return wanted
