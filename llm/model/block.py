"""One Transformer block."""

from collections.abc import Callable

import flax.linen as nn
import jax

from llm.config.model import Execution, Heads, ModelConfig, StackConfig
from llm.distributed.sharding import gather_residual, shard_residual
from llm.model.attention import Attention, AttentionContext
from llm.model.dropout import Dropout, drop
from llm.model.layers import Norm, add_residual
from llm.model.mlp import MLP


class Block(nn.Module):
    """Self-attention, attention to the encoder if there is a `source`, and the MLP."""

    model: ModelConfig
    config: StackConfig
    execution: Execution
    dropout: Dropout

    @nn.compact
    def __call__(
        self, x_BTD: jax.Array, context: AttentionContext, source: AttentionContext | None
    ) -> jax.Array:
        sublayers: dict[str, Callable[[jax.Array], jax.Array]] = {
            "attention": lambda h_BTD: self.attention("attention")(h_BTD, context)
        }
        if source is not None:
            sublayers["cross_attention"] = lambda h_BTD: self.attention("cross_attention")(h_BTD, source)
        sublayers["mlp"] = self.mlp(self.config)
        if self.config.separate_norms:
            inputs = [gather_residual(Norm(self.config, name=f"{name}_norm")(x_BTD)) for name in sublayers]
            branches = [f(h_BTD) for f, h_BTD in zip(sublayers.values(), inputs, strict=True)]
            x_BTD = shard_residual(x_BTD + sum(drop(y, self.dropout.residual) for y in branches))
        elif self.config.block == "parallel":
            x_BTD = self.residual("norm", x_BTD, *sublayers.values())
        else:
            for name, sublayer in sublayers.items():
                x_BTD = self.residual(f"{name}_norm", x_BTD, sublayer)
        return x_BTD

    @nn.nowrap
    def attention(self, name: str, heads: Heads | None = None) -> Attention:
        heads = heads or self.model.heads(self.config)
        return Attention(self.model, self.config, heads, self.execution, self.dropout.attention, name=name)

    @nn.nowrap
    def mlp(self, config: StackConfig, inner_norm: bool = False) -> MLP:
        return MLP(self.model, config, self.dropout.activation, inner_norm, self.execution.fp8, name="mlp")

    @nn.nowrap
    def residual(
        self, norm_name: str, x_BTD: jax.Array, *branches: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        """Adds to the stream branches that all read the same input."""
        norm, before = Norm(self.config, name=norm_name), self.config.norm_placement == "pre"
        h_BTD = gather_residual(norm(x_BTD) if before else x_BTD)
        for branch in branches:
            x_BTD = add_residual(x_BTD, drop(branch(h_BTD), self.dropout.residual))
        x_BTD = shard_residual(x_BTD)
        return x_BTD if before else norm(x_BTD)
