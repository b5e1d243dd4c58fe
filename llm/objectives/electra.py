"""Replaced-token detection (Clark et al. 2020). The recipe's model is the discriminator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from llm.distributed import sharding
from llm.model import transformer
from llm.model.flops import hidden_flops, output_flops, real_tokens
from llm.model.heads import Classifier, detector
from llm.objectives.base import Objective, at_places, bound, mean
from llm.objectives.cross_entropy import Layer
from llm.types import Batch, Losses, Mean, Params

_SHARED = ("positions", "types", "embedding_norm")  # of the encoder, besides the token table


class ReplacedToken(Objective):
    @functools.cached_property
    def _generator(self) -> transformer.Transformer:
        return self._model.clone(config=self._collator.config.generator(self._model.config))

    @property
    def _detector(self) -> Classifier:
        return detector(self._model.config)

    def heads(self, key: jax.Array) -> Params:
        first, second = jax.random.split(key)
        own = transformer.named_weights(self._generator.config, first)
        encoder = {name: part for name, part in own["encoder"].items() if name not in _SHARED}
        return {
            "generator": {"encoder": encoder, "output": own["output"]},
            "detector": self._detector.named_weights(second),
        }

    def loss(self, params: Params, batch: Batch, key: jax.Array | None) -> Losses:
        assert batch.extras and batch.places is not None
        backbone, own = params["backbone"], params["generator"]
        encoder = own["encoder"] | {
            name: part for name, part in backbone["encoder"].items() if name in _SHARED
        }
        generator = bound(
            self._generator,
            own | {"embedding": backbone["embedding"], "encoder": encoder},
            None if key is None else jax.random.fold_in(key, 1),
        )
        layer = generator.output_layer(at_places(generator.encode(batch.tokens), batch.places))
        terms, reports = self._predict(layer, batch, "masked_token", key)

        ids_BT = batch.tokens.ids
        samples_BP = self._sample(jax.lax.stop_gradient(layer), batch.extras["keys"])
        places_BP = jnp.where(batch.weights["masked_token"] > 0, batch.places, ids_BT.shape[1])
        put = jax.vmap(lambda row, places, values: row.at[places].set(values, mode="drop"))
        replaced_BT = put(
            jnp.zeros(ids_BT.shape), places_BP, (samples_BP != batch.targets).astype(jnp.float32)
        )
        hidden_BTD = self._bound(params, key).encode(
            batch.tokens._replace(ids=put(ids_BT, places_BP, samples_BP))
        )
        logits_BT = jnp.asarray(self._detector.apply({"params": params["detector"]}, hidden_BTD))[..., 0]

        detection = mean(
            optax.sigmoid_binary_cross_entropy(logits_BT, replaced_BT), batch.weights["replaced"]
        )
        terms["replaced"] = Mean(
            self._collator.config.discriminator_weight * detection.total, detection.weight
        )
        reports |= {
            "discriminator_loss": detection,
            "replaced_share": mean(replaced_BT, batch.weights["replaced"]),
        }
        return Losses(terms, reports)

    def _sample(self, layer: Layer, keys_B2: jax.Array) -> jax.Array:
        """One token at each place, from a chunk of logits at a time."""
        hidden_BPD, table_VD, bias_V = layer
        table_VD = sharding.constrain(table_VD, None, None)  # gathered once, and not for each chunk
        (B, P, _), keys_B = hidden_BPD.shape, jax.random.wrap_key_data(keys_B2, impl="threefry2x32")

        def one_place(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
            place, hidden_BD = inputs
            logits_BV = transformer.logits(hidden_BD, table_VD, bias_V)
            return jax.vmap(lambda key, x: jax.random.categorical(jax.random.fold_in(key, place), x))(
                keys_B, logits_BV
            )

        at_once = max(1, (self._model.execution.loss_chunk or 1) * sharding.shard_count("batch") // B)
        return jax.lax.map(
            one_place, (jnp.arange(P), hidden_BPD.swapaxes(0, 1)), batch_size=min(P, at_once)
        ).T

    def flops(self, batch: Batch) -> int:
        config, small = self._model.config, self._generator.config
        output = output_flops(small, int(np.count_nonzero(batch.weights["masked_token"])))
        detector = 6 * config.width * (config.width + 1) * real_tokens(batch.tokens)
        return sum(hidden_flops(each, batch.tokens) for each in (config, small)) + output + detector
