"""The settings that a recipe takes from the pretrained model in `init_from`, where the user gives none."""

import logging
from typing import TYPE_CHECKING, Any, NamedTuple

from llm import hub, schema, storage
from llm.errors import UserError, local_path
from llm.experiment.recipe import Recipe
from llm.experiment.run import find_run
from llm.finetuning.config import EPOCHS, SPAN_WINDOW
from llm.model.config import UNLIMITED
from llm.objectives.config import KINDS

if TYPE_CHECKING:
    from llm.convert.stored import StoredModel

log = logging.getLogger(__name__)

RATE = "optimizer.learning_rate"
# BERT's authors pretrain at 1e-4, and advise 2e-5 for further steps from their checkpoint.
_SHARE_OF_PEAK = 0.2
# Where the pretraining rate is unknown. Muon's steps have the size of Adam's. The other two are relative to
# each weight's size: T5's rate for fine-tuning, and a fifth of ALBERT's peak.
_RATES = {"adamw": 2e-5, "muon": 2e-5, "adafactor": 1e-3, "lamb": 3.5e-4}


class ModelNotFound(UserError):
    """`init_from` names a folder that this machine does not have."""


class Pretrained(NamedTuple):
    stored: "StoredModel"
    has_output_layer: bool
    recipe: Recipe | None
    """Of a run that pretrained it."""


def open_pretrained(location: str) -> Pretrained:
    """Reads no weight. A run need not have a checkpoint yet."""
    on_hub = location.startswith(hub.PREFIX)
    if not on_hub and "://" not in location and not storage.status(local_path(location)):
        raise ModelNotFound(
            f"init_from: there is no {location}. Give a run folder, a converted or Hugging Face folder, or "
            "hf:NAME for a model on the hub."
        )
    from llm.experiment.models import open_model, weightless

    run = None if on_hub else find_run(location)
    if not run:
        stored = open_model(location, quiet=True)
        return Pretrained(stored, stored.has_output_layer, None)
    stored = weightless(run)
    objective = stored.description.objective
    discriminates = bool(objective and objective.kind == "replaced_token")
    has_output_layer = not (stored.description.head or discriminates)
    return Pretrained(stored, has_output_layer, None if run.recipe.finetune else run.recipe)


def for_pretraining(written: schema.Written, location: str) -> dict[str, Any]:
    """For a recipe that has a model of its own: the architecture and the learning rate.

    A default in place of a pretrained model's setting would leave its weights exact and its loss random.
    """
    from_recipe = [name for name in ("encoder", "decoder") if written.get(f"model.{name}")]
    try:
        pretrained = open_pretrained(location)
    except ModelNotFound:  # training fails later; a plan is of use where only the hosts see the folder
        log.warning("init_from: there is no %s, so the architecture and the rate are the recipe's.", location)
        return {}
    from llm.convert.computation import OUTPUT_KEYS

    config = pretrained.stored.config
    stacks = from_recipe or list(config.stacks)
    if stacks and not config.stacks.keys() & stacks:  # word vectors: all but the embeddings starts at random
        return {}
    left_out = {"init", "init_std"}
    if stacks != list(config.stacks):  # only one stack is shared
        left_out |= {"encoder", "decoder"} - (config.stacks.keys() & stacks)
    if not pretrained.has_output_layer or stacks[-1:] != list(config.stacks)[-1:]:
        left_out |= set(OUTPUT_KEYS)
    log.info("The architecture is that of %s, but for the model keys that you set yourself.", location)
    model = with_positions_for(config.model_dump(exclude=left_out), written)
    return {"model": model} | _framing(written, pretrained) | _rate_for_trained_weights(written, pretrained)


def _framing(written: schema.Written, pretrained: Pretrained) -> dict[str, Any]:
    """An encoder-decoder keeps its BOS token, or its lack of one."""
    takes_framing = written.get("objective.kind") in KINDS["encoder-decoder"]
    if not takes_framing or written.get("objective.framing") == "language":
        return {}
    framing = framing_of(pretrained.stored)
    return {"objective": {"framing": framing}} if framing else {}


def framing_of(stored: "StoredModel") -> str | None:
    """The `objective.framing` of an encoder-decoder that has a tokenizer."""
    if stored.config.family != "encoder-decoder" or not stored.tokenizer:
        return None
    from llm.convert.templates import stored_template

    return "bos" if stored_template(stored).opening else "plain"


def with_positions_for(model: dict[str, Any], written: schema.Written) -> dict[str, Any]:
    """With a context that is long enough for the recipe's sequences."""
    if not model["max_positions"]:
        return model
    lengths = (model["max_positions"], written.get("data.seq_len"), written.get("data.target_len"))
    return model | {"max_positions": max(n for n in lengths if isinstance(n, int))}


def suited_rate(pretrained: Pretrained, optimizer: str, written: schema.Written) -> float:
    """The peak learning rate at which that kind of optimizer trains the model further."""
    recipe = pretrained.recipe
    # A rate means something else to another optimizer, or under another muP.
    if not recipe or recipe.optimizer.kind != optimizer or written.is_own("model.mup"):
        return _RATES.get(optimizer, _RATES["adamw"])
    if recipe.init_from:  # its rate is one for trained weights already
        return recipe.optimizer.learning_rate
    return float(f"{_SHARE_OF_PEAK * recipe.optimizer.learning_rate:.3g}")


def inherits_rate(written: schema.Written) -> bool:
    """Whether the learning rate comes from a recipe that starts from random weights."""
    return not (written.is_own(RATE) or written.comes_from(RATE, "finetuning"))


def _rate_for_trained_weights(written: schema.Written, pretrained: Pretrained) -> dict[str, Any]:
    if not inherits_rate(written) or written.get(RATE) is None:
        return {}
    inherited = float(written.get(RATE))
    rate = suited_rate(pretrained, str(written.get("optimizer.kind") or "adamw"), written)
    if rate >= inherited:
        return {}
    log.warning(
        "The learning rate is %g, to suit %s. The recipe's %g is meant for random weights; to use it all the "
        "same, set %s=%g.",
        *(rate, pretrained.stored.name, inherited, RATE, inherited),
    )
    return {"optimizer": {"learning_rate": rate}}


def for_finetuning(written: schema.Written, location: str) -> dict[str, Any]:
    """The whole architecture, and the longest sequences that it takes."""
    pretrained = open_pretrained(location)
    model = pretrained.stored.config.without_mup()  # so that its learning rates are the usual
    longest = written.get("model.max_positions") or model.max_positions or UNLIMITED
    if written.get("finetune.task") == "span" and isinstance(longest, int):
        longest = min(longest, SPAN_WINDOW)
    found = {"model": model.model_dump(), "data": {"seq_len": longest}} | finetuning_defaults(written)
    if written.get("finetune.from_scratch"):
        return found
    return found | _rate_for_trained_weights(written, pretrained._replace(recipe=None))


def finetuning_defaults(written: schema.Written) -> dict[str, Any]:
    if written.get("train.steps") and written.get("finetune.epochs"):
        raise UserError("Set train.steps or finetune.epochs, not both.")
    found: dict[str, Any] = {"objective": {"kind": "finetune"}}
    if not (written.get("train.steps") or written.get("train.tokens")):
        found |= {"finetune": {"epochs": EPOCHS}, "train": {"steps": 1}}  # until the examples are counted
    return found
