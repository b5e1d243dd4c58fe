"""The `model` and `execution` sections of a recipe: what is computed, and how."""

from typing import Annotated, Literal, NamedTuple, Self

import pydantic

from llm.config.schema import Config, Count, CountOrZero, Positive, Texts

Heads = tuple[int, int, int]  # query heads, key/value heads and their width
Activation = Literal["gelu_tanh", "gelu", "relu", "relu_squared", "silu"]
GATES = {"elman": 1, "gru": 3, "lstm": 4}  # of each recurrent block
DEFAULT_CONTEXT = (
    512  # the context of a model that states none; T5 and XLNet were trained on this many tokens
)
NO_STACK = "embeddings"  # the family of a model that has nothing else
_ATTENTION_KEYS = ("heads", "kv_heads", "head_width", "scale_scores", "attention_bias", "qkv_bias", "windows")
_KEYS_THAT_NEED_A_STACK = (
    "embedding_width",
    "always_project",
    "scale_embeddings",
    "output_transform",
    "output_activation",
    "output_bias",
    "scale_logits",
    "logit_scale",
    "mup",
)


class RotaryScaling(Config):
    keys_by_kind = dict.fromkeys(("ramp", "yarn"), ("trained_positions", "slow_turns", "fast_turns"))

    kind: Literal["linear", "ramp", "yarn"]
    """`linear` (position interpolation) stretches every wavelength. The others stretch only the slow ones,
    and blend those between in proportion to their turns (`ramp`, as Llama 3 does) or to their index in the
    head (`yarn`, YaRN)."""
    factor: Annotated[float, pydantic.Field(ge=1)]
    """How many times as long a stretched wavelength is."""
    trained_positions: Count | None = None
    """The context length before it was extended (`original_max_position_embeddings`). `ramp` and `yarn` need
    it, and the next two."""
    slow_turns: Positive | None = None
    """A wavelength that turns fewer times than this in that context is stretched in full (`low_freq_factor`,
    `beta_slow`)."""
    fast_turns: Positive | None = None
    """One that turns more often is kept (`high_freq_factor`, `beta_fast`)."""
    gain: Positive = 1.0
    """The attention factor, which multiplies the rotated queries and keys. YaRN uses 1 + ln(factor) / 10."""

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        if self.kind != "linear":
            if not (self.trained_positions and self.slow_turns and self.fast_turns):
                raise ValueError(f"{self.kind} needs trained_positions, slow_turns and fast_turns")
            if self.slow_turns >= self.fast_turns:
                raise ValueError("slow_turns must be less than fast_turns")
        return self


class Rope(NamedTuple):
    """One layer's RoPE settings."""

    base: float
    fraction: float = 1.0
    scaling: RotaryScaling | None = None

    def rotated(self, head_width: int) -> int:
        """How many of a head's features are rotated."""
        return int(head_width * self.fraction)


class LayerSpec(NamedTuple):
    """What may differ between the layers of a stack."""

    window: int | None = None
    """Of its sliding-window attention. None: global attention."""
    rope: Rope | None = None
    mlp: str = "dense"
    """A key of `llm.model.mlp.MLPS`."""


class LayerGroup(NamedTuple):
    """Consecutive layers whose parameters have the same shapes, and so are stacked and scanned together."""

    name: str
    """Of its parameters in a checkpoint. A stack's first group is `layers`."""
    layers: int
    pattern: tuple[LayerSpec, ...]
    """It repeats over the layers, and may leave a remainder. All of it has one kind of MLP."""

    @property
    def specs(self) -> list[LayerSpec]:
        return [self.pattern[index % len(self.pattern)] for index in range(self.layers)]


