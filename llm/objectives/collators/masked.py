"""Batches for an encoder that fills in masked tokens: single texts, two sentences, or translation pairs."""

from collections.abc import Iterator

import numpy as np

from llm.config.model import ModelConfig
from llm.data import noise
from llm.data.packing import at, changes, compact, documents, interleave, places, starts
from llm.data.rows import PADDING, PairShape, Rows, RowShape
from llm.objectives.collators.base import Collator
from llm.types import Batch, Tokens

SHORTEST = 8
_FILL = (PADDING, 0, 0, 0)  # a laid-out row is (B, T, 4): id, segment, type, and what restarts positions


class MaskedCollator(Collator):
    @property
    def shape(self) -> RowShape:
        T, task = self.data.seq_len, self.config.sentence_task
        pairs = PairShape((T // 2, T - T // 2), framing=(1, 1), shared=True) if not task else None
        return RowShape(T - (3 if task else 2), 0, pairs, task == "next", self.config.mask_copies)

    @property
    def segments(self) -> bool:
        return super().segments or self.config.sentence_task == "order"

    def unmet_needs(self, model: ModelConfig) -> Iterator[str]:
        if self.data.seq_len < SHORTEST:
            yield f"a data.seq_len of at least {SHORTEST}"
        if self.config.sentence_task and self.data.mask_documents:
            yield "data.mask_documents=false, so that the two sentences see each other"
        if self.config.sentence_task and self.config.language_types:
            yield "either sentence_task or language_types, as both use the token types"
        if self.config.sentence_task and model.last.token_types == 1:
            yield "model.encoder.token_types=2, one for each sentence"

    def _collate(self, rows: Rows) -> Batch:
        config, vocabulary = self.config, self.vocabulary
        weights, extras = {}, {}
        if config.sentence_task:
            laid, extras["sentence"] = self._two_sentences(rows)
            weights["sentence"] = np.ones(len(laid), np.float32)
        else:
            laid = self._texts(rows)
            if rows.paired.any():
                laid[rows.paired] = self._pairs(rows.take(rows.paired))
        ids_BT, segments_BT, types_BT, runs_BT = np.moveaxis(laid, -1, 0)
        ids_BT = np.where(ids_BT == vocabulary.eos, self.template.closing[0], ids_BT)

        words_BT = vocabulary.word_starts(ids_BT) if config.whole_words else None
        grouped = config.whole_words or config.longest_span > 1
        room = noise.most_picked(self.data.seq_len, config.mask_rate, grouped)
        picked_BT = noise.picked(
            rows, vocabulary.ordinary.take(ids_BT), words_BT, config.mask_rate, config.longest_span, room
        )
        shown_BT = noise.disguised(
            rows, ids_BT, picked_BT, vocabulary, config.mask_token_share, config.random_token_share
        )
        places_BP = compact(picked_BT, places(picked_BT), room, 0)
        used_BP = at(picked_BT, places_BP)  # place 0 holds <cls>, which is never picked
        tokens = Tokens(
            np.where(ids_BT == PADDING, vocabulary.filler, shown_BT),
            places(ids_BT) - starts(changes(runs_BT)),
            segments_BT if self.segments else None,
            types_BT if config.sentence_task or config.language_types else None,
        )
        weights["masked_token"] = used_BP.astype(np.float32)
        return Batch(tokens, at(ids_BT, places_BP) * used_BP, weights, None, places_BP, extras)

    def _framed(self, *pieces: np.ndarray) -> np.ndarray:
        """`<cls>`, then each piece without its padding and with a `<sep>`."""
        B = len(pieces[0])
        cls, sep = (np.full((B, 1), i, np.int32) for i in self.template.around(()))
        ids_BT = np.concatenate([cls, *(part for piece in pieces for part in (piece, sep))], axis=1)
        types_T = np.repeat([0, *range(len(pieces))], [1, *(piece.shape[1] + 1 for piece in pieces)])
        laid = np.stack(np.broadcast_arrays(ids_BT, 1, types_T, 1), axis=-1, dtype=np.int32)
        return compact(ids_BT != PADDING, laid, self.data.seq_len, _FILL)

    def _texts(self, rows: Rows) -> np.ndarray:
        laid = self._framed(rows.ids[:, : self.shape.text])
        laid[..., 2] = rows.languages[:, :1]
        if self.data.mask_documents:
            laid[..., 1] = laid[..., 3] = documents(laid[..., 0], self.vocabulary.eos)
        return laid

    def _pairs(self, rows: Rows) -> np.ndarray:
        """Lample and Conneau 2019, §3.4: the two sides see each other, and each has positions from 0."""
        sides_BT = documents(rows.ids, self.vocabulary.eos)
        laid = np.stack(
            [rows.ids, (sides_BT + 1) // 2, at(rows.languages, 1 - sides_BT % 2), sides_BT], axis=-1
        )
        opening = laid.copy()
        opening[..., 0] = self.template.opening[0]
        real_BT = sides_BT > 0
        return interleave(self.data.seq_len, _FILL, (changes(sides_BT) & real_BT, opening), (real_BT, laid))

    def _two_sentences(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Cuts a row in two at a sentence's start, if it has one. The label is 1 if they do not follow."""
        ids_BT, vocabulary = rows.ids, self.vocabulary
        places_BT, real_BT = places(ids_BT), ids_BT != PADDING
        first_B1, end_B1 = np.zeros((len(ids_BT), 1), int), real_BT.sum(1, keepdims=True)
        starts_BT = vocabulary.sentence_starts(ids_BT) & real_BT
        cuts_BT = starts_BT & vocabulary.ordinary.take(np.roll(ids_BT, 1, axis=1))  # within a document
        if self.config.sentence_task == "order":
            # A row's ragged edges would give the order away.
            inner_BT = cuts_BT & (starts_BT.cumsum(1) > 1) & (starts_BT[:, ::-1].cumsum(1)[:, ::-1] > 1)
            whole_B1 = inner_BT.any(1, keepdims=True)
            first_B1 = np.where(whole_B1, starts_BT.argmax(1)[:, None], first_B1)
            end_B1, cuts_BT = np.where(whole_B1, starts(starts_BT)[:, -1:], end_B1), inner_BT
        draws_BT = rows.uniform("cut", ids_BT.shape[1]) + cuts_BT
        cut_B1 = np.argmax(draws_BT * (real_BT & (places_BT > 0)), axis=1)[:, None]
        first_BT = np.where((first_B1 <= places_BT) & (places_BT < cut_B1), ids_BT, PADDING)
        in_second_BT = (cut_B1 <= places_BT) & (places_BT < end_B1)
        second_BT = np.where(in_second_BT, ids_BT, PADDING)

        false_B1 = rows.uniform("sentence", 1) < 0.5
        if rows.others is not None and self.config.sentence_task == "next":
            # It starts as the true one would have: with a sentence, or anywhere.
            begin_B1 = vocabulary.sentence_starts(rows.others[:, : ids_BT.shape[1]]).argmax(1)[:, None]
            other_BT = at(rows.others, begin_B1 * at(cuts_BT, cut_B1) + places_BT - cut_B1)
            second_BT = np.where(false_B1 & in_second_BT, other_BT, second_BT)
        else:
            first_BT, second_BT = np.where(false_B1, [second_BT, first_BT], [first_BT, second_BT])
        return self._framed(first_BT, second_BT), false_B1[:, 0].astype(np.int32)


class ReplacedTokenCollator(MaskedCollator):
    """Adds what the discriminator needs, and a key for each row's samples, so that no mesh changes them."""

    def _collate(self, rows: Rows) -> Batch:
        batch = super()._collate(rows)
        segments_BT = batch.tokens.segments
        framed_B1 = (rows.ids != PADDING).sum(1, keepdims=True) + 2
        real_BT = places(batch.tokens.ids) < framed_B1 if segments_BT is None else segments_BT > 0
        keys = (rows.uniform("samples", 2) * 2**32).astype(np.uint32)
        return batch._replace(
            weights=batch.weights | {"replaced": real_BT.astype(np.float32)}, extras={"keys": keys}
        )
