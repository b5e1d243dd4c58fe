"""What all objectives share, and the class from which one outside the package starts."""

import dataclasses
import functools
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from llm.data.rows import Rows
from llm.distributed.sharding import along_length
from llm.model import params, transformer
from llm.model.flops import hidden_flops, output_flops
from llm.model.layers import matmul_precision
from llm.model.params import param_infos
from llm.objectives.collators.base import Collator
from llm.objectives.cross_entropy import Options, Scores, cross_entropy
from llm.types import Array, Batch, Losses, Mean, Params


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """Subclass it, override `batch` and `loss` (and `heads` for more weights), and pass it to `llm.train`."""

    _model: transformer.Transformer
    _collator: Collator

    def batch(self, rows: Rows) -> Batch:
        """On the host, in NumPy. Noise must come from `rows.uniform`, or a resumed run would differ."""
        return self._collator.batch(rows)

    def loss(self, params: Params, batch: Batch, key: Array | None) -> Losses:
        """On the devices. Without a key it evaluates: no dropout, and no regularising terms."""
        raise NotImplementedError("An objective must say how a batch becomes a loss.")

    def heads(self, key: Array) -> Params:
        """Fresh weights to train beside the Transformer's, by name."""
        return {}

    @property
    def width(self) -> int:
        """Of the hidden states."""
        return self._model.config.width

    def special(self, name: str) -> int:
        """The id of a special token, such as `<mask>` or `</s>`."""
        vocabulary = self._collator.vocabulary
        return vocabulary.eos if name == "</s>" else vocabulary.id(name)

    def hidden(self, params: Params, batch: Batch, key: Array | None) -> Array:
        """The model's output for `batch.tokens`: (B, T, D), or (B, P, D) at `batch.places`."""
        return at_places(self._bound(params, key).hidden(batch.tokens, batch.source), batch.places)

    def token_loss(
        self, params: Params, hidden: Array, targets: Array, weights: Array, key: Array | None
    ) -> Mean:
        """The cross-entropy of the model's output layer, which never holds all the logits."""
        layer = self._bound(params, None).output_layer(hidden)
        return Mean(self._scores(layer, targets, weights, key).total, weights.sum())

    # What the training loop asks, besides `batch` and `loss`.

    def flops(self, batch: Batch) -> int:
        config = self._model.config
        counts = (np.count_nonzero(x) for x in batch.weights.values() if x.shape == batch.targets.shape)
        predictions = max(counts, default=0)
        return hidden_flops(config, batch.tokens, batch.source) + output_flops(config, int(predictions))

    def init(self, key: Array) -> Params:
        return params.unboxed(self._named(key))

    def shapes(self, mesh: jax.sharding.Mesh | None) -> Params:
        return params.shapes(self._named_shapes, mesh)

    def param_infos(self) -> Params:
        return param_infos(self._named_shapes)

    def dtypes(self) -> Params:
        """The layers' kernels and the token tables are only ever read in the model's type."""

        def dtype(path: Any, weight: Any) -> Any:
            names = [step.key for step in path]
            is_kernel = "layers" in names and names[-1] == "kernel"
            is_table = names[1:] in (["embedding", "embedding"], ["unembedding", "embedding"])
            is_rounded = is_kernel or (is_table and self._model.config.stacks)
            return jnp.dtype(self._model.execution.dtype) if is_rounded else weight.dtype

        if not self._is_built_in:
            return jax.tree.map(lambda weight: weight.dtype, self.shapes(None))
        return jax.tree.map_with_path(dtype, self.shapes(None))

    def precision(self) -> AbstractContextManager[Any]:
        return matmul_precision(self._model.execution)

    @property
    def separable(self) -> bool:
        """A Threefry mask depends on the shape of the whole microbatch."""
        threefry = any(rate and rate.generator == "threefry" for rate in self._model.dropout)
        return self._is_built_in and not threefry

    @property
    def _is_built_in(self) -> bool:
        """An objective from outside the package may compare rows, draw from its key, or read any weight."""
        return type(self).__module__.startswith("llm.")

    def _named(self, key: Array) -> Any:
        return self.heads(jax.random.fold_in(key, 1)) | {
            "backbone": transformer.named_weights(self._model.config, key)
        }

    @functools.cached_property
    def _named_shapes(self) -> Any:
        heads = jax.eval_shape(lambda: self.heads(jax.random.key(0)))
        return heads | {"backbone": transformer.named_shapes(self._model.config)}

    def _bound(self, params: Params, key: Array | None) -> transformer.Transformer:
        return bound(self._model, params["backbone"], key)

    def _scores(self, layer: Any, targets: Array, weights: Array, key: Array | None) -> Scores:
        config, chunk = self._collator.config, self._model.execution.loss_chunk
        assert chunk
        options = Options(chunk) if key is None else Options(chunk, config.z_loss, config.label_smoothing)
        return cross_entropy(layer, targets, weights, options)

    def _predict(self, layer: Any, batch: Batch, name: str, key: Array | None) -> Losses:
        """The term `name`, and the reports that go with it."""
        config, weights_BT = self._collator.config, batch.weights[name]
        scores = self._scores(layer, batch.targets, weights_BT, key)
        counted_BT = (batch.extras or {}).get("corrupted", weights_BT)
        reports = {}
        if len(batch.weights) > 1 or counted_BT is not weights_BT:
            reports["token_loss"] = mean(scores.nll_BT, counted_BT)
        if config.z_loss and key is not None:
            reports["z_loss"] = mean(config.z_loss * jnp.square(scores.log_z_BT), weights_BT)
        return Losses({name: Mean(scores.total, weights_BT.sum())}, reports)


def bound(model: transformer.Transformer, params: Params, key: Array | None) -> transformer.Transformer:
    """Without a key it has no dropout; and no 8-bit products, whose scales tie a row to its batch."""
    if key is None:
        return model.clone(execution=model.execution.replace(fp8=False)).bind({"params": params})
    return model.bind({"params": params}, rngs={"dropout": key})


def mean(values: Array, weights: Array) -> Mean:
    return Mean(jnp.sum(values * weights), weights.sum())


def at_places(hidden_BTD: jax.Array, places_BP: jax.Array | None) -> jax.Array:
    if places_BP is None:
        return hidden_BTD
    hidden_BPD = jnp.take_along_axis(hidden_BTD, places_BP[..., None], axis=1, mode="promise_in_bounds")
    return along_length(hidden_BPD, "batch", "length", None)
