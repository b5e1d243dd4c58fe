"""What `run.json` holds: every start of a run, and the code that it ran."""

import contextlib
import copy
import importlib.metadata
import json
import platform
import subprocess
from pathlib import Path
from typing import Any

import pydantic

from llm.experiment.recipe import Recipe
from llm.model.config import Execution
from llm.tokenizer.template import TokenTemplate

# In format 1, no start changed the batch or the mixture, or skipped rows. For format 2, see `migrate`.
FORMAT = 3
_PACKAGES = (
    "llm-pretrain",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "sentencepiece",
    "tokenizers",
)


class Chosen(pydantic.BaseModel):
    """How a start ran, with nothing left `auto`."""

    mesh: dict[str, int]
    microbatch_size: int
    execution: Execution


class Start(pydantic.BaseModel):
    """One `llm train` on the folder, or one rewind."""

    step: int
    """The checkpoint that it began from, or 0."""
    skipped_through: int | None = None
    """Of a rewind: the step at which the run had diverged. The rows up to there are not drawn again."""
    diverged: int | None = None
    """The step at which this start diverged."""
    time: float
    recipe: Recipe
    """As written, but for the ramp's granularity and the dropout generator, which are always set."""
    chosen: Chosen | None = None
    """Not before format 3."""
    pretrained: str | None = None
    """The commit or the step that `init_from` meant, if this start loaded it. Not before format 3."""
    corpora: dict[str, str]
    """Each corpus's digest."""
    sizes: dict[str, int] = {}
    """Each corpus's training tokens. Not in format 1."""
    devices: str
    hosts: int = 1
    versions: dict[str, str]
    commit: str | None

    @property
    def microbatch(self) -> int:
        return self.chosen.microbatch_size if self.chosen else self.recipe.train.microbatch


class Inherited(pydantic.BaseModel):
    """What a pretraining run keeps of the model that it began from, besides the weights."""

    template: TokenTemplate
    vocab_size: int
    """With the rows that pad the model's token tables, since the softmax runs over those too."""
    config: dict[str, Any] | None
    """The model's `config.json`, unless the run has another architecture."""
    tokenizer_files: bool
    """The run's folder has a copy of the model's tokenizer files, which serve for inference and export."""


class Record(pydantic.BaseModel):
    format: int = FORMAT
    tokenizer: str
    fingerprint: str
    inherited: Inherited | None = None
    """Not before format 3."""
    saved: int | None = None
    """The newest checkpoint that the run is known to have, or 0. Not before format 3."""
    healthy: int | None = None
    """The newest checkpoint from which the loss was as low as usual."""
    starts: list[Start] = pydantic.Field(min_length=1)


def migrate(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a `run.json` of any format, in the current one."""
    if stored["format"] >= 3:
        return stored
    starts = [{**start, "recipe": migrate_recipe(start["recipe"])} for start in stored["starts"]]
    return {**stored, "format": FORMAT, "starts": starts}


def migrate_recipe(stored: dict[str, Any]) -> dict[str, Any]:
    """Before format 3, a ramp grew by whole microbatches, and Threefry drew dropout's masks."""
    recipe = copy.deepcopy(stored)
    train = recipe["train"]
    if train.get("ramp"):
        train["ramp"]["granularity"] = min(train["microbatch_size"], train["batch_size"])
    drops = any(train.get(key) for key in ("dropout", "attention_dropout", "activation_dropout"))
    train["dropout_generator"] = "threefry" if drops else "hash"
    return recipe


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def commit() -> str | None:
    """This package's commit, from its checkout or from the URL that it was installed from."""
    root = Path(__file__).parents[2]
    with contextlib.suppress(OSError, subprocess.CalledProcessError, importlib.metadata.PackageNotFoundError):
        if (root / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.check_output(command, cwd=root, text=True, stderr=subprocess.DEVNULL).strip()
        origin = importlib.metadata.distribution("llm-pretrain").read_text("direct_url.json")
        return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
    return None
