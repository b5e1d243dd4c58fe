"""The noises of an encoder-decoder: from a row of text to a source and a target.

A side is (B, T, 4): each token's id, its segment, whether it was corrupted, and an offset of its position.

Batches for an encoder-decoder: corrupted text, packed pairs, or both in one mixture.
"""

import bisect
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from llm.config.model import ModelConfig
from llm.config.objective import DenoiserConfig
from llm.data import noise
from llm.data.noise import Vocabulary
from llm.data.packing import at, changes, compact, documents, filled, interleave, places, previous, starts
from llm.data.rows import PADDING, PairShape, Rows, RowShape
from llm.errors import UserError
from llm.objectives.collators.base import Collator
from llm.types import Batch, Tokens

ID, SEGMENT, CORRUPTED, OFFSET = range(4)
FILL = (PADDING, 0, 0, 0)
Slots = list[tuple[np.ndarray, np.ndarray]]  # what each place of a row gives to a side; see `interleave`

SHORTEST = 8


def side(ids_BT: np.ndarray, segments_BT: np.ndarray, corrupted_BT: np.ndarray | int = 0) -> np.ndarray:
    side_BT = np.zeros((*segments_BT.shape, len(FILL)), np.int32)
    side_BT[..., ID], side_BT[..., SEGMENT], side_BT[..., CORRUPTED] = ids_BT, segments_BT, corrupted_BT
    return side_BT


def with_ids(side_BT: np.ndarray, ids: np.ndarray | int) -> np.ndarray:
    """Tokens to insert next to those of a side: in the same segments, and not corrupted."""
    inserted = side_BT.copy()
    inserted[..., ID], inserted[..., CORRUPTED] = ids, 0
    return inserted