class StackConfig(Config):
    kind_key = "block"
    keys_by_kind = dict.fromkeys(
        ("serial", "parallel", "evolved"), (*_ATTENTION_KEYS, "relative_types", "mlp_width", "gated")
    )

    layers: Count
    """Number of blocks (depth)."""
    shared_layers: bool = False
    """Cross-layer parameter sharing: every block uses the same weights."""
    block: Literal["serial", "parallel", "evolved", "elman", "gru", "lstm"] = "serial"
    """`serial`: attention and then the MLP. `parallel`: both from one norm, side by side. `evolved`: an
    Evolved Transformer cell. The rest are recurrent cells (RNN, GRU, LSTM), which have neither attention nor
    an MLP."""
    separate_norms: bool = False
    """Each branch of a parallel block has a norm of its own."""
    heads: CountOrZero = 0
    """Attention (query) heads. Every block but a recurrent one needs some."""
    kv_heads: Count | None = None
    """Key/value heads, each shared by a group of query heads: grouped-query attention (GQA), or with 1,
    multi-query attention (MQA). Unset: as many as `heads`."""
    head_width: Count | None = None
    """The head dimension (`head_dim`). Unset: `model.width / heads`."""
    scale_scores: bool = True
    """Divide attention scores by the root of the head width."""
    mlp_width: Count | None = None
    """The MLP's hidden size (`d_ff`, `intermediate_size`). Unset: four times `model.width`."""
    activation: Activation = "gelu_tanh"
    """The MLP's nonlinearity."""
    gated: bool = False
    """A gated linear unit (GLU): multiply the activation by a second projection. With `silu` this is SwiGLU,
    and with a GELU, GeGLU."""
    norm: Literal["layer", "rms"] = "layer"
    """The kind of every norm: LayerNorm or RMSNorm."""
    norm_placement: Literal["pre", "post"] = "pre"
    """Pre-norm, before each sublayer and after the last block; or post-norm, after each residual sum."""
    norm_epsilon: Positive = 1e-5
    """Added to the variance."""
    embedding_norm: bool = False
    """Normalise the sum of the embeddings."""
    bias: bool = True
    """Biases in projections and layer norms."""
    attention_bias: bool | None = None
    """Biases in attention's projections. Unset: as `bias`."""
    qkv_bias: bool | None = None
    """Biases in those that make queries, keys and values. Unset: as `attention_bias`."""
    positions: Literal["learned", "sinusoidal", "rotary", "bucketed", "relative", "none"] = "learned"
    """`learned` or `sinusoidal`: absolute positions, added to the embeddings. `rotary`: RoPE. `bucketed`:
    T5's relative position bias, shared by the layers. `relative`: Transformer-XL's term from the query and
    the distance. `none`: NoPE."""
    position_offset: CountOrZero = 0
    """Unused rows at the start of the learned table, as some released checkpoints have."""
    rotary_base: Positive = 10000.0
    """Base of RoPE's wavelengths (`rope_theta`)."""
    rotary_fraction: Annotated[float, pydantic.Field(gt=0, le=1)] = 1.0
    """Partial RoPE: the share of each head's features that are rotated, rounded down."""
    rotary_scaling: RotaryScaling | None = None
    """RoPE scaling: longer wavelengths, for a context longer than the model first trained on."""
    buckets: Annotated[Count, pydantic.Field(ge=4)] = 32
    """Buckets of distances for the relative position bias. An encoder gives half of them to each
    direction."""
    bucket_distance: Count = 128
    """The distance from which all share the last bucket."""
    token_types: CountOrZero = 0
    """Token type (segment) embeddings, which tell parts of the input apart: two sentences, or languages."""
    relative_types: bool = False
    """Relative segment encodings: a term in the attention score for whether the query and the key have the
    same type."""
    query_stream: bool = False
    """Two-stream attention: a learned vector from which to predict a token without seeing it."""
    windows: Annotated[tuple[Count | None, ...], pydantic.Field(min_length=1)] = (None,)
    """Sliding-window attention: how many tokens a query sees, itself included, as a pattern that repeats over
    a decoder's layers. `null` is all of them, so `[null, 256]` alternates global and local layers."""

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.heads or self.recurrent):
            raise ValueError(f"a {self.block} block needs heads")
        if self.recurrent and self.positions in ("rotary", "bucketed", "relative"):
            raise ValueError(
                f"{self.positions} positions need attention; with {self.block}, set positions=none"
            )
        if self.heads % (self.kv_heads or 1):
            raise ValueError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if self.layers % len(self.windows):
            raise ValueError(f"layers ({self.layers}) must be a multiple of the {len(self.windows)} windows")
        if self.block in ("parallel", "evolved") and self.norm_placement == "post":
            raise ValueError(f"a {self.block} block needs norm_placement=pre")
        if self.separate_norms and self.block != "parallel":
            raise ValueError("separate_norms needs block=parallel")
        if (self.rotary_scaling or self.rotary_fraction < 1) and self.positions != "rotary":
            raise ValueError("rotary_fraction and rotary_scaling need positions=rotary")
        if self.block == "evolved" and (self.gated or self.kv_heads or self.head_width or self.query_stream):
            raise ValueError("an evolved block takes no gated, kv_heads, head_width or query_stream")
        if self.block == "evolved" and self.positions == "bucketed":
            raise ValueError(
                "an evolved block has two numbers of heads, so it cannot share bucketed positions"
            )
        if self.query_stream and self.positions != "relative":
            raise ValueError("query_stream needs positions=relative")
        if self.positions == "bucketed" and self.bucket_distance <= self.buckets // 2:
            raise ValueError(f"bucket_distance must be more than half of buckets ({self.buckets})")
        return self

    @property
    def recurrent(self) -> bool:
        return self.block in GATES

    @property
    def adds_to_scores(self) -> bool:
        """Whether attention has a bias."""
        return self.positions in ("bucketed", "relative") or self.relative_types

    @property
    def attention_biases(self) -> tuple[bool, bool]:
        """Whether the QKV projections have biases, and whether the output projection has."""
        out = self.bias if self.attention_bias is None else self.attention_bias
        qkv = out if self.qkv_bias is None else self.qkv_bias
        return qkv, out

    @property
    def rope(self) -> Rope | None:
        if self.positions != "rotary":
            return None
        return Rope(self.rotary_base, self.rotary_fraction, self.rotary_scaling)

    @property
    def groups(self) -> tuple[LayerGroup, ...]:
        """The layers, in order. The model, the FLOP count and the planner learn of them only here."""
        pattern = tuple(LayerSpec(window, self.rope) for window in self.windows)
        return (LayerGroup("layers", self.layers, pattern),)

    @property
    def layer_specs(self) -> list[LayerSpec]:
        return [spec for group in self.groups for spec in group.specs]


