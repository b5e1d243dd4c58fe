"""The bytes on one device at the fullest moment of a step.

Weights and optimizer state are exact. The rest counts the arrays that JAX keeps for the backward pass and
that XLA's GPU compiler leaves unfused; `tools/plan_table.py` compares the sum with that compiler's.

What each device sends in a step, along each axis of the mesh, if every collective runs on a ring.
"""

import math

import numpy as np
from jax.sharding import AbstractMesh

from llm.distributed import sharding
from llm.model.kernels import splash
from llm.model.kernels.reference import MOST_PAIRS, TURN, block_size
from llm.model.kernels.splash import FUSED_KEYS
from llm.training.layout.workload import MESH_AXES, Devices, Layout, Pass, Workload

_MASK_BYTES = 4  # for each pair of a query and a key
_RELATIVE_BYTES = 12


def memory_bytes(work: Workload, layout: Layout) -> dict[str, int]:
    """By kind."""
    shares, train = work.shares(layout), work.recipe.train
    unrolled, keeping = work.execution.layers == "unroll", layout.remat == "none"
    # With ZeRO-1 a step computes from a copy of the weights in the activations' type. Its gradients follow.
    each_gradient = _summed_size(work, layout) if layout.data > 1 else 4
    # A microbatch's, those of unrolled layers before they are stacked, and the sum over microbatches.
    gradients = each_gradient * (1 + (unrolled and not keeping)) + 4 * (train.batch_size > layout.microbatch)
    kinds = {
        "weights": 4 * shares.stored,
        "optimizer": 4 * shares.statistics,
        "gradients": shares.trained * gradients,
        "batch": work.bytes_per_row * train.batch_size / (layout.data * layout.fsdp),
        "activations": sum(each.stack.layers * _saved(work, layout, each) for each in work.passes),
    }

    # The fullest moment is in the loss, or in the backward pass of a layer. The output table and its gradient
    # are there in both; in the loss also the copies that go from one split of them to the other.
    table = (work.itemsize + 4) * (work.model.vocab_size or 0) * work.model.output_width / layout.tensor
    moments = [(table * (2.5 if layout.tensor > 1 else 1), _logits(work, layout))]
    moments += [(table + _gathered(work, layout, p), _workspace(work, layout, p)) for p in work.passes]
    copies, workspace = max(moments, key=sum)
    scattered = layout.fsdp * layout.sequence > 1
    if layout.data > 1:
        widened = each_gradient > work.itemsize and not unrolled  # for float32 gradients, before the scan
        copies += (work.itemsize + 4 * widened) * shares.trained
    if keeping and unrolled and scattered:  # the gathered weights too; a scan gathers them again
        copies += work.itemsize * shares.gathered
    elif keeping and layout.data == 1:
        copies += work.itemsize * shares.replica
    if scattered and not unrolled:  # most stacked matrices, transposed for collectives
        copies += 0.75 * each_gradient * shares.replica
    kinds |= {"weight_copies": copies, "workspace": workspace}
    return {kind: int(size) for kind, size in kinds.items()}


def _gathered(work: Workload, layout: Layout, each: Pass) -> float:
    """The weights of the layers in one turn of a scan, and their gradients before they are scattered."""
    numbers = work.shares(layout).layers[each.path] * len(each.stack.windows)
    return numbers * (work.itemsize + _summed_size(work, layout))


def _summed_size(work: Workload, layout: Layout) -> int:
    """Bytes of a number in a gradient that devices sum."""
    is_large = layout.data * layout.fsdp * layout.sequence > sharding.MOST_FOR_BFLOAT16_SUMS
    return 4 if is_large else work.itemsize


def _logits(work: Workload, layout: Layout) -> float:
    """One chunk of them, and of their gradients."""
    tokens = layout.rows * work.predictions / layout.sequence
    chunk = tokens / math.ceil(tokens / (work.execution.loss_chunk or tokens))
    return 2 * work.itemsize * chunk * (work.model.vocab_size or 0) / layout.tensor


def _saved(work: Workload, layout: Layout, each: Pass) -> float:
    """What one layer keeps from the forward pass."""
    if layout.remat == "none":
        size = _residuals(work, layout, each, work.execution.layers) + _scores(work, layout, each)
        # The scores of all the layers are transposed between the forward scan and the backward one.
        transposed = work.execution.layers == "scan" and _is_plain(work)
        return size + 4 * _pairs(layout, each, each.keys) * transposed * (_at_once(work, each) == 1)
    stream, mlp, queries, keys = _arrays(layout, each)
    numbers = stream / layout.tensor  # sequence parallelism splits the residual stream
    if layout.remat == "dots":  # each projection too, but for the outputs that no later sublayer reads
        read = each.sublayers - (each.stack.norm_placement == "pre") if each.stack.block != "parallel" else 0
        numbers += read * stream / layout.tensor + (1 + each.stack.gated) * mlp + queries + 2 * keys
        numbers += 0 if _is_plain(work) else queries  # and a fused attention's output
    return work.itemsize * numbers


