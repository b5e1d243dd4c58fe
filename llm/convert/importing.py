"""Opens a Hugging Face folder as a model of ours, and accounts for every setting and every tensor."""

import logging
import re
from pathlib import Path
from typing import Any

import pydantic

from llm.config.model import HeadConfig, ModelConfig
from llm.convert import files
from llm.convert.architectures import ARCHITECTURES
from llm.convert.architectures.base import TASKS, Architecture, Unsupported, WeightMapping, links
from llm.convert.rewrites import computation, sections
from llm.convert.stored import OUTPUT_LAYER, Description, Origin, StoredModel, Weight, weight_shapes
from llm.errors import UserError

log = logging.getLogger(__name__)


# What older files hold and transformers does not read: masks and frequencies that it makes anew, and a
# position bias that T5's cross-attention never had a use for.
UNREAD = re.compile(
    r".*(\.(attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq|embeddings\.(position|token_type)_ids"
    r"|EncDecAttention\.relative_attention_bias\.weight|(en|de)coder\.version)"
)
_OLD_NORMS = {".gamma": ".weight", ".beta": ".bias"}
# Modules that a checkpoint has whole or not at all.
_OPTIONAL = (OUTPUT_LAYER, ("sentence/hidden/",), ("sentence/out/",), ("detector/",))


def choose(config: dict[str, Any], where: object) -> tuple[Architecture, str | None]:
    """A config's architecture, and the task of its head."""
    kind, listed = config.get("model_type"), config.get("architectures")
    name = str(listed[0]) if isinstance(listed, list) and listed else ""
    known = [each for each in ARCHITECTURES if each.model_type == kind]
    if not known:
        types = ", ".join(sorted({each.model_type for each in ARCHITECTURES}))
        raise UserError(f"{where}: the model_type {kind!r:.80} is not one that we convert: {types}.")
    task = next((task for task, ending in TASKS.items() if ending in name), None)
    if task is None:
        return known[-1 if name.endswith("EncoderModel") else 0], None
    for each in known:
        if task in each.heads and each.class_for(task) == name:
            return each, task
    heads = ", ".join(each.class_for(task) for each in known for task in each.heads)
    raise UserError(f"{where}: we do not have the head of {name}. For {kind} we have {heads}.")


def check_config(config: dict[str, Any], path: Path) -> tuple[ModelConfig, list[str]]:
    """The model as far as the config tells, and the keys that we do not know."""
    architecture, task = choose(config, path)
    try:
        ours = architecture.read(config)
        model = Description(model=sections(ours)).model  # type: ignore[arg-type]
        return model, architecture.unknown_keys(config, computation(model), task)
    except Unsupported as error:
        raise UserError(f"{path}: {error}.") from None
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"])).removeprefix("model").lstrip(".")
        names = {
            our.replace("@", s): k
            for k, (our, _) in architecture.settings.items()
            for s in architecture.stacks
        }
        found = "" if isinstance(problem["input"], dict) else f", got {problem['input']!r:.80}"
        message = problem["msg"].removeprefix("Value error, ")
        raise UserError(f"{path}: {names.get(key) or key or 'the model'}: {message}{found}.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} has a value of the wrong type: {error}.") from None


def read(name: str, folder: Path, config: dict[str, Any]) -> StoredModel:
    path = folder / files.CONFIG
    (architecture, task), (model, unknown) = choose(config, path), check_config(config, path)
    if unknown:
        log.warning(
            "%s has settings that neither we nor transformers' %s read: %s.",
            *(name, architecture.model_type, ", ".join(unknown)),
        )
    tensors = _Tensors(name, architecture, files.read_tensors(folder, name))
    model = model.replace(**architecture.read_tensors(model, set(tensors.names)))
    head = _head(architecture, task, config, tensors) if task else None

    found, _ = links(architecture.table(model, task), weight_shapes(model, head))
    named = str(config.get("architectures"))
    for group in _OPTIONAL:
        members = [link for link in found if link.ours[0].startswith(group)]
        promised = group == OUTPUT_LAYER and (architecture.language_model or "/") in named
        if not promised and not any(map(tensors.has, members)):
            found = [link for link in found if link not in members]

    weights: dict[str, Weight] = {}
    for link in found:
        weights |= link.to_ours(tensors.take(link, architecture.prefix_for(task)))
    origin = Origin(config=config, spellings=tensors.respelled)
    return StoredModel(
        name, folder, Description(model=model, head=head, origin=origin), weights, tensors.rest()
    )