class MupConfig(Config):
    base_width: Count
    """The width at which `init_std` and the learning rate mean what they do without muP. The MLP, the heads
    and `embedding_width` must grow with `width`."""
    base_head_width: Count = 64
    """Attention scores fall with the head's width, not its root. At this one they are as without muP."""


class ModelConfig(Config):
    vocab_size: Count | None = None
    """Replaced by the tokenizer's size when there is a tokenizer."""
    width: Count
    """Width of the residual stream (`d_model`, `hidden_size`)."""
    embedding_width: Count | None = None
    """Factorised embeddings: their width, from which they are projected to `width`. Unset: `width`."""
    always_project: bool = False
    """Project the embeddings even if they are `width` wide already."""
    max_positions: Count | None = None
    """The context length. Unset: the longest sequence."""
    scale_embeddings: bool = False
    """Multiply token embeddings by the root of their width."""
    tie_embeddings: bool = True
    """Weight tying: use the embedding table as the output layer (LM head)."""
    output_transform: bool = False
    """A masked-LM head: a projection to `embedding_width`, the activation and a norm, before the output
    layer."""
    output_activation: Activation | None = None
    """That activation. Unset: the last stack's."""
    output_bias: bool = False
    """A bias for each logit."""
    scale_logits: bool = False
    """Divide the output layer's input by the root of its width."""
    logit_scale: Positive = 1.0
    """Multiplies the output layer's input."""
    init: Literal["scaled", "normal", "fan_in"] = "scaled"
    """Initialisation. Fresh matrices have `init_std`, which `scaled` divides by √(2 · layers) where they
    write to the residual stream. With `fan_in` they have 1 / √inputs, and only the embeddings have
    `init_std`."""
    init_std: Positive = 0.02
    """Standard deviation of fresh weights."""
    mup: MupConfig | None = None
    """muP, the maximal update parametrisation, under which one learning rate suits every width."""
    encoder: StackConfig | None = None
    """The bidirectional stack."""
    decoder: StackConfig | None = None
    """The causal stack, with the same keys. If there is an encoder, each block also has cross-attention to
    it. A model with neither stack is only its embeddings."""

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in _KEYS_THAT_NEED_A_STACK:
            if not self.stacks and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} needs an encoder or a decoder")
        for name, stack in self.stacks.items():
            if stack.recurrent and self.encoder:
                raise ValueError(f"the block {stack.block} is for a decoder without an encoder")
            if stack.head_width is None and self.width % (stack.heads or 1):
                raise ValueError(
                    f"{name}.heads ({stack.heads}) must divide width ({self.width}), or set {name}.head_width"
                )
            if stack.rope:
                rotated = [stack.rope.rotated(width) for _, _, width in self.all_heads(name)]
                if any(width % 2 or not width for width in rotated):
                    raise ValueError("rotary positions need an even head width, times rotary_fraction")
            if stack.positions in ("sinusoidal", "relative") and (self.width % 2 or self.table_width % 2):
                raise ValueError(f"{stack.positions} positions need an even width")
            if stack.block == "evolved" and (self.width % 2 or self.mlp_width(stack) < self.width):
                raise ValueError(
                    f"an evolved block needs an even width, and {name}.mlp_width at least as wide"
                )
        if self.encoder and self.encoder.windows != (None,):
            raise ValueError("only a decoder takes windows")
        if self.decoder and self.decoder.block == "evolved":
            if not self.encoder:
                raise ValueError("an evolved decoder needs an encoder")
            wide, _, _ = self.wide_heads(self.decoder)
            if self.width % wide:
                raise ValueError(f"an evolved decoder's {wide} wide heads must divide width ({self.width})")
        return self

    @property
    def stacks(self) -> dict[str, StackConfig]:
        both = {"encoder": self.encoder, "decoder": self.decoder}
        return {name: stack for name, stack in both.items() if stack}

    @property
    def family(self) -> str:
        return "-".join(self.stacks) or NO_STACK

    @property
    def last(self) -> StackConfig:
        """The stack whose output makes the logits."""
        return list(self.stacks.values())[-1]

    @property
    def table_width(self) -> int:
        return self.embedding_width or self.width

    @property
    def projects_embeddings(self) -> bool:
        return self.always_project or self.table_width != self.width

    @property
    def output_width(self) -> int:
        return self.table_width if self.output_transform else self.width

    @property
    def growth(self) -> float:
        """muP's width multiplier."""
        return self.width / self.mup.base_width if self.mup else 1.0

    @property
    def logit_factor(self) -> float:
        """Under muP, logits fall with the width. Either of two other settings gives a root of that."""
        roots = 2
        if self.scale_logits:
            roots -= 1
        if self.tie_embeddings and self.scale_embeddings:
            roots -= 1
        return self.logit_scale * self.growth ** (-roots / 2)

    def without_mup(self) -> "ModelConfig":
        """The same function of the same weights."""
        return self.replace(mup=None, logit_scale=self.logit_factor)

    def mlp_width(self, stack: StackConfig) -> int:
        return stack.mlp_width or 4 * self.width

    def heads(self, stack: StackConfig) -> Heads:
        if stack.recurrent:
            return 0, 0, 0
        return stack.heads, stack.kv_heads or stack.heads, stack.head_width or self.width // stack.heads

    def wide_heads(self, stack: StackConfig) -> Heads:
        """Of the first attention in an evolved decoder cell."""
        count = max(stack.heads, min(2 * stack.heads, 16))
        return count, count, self.width // count

    def all_heads(self, name: str) -> list[Heads]:
        """Of each self-attention in a block of that stack."""
        stack = self.stacks[name]
        if stack.block == "evolved" and name == "decoder":
            return [self.wide_heads(stack), self.heads(stack)]
        return [self.heads(stack)] if stack.heads else []

    @property
    def attends(self) -> bool:
        return any(stack.heads for stack in self.stacks.values())


