"""Permutation language modelling in two streams, with a memory (Yang et al. 2019)."""

import jax
import numpy as np

from llm.distributed.sharding import constrain
from llm.model.flops import layer_flops, output_flops, seen_keys
from llm.model.variants.two_stream import Memory
from llm.objectives.base import Objective
from llm.objectives.collators.xlnet import PermutationCollator
from llm.types import Array, Batch, Losses, Params, Tokens


class Permutation(Objective):
    _collator: PermutationCollator

    def _parts(self, batch: Batch) -> tuple[Tokens, Array]:
        """Each part as a row, and the places of its targets."""
        assert batch.places is not None
        rows = len(batch.places) * self._collator.config.parts
        return jax.tree.map(lambda x: x.reshape(rows, -1), (batch.tokens, batch.places % self._collator.part))

    def hidden(self, params: Params, batch: Batch, key: jax.Array | None) -> jax.Array:
        collator, model = self._collator, self._bound(params, key)
        memory = Memory(collator.config.parts, collator.reused, collator.memory) if collator.memory else None
        hidden_BPD = model.encode(*self._parts(batch), memory).reshape(*batch.targets.shape, -1)
        return constrain(hidden_BPD, "batch", "length", None)

    def loss(self, params: Params, batch: Batch, key: jax.Array | None) -> Losses:
        layer = self._bound(params, None).output_layer(self.hidden(params, batch, key))
        return self._predict(layer, batch, "permuted_token", key)

    def flops(self, batch: Batch) -> int:
        collator, config, (tokens, places_BP) = self._collator, self._model.config, self._parts(batch)
        used_BP = batch.weights["permuted_token"].reshape(places_BP.shape) > 0
        remembered_B1 = np.minimum(
            collator.memory, np.arange(len(used_BP))[:, None] % collator.config.parts * collator.reused
        )
        content_BT = seen_keys(tokens, causal=False) + remembered_B1
        seen = np.append(content_BT, np.take_along_axis(content_BT, places_BP, axis=1)[used_BP] - 1)
        keys = content_BT.size + int(remembered_B1.sum())
        return layer_flops(config, "encoder", seen.size, keys, seen) + output_flops(
            config, int(used_BP.sum())
        )
