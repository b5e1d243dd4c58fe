"""Writes a model as a Hugging Face folder, in the architecture that computes exactly what it does."""

import collections
import logging
from pathlib import Path
from typing import Any, NamedTuple

from llm.config.model import ModelConfig
from llm.config.objective import ObjectiveConfig
from llm.convert import files, rewrites
from llm.convert.architectures import ARCHITECTURES
from llm.convert.architectures.base import Architecture, Flat, WeightMapping, links
from llm.convert.architectures.encoders import RoBERTa
from llm.convert.importing import choose
from llm.convert.rewrites import computation, differences, spelled, unchecked
from llm.convert.stored import Description, StoredModel, weight_shapes
from llm.convert.tokenizers import token_ids, write_tokenizer
from llm.errors import UserError

log = logging.getLogger(__name__)


GENERATOR = "generator"
_OF_A_HEAD = (
    "architectures",
    "id2label",
    "label2id",
    "num_labels",
    "_num_labels",
    "problem_type",
    "finetuning_task",
)
_OURS = ("backbone/", "sentence/", "detector/", "head/")


class Export(NamedTuple):
    architecture: Architecture
    model: StoredModel
    changes: dict[str, tuple[rewrites.Rewrite, Any]]
    """Settings that the weights must be rewritten for."""
    obstacles: list[str]

    @property
    def task(self) -> str | None:
        return head.task if (head := self.model.description.head) else None

    @property
    def class_name(self) -> str:
        if self.task:
            return self.architecture.class_for(self.task)
        if "sentence/out/kernel" in self.model.weights and not self.model.has_output_layer:
            return f"{self.architecture.classes}ForNextSentencePrediction"
        if any(name.startswith(("sentence/out/", "detector/")) for name in self.model.weights):
            return f"{self.architecture.classes}ForPreTraining"
        if self.model.has_output_layer and self.architecture.language_model:
            return self.architecture.classes + self.architecture.language_model
        return self.architecture.classes + self.architecture.base

    def rewritten(self) -> "Export":
        if self.changes:
            settings = ", ".join(f"model.{key}={spelled(value)}" for key, (_, value) in self.changes.items())
            log.info(
                "%s has %s, so some weights are rewritten to compute the same.", self.class_name, settings
            )
        return self._replace(model=rewrites.apply_rewrites(self.model, self.changes), changes={})

    def links(self) -> tuple[list[WeightMapping], list[str]]:
        model = self.model
        held = {
            name: slot
            for name, slot in weight_shapes(model.config, model.description.head).items()
            if name in model.weights
        }
        return links(self.architecture.table(model.config, self.task), held)


def nearest(model: StoredModel, preferred: Architecture | None = None) -> Export:
    origin = model.description.origin
    candidates = [choose(origin.config, model.name)[0]] if origin else ARCHITECTURES
    attempts = [_attempt(each, model) for each in candidates if each.stacks == tuple(model.config.stacks)]
    return min(attempts, key=lambda x: (len(x.obstacles), len(x.changes), x.architecture is not preferred))


def plan(model: StoredModel, preferred: Architecture | None = None) -> Export:
    """Raises, with the settings that are in the way, if no architecture computes this model."""
    if not model.config.attends:
        raise UserError(
            "We export only Transformers to transformers. --to safetensors exports any model, with its "
            "config, and --to word2vec its embeddings."
        )
    best = nearest(model, preferred)
    if best.obstacles:
        raise UserError(
            "None of the architectures that we export to computes this model. The nearest, "
            f"{best.architecture.model_type}, cannot have {' or '.join(best.obstacles)}. "
            "--to safetensors exports any model, with its config."
        )
    if isinstance(best.architecture, RoBERTa) and (ids := token_ids(model)):
        if (padding := ids["pad_token_id"]) is None:
            raise UserError(
                "transformers' RoBERTa counts positions from the padding token's id, and this model's "
                "tokenizer has none. --to safetensors exports any model, with its config."
            )
        if model.config.last.position_offset != padding + 1:
            best.changes["encoder.position_offset"] = (rewrites.move_positions, padding + 1)
    return best


def _attempt(architecture: Architecture, model: StoredModel) -> Export:
    """Writes the config and reads it back, so that no setting of ours can be passed over in silence."""
    config, (head, objective) = model.config, (model.description.head, model.description.objective)
    if head and head.task == "choice" and "choice" not in architecture.heads:  # it scores one pair at a time
        head = head.replace(task="classify")
        model = model.changed(model.weights, head=head)
    ours = computation(config) | {"max_positions": config.max_positions or 1}
    ours |= {} if model.description.origin else architecture.portable
    target = unchecked(
        architecture.read(architecture.write(ours)) | {key: ours[key] for key in architecture.free}
    )
    export = Export(architecture, model, {}, [])
    predicts = model.has_output_layer and not head
    if predicts and objective and not architecture.language_model:
        export.obstacles.append("an output layer")
    predicts &= architecture.language_model is not None
    for key, (value, wanted) in differences(config, target, predicts).items():
        if rewrite := rewrites.find_rewrites(key, value, wanted, target):
            export.changes[key] = (rewrite, wanted)
        else:
            export.obstacles.append(f"model.{key}={spelled(value)}")
    for key, value in (("kind", "prefix"), ("framing", "language")):
        if getattr(objective, key, None) == value:
            export.obstacles.append(f"objective.{key}={value}")
    if head and not (
        head.task in architecture.heads
        and architecture.heads[head.task].config(head.task, head.labels) == head
    ):
        export.obstacles.append(f"this head for the task '{head.task}'")
    elif modules := {name.partition("/")[0] for name in export.links()[1]} - {"backbone"}:
        export.obstacles.append(f"the {' or the '.join(sorted(modules))} head")
    return export


