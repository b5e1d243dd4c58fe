"""The rows of a run, as a function of their position in it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from llm.data import pairs
from llm.data.config import DataConfig
from llm.data.corpus import Corpus, for_each, open_all
from llm.data.mixture import Mixing
from llm.data.order import BLOCK_TOKENS, Order
from llm.data.packing import validation_rows
from llm.data.rows import PADDING, Rows, RowShape, key, unmarked
from llm.errors import UserError


class Place(NamedTuple):
    corpus: str
    row: int
    epoch: int


class Stream:
    """Row `r` of plain text starts at token `r * shape.stride` of the corpus's training text."""

    def __init__(
        self,
        config: DataConfig,
        corpora: Mapping[str, Corpus],
        seed: int,
        shape: RowShape,
        mixing: Mixing | None = None,
    ) -> None:
        self.corpora, self.shape = corpora, shape
        self._language_ids, self._seed = config.language_ids(), seed
        self.mixing = mixing or Mixing().then(0, config, sizes(corpora))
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
            self._orders[name] = Order(rows, max(1, block_rows), seed, name)
            if corpus.paired and shape.pairs:
                self._pair_starts[name] = pairs.packing(corpus, shape.pairs).starts

    def place(self, position: int) -> Place:
        name, draw = self.mixing[position]
        return Place(name, self._orders[name][draw], draw // self._orders[name].rows)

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

    def announce(self, positions: Sequence[int]) -> None:
        """Starts to fetch those of the rows that are in object storage."""
        for place in map(self.place, positions):
            if (corpus := self.corpora[place.corpus]).remote:
                corpus.prefetch(*self._span(place.corpus, place.row))
                if self.shape.others:
                    corpus.prefetch(*self._elsewhere(place.corpus, self._key(place)), scattered=True)

    def _key(self, place: Place) -> int:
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
        return pairs.fitted(ids, corpus.manifest.eos, room) if corpus.paired and room else ids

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
            ids = pairs.packed_rows(ids, eos, shape.pairs, shape.width)
        else:
            ids = validation_rows(ids, eos, shape)
        rows = Rows.of(ids, "validation", paired=corpus.paired)
        return rows._replace(languages=rows.languages + self._language_ids[name])


def sizes(corpora: Mapping[str, Corpus]) -> dict[str, int]:
    return {name: corpus.train_tokens for name, corpus in corpora.items()}


def row_count(corpus: Corpus, shape: RowShape) -> int:
    """In one epoch."""
    if not corpus.paired:
        return max(0, corpus.train_tokens - shape.overlap) // shape.stride
    assert shape.pairs
    return len(pairs.packing(corpus, shape.pairs).starts) - 1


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
