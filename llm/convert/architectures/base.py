"""Where, and in what layout, another library keeps each of our weights. A rule works in both directions.

A table's key is one of our modules, or a single weight, without `backbone/`. A key that ends in `qkv` stands
for the query, key and value, which they keep as one. In their names, `*` is the layer's number, and `~` the
prefix of the base model.

What a Hugging Face architecture must say of itself: its config's keys, and its weights' places.

Rotary settings, which transformers 4 keeps in keys of their own, and version 5 in `rope_parameters`.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from llm.config.model import HeadConfig, ModelConfig, RotaryScaling
from llm.convert.stored import Weight, WeightShape

FUSED = ("query", "key", "value")

Flat = dict[str, Any]  # our settings under `model`, by dotted key

# Where several of their names mean one function, the first is the one that we write.
ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(
        ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu_tanh"
    ),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
    "relu2": "relu_squared",
}
TASKS = {
    "classify": "ForSequenceClassification",
    "choice": "ForMultipleChoice",
    "tag": "ForTokenClassification",
    "span": "ForQuestionAnswering",
}

# Mechanisms that we lack, in whichever architecture a config has them, and the values that turn them off.
_OFF: dict[str, Any] = {
    **dict.fromkeys(
        ("auto_map", "quantization_config", "pruned_heads", "per_layer_config", "sliding_window")
    ),
    **dict.fromkeys(
        ("attn_logit_softcapping", "final_logit_softcapping", "num_local_experts", "num_experts")
    ),
    **dict.fromkeys(("add_cross_attention", "tie_encoder_decoder", "rope_interleaved", "alibi"), False),
    "position_embedding_type": "absolute",
    "is_causal": True,
}
# Keys that leave a model's forward pass in evaluation as it is.
_INERT = re.compile(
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

KEYS = (
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "partial_rotary_factor",
    "original_max_position_embeddings",
)
_KINDS = {"linear": "linear", "llama3": "ramp", "yarn": "yarn"}
_TRAINED = "original_max_position_embeddings"
_TURNS: dict[str, dict[str, tuple[str, int | None]]] = {
    "ramp": {"slow_turns": ("low_freq_factor", None), "fast_turns": ("high_freq_factor", None)},
    "yarn": {"slow_turns": ("beta_slow", 1), "fast_turns": ("beta_fast", 32)},
}


class WeightRule(NamedTuple):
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


Table = dict[str, WeightRule]


def table(ours: str, theirs: str, rules: Mapping[str, str | WeightRule]) -> Table:
    """The rules, under a module of ours and one of theirs."""
    places = {key: WeightRule(rule) if isinstance(rule, str) else rule for key, rule in rules.items()}
    return {ours + key: place._replace(name=theirs + place.name) for key, place in places.items()}


def attention(ours: str, theirs: str, *names: str) -> Table:
    return table(f"{ours}/", theirs, dict(zip((*FUSED, "out"), names, strict=True)))


class WeightMapping(NamedTuple):
    """One of our weights, or three that are fused, and their tensor for each layer."""

    ours: tuple[str, ...]
    slot: WeightShape
    place: WeightRule

    def names(self, prefix: str = "") -> Iterator[list[str]]:
        """For each layer, the name and then its aliases."""
        for number in range(self.slot.layers or 1):
            spellings = (self.place.name, *self.place.aliases)
            yield [name.replace("*", str(number)).replace("~", prefix) for name in spellings]

    @property
    def _joined(self) -> tuple[int, ...]:
        part = self.slot.part
        at = len(part) + 1 + self.place.fused
        return (*part[:at], len(self.ours), *part[at:]) if self.ours[1:] else part

    @property
    def _order(self) -> list[int]:
        """Our axes, in their order."""
        axes, inputs = list(range(len(self._joined))), self.slot.inputs
        return axes[inputs:] + axes[:inputs] if self.place.transposed else axes

    @property
    def shape(self) -> tuple[int, ...]:
        """Of their tensor."""
        shape, inputs = [self._joined[axis] for axis in self._order], self.slot.inputs
        if self.place.flat:
            cut = len(shape) - inputs if self.place.transposed else inputs
            shape = [math.prod(axes) for axes in (shape[:cut], shape[cut:]) if axes]
        return (*[1] * self.place.ones, *shape)

    def to_theirs(self, weights: Mapping[str, Weight]) -> Weight:
        def join(*parts: np.ndarray) -> np.ndarray:
            joined = np.stack(parts, self.place.fused) if parts[1:] else parts[0]
            return joined.transpose(self._order).reshape(self.shape)

        first, *others = (weights[name] for name in self.ours)
        return first.map(join, *others, part=self.shape)

    def to_ours(self, tensors: Sequence[Weight]) -> dict[str, Weight]:
        """Given their tensor for each layer."""
        theirs = tensors[0] if self.slot.layers is None else Weight.stack(list(tensors))

        def take(number: int) -> Weight:
            def split(tensor: np.ndarray) -> np.ndarray:
                joined = tensor.reshape([self._joined[a] for a in self._order]).transpose(
                    np.argsort(self._order)
                )
                return joined.take(number, self.place.fused) if self.ours[1:] else joined

            return theirs.map(split, part=self.slot.part)

        return {name: take(number) for number, name in enumerate(self.ours)}


def links(rules: Table, slots: Mapping[str, WeightShape]) -> tuple[list[WeightMapping], list[str]]:
    """The links of those weights that have a rule, and the names of the others."""
    found: dict[tuple[str, ...], WeightMapping] = {}
    homeless = []
    for name, slot in slots.items():
        key = name.removeprefix("backbone/")
        module, _, kind = key.rpartition("/")
        owner, _, projection = module.rpartition("/")
        ours: tuple[str, ...] = (name,)
        if projection in FUSED and f"{owner}/qkv" in rules:
            module, ours = f"{owner}/qkv", tuple(name.replace(f"/{projection}/", f"/{n}/") for n in FUSED)
        if not (place := rules.get(key) or rules.get(module)):
            homeless.append(name)
            continue
        if key not in rules:
            suffix = ".bias" if kind == "bias" else ".weight"
            place = place._replace(name=place.name + suffix, aliases=tuple(a + suffix for a in place.aliases))
        found[ours] = WeightMapping(
            ours, slot, place._replace(transposed=place.transposed and kind == "kernel")
        )
    return list(found.values()), homeless


class Unsupported(Exception):
    """A config asks for a computation that we do not have."""

    def __init__(self, key: str, value: Any, known: str) -> None:
        super().__init__(f"{key} is {value!r:.200}, which we do not implement; we have {known}")


class Head(NamedTuple):
    """One architecture's head for one task."""

    out: str
    hidden: str | None = None
    activation: Any = None
    place: Any = None
    bias: bool = True
    prefix: str | None = None
    """Of the base model, where this class has its own."""
    suffix: str = ""
    """Of the class's name."""
    fixed: Mapping[str, Any] = {}

    def config(self, task: Any, labels: tuple[str, ...]) -> HeadConfig:
        return HeadConfig(
            task=task, labels=labels, place=self.place, activation=self.activation, bias=self.bias
        )