def generator(model: StoredModel) -> StoredModel | None:
    """ELECTRA's, as a masked language model of its own."""
    description = model.description
    if description.task or not (description.objective and description.objective.kind == "replaced_token"):
        return None
    config: ModelConfig = description.objective.generator(model.config)
    weights = {
        name: model.weights.get(name.replace("backbone", GENERATOR, 1)) or model.weights[name]
        for name in weight_shapes(config)
        if name.startswith("backbone/")
    }
    return model.changed(weights, model=config, objective=ObjectiveConfig(kind="masked"))


def write(export: Export, folder: Path, shard_bytes: int, progress: files.Progress) -> None:
    """Of an export that needs no more rewriting."""
    model, origin = export.model, export.model.description.origin
    found, homeless = export.links()
    assert not (homeless or export.changes or export.obstacles)
    if own := sorted(
        {name.partition("/")[0] for name in model.weights if not name.startswith((*_OURS, GENERATOR))}
    ):
        log.warning(
            "Left out, as transformers has no place for them: the objective's own %s.", ", ".join(own)
        )

    entries: list[files.Entry] = [([name], weight) for name, weight in model.carried.items()]
    for link in found:
        names, *aliases = zip(*link.names(export.architecture.prefix_for(export.task)), strict=True)
        weight = link.to_theirs(model.weights)
        written = tuple(origin.spellings.get(name, name) for name in names) if origin else names
        entries.append((written, weight))
        # An import goes back as it came, unless it is untied: then transformers 5 needs each copy.
        if link.place.repeated and (
            not origin or (model.has_output_layer and not model.config.tie_embeddings)
        ):
            copies = (each for each in (names, *aliases) if each != written and each[0] not in model.carried)
            entries += [(each, weight) for each in copies]
    write_tokenizer(model, folder)
    files.write_tensors(folder, entries, shard_bytes, progress)
    files.write_json(folder / files.CONFIG, _config(export))


def _keeps_class(export: Export) -> bool:
    """Whether a model that came from transformers still has the weights of the class that it came as."""
    known, architecture = export.model.description, export.architecture
    if known.task or not (known.origin and known.objective):
        return not known.task
    classes = [export.class_name]
    if export.model.has_output_layer and architecture.language_model:
        classes.append(architecture.classes + architecture.language_model)
    return any(known.origin.config.get("architectures") == [name] for name in classes)


def _config(export: Export) -> dict[str, Any]:
    architecture, model = export.architecture, export.model
    description: Description = model.description
    config: dict[str, Any] = {"architectures": [export.class_name], "model_type": architecture.model_type}
    if description.origin:
        outdated: tuple[str, ...] = ("rope_parameters", "scale_decoder_outputs", "transformers_version")
        outdated += () if _keeps_class(export) else _OF_A_HEAD
        config |= {key: value for key, value in description.origin.config.items() if key not in outdated}
    else:
        config |= {"is_encoder_decoder": len(architecture.stacks) == 2}
        for keys, rate in zip(architecture.dropout, description.dropout or (), strict=False):
            config |= dict.fromkeys(keys, rate)
    config |= token_ids(model)
    if (head := description.head) and (description.task or not description.origin):
        config |= architecture.heads[head.task].fixed
        if head.task in ("classify", "tag"):
            labels = dict(enumerate(head.labels))
            config |= {"id2label": labels, "label2id": {label: n for n, label in labels.items()}}
        if head.task == "classify" and len(head.labels) == 1:
            config["problem_type"] = "regression"
    sizes: collections.Counter[str] = collections.Counter()
    for weight in model.weights.values():
        sizes[weight.dtype.name] += weight.bytes
    # Older versions know only the second name.
    config |= dict.fromkeys(("dtype", "torch_dtype"), sizes.most_common(1)[0][0])
    written = architecture.write(computation(model.config))
    exported = config | written
    for key in sorted(written.keys() & config.keys()) if description.origin else ():
        # The original's spelling stays if it means the same, as an n_inner of null may.
        as_it_came = exported | {key: config[key]}
        if as_it_came != exported and _meaning(architecture, as_it_came) == _meaning(architecture, exported):
            exported = as_it_came
    return exported


def _meaning(architecture: Architecture, config: dict[str, Any]) -> Flat:
    return computation(unchecked(architecture.read(config)))
