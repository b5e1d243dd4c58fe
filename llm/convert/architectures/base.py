"""The base of a Hugging Face architecture: its config mapping and its weight mapping. Both work both ways.

"Ours" are this package's settings and weights, and "theirs" those of transformers. In a table of `Rules`, a
key is one of our modules, or a single weight, without `backbone/`. A key that ends in `qkv` stands for the
query, key and value, which they keep fused. In their names, `*` is the layer's index, and `~` the base
model's prefix.
"""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from llm.config.model import HeadConfig, ModelConfig
from llm.convert.stored import LazyWeight, WeightShape

QKV = ("query", "key", "value")

Settings = dict[str, Any]
"""Our settings under `model`, by dotted key."""

# Where several of their names mean one function, the first is the one that we write.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu_squared",
}
TASK_CLASSES = {
    "classify": "ForSequenceClassification",
    "choice": "ForMultipleChoice",
    "tag": "ForTokenClassification",
    "span": "ForQuestionAnswering",
}

# Mechanisms that we lack, in whichever architecture a config has them, and the values that turn them off.
_UNSUPPORTED: dict[str, Any] = {
    "auto_map": None,
    "quantization_config": None,
    "pruned_heads": None,
    "per_layer_config": None,
    "sliding_window": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "num_local_experts": None,
    "num_experts": None,
    "add_cross_attention": False,
    "tie_encoder_decoder": False,
    "rope_interleaved": False,
    "alibi": False,
    "position_embedding_type": "absolute",
    "is_causal": True,
}
# Keys that leave a model's forward pass in evaluation as it is.
_IGNORED_KEYS = re.compile(
    r"""_.* | .*(drop|dropout|dropout_prob|dropout_rate|token_ids?|_version|dtype) | init(ializer)?_.* |
    output_.* | return_.* | summary_.* | use_(cache|bfloat16) | model_type | architectures | id2label |
    label2id | num_labels | problem_type | finetuning_task | task_specific_params | tokenizer_class |
    torchscript | chunk_size_feed_forward | gradient_checkpointing | is_encoder_decoder | tf_legacy_loss |
    transformers.js_config | cross_attention_hidden_size | prefix | (min|max)_length |
    do_sample | early_stopping | num_(beams|beam_groups|return_sequences) | temperature | top_[kp] |
    typical_p | .*_penalty | .*no_repeat_ngram_size | bad_words_ids | .*suppress_tokens |
    remove_invalid_values""",
    re.VERBOSE,
)
# Names that transformers accepts in place of an architecture's own.
_SYNONYMS = {
    "hidden_size": "width",
    "max_position_embeddings": "max_positions",
    "num_attention_heads": "@.heads",
    "num_hidden_layers": "@.layers",
    "head_dim": "@.head_width",
    "n_token": "vocab_size",
}


class WeightRule(NamedTuple):
    """Their name and layout for one of our modules or weights."""

    name: str
    transposed: bool = True
    """A kernel has its outputs first, as in torch's `Linear`."""
    flat: bool = True
    """The heads and their width are one axis."""
    fused: int = -3
    """The axis along which a `qkv` is stacked: -3 is all the queries first, and -2 is head by head."""
    ones: int = 0
    """Leading axes of length 1."""
    aliases: tuple[str, ...] = ()
    """Other names under which their files may hold the same tensor."""
    repeated: bool = False
    """An export must have it under those names too."""


Rules = dict[str, WeightRule]


def prefixed(ours: str, theirs: str, rules: Mapping[str, str | WeightRule]) -> Rules:
    """Puts a prefix before our names and before theirs. A plain name stands for a rule with the defaults."""
    renamed = {}
    for key, rule in rules.items():
        rule = WeightRule(rule) if isinstance(rule, str) else rule
        renamed[ours + key] = rule._replace(name=theirs + rule.name)
    return renamed


def attention_rules(ours: str, theirs: str, *names: str) -> Rules:
    """`names` are theirs for the query, key, value and output projections."""
    return prefixed(f"{ours}/", theirs, dict(zip((*QKV, "out"), names, strict=True)))


