"""XLNet's permutation language modelling (Yang et al. 2019), with two-stream attention and a memory."""

import jax
import numpy as np

from llm.distributed.sharding import constrain
from llm.model.flops import output_flops, seen_keys, stack_flops
from llm.model.variants.two_stream import Memory
from llm.objectives.base import Objective
from llm.objectives.collators.xlnet import PermutationCollator
from llm.types import Array, Batch, Losses, Params, Tokens


class Permutation(Objective):
    _collator: PermutationCollator

    def _parts(self, batch: Batch) -> tuple[Tokens, Array]:
        """Each part of a sample as a sequence of its own, and the indices of its targets."""
        assert batch.places is not None
        sequences = len(batch.places) * self._collator.config.parts
        indices_BP = batch.places % self._collator.part
        return jax.tree.map(lambda x: x.reshape(sequences, -1), (batch.tokens, indices_BP))

    def hidden(self, params: Params, batch: Batch, key: jax.Array | None) -> jax.Array:
        collator = self._collator
        model = self._bound(params, key)
        memory = Memory(collator.config.parts, collator.reused, collator.memory) if collator.memory else None
        hidden_BPD = model.encode(*self._parts(batch), memory).reshape(*batch.targets.shape, -1)
        return constrain(hidden_BPD, "batch", "length", None)

    def loss(self, params: Params, batch: Batch, key: jax.Array | None) -> Losses:
        layer = self._bound(params, None).output_layer(self.hidden(params, batch, key))
        return self._predict(layer, batch, "permuted_token", key)

    def flops(self, batch: Batch) -> int:
        collator, config = self._collator, self._model.config
        tokens, indices_BP = self._parts(batch)
        used_BP = batch.weights["permuted_token"].reshape(indices_BP.shape) > 0
        earlier_parts_B1 = np.arange(len(used_BP))[:, None] % collator.config.parts
        remembered_B1 = np.minimum(collator.memory, earlier_parts_B1 * collator.reused)
        # How many keys each stream sees. A query does not see its own token.
        content_BT = seen_keys(tokens, causal=False) + remembered_B1
        queries = np.take_along_axis(content_BT, indices_BP, axis=1)[used_BP] - 1
        seen = np.append(content_BT, queries)
        keys = content_BT.size + int(remembered_B1.sum())
        return stack_flops(config, "encoder", seen.size, keys, seen) + output_flops(config, queries.size)