class HeadConfig(Config):
    """A task's head, which stands beside the Transformer. It is part of a stored model, not of a recipe."""

    task: Literal["classify", "choice", "tag", "span"]
    labels: tuple[str, ...]
    """One for each of its outputs."""
    place: Literal["first", "last"] | None = None
    """The token whose state it reads. Unset: each token's."""
    activation: Activation | Literal["tanh"] | None = None
    """Of its hidden layer. Unset: it has none."""
    bias: bool = True


class Execution(Config):
    """None of these changes a checkpoint, so any may change when a run resumes."""

    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Mixed precision: the type of activations; weights and optimizer state stay float32. `auto`: bfloat16 on
    accelerators. `float32` makes every matmul in full precision, which is slow on an accelerator."""
    fp8: bool = False
    """FP8 training: round the factors of attention's and the MLP's projections to 8-bit floats. Evaluation
    does not."""
    attention: Literal["auto", "cudnn", "cudnn_packed", "triton", "splash", "blocked", "reference"] = "auto"
    """The attention kernel: flash attention from cuDNN, in Triton or for TPUs (`splash`), or plain JAX
    (`blocked`, `reference`). `auto`: the fastest that can run the recipe and passes the start-up check."""
    layers: Literal["auto", "scan", "unroll"] = "auto"
    """`scan` compiles one block; `unroll` runs faster. `auto`: unroll up to 32 layers, except on TPU."""
    remat: Literal["auto", "none", "dots", "full"] = "none"
    """Activation checkpointing (rematerialisation). A block recomputes nothing, all but its projections and
    fused attention (`dots`), or everything. `auto`: the least that fits on the devices. Norms and activations
    are always recomputed, as is all but the matmuls on one CPU device."""
    loss_chunk: Count | None = None
    """Chunked cross-entropy: the tokens on a device whose logits exist at once. Unset: chosen by platform and
    vocabulary."""
    xla_options: Texts = ()
    """XLA's options for the step, each as `name=value`, in place of our defaults. `llm tune` writes them."""