TOKEN_HEADS = {"tag": Head("classifier"), "span": Head("qa_outputs")}


class Architecture:
    """In our keys, `@` stands for each of the stacks."""

    model_type: ClassVar[str]
    classes: ClassVar[str]
    """How the names of its classes begin."""
    language_model: ClassVar[str | None]
    """How the name of the one that predicts tokens ends."""
    base: ClassVar[str] = "Model"
    """And of the one without any head."""
    stacks: ClassVar[tuple[str, ...]]
    prefix: ClassVar[str]

    settings: ClassVar[dict[str, tuple[str, Any]]]
    """Their key: our key, and their default."""
    implied: ClassVar[Flat] = {}
    """Our settings that their code has built in."""
    fixed: ClassVar[dict[str, Any]] = {}
    """Their keys that may have only this value."""
    free: ClassVar[tuple[str, ...]] = ()
    """Our settings that it can have either way, though its config has no key for them."""
    portable: ClassVar[Flat] = {}
    """Our settings that an export must have for every version to get it right. An import keeps its own."""
    special: ClassVar[tuple[str, ...]] = ()
    """Their keys that a subclass's own `read` and `write` deal with."""
    inert: ClassVar[tuple[str, ...]] = ()
    """More keys that change nothing."""
    dropout: ClassVar[tuple[tuple[str, ...], ...]]
    """Their keys for each of our three rates."""
    activations: ClassVar[dict[str, str]] = ACTIVATIONS

    weights: ClassVar[Table]
    heads: ClassVar[dict[str, Head]] = {}

    def read(self, theirs: Mapping[str, Any]) -> Flat:
        ours = dict(self.implied)
        for key, (our_key, default) in self.settings.items():
            value = theirs.get(key, default)
            ours[our_key] = self._activation(key, value) if our_key.endswith("activation") else value
        return {key.replace("@", stack): value for key, value in ours.items() for stack in self.stacks}

    def write(self, ours: Flat) -> dict[str, Any]:
        """As much as their config can say. Reading it back shows what it cannot."""
        theirs = {}
        for key, (our_key, _) in self.settings.items():
            value = ours[our_key.replace("@", self.stacks[0])]
            theirs[key] = self._spelling(value) if our_key.endswith("activation") else value
        return theirs

    def read_tensors(self, model: ModelConfig, names: set[str]) -> Flat:
        """Our settings that only the presence of a tensor tells."""
        return {}

    def _activation(self, key: str, name: Any) -> str:
        if not isinstance(name, str) or name not in self.activations:
            raise Unsupported(key, name, ", ".join(self.activations))
        return self.activations[name]

    def _spelling(self, activation: str) -> str:
        return next((name for name, ours in self.activations.items() if ours == activation), "gelu")

    def unknown_keys(self, theirs: Mapping[str, Any], ours: Flat, task: str | None) -> list[str]:
        """Raises for a key that is known to change the computation and that `read` has left out."""
        fixed = _OFF | self.fixed | dict(self.heads[task].fixed if task else {})
        for key, our_key in _SYNONYMS.items():
            fixed[key] = ours.get(our_key.replace("@", self.stacks[0])) or theirs.get(key)
        left = [key for key in theirs if key not in (*self.settings, *self.special, *self.inert)]
        for key in left:
            if key in fixed and (theirs[key] or None) != (fixed[key] or None):
                raise Unsupported(key, theirs[key], f"only {fixed[key]!r}")
        return [key for key in left if key not in fixed and not _INERT.fullmatch(key)]

    def table(self, model: ModelConfig, task: str | None = None) -> Table:
        rules = self._weights(model)
        if model.tie_embeddings and (output := rules.get("unembedding")):
            rules["embedding"] = _also(rules["embedding"], output.name, *output.aliases)
        if head := task and self.heads.get(task):
            rules = {key: place for key, place in rules.items() if place.name != head.hidden}
            rules |= table("head/", "", {"out": head.out} | ({"hidden": head.hidden} if head.hidden else {}))
        return rules

    def _weights(self, model: ModelConfig) -> Table:
        return dict(self.weights)

    def prefix_for(self, task: str | None) -> str:
        own = self.heads[task].prefix if task else None
        return self.prefix if own is None else own

    def class_for(self, task: str) -> str:
        return self.classes + TASKS[task] + self.heads[task].suffix


