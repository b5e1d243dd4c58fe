"""Floating-point operations, counted from shapes and masks: the matrix products, forward and backward.

Attention counts only the keys that a query can see. Recomputation and padding do not count.
"""

import functools
import math

import jax
import numpy as np

from llm.config.model import ModelConfig
from llm.model import params
from llm.model.transformer import named_shapes
from llm.types import Params, Tokens


def parameters(shapes: Params) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


@functools.lru_cache
def _multiplied(config: ModelConfig, part: str) -> dict[str, int]:
    """The weights that each token of a stack meets, by what it is there: a query, a key, or the source."""
    counts = dict.fromkeys(("query", "key", "source"), 0)
    named = named_shapes(config).get(part, {})
    for path, leaf in jax.tree.leaves_with_path(params.shapes(named, None)):
        *owners, name = (step.key for step in path)
        # Distances are projected once for all the rows.
        if name not in ("kernel", "depthwise") or owners[-1] == "distance":
            continue
        size = math.prod(leaf.shape[1:]) * config.stacks[part].layers if owners[0] == "layers" else leaf.size
        if owners[-1] in ("key", "value"):
            counts["source" if "cross" in owners[-2] else "key"] += size
        else:
            counts["query"] += size
    return counts


def real_tokens(tokens: Tokens) -> int:
    return tokens.ids.size if tokens.segments is None else int(np.count_nonzero(tokens.segments))


def _segments(tokens: Tokens) -> np.ndarray:
    return np.ones_like(tokens.ids) if tokens.segments is None else tokens.segments


def _same_segment(queries: Tokens, keys: Tokens) -> np.ndarray:
    """`_seen` without ranks, which needs no sort. The trainer counts it for every batch."""
    if queries.segments is None and keys.segments is None:
        return np.broadcast_to(keys.ids.shape[1], queries.ids.shape)
    ours, theirs = _segments(queries), _segments(keys)
    bins = int(max(ours.max(initial=0), theirs.max(initial=0))) + 1
    firsts = np.arange(len(ours))[:, None] * bins
    counts = np.bincount((firsts + theirs).ravel(), minlength=len(ours) * bins)
    counts[::bins] = 0  # padding
    return counts.take(firsts + ours)


def _seen(queries: Tokens, keys: Tokens) -> np.ndarray:
    """(B, T): how many keys have each query's segment, and no higher rank."""
    if queries is not keys or keys.ranks is None:
        return _same_segment(queries, keys)

    ours = (np.arange(len(keys.ids))[:, None] << 44) + (_segments(keys).astype(np.int64) << 22) + keys.ranks
    theirs = np.sort(ours, axis=None)
    seen = np.searchsorted(theirs, ours, "right") - np.searchsorted(theirs, ours >> 22 << 22)
    return seen * (_segments(queries) > 0)


def seen_keys(tokens: Tokens, causal: bool) -> np.ndarray:
    """(B, T): how many keys each query sees in self-attention, before any window."""
    if tokens.ranks is not None or not causal:
        return _seen(tokens, tokens)
    segments, places = tokens.segments, np.arange(tokens.ids.shape[1])
    if segments is None:
        return np.broadcast_to(places + 1, tokens.ids.shape)
    starts = np.maximum.accumulate(places * (np.diff(segments, axis=1, prepend=-1) != 0), axis=1)
    return (places - starts + 1) * (segments > 0)


def layer_flops(config: ModelConfig, name: str, queries: int, keys: int, seen: np.ndarray) -> int:
    """Of a stack without its cross-attention, given how many keys each query sees."""
    stack, multiplied = config.stacks[name], _multiplied(config, name)
    pairs = sum(int(np.clip(seen, 0, window).sum(dtype=np.int64)) for window in stack.windows)
    products = 3 if stack.positions == "relative" else 2
    width = sum(heads * head_width for heads, _, head_width in config.all_heads(name))
    attention = products * width * pairs * stack.layers // len(stack.windows)
    return 6 * (multiplied["query"] * queries + multiplied["key"] * keys + attention)


def output_flops(config: ModelConfig, predictions: int) -> int:
    assert config.vocab_size
    transform = config.width * config.table_width if config.output_transform else 0
    return 6 * (transform + config.vocab_size * config.output_width) * predictions


def hidden_flops(config: ModelConfig, tokens: Tokens, source: Tokens | None = None) -> int:
    """Of `Transformer.hidden`."""

    def of_stack(name: str, tokens: Tokens) -> int:
        count = real_tokens(tokens)
        return layer_flops(config, name, count, count, seen_keys(tokens, name == "decoder"))

    if source is None:
        return sum(of_stack(name, tokens) for name in config.stacks)
    heads, _, head_width = config.heads(config.last)
    attentions = config.last.layers * (2 if config.last.block == "evolved" else 1)
    cross = 2 * heads * head_width * attentions * int(_seen(tokens, source).sum())
    cross += _multiplied(config, "decoder")["source"] * real_tokens(source)
    return of_stack("encoder", source) + of_stack("decoder", tokens) + 6 * cross
