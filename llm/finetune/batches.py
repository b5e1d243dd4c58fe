"""Taking rows and columns of a task's batch, on the host."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from llm.inference.batching import _SHORTEST, _TOKENS, _filled, _power_of_two
from llm.types import Batch, Tokens


def take(batch: Batch, rows: Any) -> Batch:
    return jax.tree.map(lambda x: x[rows], batch)


def lengths(tokens: Tokens) -> np.ndarray:
    """Of each row without its padding; with choices, of the longest."""
    real = np.asarray(tokens.segments) > 0
    return real.sum(-1).reshape(len(real), -1).max(1)


def cut(batch: Batch, length: int, source_length: int) -> Batch:
    """Without columns that hold only padding."""
    shape = batch.tokens.ids.shape
    rest = jax.tree.map(lambda x: x[..., :length] if x.shape == shape else x, batch._replace(source=None))
    return rest._replace(source=jax.tree.map(lambda x: x[..., :source_length], batch.source))


def buckets(batch: Batch, parts: int) -> Iterator[tuple[np.ndarray, Batch]]:
    """The numbers of some rows, and those rows, longest first. Each shape is compiled, so there are few.

    A batch is filled up with rows of zeros, to a multiple of `parts`.
    """
    read = batch.source or batch.tokens
    sizes, (count, *choices, width) = lengths(read), read.ids.shape
    order, done = np.argsort(-sizes, kind="stable"), 0
    shape = None
    while done < count:
        length = min(width, max(_SHORTEST, _power_of_two(int(sizes[order[done]]))))
        fitting = max(1, _TOKENS // (length * int(np.prod(choices))))
        rows = parts * min(fitting, _power_of_two(-(-count // parts)))
        if not shape or count - done > shape[0]:  # the last few are not worth another shape
            shape = rows, length
        rows, length = shape
        chosen = order[done : done + rows]
        # A written target is as long as it is, whatever its source.
        own = batch.tokens.ids.shape[-1] if batch.source and "task" not in batch.weights else length
        yield chosen, _filled(cut(take(batch, chosen), own, length), rows)
        done += rows
