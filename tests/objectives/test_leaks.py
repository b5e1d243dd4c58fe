"""Changes one token of a row at a time, and sees which predictions of a real model move."""

import functools
import operator
from unittest import mock

import jax
import numpy as np
import pytest

from llm.objectives.base import Objective
from llm.training.build import build_objective
from llm.types import Losses
from tests.helpers import thorough
from tests.objectives import texts
from tests.objectives.texts import ELSEWHERE, EOS, TEXT, denoiser

PACKED = "data.mask_documents=true "
CASES = {
    "causal": ("gopher", PACKED),
    "prefix": ("lamda", PACKED + "objective.kind=prefix"),
    "masked": ("roberta", PACKED + "objective.mask_rate=0.4"),
    "sentences": ("albert", "objective.mask_rate=0.4"),
    "generator": ("electra", PACKED + "objective.mask_rate=0.4"),
    "permutation": ("xlnet", "data.seq_len=48 objective.parts=3 objective.memory=12 objective.mask_rate=0.4"),
    "spans": ("t5", "objective.denoisers.spans.rate=0.3"),
    "packed spans": ("t5", PACKED + "objective.denoisers.spans.rate=0.3"),
    "suffix": ("bart", denoiser("prefix", rate=0.5)),
    "fragment": ("mass", ""),
    "infill": ("mbart", ""),
    "mask": ("bart", denoiser("mask", rate=0.4, rotate=True)),
    "delete": ("bart", denoiser("delete", rate=0.4)),
    "translation": ("xlm", "objective.mask_rate=0.4"),
    "pairs": ("transformer", ""),
    "convolutions": ("meena", ""),
}
PAIRED = ("translation", "pairs", "convolutions")
THOROUGH = ("masked", "spans", "suffix", "fragment", "mask", "delete", "pairs")  # each is like another case


def cases(*without):
    return [thorough(case) if case in THOROUGH else case for case in CASES if case not in without]


def hidden_states(objective, batches):
    """What the loss passes to the output layer, from which alone each prediction is made."""
    generator = np.random.default_rng(0)
    params = jax.tree.map_with_path(
        lambda path, x: generator.standard_normal(x.shape, np.float32) * 0.2 + (path[-1].key == "scale"),
        objective.shapes(None),
    )
    hidden = jax.jit(lambda *both: objective.loss(*both, None).reports["hidden"])
    # One call for each, since rounding depends on a row's place in its batch and the comparison is exact.
    with mock.patch.object(Objective, "_predict", lambda self, layer, *_: Losses({}, {"hidden": layer[0]})):
        return np.stack([hidden(params, batch) for batch in batches], axis=1)


@functools.cache
def influences(case):
    """For each of a few rows: its ids, its batch, the columns of its text targets, and [place, target]."""
    name, options = CASES[case]
    options = f"model.width=16 data.seq_len=32 {options}"
    collator = texts.collator_of(name, options, paired=case in PAIRED)
    rows = (
        texts.pairs(collator, 3, 4, 5, 2, 4, 5).take([0] * 6)
        if case in PAIRED
        else texts.text(collator, 6, ends=0.08)
    )
    rows, width = rows._replace(keys=np.arange(6, dtype=np.uint64)), collator.shape.width
    # The first copy stays. A new token is of the same kind, so words, sentences and the noise stay too.
    changes = np.eye(width + 1, width, -1, np.int32)[:, None] * (rows.ids // TEXT == 0)
    batches = [collator.batch(rows._replace(ids=rows.ids + 3 * (ELSEWHERE // 2) * x)) for x in changes]
    objective, result = build_objective(texts.recipe_of(name, options), collator), []
    for n, states in enumerate(hidden_states(objective, batches)):
        batch = jax.tree.map(operator.itemgetter(n), batches[0])
        (weights,) = (x for term, x in batch.weights.items() if term.endswith("_token"))
        columns = np.flatnonzero((weights > 0) & (batch.targets < 3 * ELSEWHERE))
        result.append((rows.ids[n], batch, columns, (states[1:] != states[0]).any(-1)[:, columns]))
    return result


@pytest.mark.parametrize("case", cases())
def test_a_prediction_sees_its_context_and_not_its_target(case):
    hidden = []
    for _, batch, columns, moved in influences(case):
        targets = batch.targets[columns]
        # BERT and MASS leave some targets as they are, and BART also writes what it did not corrupt.
        masked = batch.source or (batch.tokens if "masked_token" in batch.weights else None)
        shown = np.isin(targets, masked.ids if masked else [])
        assert (moved[targets // 3, np.arange(len(columns))] == shown).all()
        hidden += moved.any(0)[~shown].tolist()
    assert len(hidden) > 20 and np.mean(hidden) > 0.75


@pytest.mark.parametrize("case", cases("sentences", "permutation", "spans"))
def test_packed_examples_do_not_see_each_other(case):
    apart = 0
    for ids, batch, columns, moved in influences(case):
        examples = np.cumsum(ids == EOS) // (2 if case in PAIRED else 1)
        same = examples[:, None] == examples[batch.targets[columns] // 3]
        assert not moved[~same].any()
        apart += (~same[ids // TEXT == 0]).sum()
        if masked := batch.source or (batch.tokens if batch.places is not None else None):
            assert (moved == same)[np.isin(ids, masked.ids) & (ids < TEXT)].all()
    assert apart > 100


@pytest.mark.parametrize("case", ["causal", "prefix"])
def test_a_decoder_sees_all_that_came_before_in_its_document(case):
    for ids, _, columns, moved in influences(case):
        documents, places = np.cumsum(ids == EOS), np.arange(len(ids))[:, None]
        assert (moved == (documents[:, None] == documents[columns]) & (places <= columns))[ids < TEXT].all()


def test_xlnet_sees_earlier_targets_and_its_memory_in_both_directions():
    part, reused, memory, directions = 16, 8, 12, set()
    for ids, batch, columns, moved in influences("permutation"):
        tokens, ranks = (x.reshape(-1, part) for x in (batch.tokens.ids, batch.tokens.ranks))
        for place, seen in zip(batch.places[columns], moved.T, strict=True):
            n, place = divmod(place, part)
            remembered, earlier = tokens[:n, :reused].ravel(), tokens[n, ranks[n] < ranks[n, place]]
            # What left the memory may still reach a target through the states that are in it.
            assert seen[np.isin(ids, [*earlier, *remembered[-memory:]]) & (ids < TEXT)].all()
            assert not seen[~np.isin(ids, [*earlier, *remembered])].any()
            if n:
                directions.add(batch.tokens.positions[1])
    assert directions == {1, -1}