class Denoiser(NamedTuple):
    config: DenoiserConfig
    vocabulary: Vocabulary
    room: int
    """For the source, without its framing."""
    framing: tuple[int, int]
    """Tokens that each document adds to the source and to the target, its end-of-text among them."""
    tags: tuple[int, ...] = ()
    """Ids that stand for languages, and so for no span."""

    def _span_counts(self, tokens: int) -> tuple[int, int]:
        corrupted, spans = noise.span_counts(np.array(tokens), self.config.rate, self.config.mean_span)
        return int(corrupted), int(spans)

    def longest_text(self) -> int:
        """The most tokens whose source still fits."""
        if self.config.kind != "spans":
            return self.room

        def source(tokens: int) -> int:
            corrupted, spans = self._span_counts(tokens)
            return tokens - corrupted + spans

        return (
            bisect.bisect_right(
                range(math.ceil((self.room + 2) / (1 - self.config.rate))), self.room, key=source
            )
            - 1
        )

    def longest_target(self, tokens: int, apart: bool) -> int:
        """`apart`: each document is an example, and so is rounded and framed by itself."""
        kind, rate = self.config.kind, self.config.rate
        if kind == "spans":
            longest = sum(self._span_counts(tokens))
            return max(longest, min(2 * longest, self.room)) if apart else longest
        if kind in ("prefix", "fragment") and not apart:
            return math.ceil(tokens * (rate if kind == "fragment" else noise.suffix_share(rate)[1]))
        return tokens

    def __call__(self, rows: Rows, apart: bool, target_room: int) -> tuple[np.ndarray, np.ndarray]:
        """Both sides, with an end-of-text after each example.

        A row has room to frame one example. If more of them, or special tokens that part spans, overfill a
        side, the text loses its end on both.
        """
        kind, eos, rooms = self.config.kind, self.vocabulary.eos, (self.room, target_room)
        segments_BT = documents(rows.ids, eos) if apart else (rows.ids != PADDING).astype(np.int32)

        def fitting(*counts_BT: np.ndarray) -> np.ndarray:
            sides = zip(counts_BT, self.framing, rooms, strict=True)
            fits = [x.cumsum(1) + (segments_BT - 1) * framing <= room for x, framing, room in sides]
            return segments_BT * (fits[0] & fits[1])

        # The noises see padding in place of the end-of-text that closes an example.
        text_BT = (rows.ids != PADDING) & ~((rows.ids == eos) & apart)
        noises = {"spans": self._spans, "prefix": self._prefix, "fragment": self._fragment}

        def corrupt(within_BT: np.ndarray) -> tuple[Slots, Slots, np.ndarray]:
            text = rows._replace(ids=np.where(text_BT & (within_BT > 0), rows.ids, PADDING))
            sides = noises.get(kind, self._whole_text)(text, within_BT)
            counts_BT = (np.sum([kept for kept, _ in slots], 0) for slots in sides)
            return *sides, fitting(*counts_BT) * (within_BT > 0)

        # A whole text may move, so it is cut before its noise: to fit the target, and if need be the source.
        if whole := kind not in noises:
            segments_BT = fitting(np.zeros_like(text_BT), text_BT)
        source, target, fitted_BT = corrupt(segments_BT)
        if whole and (cut_B1 := (fitted_BT != segments_BT).any(1, keepdims=True)).any():
            source, target, fitted_BT = corrupt(np.where(cut_B1, fitting(text_BT, text_BT), segments_BT))

        real_BT, ends = fitted_BT > 0, side(np.array(eos), fitted_BT)
        closes_BT = np.roll(changes(fitted_BT), -1, axis=1)
        source.append((closes_BT, ends))
        if kind != "fragment":  # which is no whole text, so it has no end to predict
            target.append((closes_BT, ends))

        def joined(slots: Slots, room: int) -> np.ndarray:
            return interleave(room + 1, FILL, *((kept_BT & real_BT, x) for kept_BT, x in slots))

        return joined(source, self.room), joined(target, target_room)

    def _spans(self, rows: Rows, segments_BT: np.ndarray) -> tuple[Slots, Slots]:
        """Raffel et al. 2020, §3.1.4."""
        config, ids_BT = self.config, rows.ids
        sentinels = np.setdiff1d(self.vocabulary.sentinels, self.tags, assume_unique=True)
        if (spans := self._span_counts(ids_BT.shape[1])[1]) > len(sentinels):
            raise UserError(
                f"Span corruption makes {spans} spans in a row, but the tokenizer has only {len(sentinels)} "
                "sentinels (<extra_id_N>). Lower data.seq_len or the denoiser's rate, or raise its mean_span."
            )
        gone_BT = noise.alternating_spans(
            rows, (segments_BT > 0).sum(1)[:, None], ids_BT.shape[1], config.rate, config.mean_span
        )
        gone_BT &= self.vocabulary.ordinary.take(ids_BT)  # a special token stays, and parts a span in two
        opens_BT = gone_BT & ~previous(gone_BT, False)
        spans_BT = opens_BT.cumsum(1)
        numbers_BT = (
            spans_BT - np.maximum.accumulate((spans_BT - opens_BT) * changes(segments_BT), axis=1) - 1
        )
        gone_BT &= numbers_BT < len(sentinels)
        opens_BT &= gone_BT
        text = side(ids_BT, segments_BT, gone_BT)
        # A sentinel at each span's opening, and the text's own ids outside the spans.
        marked = side(np.where(opens_BT, sentinels.take(numbers_BT, mode="clip"), ids_BT), segments_BT)
        shown_BT = (ids_BT != PADDING) & (opens_BT | ~gone_BT)
        return [(shown_BT, marked)], [(opens_BT, marked), (gone_BT, text)]

    def _prefix(self, rows: Rows, segments_BT: np.ndarray) -> tuple[Slots, Slots]:
        real_BT = rows.ids != PADDING
        gone_BT = noise.suffix(rows, changes(real_BT), self.config.rate)
        text = side(rows.ids, segments_BT, self.vocabulary.ordinary[rows.ids])
        return [(real_BT & ~gone_BT, text)], [(real_BT & gone_BT, text)]

    def _fragment(self, rows: Rows, segments_BT: np.ndarray) -> tuple[Slots, Slots]:
        """Song et al. 2019, §3.1 and §4.1. The decoder reads the fragment alone, at its own positions."""
        ids_BT, opens_BT = rows.ids, changes(real_BT := rows.ids != PADDING)
        gone_BT = noise.fragment(rows, opens_BT, self.config.rate) & self.vocabulary.ordinary[ids_BT]
        shown_BT = noise.disguised(rows, ids_BT, gone_BT, self.vocabulary, 0.8, 0.1)
        target, before_BT = side(ids_BT, segments_BT, 1), (~gone_BT).cumsum(1) - ~gone_BT
        target[..., OFFSET] = before_BT - at(before_BT, starts(opens_BT))
        return [(real_BT, side(shown_BT, segments_BT))], [(gone_BT, target)]

    def _whole_text(self, rows: Rows, segments_BT: np.ndarray) -> tuple[Slots, Slots]:
        """Lewis et al. 2020, §2.2."""
        config, vocabulary, T = self.config, self.vocabulary, rows.ids.shape[1]
        ordinary_BT, real_BT = vocabulary.ordinary[rows.ids], rows.ids != PADDING
        # Special tokens keep their places, so text moves only inside its document.
        order_BT, opens_BT = places(rows.ids), changes(ordinary_BT) | ~ordinary_BT
        if config.shuffle_sentences:
            order_BT = noise.shuffled(rows, opens_BT, vocabulary.sentence_starts(rows.ids))
        if config.rotate:
            order_BT = at(order_BT, noise.rotated(rows, opens_BT))
        ids_BT = at(rows.ids, order_BT)

        units_BT = ordinary_BT & (vocabulary.word_starts(ids_BT) if config.whole_words else True)
        unit_BT, count_B1 = units_BT.cumsum(1) - 1, units_BT.sum(1, keepdims=True)
        gone = empty = np.zeros_like(ordinary_BT)
        if config.rate and config.kind == "infill":
            gone, empty = noise.poisson_spans(rows, count_B1, T, config.rate, config.mean_span)
        elif config.rate:
            gone = noise.some(rows, "units", count_B1, noise.share(count_B1, config.rate), T)
        gone_BT, empty_BT = at(gone, unit_BT) & ordinary_BT, at(empty, unit_BT) & units_BT
        kept_BT, masks_BT = real_BT & ~gone_BT, gone_BT
        if config.kind == "infill":
            masks_BT = gone_BT & ~previous(gone_BT, False)
            # Empty spans lengthen the source, so they stop where it would overflow.
            size_B = (kept_BT | masks_BT).sum(1) + (segments_BT.max(1) - 1) * self.framing[0]
            masks_BT |= empty_BT & (size_B[:, None] + empty_BT.cumsum(1) <= self.room)

        text = side(ids_BT, segments_BT)
        masks = [(masks_BT, with_ids(text, vocabulary.id("<mask>")))] if config.kind != "delete" else []
        corrupted_BT = ordinary_BT.copy()
        if config.rate:
            np.put_along_axis(corrupted_BT, order_BT, gone_BT, axis=1)
        return [*masks, (kept_BT, text)], [(real_BT, side(rows.ids, segments_BT, corrupted_BT))]


class DenoisingCollator(Collator):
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

    def unmet_needs(self, model: ModelConfig) -> Iterator[str]:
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
