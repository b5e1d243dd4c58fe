"""Word2Vec (Mikolov et al. 2013): a word predicts its neighbours, or their mean predicts the word."""

import jax
import jax.numpy as jnp
import numpy as np

from llm.model.flops import output_flops
from llm.objectives.base import Objective
from llm.objectives.collators.word2vec import NEARBY, Word2VecCollator
from llm.types import Array, Batch, Losses, Mean, Params


class Word2Vec(Objective):
    _collator: Word2VecCollator

    def _around(self, x_BTD: jax.Array, batch: Batch) -> list[tuple[jax.Array, Array]]:
        """For each offset: the neighbours' vectors, and whether each is in its word's window."""
        assert batch.extras
        near_BWT = batch.extras["near"]
        return [(jnp.roll(x_BTD, -n, axis=1), near_BWT[:, w]) for w, n in enumerate(self._collator.offsets)]

    def hidden(self, params: Params, batch: Batch, key: Array | None) -> jax.Array:
        x_BTD = super().hidden(params, batch, key)
        if self._collator.config.kind == "skipgram":
            return x_BTD
        around = self._around(x_BTD, batch)
        counts_BT = jnp.maximum(1, sum(near_BT.astype(x_BTD.dtype) for _, near_BT in around))
        return sum(x * near_BT[..., None] for x, near_BT in around) / counts_BT[..., None]

    def loss(self, params: Params, batch: Batch, key: Array | None) -> Losses:
        config, model, weights_BT = self._collator.config, self._bound(params, None), batch.weights[NEARBY]
        hidden_BTD, outputs = self.hidden(params, batch, key), model.unembedding or model.embedding
        own_BTD = outputs(batch.targets)
        predicted = self._around(own_BTD, batch) if config.kind == "skipgram" else [(own_BTD, weights_BT)]
        scores = [((hidden_BTD * x_BTD).sum(-1), counted_BT) for x_BTD, counted_BT in predicted]
        if config.negatives:
            # A row's predictions share its noise words, which makes their scores one matrix product.
            assert batch.extras
            noise_BTN = hidden_BTD @ outputs(batch.extras["noise"]).mT
            losses_BT = config.negatives * weights_BT * jax.nn.softplus(noise_BTN).mean(-1)
            total = jnp.sum(losses_BT + sum(jax.nn.softplus(-x) * counted for x, counted in scores))
        else:
            # A word's predictions share one softmax. They differ from predicting itself only in one score.
            total = self.token_loss(
                params, hidden_BTD.astype(model.execution.dtype), batch.targets, weights_BT, key
            ).total
            own_BT = weights_BT * (hidden_BTD * own_BTD).sum(-1)
            total += jnp.sum(own_BT - sum(x * counted for x, counted in scores))
        return Losses({NEARBY: Mean(total, weights_BT.sum())}, {})

    def flops(self, batch: Batch) -> int:
        assert batch.extras
        words, pairs = int(np.count_nonzero(batch.weights[NEARBY])), int(batch.extras["near"].sum())
        if "noise" in batch.extras:
            return 6 * self.width * (pairs + words * batch.extras["noise"].shape[1])
        return 6 * self.width * pairs + output_flops(self._model.config, words)
