"""A converted folder: any model's weights under our names, as safetensors, with a config and a tokenizer."""

import re
from pathlib import Path
from typing import Any

import pydantic

from llm.convert import files
from llm.convert.stored import OUTPUT_LAYER, STACKED, Description, StoredModel, Weight, slots
from llm.errors import UserError, check_format

FORMAT = 2  # 1 has no special-token template
_CARRIED = "carried:"
_LAYER = re.compile(rf"({STACKED.pattern})(\d+)/(.*)")


class Converted(StoredModel):
    """One that was read from such a folder."""


def write(model: StoredModel, folder: Path, shard_bytes: int, progress: files.Progress) -> None:
    entries = [(_names(name, weight.layers), weight) for name, weight in model.weights.items()]
    entries += [([_CARRIED + name], weight) for name, weight in model.carried.items()]
    if model.has_imported_tokenizer:
        files.copy_companions(model.folder, folder)
    elif model.tokenizer:
        model.tokenizer.save(folder)
    files.write_tensors(folder, entries, shard_bytes, progress)
    files.write_json(folder / files.CONFIG, {"format": FORMAT} | model.description.model_dump(mode="json"))


def _names(name: str, layers: int | None) -> list[str]:
    """A tensor for each layer, so that no file has to be larger than a layer's matrix."""
    return [name] if layers is None else [STACKED.sub(rf"\g<0>{n}/", name) for n in range(layers)]


def read(name: str, folder: Path, config: dict[str, Any]) -> StoredModel:
    check_format(config.pop("format"), FORMAT, f"The model {name}")
    try:
        description = Description.model_validate(config)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        parts = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
        raise UserError(f"{folder / files.CONFIG} is damaged: {': '.join(filter(None, parts))}") from None

    weights, carried = {}, {}
    layers: dict[str, dict[int, Weight]] = {}
    for key, tensor in files.read_tensors(folder, name).items():
        if key.startswith(_CARRIED):
            carried[key.removeprefix(_CARRIED)] = tensor
        elif match := _LAYER.fullmatch(key):
            layers.setdefault(match[1] + match[5], {})[int(match[4])] = tensor
        else:
            weights[key] = tensor
    for key, found in layers.items():
        if max(found) >= len(found) or len({tensor.part for tensor in found.values()}) > 1:
            raise UserError(f"{name} is damaged: {key} lacks a layer, or has one of another shape.")
        weights[key] = Weight.stack([found[n] for n in range(len(found))])
    _check(name, description, weights)
    return Converted(name, folder, description, weights, carried)


def _check(name: str, description: Description, weights: dict[str, Weight]) -> None:
    expected = slots(description.model, description.head)
    for key in sorted(expected.keys() | weights.keys()):
        if key.startswith(("backbone/", "head/")) and (key in weights or not key.startswith(OUTPUT_LAYER)):
            slot, weight = expected.get(key), weights.get(key)
            if not (slot and weight and (slot.part, slot.layers) == (weight.part, weight.layers)):
                found = f"has the shape {weight.shape}" if weight else "is missing"
                raise UserError(f"The weights of {name} do not fit its {files.CONFIG}: {key} {found}.")
