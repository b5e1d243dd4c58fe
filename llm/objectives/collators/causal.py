"""Batches for a decoder."""

from collections.abc import Iterator

import numpy as np

from llm.config.model import ModelConfig
from llm.data import noise
from llm.data.packing import changes, pack, places
from llm.data.rows import PADDING, Rows, RowShape
from llm.objectives.collators.base import Collator
from llm.types import Batch


class CausalCollator(Collator):
    @property
    def shape(self) -> RowShape:
        """Neighbours share one token, so that each token is a target once in an epoch."""
        return RowShape(self.data.seq_len, overlap=1)

    def _collate(self, rows: Rows) -> Batch:
        real_BT = rows.ids[:, 1:] != PADDING
        (bos,) = self.template.opening or (None,)
        tokens = pack(rows.ids[:, :-1], self.vocabulary.eos, self.data.mask_documents, bos)
        return Batch(tokens, rows.ids[:, 1:] * real_BT, {"next_token": real_BT.astype(np.float32)})


class PrefixCollator(CausalCollator):
    """Raffel et al. 2020, §3.2: the start of each document is read both ways, and only the rest predicted."""

    def unmet_needs(self, model: ModelConfig) -> Iterator[str]:
        if model.last.windows != (None,):
            yield "a decoder without windows"
        if model.last.recurrent:
            yield "attention, to read a prefix both ways"

    def _collate(self, rows: Rows) -> Batch:
        tokens, targets_BT, weights, *_ = super()._collate(rows)
        real_BT = rows.ids[:, :-1] != PADDING
        opens_BT = changes(real_BT if tokens.segments is None else tokens.segments)
        later_BT = noise.suffix(rows, opens_BT, 0.5) | ~real_BT
        # The prefix's last token predicts the first one after it.
        predicts_BT = np.roll(later_BT | opens_BT, -1, axis=1)
        tokens = tokens._replace(ranks=places(later_BT) * later_BT)
        return Batch(tokens, targets_BT, {"next_token": weights["next_token"] * predicts_BT})
