"""Batches for Word2Vec (Mikolov et al. 2013): each word, and the words around it."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from llm.config.model import ModelConfig
from llm.data import noise
from llm.data.dataset import mixture_frequencies
from llm.data.packing import compact, documents, places
from llm.data.rows import Rows
from llm.objectives.collators.base import Collator
from llm.types import Batch, Tokens

NEARBY = "nearby_token"
_NOISE_POWER = 0.75
_NOISE_WORDS = 64  # that a row's predictions share


class Word2VecCollator(Collator):
    """A row loses its special tokens, and some of its frequent words; the rest close up."""

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_shares": self._shares}

    @property
    def offsets(self) -> list[int]:
        """From a word to its neighbours."""
        return [n for n in range(-self.config.window, self.config.window + 1) if n]

    @property
    def segments(self) -> bool:
        return True

    def unmet_needs(self, model: ModelConfig) -> Iterator[str]:
        if self.data.seq_len <= self.config.window:
            yield f"a data.seq_len above its window of {self.config.window}"
        if self.config.z_loss or self.config.label_smoothing:
            yield "no objective.z_loss or objective.label_smoothing"

    def check_tokens(self) -> None:
        """It needs no special token."""

    @functools.cached_property
    def _shares(self) -> np.ndarray:
        """By id: its share of the ordinary tokens. Without corpora, all are equal."""
        ordinary = self.vocabulary.ordinary
        found = np.append(mixture_frequencies(self.data, self.corpora), [0, 0]) if self.corpora else 1.0
        return (found := found * ordinary) / (found.sum() or 1)

    @functools.cached_property
    def _kept(self) -> np.ndarray:
        """By id: the chance of staying, by the released code's formula."""
        ratio = (self.config.subsample or 1) / np.maximum(self._shares, 1e-30)
        return (np.sqrt(ratio) + ratio) * self.vocabulary.ordinary

    @functools.cached_property
    def _noise(self) -> np.ndarray:
        return noise.edges(self._shares[:-2] ** _NOISE_POWER + 1e-300)

    def _collate(self, rows: Rows) -> Batch:
        config, T = self.config, rows.ids.shape[1]
        kept_BT = rows.uniform("subsample", T) < self._kept[rows.ids]
        texts_BT = documents(rows.ids, self.vocabulary.eos) if self.data.mask_documents else kept_BT * 1
        ids_BT, segments_BT = (compact(kept_BT, x.astype(np.int32), T, 0) for x in (rows.ids, texts_BT))
        reach_BT = (1 + rows.uniform("window", T) * config.window) * (segments_BT > 0)
        around = np.pad(segments_BT, ((0, 0), (config.window, config.window)))
        near_BWT = np.stack(
            [
                (around[:, config.window + n :][:, :T] == segments_BT) & (abs(n) <= reach_BT)
                for n in self.offsets
            ],
            axis=1,
        )
        extras, counts_BT = {"near": near_BWT}, near_BWT.sum(1, dtype=np.float32)
        if config.negatives:
            uniform = rows.uniform("noise", max(_NOISE_WORDS, config.negatives))
            extras["noise"] = np.searchsorted(self._noise, uniform, "right").astype(np.int32)
        weights_BT = counts_BT if config.kind == "skipgram" else np.minimum(counts_BT, 1)
        return Batch(Tokens(ids_BT, places(ids_BT), segments_BT), ids_BT, {NEARBY: weights_BT}, extras=extras)
