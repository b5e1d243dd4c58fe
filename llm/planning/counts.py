"""What a recipe will cost, without data and without allocating."""

from typing import NamedTuple

import jax
import numpy as np

from llm.config.recipe import Recipe, model_config
from llm.data.schedule import batch_schedule
from llm.model import flops
from llm.training.build import build_objective
from llm.training.inputs import make_collator, with_known_vocabulary
from llm.types import Batch

_ROWS = 64  # over which the cost of random noise is averaged
_MOST_TOKENS = 1 << 24  # in them all


class Counts(NamedTuple):
    parameters: int
    backbone_parameters: int
    embedding_parameters: int
    """In the tables of tokens, positions and types, and in an output table of its own."""
    row_flops: float
    """To train on one row."""
    dense_row_flops: float
    """With the attention scores that the mask hides, as scaling papers and compilers count."""


def count(recipe: Recipe) -> Counts:
    collator, rows = make_collator(recipe, {}), max(1, min(_ROWS, _MOST_TOKENS // recipe.data.longest))
    objective = build_objective(recipe, collator)
    shapes, batch = objective.shapes(None), objective.batch(collator.example(rows))
    tables = [leaf for path, leaf in jax.tree.leaves_with_path(shapes) if path[-1].key == "embedding"]
    return Counts(
        flops.parameters(shapes),
        flops.parameters(shapes["backbone"]),
        sum(table.size for table in tables),
        objective.flops(batch) / rows,
        objective.flops(_unmasked(batch)) / rows,
    )


def _unmasked(batch: Batch) -> Batch:
    tokens, source = (
        each and each._replace(segments=None, ranks=np.zeros_like(each.ids))
        for each in (batch.tokens, batch.source)
    )
    assert tokens
    return batch._replace(tokens=tokens, source=source)


def plan(recipe: Recipe) -> dict[str, int | float]:
    recipe = with_known_vocabulary(recipe)
    counts, steps = count(recipe), batch_schedule(recipe).steps
    tokens = batch_schedule(recipe).tokens(steps)
    return {
        "parameters": counts.parameters,
        "active_parameters": counts.parameters,  # every model is dense: a token passes through all of it
        "backbone_parameters": counts.backbone_parameters,
        "vocab_size": model_config(recipe).vocab_size or 0,
        "steps": steps,
        "tokens": tokens,
        "train_flops": float(6 * counts.parameters * tokens),
        "exact_train_flops": counts.row_flops * (tokens // recipe.data.seq_len),
        "dense_train_flops": counts.dense_row_flops * (tokens // recipe.data.seq_len),
    }
