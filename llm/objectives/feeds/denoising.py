"""Batches for an encoder-decoder: corrupted text, packed pairs, or both in one mixture."""

import functools
from collections.abc import Iterator

import numpy as np

from llm.data import noise
from llm.data.packing import changes, compact, documents, filled, interleave, places, previous, starts
from llm.data.rows import PairShape, Rows, RowShape
from llm.model.config import ModelConfig
from llm.objectives.feeds.base import Feed
from llm.objectives.feeds.denoisers import CORRUPTED, FILL, ID, OFFSET, SEGMENT, Denoiser, side, with_ids
from llm.types import Batch, Tokens

SHORTEST = 8


class DenoisingFeed(Feed):
    @property
    def _framing(self) -> tuple[int, int]:
        """Tokens added to a source and to a target, besides the end-of-text."""
        return {"plain": (0, 0), "bos": (1, 1), "language": (1, 0)}[self.config.framing]

    @functools.cached_property
    def _denoisers(self) -> list[Denoiser]:
        denoisers, tags = [], tuple(self._tags.tolist()) if self.config.framing == "language" else ()
        for _, config in sorted(self.config.denoisers.items()):
            framing = self._framing[0] + bool(config.tag) + 1, self._framing[1] + 1
            denoisers.append(Denoiser(config, self.vocabulary, self.data.seq_len - framing[0], framing, tags))
        return denoisers

    @functools.cached_property
    def _text(self) -> int:
        """Tokens of a corpus in a row: as many as every denoiser has room for."""
        return min((denoiser.longest_text() for denoiser in self._denoisers), default=0)

    @functools.cached_property
    def _needed(self) -> int:
        targets = (
            denoiser.longest_target(self._text, self.data.mask_documents) for denoiser in self._denoisers
        )
        return max(targets, default=0) + self._framing[1] + 1

    @functools.cached_property
    def lengths(self) -> tuple[int, ...]:
        T, even = self.data.seq_len, self._needed + self._needed % 2
        default = T if self.paired or not self._denoisers else max(self._needed, min(even, T))
        return T, self.data.target_len or max(default, self._needed)

    @functools.cached_property
    def shape(self) -> RowShape:
        room = (self.lengths[0], self.lengths[1])
        return RowShape(
            self._text, pairs=PairShape(room, self._framing, False, self.config.truncate_source == "start")
        )

    @property
    def segments(self) -> bool:
        """Only a single span corruption fills every source, and so needs no mask."""
        return super().segments or [denoiser.config.kind for denoiser in self._denoisers] != ["spans"]

    def misfits(self, model: ModelConfig) -> Iterator[str]:
        if self.config.kind == "denoising" and not self._denoisers:
            yield "a noise, such as objective.denoisers.spans.kind=spans"
        if min(self.data.seq_len, self.data.target_len or SHORTEST) < SHORTEST:
            yield f"a data.seq_len and a data.target_len of at least {SHORTEST}"
        elif self.lengths[1] < self._needed:
            yield f"a data.target_len of at least {self._needed} for its noise"

    def _collate(self, rows: Rows) -> Batch:
        source, target = (filled((len(rows.ids), length), FILL) for length in self.lengths)
        if (chosen := rows.paired).any():
            source[chosen], target[chosen] = self._pairs(rows.take(chosen))
        if self._denoisers:
            numbers = noise.one_of(rows, "denoiser", [denoiser.config.weight for denoiser in self._denoisers])
            for number, denoiser in enumerate(self._denoisers):
                if (chosen := (numbers == number) & ~rows.paired).any():
                    source[chosen], target[chosen] = self._corrupted(denoiser, rows.take(chosen))
        (end,) = self.template.closing
        if end != self.vocabulary.eos:  # a pretrained model may end its texts with another token
            for ids_BT in (source[..., ID], target[..., ID]):
                ids_BT[ids_BT == self.vocabulary.eos] = end

        start = (
            self._tags[rows.languages[:, 1:]] if self.config.framing == "language" else self.template.start
        )
        assert start is not None
        real_BT = target[..., SEGMENT] > 0
        shifted_BT = np.where(changes(target[..., SEGMENT]), start, previous(target[..., ID], 0))
        return Batch(
            self._tokens(with_ids(target, shifted_BT), rows.languages[:, 1:]),
            target[..., ID] * real_BT,
            {"target_token": real_BT.astype(np.float32)},
            self._tokens(source, rows.languages[:, :1]),
            extras={"corrupted": target[..., CORRUPTED].astype(np.float32)},
        )

    def check_tokens(self) -> None:
        super().check_tokens()
        for denoiser in self._denoisers:
            self._corrupted(denoiser, self.example())

    def _tokens(self, side_BT: np.ndarray, language_B1: np.ndarray) -> Tokens:
        segments_BT = side_BT[..., SEGMENT]
        return Tokens(
            np.where(segments_BT > 0, side_BT[..., ID], self.vocabulary.filler),
            places(segments_BT) - starts(changes(segments_BT)) + side_BT[..., OFFSET],
            segments_BT if self.segments else None,
            np.broadcast_to(language_B1, segments_BT.shape) if self.config.language_types else None,
        )

    @functools.cached_property
    def _tags(self) -> np.ndarray:
        languages = enumerate(self.data.languages or ("",))
        return np.array([self.vocabulary.language_tag(*each) for each in languages], np.int32)

    def _pairs(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        sides_BT = documents(rows.ids, self.vocabulary.eos)
        both = side(rows.ids, (sides_BT + 1) // 2, 1)
        source = compact(sides_BT % 2 == 1, both, self.lengths[0], FILL)
        target = compact((sides_BT % 2 == 0) & (sides_BT > 0), both, self.lengths[1], FILL)
        return self._framed(rows, source, target)

    def _corrupted(self, denoiser: Denoiser, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        rows = rows._replace(ids=rows.ids[:, : self._text])
        source, target = denoiser(rows, self.data.mask_documents, self.lengths[1] - denoiser.framing[1])
        return self._framed(rows, source, target, denoiser.config.tag)

    def _framed(
        self, rows: Rows, source: np.ndarray, target: np.ndarray, tag: str | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each segment gets its opening and closing tokens."""

        def frame(number: int, x: np.ndarray, before: list[int], after: list[np.ndarray]) -> np.ndarray:
            if not (before or after) and x.shape[1] == self.lengths[number]:
                return x
            real_BT, opens_BT = x[..., SEGMENT] > 0, changes(x[..., SEGMENT])
            opening = [(opens_BT & real_BT, with_ids(x, i)) for i in before]
            closing = [(np.roll(opens_BT, -1, axis=1) & real_BT, with_ids(x, ids)) for ids in after]
            return interleave(self.lengths[number], FILL, *opening, (real_BT, x), *closing)

        bos = list(self.template.opening)
        tags = [self._tags[rows.languages[:, :1]]] if self.config.framing == "language" else []
        return frame(0, source, [*bos, self.vocabulary.id(tag)] if tag else bos, tags), frame(
            1, target, bos, []
        )
