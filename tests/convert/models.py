"""Stored models with random weights, made without training."""

import json

import jax
import numpy as np
import safetensors.numpy

from llm import load_recipe
from llm.config.recipe import model_config
from llm.convert.job import ConvertOptions, convert
from llm.convert.stored import (
    STACKED,
    LazyWeight,
    ModelDescription,
    StoredModel,
    flatten_params,
    unflatten_params,
)
from llm.model.transformer import Transformer
from llm.training.build import build_objective
from llm.training.inputs import make_collator
from llm.types import Tokens


def weight(name, array):
    if STACKED.match(name):
        return LazyWeight(array.shape[1:], array.dtype, lambda: iter(array), len(array))
    return LazyWeight(array.shape, array.dtype, lambda: iter([array]))


def stored(folder, name, *overrides):
    """As a run of that recipe would hold it, with bytes for tokens."""
    recipe = load_recipe(name, ["model.vocab_size=366", "model.width=32", "data.seq_len=32", *overrides])
    generator = np.random.default_rng(0)
    weights = {
        key: weight(key, (generator.normal(size=like.shape) * 0.2 + key.endswith("scale")).astype(np.float32))
        for key, like in flatten_params(
            build_objective(recipe, make_collator(recipe, {})).shapes(None)
        ).items()
    }
    description = ModelDescription(model=model_config(recipe), objective=recipe.objective, tokenizer="bytes")
    return StoredModel(name, folder, description, weights)


def exported(folder, name, *overrides):
    convert(stored(folder, name, *overrides), folder, ConvertOptions("hf"))
    return folder


def arrays(model):
    return {name: each.whole() for name, each in model.weights.items()}


def logits(model):
    ids = np.random.default_rng(0).integers(256, size=(2, 20))
    tokens = Tokens(ids, np.broadcast_to(np.arange(20), ids.shape))
    source = tokens if len(model.config.stacks) == 2 else None
    return jax.jit(Transformer(model.config).apply)(
        {"params": unflatten_params(arrays(model))["backbone"]}, tokens, source
    )


def tensors(folder):
    """As the safetensors library reads them."""
    return {
        k: x for path in folder.glob("*.safetensors") for k, x in safetensors.numpy.load_file(path).items()
    }


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    """None removes one."""
    edited = {name: x for name, x in (tensors(folder) | changes).items() if x is not None}
    safetensors.numpy.save_file(edited, folder / "model.safetensors")
