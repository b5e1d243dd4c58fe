"""Batches for permutation language modelling (Yang et al. 2019)."""

from collections.abc import Iterator

import numpy as np

from llm.config.model import ModelConfig
from llm.data import noise
from llm.data.packing import at, compact, places
from llm.data.rows import PADDING, Rows, RowShape
from llm.objectives.collators.base import Collator
from llm.types import Batch, Tokens

SHORTEST = 10


class PermutationCollator(Collator):
    """A part is `reused` tokens, then `A <sep> B <sep> <cls>`. The next part starts where A does.

    The reused tokens never see the rest, so the memory holds nothing that a later part has to predict.
    A goes on with the text; B does too, or half of the time is from elsewhere.
    """

    @property
    def part(self) -> int:
        return self.data.seq_len // self.config.parts

    @property
    def reused(self) -> int:
        return self.part // 2

    @property
    def memory(self) -> int:
        return min(self.config.memory, (self.config.parts - 1) * self.reused)

    @property
    def predictions(self) -> int:
        """Room in one part."""
        grouped = self.config.whole_words or self.config.longest_span > 1
        return noise.most_picked(self.part, self.config.mask_rate, grouped)

    @property
    def shape(self) -> RowShape:
        return RowShape(self.config.parts * self.reused, self.part - self.reused - 3, others=True)

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.part + self.predictions, self.memory + self.part

    def unmet_needs(self, model: ModelConfig) -> Iterator[str]:
        if not model.last.query_stream:
            yield "model.encoder.query_stream=true and model.encoder.positions=relative"
        if model.last.token_types:
            yield "model.encoder.relative_types in place of token_types"
        if self.data.mask_documents:
            yield "data.mask_documents=false"
        if self.data.seq_len % self.config.parts or self.part < SHORTEST:
            yield f"a data.seq_len that its {self.config.parts} parts divide, into {SHORTEST} tokens or more"
        if self.config.memory and self.config.parts == 1:
            yield "more than one part to have a memory of"

    def _collate(self, rows: Rows) -> Batch:
        config, vocabulary, B = self.config, self.vocabulary, len(rows.ids)
        assert rows.others is not None
        backwards_B1 = (rows.uniform("direction", 1) < 0.5) & config.both_directions
        text_BN, others_BN = (np.where(backwards_B1, x[:, ::-1], x) for x in (rows.ids, rows.others))

        # From here on, each part is a row.
        offsets = np.arange(config.parts)[:, None] * self.reused + np.arange(self.part)
        text_BT, others_BT = (x[:, offsets[:, :-3]].reshape(-1, self.part - 3) for x in (text_BN, others_BN))
        keys = (rows.uniform("parts", config.parts) * 2**63).astype(np.uint64)
        parts = rows.take(np.arange(B).repeat(config.parts))._replace(keys=keys.ravel())
        backwards_B1 = backwards_B1.repeat(config.parts, axis=0)
        ids_BT, types_BT = self._framed(parts, text_BT, others_BT)

        words_BT = vocabulary.word_starts(ids_BT, backwards_B1) if config.whole_words else None
        allowed_BT, room = vocabulary.ordinary[ids_BT], self.predictions
        picked_BT = noise.picked(parts, allowed_BT, words_BT, config.mask_rate, config.longest_span, room)
        turns_BT = 1 + np.argsort(parts.uniform("order", self.part), axis=1)
        ranks_BT = picked_BT * turns_BT + (places(ids_BT) >= self.reused) * (self.part + 1)
        places_BP = compact(picked_BT, places(picked_BT), room, 0)
        used_BP = np.arange(room) < picked_BT.sum(1, keepdims=True)
        positions_BT = np.tile(offsets, (B, 1)) * np.where(backwards_B1, -1, 1)

        def joined(x: np.ndarray) -> np.ndarray:
            return x.reshape(B, -1).astype(np.int32)

        real_BT = ids_BT != PADDING
        tokens = (np.where(real_BT, ids_BT, vocabulary.filler), positions_BT, real_BT, types_BT, ranks_BT)
        return Batch(
            Tokens(*map(joined, tokens)),
            joined(at(ids_BT, places_BP) * used_BP),
            {"permuted_token": joined(used_BP).astype(np.float32)},
            places=joined(places_BP + np.tile(np.arange(config.parts), B)[:, None] * self.part),
        )

    def _framed(
        self, parts: Rows, text_BT: np.ndarray, others_BT: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        draws, free = parts.uniform("cut", 2), self.part - self.reused - 3
        cut_B1 = self.reused + 1 + (draws[:, :1] * (free - 1)).astype(int)
        text_BT = np.where((draws[:, 1:] < 0.5) & (places(text_BT) >= cut_B1), others_BT, text_BT)
        places_T = np.arange(self.part)
        ids_BT = at(text_BT, places_T - (places_T > cut_B1))
        sep, cls = self.template.closing
        ids_BT[(places_T == cut_B1) | (places_T == self.part - 2)] = sep
        ids_BT[:, -1] = cls
        return ids_BT, (places_T > cut_B1).astype(int) + (places_T == self.part - 1)