class WeightMapping(NamedTuple):
    """A rule applied to one of our weights, or to three that they fuse. They have a tensor for each layer."""

    ours: tuple[str, ...]
    our_shape: WeightShape
    rule: WeightRule

    def names(self, prefix: str = "") -> Iterator[list[str]]:
        """For each layer, their name and then its aliases."""
        for layer in range(self.our_shape.layers or 1):
            spellings = (self.rule.name, *self.rule.aliases)
            yield [name.replace("*", str(layer)).replace("~", prefix) for name in spellings]

    @property
    def _is_fused(self) -> bool:
        return len(self.ours) > 1

    @property
    def _fused_shape(self) -> tuple[int, ...]:
        shape = self.our_shape.part_shape
        if not self._is_fused:
            return shape
        axis = len(shape) + 1 + self.rule.fused
        return (*shape[:axis], len(self.ours), *shape[axis:])

    @property
    def _permutation(self) -> list[int]:
        """Our axes, in their order."""
        axes = list(range(len(self._fused_shape)))
        inputs = self.our_shape.input_axes
        return axes[inputs:] + axes[:inputs] if self.rule.transposed else axes

    @property
    def their_shape(self) -> tuple[int, ...]:
        shape = [self._fused_shape[axis] for axis in self._permutation]
        if self.rule.flat:
            inputs = self.our_shape.input_axes
            split = len(shape) - inputs if self.rule.transposed else inputs
            shape = [math.prod(axes) for axes in (shape[:split], shape[split:]) if axes]
        return (1,) * self.rule.ones + tuple(shape)

    def to_theirs(self, weights: Mapping[str, LazyWeight]) -> LazyWeight:
        def convert(*arrays: np.ndarray) -> np.ndarray:
            fused = np.stack(arrays, self.rule.fused) if self._is_fused else arrays[0]
            return fused.transpose(self._permutation).reshape(self.their_shape)

        first, *others = (weights[name] for name in self.ours)
        return first.map(convert, *others, part_shape=self.their_shape)

    def to_ours(self, tensors: Sequence[LazyWeight]) -> dict[str, LazyWeight]:
        """Takes their tensor for each layer."""
        theirs = tensors[0] if self.our_shape.layers is None else LazyWeight.stack(list(tensors))

        def convert(index: int, tensor: np.ndarray) -> np.ndarray:
            permuted = tensor.reshape([self._fused_shape[axis] for axis in self._permutation])
            fused = permuted.transpose(np.argsort(self._permutation))
            return fused.take(index, self.rule.fused) if self._is_fused else fused

        return {
            name: theirs.map(functools.partial(convert, index), part_shape=self.our_shape.part_shape)
            for index, name in enumerate(self.ours)
        }


def map_weights(rules: Rules, shapes: Mapping[str, WeightShape]) -> tuple[list[WeightMapping], list[str]]:
    """The mappings of the weights that have a rule, and the names of the unmapped ones."""
    mappings: dict[tuple[str, ...], WeightMapping] = {}
    unmapped = []
    for name, shape in shapes.items():
        key = name.removeprefix("backbone/")
        module, _, kind = key.rpartition("/")
        parent, _, projection = module.rpartition("/")
        ours: tuple[str, ...] = (name,)
        if projection in QKV and f"{parent}/qkv" in rules:
            module = f"{parent}/qkv"
            ours = tuple(name.replace(f"/{projection}/", f"/{each}/") for each in QKV)
        rule = rules.get(key) or rules.get(module)
        if not rule:
            unmapped.append(name)
            continue
        if key not in rules:  # the rule names a module of theirs
            suffix = ".bias" if kind == "bias" else ".weight"
            rule = rule._replace(name=rule.name + suffix, aliases=tuple(a + suffix for a in rule.aliases))
        rule = rule._replace(transposed=rule.transposed and kind == "kernel")
        mappings[ours] = WeightMapping(ours, shape, rule)
    return list(mappings.values()), unmapped


class UnsupportedConfig(Exception):
    """A config asks for a computation that we do not have."""

    def __init__(self, key: str, value: Any, known: str) -> None:
        super().__init__(f"{key} is {value!r:.200}, which we do not implement; we have {known}")


class HeadLayout(NamedTuple):
    """An architecture's head for one task."""

    out: str
    """Their name for its output layer."""
    hidden: str | None = None
    activation: Any = None
    place: Any = None
    """The token that it pools: "first", "last", or None for every token."""
    bias: bool = True
    prefix: str | None = None
    """The base model's prefix, where this class has its own."""
    suffix: str = ""
    """The end of the class's name, after the task's."""
    fixed: Mapping[str, Any] = {}
    """Their keys that may have only this value."""

    def config(self, task: Any, labels: tuple[str, ...]) -> HeadConfig:
        return HeadConfig(
            task=task, labels=labels, place=self.place, activation=self.activation, bias=self.bias
        )


TOKEN_HEADS = {"tag": HeadLayout("classifier"), "span": HeadLayout("qa_outputs")}