def _workspace(work: Workload, layout: Layout, each: Pass) -> float:
    """What one layer's backward pass recomputes, and the gradients that it has in hand."""
    stream, mlp, queries, _ = _arrays(layout, each)
    size = work.itemsize * (4 * stream + 2 * mlp + 3 * queries) + _attending(work, layout, each)
    if layout.remat != "none":
        size += _residuals(work, layout, each, "unroll") + _scores(work, layout, each)
    return size


def _arrays(layout: Layout, each: Pass) -> tuple[float, float, float, float]:
    """Numbers in a layer's residual stream, its MLPs' hidden states, all its queries and all its keys."""
    heads, groups, head_width = each.model.heads(each.stack)
    rows = layout.rows * each.parts / layout.sequence
    tokens = rows * each.queries
    return (
        tokens * each.model.width,
        tokens * each.mlps * each.model.mlp_width(each.stack) / layout.tensor,
        tokens * len(each.attentions) * heads * head_width / layout.tensor,
        rows * sum(each.attentions) * math.ceil(groups / layout.tensor) * head_width,
    )


def _residuals(work: Workload, layout: Layout, each: Pass, layers: str) -> float:
    """All that a layer's backward pass reads, besides attention's scores."""
    stack, train = each.stack, work.recipe.train
    stream, mlp, queries, keys = _arrays(layout, each)
    norms = 1 if stack.block == "parallel" and not stack.separate_norms else each.sublayers
    # A norm keeps its input, which sequence parallelism splits, and its output. So does an activation.
    size = norms * stream * (1 / layout.tensor + 1) * work.itemsize
    hidden = 2 + 2 * stack.gated
    copies = 2 + (layers == "scan" or work.execution.attention == "blocked")
    size += work.itemsize * (hidden * mlp + copies * queries + 2 * keys)
    if work.execution.attention == "triton" and layout.remat == "none":  # the compiler keeps a copy more
        size += work.itemsize * queries
    if train.dropout_generator == "threefry":  # a hash's masks are drawn again
        size += each.sublayers * stream / layout.tensor * (train.dropout > 0) + mlp * (
            train.activation_dropout > 0
        )
    return size


def _pairs(layout: Layout, each: Pass, keys: int) -> float:
    """Of a query and a key, over a device's rows and heads."""
    return layout.rows * each.parts * _heads(layout, each) * each.queries * keys


def _heads(layout: Layout, each: Pass) -> int:
    return math.ceil(each.stack.heads / (layout.tensor * layout.sequence))


def _is_plain(work: Workload) -> bool:
    return work.execution.attention in ("blocked", "reference")


def _at_once(work: Workload, each: Pass) -> float:
    """The share of a layer's scores that exist together, where plain JAX makes them."""
    in_turns = work.execution.attention == "blocked" and each.queries * each.keys > MOST_PAIRS
    return TURN / each.queries if in_turns else 1


def _scores(work: Workload, layout: Layout, each: Pass) -> float:
    """What a layer keeps for each pair of a query and a key. Of the fused kernels, only cuDNN keeps any."""
    kernel, train, pairs = work.execution.attention, work.recipe.train, _pairs(layout, each, each.keys)
    if not _is_plain(work):
        return work.itemsize * pairs * (kernel.startswith("cudnn") and each.stack.positions == "relative")
    skipped = (
        pairs * (1 - block_size(each.queries) / each.queries) / 2
        if kernel == "blocked" and each.causal and not work.ranked
        else 0
    )
    per_pair = (4 + work.itemsize * (not skipped)) * (_at_once(work, each) == 1)
    per_pair += train.attention_dropout > 0 and train.dropout_generator == "threefry"
    return per_pair * (_pairs(layout, each, sum(each.attentions)) - skipped)