def _also(place: WeightRule, *names: str) -> WeightRule:
    return place._replace(aliases=(*place.aliases, *names))


def read_rope(theirs: Mapping[str, Any], base: tuple[str, float], fraction: tuple[str, float]) -> Flat:
    """`base` and `fraction` are the architecture's own older keys, with their defaults."""
    inner = dict(theirs.get("rope_parameters") or {})
    for key, value in (theirs.get("rope_scaling") or {}).items():
        if inner.setdefault(key, value) != value:
            raise Unsupported(f"rope_scaling.{key}", value, f"only what rope_parameters has, {inner[key]!r}")

    def agreed(key: str, older: str, default: Any) -> Any:
        """The two versions look in different places, so all of those must hold the same value."""
        value = inner.pop(key, theirs.get(older, default))
        for other in (key, older):
            if theirs.get(other, value) != value:
                raise Unsupported(other, theirs[other], f"only the {value!r} that transformers 5 would use")
        return value

    ours = {
        "decoder.rotary_base": agreed("rope_theta", *base),
        "decoder.rotary_fraction": agreed("partial_rotary_factor", *fraction),
    }
    trained = agreed(_TRAINED, _TRAINED, theirs.get("max_position_embeddings", 2048))
    return ours | {"decoder.rotary_scaling": _scaling(inner, trained)}


def _scaling(inner: dict[str, Any], trained: int) -> RotaryScaling | None:
    name = inner.pop("rope_type", inner.pop("type", "default"))
    if name != "default" and name not in _KINDS:
        raise Unsupported("the rotary scaling (rope_type)", name, ", ".join(_KINDS))
    ours = {}
    if kind := _KINDS.get(name):
        ours = {"kind": kind, "factor": inner.pop("factor", None)}
    if kind in _TURNS:
        ours["trained_positions"] = trained
        ours |= {
            key: inner.pop(their_key, None) or default for key, (their_key, default) in _TURNS[kind].items()
        }
    if kind == "yarn":
        ours["gain"] = inner.pop("attention_factor", None) or 1 + math.log(ours["factor"]) / 10
    for key, value in inner.items():
        if value is not None and (key, value) != ("truncate", True):
            raise Unsupported(f"the rotary setting {key}", value, f"no such setting for the type '{name}'")
    return RotaryScaling.model_validate(ours) if ours else None


def write_rope(ours: Flat) -> dict[str, Any]:
    """In the older keys, which both versions read. transformers 4 would ignore `rope_parameters`."""
    scaling, theirs = ours["decoder.rotary_scaling"], None
    if scaling:
        theirs = {
            "rope_type": next(n for n, kind in _KINDS.items() if kind == scaling.kind),
            "factor": scaling.factor,
        }
        if scaling.kind in _TURNS:
            theirs[_TRAINED] = scaling.trained_positions
            theirs |= {name: getattr(scaling, key) for key, (name, _) in _TURNS[scaling.kind].items()}
        if scaling.kind == "yarn":
            theirs["attention_factor"] = scaling.gain
    return {"rope_theta": ours["decoder.rotary_base"], "rope_scaling": theirs}