class _Tensors:
    """A folder's tensors, which links take one by one."""

    def __init__(self, name: str, architecture: Architecture, tensors: dict[str, Weight]) -> None:
        self._name, self._left = name, dict(tensors)
        self._carried: dict[str, Weight] = {}
        self.respelled: dict[str, str] = {}
        self.names: dict[str, str] = {}
        """From a name without its prefix, in today's spelling, to the one in the files."""
        prefixes = {architecture.prefix_for(task) for task in (None, *architecture.heads)}
        for key in tensors:
            plain = next((key.removeprefix(p) for p in prefixes if p and key.startswith(p)), key)
            plain = re.sub(r"\.(gamma|beta)$", lambda match: _OLD_NORMS[match[0]], plain)
            if self.names.setdefault(plain, key) != key:
                raise UserError(f"{name} holds one tensor twice, as {self.names[plain]} and as {key}.")

    def has(self, link: WeightMapping) -> bool:
        return any(spelling in self.names for spelling in next(link.names()))

    def shape(self, plain: str) -> tuple[int, ...]:
        if plain not in self.names:
            raise UserError(f"{self._name} lacks the tensor {plain}, which its {files.CONFIG} calls for.")
        return self._left[self.names[plain]].shape

    def take(self, link: WeightMapping, prefix: str) -> list[Weight]:
        taken = []
        for spellings, (usual, *_) in zip(link.names(), link.names(prefix), strict=True):
            first, *others = [spelling for spelling in spellings if spelling in self.names] or spellings
            shape, key = self.shape(first), self.names[first]
            if shape != link.shape:
                raise UserError(
                    f"{self._name}: {key} is {shape}, but by its {files.CONFIG} it is {link.shape}."
                )
            taken.append(self._left.pop(key))
            if not files.is_float(taken[-1].dtype):
                raise UserError(
                    f"{self._name}: {key} holds {taken[-1].dtype}. Quantised weights cannot be converted."
                )
            if key != usual:
                self.respelled[usual] = key
            for other in others:
                self._take_copy(self.names[other], key, taken[-1])
        return taken

    def _take_copy(self, key: str, original: str, weight: Weight) -> None:
        copy = self._carried[key] = self._left.pop(key)
        if files.digest(copy) == files.digest(weight):
            return
        if not key.endswith(".bias"):
            raise UserError(
                f"{self._name}: {key} differs from {original}, but its {files.CONFIG} makes them one tensor, "
                "and versions of transformers disagree on which to use. If the output layer has weights of "
                'its own, set "tie_word_embeddings" to false there.'
            )
        log.warning(
            "%s: %s differs from %s, which transformers 5 and we compute with.", self._name, key, original
        )

    def rest(self) -> dict[str, Weight]:
        """Once all links have been taken."""
        if strangers := sorted(key for key in self._left if not UNREAD.fullmatch(key)):
            more = f" and {len(strangers) - 6} more" if strangers[6:] else ""
            raise UserError(
                f"{self._name} has tensors for which the model in its {files.CONFIG} has no place: "
                f'{", ".join(strangers[:6])}{more}. Check its "architectures" and its number of layers.'
            )
        return self._carried | self._left


def _head(architecture: Architecture, task: str, config: dict[str, Any], tensors: _Tensors) -> HeadConfig:
    head, named = architecture.heads[task], config.get("id2label")
    count = {"choice": 1, "span": 2}.get(task) or (*tensors.shape(f"{head.out}.weight"), 0)[0]
    if task in ("choice", "span") or not isinstance(named, dict):
        named = {str(n): f"LABEL_{n}" for n in range(count)}
    if named.keys() != set(map(str, range(count))):
        raise UserError(
            f"{head.out}.weight has {count} outputs, but id2label numbers its labels {list(named)!s:.80}."
        )
    return head.config(task, tuple(str(named[str(n)]) for n in range(count)))