def _attending(work: Workload, layout: Layout, each: Pass) -> float:
    """What the attention kernel's backward pass needs for a moment: scores, masks, biases, and gradients."""
    kernel, stack = work.execution.attention, each.stack
    pairs = _pairs(layout, each, max(each.attentions))
    # Bucketed positions' bias, which all rows share, and its gradient, in float32 and as the kernel has them.
    size: float = (8 + 2 * work.itemsize) * _heads(layout, each) * each.queries * each.keys
    size *= stack.positions == "bucketed"
    relative = stack.positions == "relative" or stack.relative_types
    if _is_plain(work):
        return size + 4 * pairs * _at_once(work, each)
    if kernel == "splash":  # its fused backward pass makes a query gradient for each block of keys
        fused = each.keys <= FUSED_KEYS and None in stack.windows
        blocks = math.ceil(each.keys / splash.block_size(each.keys))
        return work.itemsize * _arrays(layout, each)[2] * blocks * fused
    if kernel == "triton":  # relative positions' bias and its gradient, for one turn's queries
        return size + _RELATIVE_BYTES * pairs * min(1, TURN / each.queries) * relative
    if relative or (stack.adds_to_scores and work.dense_mask):
        return size + 4 * pairs
    packed = kernel == "cudnn_packed" and not work.ranked and len(work.passes) == 1
    if work.dense_mask and not packed:  # as a bias for all heads, whose gradient JAX also asks for
        size += _MASK_BYTES * pairs / _heads(layout, each)
    return size


def sent_bytes(work: Workload, layout: Layout) -> dict[str, int]:
    model, weights = work.model, work.itemsize * work.shares(layout).gathered
    # The gradients of the lookup and of the output layer travel apart, even if they share a table.
    table = work.itemsize * (model.vocab_size or 0) * model.table_width / layout.tensor
    mesh = AbstractMesh(tuple(layout.mesh.values()), MESH_AXES)
    widening = sharding.sum_dtype(np.dtype(work.execution.dtype), mesh).itemsize / work.itemsize
    gradients = widening * (weights + table * model.tie_embeddings)
    # Weights are gathered for the forward pass, and again for the backward one unless they were kept.
    kept = layout.remat == "none" and work.execution.layers == "unroll"
    moved = gradients + weights + (0 if kept else weights - table * (2 - model.tie_embeddings))
    summed, traded = _activations(work, layout)
    microbatches = work.recipe.train.batch_size // layout.microbatch
    # ZeRO-1 gathers the weights that train once a step, and scatters their gradients.
    sums = 1 if work.separable else microbatches
    whole = {
        "data": (1 + sums * widening) * work.itemsize * work.shares(layout).trained,
        "fsdp": microbatches * moved / layout.sequence,
        "sequence": microbatches * (moved + traded),
        "tensor": microbatches * 2 * summed,
    }
    return {axis: int(whole[axis] * (n - 1) / n) for axis, n in layout.mesh.items()}


def _activations(work: Workload, layout: Layout) -> tuple[float, float]:
    """Bytes of a microbatch that are summed along the tensor axis, and traded along the sequence axis."""
    summed = traded = 0.0
    for each in work.passes:
        heads, _, head_width = each.model.heads(each.stack)
        size = work.itemsize * each.stack.layers * layout.rows * each.parts / layout.sequence
        # Each sublayer sums its output, and its input's gradient. Recomputing stops short of the last sum.
        sums: float = 2 * each.sublayers + (each.sublayers - 1) * (layout.remat == "full")
        # A sum is a reduce-scatter and an all-gather. A checkpoint is kept split, and so gathered again.
        sums += {"none": 0, "dots": each.sublayers, "full": 1}[layout.remat] / 2
        summed += sums * size * each.queries * each.model.width
        # Queries, keys, values and outputs change hands in each pass, and so do their gradients.
        lengths = sum(2 * (each.queries + keys) for keys in each.attentions)
        traded += (2 + (layout.remat != "none")) * size * lengths * heads * head_width / layout.tensor
    return summed, traded


def traffic_seconds(work: Workload, layout: Layout) -> dict[str, float]:
    """At the links' full rates."""
    return {axis: sent / _rate(work.target, layout, axis) for axis, sent in sent_bytes(work, layout).items()}


def _rate(target: Devices, layout: Layout, axis: str) -> float:
    """Bytes a second. Later axes have the closer devices."""
    size = layout.mesh[axis]
    stride = math.prod(layout.mesh[later] for later in MESH_AXES[MESH_AXES.index(axis) + 1 :])
    near = max(1, min(size, target.island // stride))
    # A ring that covers only some of a torus's dimensions has only their links.
    dimensions = len(target.shape)
    covered = next(n for n in range(1, dimensions + 1) if math.prod(sorted(target.shape)[-n:]) >= near)
    rate = target.chip.link_gb * covered / dimensions
    if target.island % (stride * size):  # it leaves the island, through the network cards of all who are near
        rate = min(rate, near * target.chip.network_gb)
    return rate * 1e9
