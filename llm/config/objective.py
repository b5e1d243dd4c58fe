"""The `objective` section of a recipe."""

import math
from typing import Annotated, Literal, Self

import pydantic

from llm.config.model import NO_STACK, ModelConfig
from llm.config.schema import Config, Count, CountOrZero, Positive, Share

Rate = Annotated[float, pydantic.Field(gt=0, lt=1)]

KINDS = {
    "decoder": ("causal", "prefix"),
    "encoder": ("masked", "replaced_token", "permutation"),
    "encoder-decoder": ("denoising", "pairs"),
    NO_STACK: ("skipgram", "cbow"),
}
_MASKS = ("mask_rate", "whole_words", "longest_span")
_REPLACEMENTS = ("mask_token_share", "random_token_share")


class DenoiserConfig(Config):
    only = {  # noqa: RUF012
        "spans": ("mean_span",),
        "infill": ("mean_span", "whole_words", "shuffle_sentences", "rotate"),
        "mask": ("whole_words", "shuffle_sentences", "rotate"),
        "delete": ("whole_words", "shuffle_sentences", "rotate"),
    }

    names = ("tag",)

    kind: Literal["spans", "prefix", "fragment", "infill", "mask", "delete"] = "spans"
    """The decoder writes what is missing after `spans` become sentinels, only a `prefix` is kept, or one
    `fragment` is masked. It writes the whole text after spans become one mask each (`infill`), or tokens
    are masked (`mask`) or deleted (`delete`)."""
    weight: Positive = 1.0
    """How often a row gets this noise, relative to the others."""
    rate: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.15
    """Share of the tokens that are corrupted. For `prefix`, its mean."""
    mean_span: Annotated[float, pydantic.Field(ge=1, le=512)] = 3.0
    """Mean length of a span."""
    whole_words: bool = False
    """Count the rate and the spans in words."""
    shuffle_sentences: bool = False
    """Also put each document's sentences in a random order."""
    rotate: bool = False
    """Also start each document at a random token."""
    tag: str | None = None
    """A special token that opens the input, such as `[NLU]`."""

    @pydantic.model_validator(mode="after")
    def _corrupts(self) -> Self:
        if not (self.rate or self.shuffle_sentences or self.rotate):
            raise ValueError("a rate of 0 leaves nothing to predict")
        return self


class ObjectiveConfig(Config):
    only = {  # noqa: RUF012
        "masked": (*_MASKS, *_REPLACEMENTS, "mask_copies", "sentence_task", "language_types"),
        "replaced_token": (*_MASKS, *_REPLACEMENTS, "generator_size", "discriminator_weight"),
        "permutation": (*_MASKS, "parts", "memory", "both_directions"),
        "denoising": ("denoisers", "framing", "language_types", "truncate_source"),
        "pairs": ("framing", "language_types", "truncate_source"),
        **dict.fromkeys(KINDS[NO_STACK], ("window", "negatives", "subsample")),
    }

    kind: Literal[
        "causal",
        "prefix",
        "masked",
        "replaced_token",
        "permutation",
        "denoising",
        "pairs",
        "skipgram",
        "cbow",
        "custom",
        "finetune",
    ] = "causal"
    """For a decoder: `causal` or `prefix`. For an encoder: `masked`, `replaced_token` or `permutation`. For
    an encoder-decoder: `denoising` or `pairs`. For embeddings alone: `skipgram` or `cbow`. `custom` marks a
    run whose objective came from Python, and `finetune` one that has that section."""
    z_loss: Annotated[float, pydantic.Field(ge=0)] = 0.0
    """Adds this times (log Z)² to the training loss, where Z normalises the softmax. PaLM uses 1e-4."""
    label_smoothing: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
    """Share of each training target that is spread evenly over the vocabulary."""
    mask_rate: Rate = 0.15
    """Share of the tokens that an encoder predicts."""
    whole_words: bool = False
    """Pick all of a word's tokens together."""
    longest_span: Annotated[Count, pydantic.Field(le=32)] = 1
    """Pick runs of up to this many tokens, or words; a length of n has a chance in proportion to 1/n."""
    mask_token_share: Share = 0.8
    """Share of the picked tokens that become the mask token."""
    random_token_share: Share = 0.1
    """Share that become a random token. The rest stay."""
    mask_copies: Count | None = None
    """A row's masks repeat after this many epochs. Unset: never."""
    sentence_task: Literal["next", "order"] | None = None
    """Also tell whether a row's second half follows its first: half of the time it is from elsewhere
    (`next`), or the two are swapped (`order`)."""
    language_types: bool = False
    """Give each token its language as its type, for `token_types`."""
    generator_size: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.25
    """The generator's heads, width and MLP, as a share of the encoder's, rounded to whole heads."""
    discriminator_weight: Positive = 50.0
    """Multiplies the loss of telling replaced tokens from original ones."""
    parts: Count = 1
    """Equal parts into which a row is cut. Attention stays within a part and its memory."""
    memory: CountOrZero = 0
    """Tokens from earlier parts of the row whose hidden states a part sees, without gradient."""
    both_directions: bool = False
    """Read half of the rows backwards, so that their memory is the text that follows."""
    denoisers: dict[str, DenoiserConfig] = pydantic.Field(default_factory=dict)
    """The noises of `denoising`, by name; each row gets one. A file replaces the inherited ones, and an
    override edits one."""
    framing: Literal["plain", "bos", "language"] = "plain"
    """`plain`: each side ends in end-of-text, and the decoder starts from `<pad>`. `bos`: each side also
    opens with `<s>`, and the decoder starts from end-of-text. `language`: the input ends in its language's
    tag, and the decoder starts from the target's."""
    truncate_source: Literal["end", "start"] = "end"
    """What a pair's source loses if it is too long. A dialogue's context should lose its `start`."""
    window: Annotated[Count, pydantic.Field(le=32)] = 5
    """The most words to each side that are a word's neighbours. Each word draws its own reach, from 1 up."""
    negatives: Annotated[Count, pydantic.Field(le=1024)] | None = 5
    """Noise words for each true one; `null` for the full softmax."""
    subsample: Rate | None = 1e-3
    """Words with a larger share of the text than about this are dropped at random; `null` keeps all."""

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mask_token_share + self.random_token_share > 1 + 1e-9:
            raise ValueError("mask_token_share and random_token_share add up to more than 1")
        return self

    @property
    def family(self) -> str | None:
        """Of the models that it can train. None: any."""
        return next((family for family, kinds in KINDS.items() if self.kind in kinds), None)

    @property
    def marks_languages(self) -> bool:
        return self.language_types or self.framing == "language"

    def generator(self, model: ModelConfig) -> ModelConfig:
        """The masked language model that replaces tokens: as deep as the model, and narrower."""
        stack, (heads, groups, _) = model.last, model.heads(model.last)
        heads = max(1, round(heads * self.generator_size))
        narrow = stack.replace(
            heads=heads,
            kv_heads=stack.kv_heads and math.gcd(heads, groups),
            mlp_width=max(1, model.mlp_width(stack) * heads // stack.heads),
        )
        width = model.width * heads // stack.heads
        outputs = {"tie_embeddings": True, "output_transform": True, "output_bias": True}
        mup = model.mup and model.mup.replace(base_width=max(1, round(width / model.growth)))
        return model.replace(
            width=width, embedding_width=model.table_width, encoder=narrow, mup=mup, **outputs
        )
