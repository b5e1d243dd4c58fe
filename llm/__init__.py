"""Pretraining language models with JAX.

The names below are the whole public interface. Everything in a submodule is private, and may change.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from llm.errors import Diverged, Fault, Preempted, UserError

if TYPE_CHECKING:
    from llm.api import load_recipe, train
    from llm.config.recipe import Recipe
    from llm.data.rows import Rows
    from llm.inference.language_model import LanguageModel
    from llm.inference.loading import load_model
    from llm.inference.sampling import Completion, Score, Token
    from llm.objectives.base import Objective
    from llm.types import Batch, Losses, Mean, Tokens


__version__ = "0.1.0"
__all__ = [
    "Batch",
    "Completion",
    "Diverged",
    "Fault",
    "LanguageModel",
    "Losses",
    "Mean",
    "Objective",
    "Preempted",
    "Recipe",
    "Rows",
    "Score",
    "Token",
    "Tokens",
    "UserError",
    "load_model",
    "load_recipe",
    "train",
]

# On CPU devices a collective blocks a thread of XLA's pool, and a device may wait in several at once. By
# default the pool can have as few threads as there are devices: then the last one never gets to join.
if (_devices := os.environ.get("JAX_NUM_CPU_DEVICES", "")).isdecimal() and int(_devices) > 1:
    os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count() or 1, 5 * int(_devices))))

# Imported on first use, so that `llm --help` and the data commands do not wait for JAX.
_HOMES = {
    "Recipe": "config.recipe",
    "load_recipe": "api",
    "train": "api",
    "load_model": "inference.loading",
    "Completion": "inference.sampling",
    "Token": "inference.sampling",
    "LanguageModel": "inference.language_model",
    "Score": "inference.sampling",
    "Objective": "objectives.base",
    "Rows": "data.rows",
    **dict.fromkeys(("Batch", "Losses", "Mean", "Tokens"), "types"),
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'llm' has no attribute '{name}'")
    return getattr(importlib.import_module(f"llm.{_HOMES[name]}"), name)
