"""The rows of a run, as a function of their position in it.

The validation set: the held-out text on which a run is evaluated, within one budget for all corpora.

How often each id occurs in training text. Part of the run format, like `order.py`.
"""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from llm.config.data import DataConfig
from llm.data.corpus import Corpus, for_each, open_all
from llm.data.mixture import MixtureSchedule, Stages
from llm.data.packing import pack_pairs, pair_packing, truncate_pairs, validation_rows
from llm.data.rows import PADDING, Rows, RowShape, key, unmarked
from llm.data.shuffle import BLOCK_TOKENS, Shuffle
from llm.errors import UserError, first_few

log = logging.getLogger(__name__)


FULL_SHARES = 32  # an evaluation reads at most this many times `eval.tokens`

_BLOCKS = 256  # of a larger corpus, so many are counted, evenly spaced


class SampleIndex(NamedTuple):
    corpus: str
    row: int
    epoch: int


class Dataset:
    """Row `r` of plain text starts at token `r * shape.stride` of the corpus's training text."""

    def __init__(
        self,
        config: DataConfig,
        corpora: Mapping[str, Corpus],
        seed: int,
        shape: RowShape,
        mixture: MixtureSchedule | None = None,
    ) -> None:
        self.corpora, self.shape = corpora, shape
        self._language_ids, self._seed = config.language_ids(), seed
        self.mixture = mixture or MixtureSchedule().then(0, config, corpus_sizes(corpora))
        self.remote = any(corpus.remote for corpus in corpora.values())
        self._orders = {}
        self._pair_starts = {}  # kept here, so that a data loader's workers need not pack the pairs again
        for name, rows in row_counts(corpora, shape).items():
            corpus = corpora[name]
            if rows == 0 and config.corpora[name].has_weight:
                raise UserError(
                    f"The corpus '{name}' has {corpus.train_tokens} training tokens, too few for one row of "
                    f"{shape.text}. Add text to it, or lower data.seq_len."
                )
            block_rows = BLOCK_TOKENS // (shape.width if corpus.paired else shape.stride)
            self._orders[name] = Shuffle(rows, max(1, block_rows), seed, name)
            if corpus.paired and shape.pairs:
                self._pair_starts[name] = pair_packing(corpus, shape.pairs).starts

    def place(self, position: int) -> SampleIndex:
        name, draw = self.mixture[position]
        return SampleIndex(name, self._orders[name][draw], draw // self._orders[name].rows)

    def rows(self, positions: Sequence[int]) -> Rows:
        shape, places = self.shape, [self.place(position) for position in positions]
        ids = np.full((len(places), shape.width), PADDING, np.int32)
        others = np.full((len(places), 2 * shape.width), PADDING, np.int32) if shape.others else None
        keys = [self._key(place) for place in places]
        for n, (name, row, _) in enumerate(places):
            text = self._read(name, row)
            ids[n, : len(text)] = text
            if others is not None:
                span = self._elsewhere(name, keys[n])
                text = self.corpora[name].read_train(*span, scattered=True)
                others[n] = text if len(text) == others.shape[1] else np.resize(text, others.shape[1])
        paired = [self.corpora[place.corpus].paired for place in places]
        languages = [self._language_ids[place.corpus] for place in places]
        return Rows(ids, np.array(keys, np.uint64), np.array(paired), np.array(languages, np.int32), others)

    def prefetch(self, positions: Sequence[int]) -> None:
        """Starts to fetch those of the rows that are in object storage."""
        for place in map(self.place, positions):
            if (corpus := self.corpora[place.corpus]).remote:
                corpus.prefetch(*self._span(place.corpus, place.row))
                if self.shape.others:
                    corpus.prefetch(*self._elsewhere(place.corpus, self._key(place)), scattered=True)

    def _key(self, place: SampleIndex) -> int:
        name, row, epoch = place
        return key(self._seed, name, row, epoch % (self.shape.copies or epoch + 1))

    def _span(self, name: str, row: int) -> tuple[int, int]:
        corpus, shape = self.corpora[name], self.shape
        if not corpus.paired:
            return row * shape.stride, row * shape.stride + shape.text
        start, end = self._pair_starts[name][row : row + 2].tolist()
        return start, end

    def _read(self, name: str, row: int) -> np.ndarray:
        corpus, room = self.corpora[name], self.shape.pairs
        ids = self._as_asked(corpus, corpus.read_train(*self._span(name, row)))
        return truncate_pairs(ids, corpus.manifest.eos, room) if corpus.paired and room else ids

    def _as_asked(self, corpus: Corpus, ids: np.ndarray) -> np.ndarray:
        return ids if self.shape.inner_ends else unmarked(ids, corpus.manifest.eos)

    def _elsewhere(self, name: str, row_key: int) -> tuple[int, int]:
        tokens, length = self.corpora[name].train_tokens, 2 * self.shape.width
        start = key(row_key, "elsewhere") % max(1, tokens - length)
        return start, min(tokens, start + length)

    def validation(self, name: str, tokens: int) -> tuple[Rows, float] | None:
        """A corpus's held-out rows and their bytes of text."""
        ids, text_bytes = self.corpora[name].read_validation(tokens)
        return (self.held_out_rows(name, ids), text_bytes) if len(ids) else None

    def held_out_rows(self, name: str, ids: np.ndarray) -> Rows:
        """From a corpus's held-out tokens. Their noise is the same in every run."""
        corpus, shape = self.corpora[name], self.shape
        ids, eos = self._as_asked(corpus, ids.astype(np.int32)), corpus.manifest.eos
        if corpus.paired:
            assert shape.pairs
            ids = pack_pairs(ids, eos, shape.pairs, shape.width)
        else:
            ids = validation_rows(ids, eos, shape)
        rows = Rows.of(ids, "validation", paired=corpus.paired)
        return rows._replace(languages=rows.languages + self._language_ids[name])


def corpus_sizes(corpora: Mapping[str, Corpus]) -> dict[str, int]:
    return {name: corpus.train_tokens for name, corpus in corpora.items()}


def row_count(corpus: Corpus, shape: RowShape) -> int:
    """In one epoch."""
    if not corpus.paired:
        return max(0, corpus.train_tokens - shape.overlap) // shape.stride
    assert shape.pairs
    return len(pair_packing(corpus, shape.pairs).starts) - 1


def row_counts(corpora: Mapping[str, Corpus], shape: RowShape) -> dict[str, int]:
    """Counting a paired corpus's rows reads its whole index."""
    return for_each(corpora, lambda name: row_count(corpora[name], shape))


def open_corpora(config: DataConfig) -> dict[str, Corpus]:
    if not config.corpora:
        raise UserError(
            "The recipe names no corpus. Make one with `llm data prepare`, "
            "and add it with data.corpora.NAME.path=FOLDER."
        )
    if missing := [name for name, entry in config.corpora.items() if entry.path is None]:
        raise UserError(
            f"No path is given for the corpora {', '.join(missing)}. "
            f"Set data.corpora.{missing[0]}.path=FOLDER, "
            f"drop one with data.corpora.{missing[0]}=null, or list your own under data.corpora in a file."
        )
    return open_all({name: str(entry.path) for name, entry in config.corpora.items()})


def token_limit(held_out: list[int], each: int, least: int) -> int:
    """The most tokens that any corpus gives, if they hold out so many and `each` is asked for.

    Max-min fairness: the limit is the same for all, and what a small corpus leaves goes to the others.
    It is not lowered below `least`.
    """
    budget = FULL_SHARES * each
    for done, tokens in enumerate(sorted(held_out)):
        share = budget // (len(held_out) - done)
        if share < min(tokens, each):
            return min(each, max(share, least))
        budget -= min(tokens, each)
    return each


class ValidationSet(Mapping[str, tuple[Rows, float | None]]):
    """By corpus: its samples, and their bytes of text if the loss `measures_text`.

    All the text is read and checked here, so damage stops a run at its start, and no evaluation waits for
    storage. Only its ids are kept, as they are stored. A corpus's samples are made when they are asked for.
    """

    def __init__(self, stream: Dataset, tokens: int, measures_text: bool) -> None:
        self._stream, self._measures_text = stream, measures_text
        corpora = {name: corpus for name, corpus in stream.corpora.items() if corpus.evaluated_tokens}
        missing = [
            f"The corpus '{name}' holds out no document, so it has no validation loss."
            for name in stream.corpora
            if name not in corpora
        ]
        for warning in first_few(missing):
            log.warning("%s", warning)
        held_out = [corpus.evaluated_tokens for corpus in corpora.values()]
        limit = token_limit(held_out, tokens, stream.shape.width)
        if limit < tokens:
            log.info(
                "%d corpora share %d times eval.tokens, so each is evaluated on up to %s tokens.",
                *(len(corpora), FULL_SHARES, f"{limit:,}"),
            )

        def read(name: str) -> tuple[np.ndarray, float]:
            ids, text_bytes = corpora[name].read_validation(limit)
            return ids if corpora[name].has_inner_ends else ids.astype(corpora[name].dtype), text_bytes

        self._texts = for_each(corpora, read)
        self.samples = sum(len(rows.ids) for rows, _ in self.values())
        """Of all the corpora."""

    def __getitem__(self, name: str) -> tuple[Rows, float | None]:
        ids, text_bytes = self._texts[name]
        return self._stream.held_out_rows(name, ids), text_bytes if self._measures_text else None

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)


@functools.lru_cache(maxsize=64)
def corpus_frequencies(corpus: Corpus) -> np.ndarray:
    step = max(BLOCK_TOKENS, -(-corpus.train_tokens // _BLOCKS))
    spans = [(n, min(n + BLOCK_TOKENS, corpus.train_tokens)) for n in range(0, corpus.train_tokens, step)]
    for span in spans:
        corpus.prefetch(*span)
    counts = np.zeros(corpus.manifest.vocab_size)
    for span in spans:
        counts += np.bincount(unmarked(corpus.read_train(*span), corpus.manifest.eos), minlength=len(counts))
    return counts / counts.sum()


def mixture_frequencies(config: DataConfig, corpora: Mapping[str, Corpus]) -> np.ndarray:
    """Where the weights have a schedule, each of its stages counts alike."""
    shares = Stages(config, corpus_sizes(corpora)).mean_shares()
    return functools.reduce(
        np.add, (shares[name] * corpus_frequencies(corpora[name]) for name in sorted(shares))
    )