class Architecture:
    """One `model_type` of transformers. In our keys, `@` stands for each of the stacks."""

    model_type: ClassVar[str]
    class_prefix: ClassVar[str]
    """How the names of its classes begin, as in `Llama`."""
    lm_suffix: ClassVar[str | None]
    """How the name of the class with an LM head ends, as in `ForCausalLM`."""
    base_suffix: ClassVar[str] = "Model"
    """How the name of the class without any head ends."""
    stacks: ClassVar[tuple[str, ...]]
    prefix: ClassVar[str]
    """What comes before the base model's tensor names, as in `model.`."""

    settings: ClassVar[dict[str, tuple[str, Any]]]
    """Their key: our key, and their default."""
    implied: ClassVar[Settings] = {}
    """Our settings that their code has built in."""
    fixed: ClassVar[dict[str, Any]] = {}
    """Their keys that may have only this value."""
    free: ClassVar[tuple[str, ...]] = ()
    """Our settings that it can have either way, though its config has no key for them."""
    portable: ClassVar[Settings] = {}
    """Our settings that an export must have for every version to get it right. An import keeps its own."""
    special: ClassVar[tuple[str, ...]] = ()
    """Their keys that a subclass's own `read` and `write` deal with."""
    ignored: ClassVar[tuple[str, ...]] = ()
    """More keys that change nothing."""
    dropout: ClassVar[tuple[tuple[str, ...], ...]]
    """Their keys for our dropout, attention_dropout and activation_dropout."""
    activations: ClassVar[dict[str, str]] = ACTIVATIONS

    weights: ClassVar[Rules]
    heads: ClassVar[dict[str, HeadLayout]] = {}

    def read(self, theirs: Mapping[str, Any]) -> Settings:
        """From their `config.json` to our settings."""
        ours = dict(self.implied)
        for key, (our_key, default) in self.settings.items():
            value = theirs.get(key, default)
            ours[our_key] = self._our_activation(key, value) if our_key.endswith("activation") else value
        return {key.replace("@", stack): value for key, value in ours.items() for stack in self.stacks}

    def write(self, ours: Settings) -> dict[str, Any]:
        """From our settings to as much as their config can say. Reading it back shows what it cannot."""
        theirs = {}
        for key, (our_key, _) in self.settings.items():
            value = ours[our_key.replace("@", self.stacks[0])]
            theirs[key] = self._their_activation(value) if our_key.endswith("activation") else value
        return theirs

    def read_tensors(self, model: ModelConfig, names: set[str]) -> Settings:
        """Our settings that only the presence of a tensor tells."""
        return {}

    def _our_activation(self, key: str, name: Any) -> str:
        if not isinstance(name, str) or name not in self.activations:
            raise UnsupportedConfig(key, name, ", ".join(self.activations))
        return self.activations[name]

    def _their_activation(self, activation: str) -> str:
        return next((name for name, ours in self.activations.items() if ours == activation), "gelu")

    def unknown_keys(self, theirs: Mapping[str, Any], ours: Settings, task: str | None) -> list[str]:
        """The keys that we do not know. Raises for one that is known to matter, and that `read` left out."""
        fixed = _UNSUPPORTED | self.fixed | dict(self.heads[task].fixed if task else {})
        for key, our_key in _SYNONYMS.items():
            fixed[key] = ours.get(our_key.replace("@", self.stacks[0])) or theirs.get(key)
        left = [key for key in theirs if key not in (*self.settings, *self.special, *self.ignored)]
        for key in left:
            if key in fixed and (theirs[key] or None) != (fixed[key] or None):
                raise UnsupportedConfig(key, theirs[key], f"only {fixed[key]!r}")
        return [key for key in left if key not in fixed and not _IGNORED_KEYS.fullmatch(key)]

    def table(self, model: ModelConfig, task: str | None = None) -> Rules:
        """All rules for this model, with its tied embeddings and its head."""
        rules = self._rules(model)
        if model.tie_embeddings and "unembedding" in rules:
            embedding, output = rules["embedding"], rules["unembedding"]
            rules["embedding"] = embedding._replace(
                aliases=(*embedding.aliases, output.name, *output.aliases)
            )
        head = self.heads.get(task) if task else None
        if head:
            rules = {key: rule for key, rule in rules.items() if rule.name != head.hidden}
            rules["head/out"] = WeightRule(head.out)
            if head.hidden:
                rules["head/hidden"] = WeightRule(head.hidden)
        return rules

    def _rules(self, model: ModelConfig) -> Rules:
        """A subclass whose names depend on the model overrides this, in place of setting `weights`."""
        return dict(self.weights)

    def prefix_for(self, task: str | None) -> str:
        own = self.heads[task].prefix if task else None
        return self.prefix if own is None else own

    def class_for(self, task: str) -> str:
        return self.class_prefix + TASK_CLASSES[task] + self.heads[task].suffix
