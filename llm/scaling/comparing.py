"""Which losses compare: the recipe keys that change what a validation loss measures."""

from collections.abc import Mapping, Sequence
from typing import Any

from llm import schema
from llm.experiment.recipe import Recipe

_MEASURE = ("objective", "data.seq_len", "data.target_len", "data.mask_documents", "eval.tokens")
_TRAINING_ONLY = ("objective.z_loss", "objective.label_smoothing", "objective.mask_copies")


def changes_loss(key: str) -> bool:
    """Whether the same weights may have another validation loss on a corpus when this dotted key changes."""
    return schema.is_within(key, _MEASURE) and key not in _TRAINING_ONLY


def conditions(recipe: Recipe) -> dict[str, Any]:
    """The recipe's values of those keys."""
    sections: Any = {"objective": True, "data": {"seq_len", "target_len", "mask_documents"}, "eval": True}
    settings = schema.flatten(recipe.model_dump(mode="json", include=sections))
    return {key: value for key, value in settings.items() if changes_loss(key)}


def differing(each: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys whose value is not the same in all."""
    keys = dict.fromkeys(key for found in each for key in found)
    return [key for key in keys if any(found.get(key) != each[0].get(key) for found in each)]
