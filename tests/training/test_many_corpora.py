"""A run's record, history and validation set with many corpora and restarts."""

import functools
import json
import math
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llm
from llm.config.data import CorpusConfig
from llm.data.dataset import EVAL_BUDGET_FACTOR, ValidationSet, validation_token_limit
from llm.training import metrics, record
from llm.training.inputs import open_inputs
from llm.training.record import History, Launch, RunRecord
from llm.training.validation import ValidationLoss
from tests.helpers import mesh
from tests.training.test_step import trainer_for


@functools.cache
def base():
    return llm.load_recipe("gpt-tiny")


def start(step, weights, languages=None):
    corpora = {f"c{n}": CorpusConfig(path=f"corpora/{n}", weight=weight) for n, weight in weights.items()}
    recipe = base().replace(data=base().data.replace(corpora=corpora, languages=languages))
    tables = {"corpora": {name: name * 4 for name in corpora}, "sizes": dict.fromkeys(corpora, 1000)}
    return Launch(step=step, recipe=recipe, time=0, devices="", versions={}, commit=None, **tables)


def stored(starts):
    return record.dump_record(RunRecord(tokenizer="bytes", fingerprint="", starts=starts))


CHANGES = st.dictionaries(st.integers(0, 45), st.sampled_from([None, 0, 2.5]), max_size=4)


@given(
    st.lists(st.tuples(st.sampled_from([6, 34, 40]), CHANGES, st.sampled_from([None, "a", "ab"])), min_size=1)
)
def test_the_record_gives_back_every_start(plans):
    starts = []
    for step, (count, changes, languages) in enumerate(plans[:4]):
        weights = {n: x for n, x in (dict.fromkeys(range(count), 1) | changes).items() if x is not None}
        starts.append(start(step, weights, languages and tuple(languages)))
    written = stored(starts)
    loaded = record.load_record(json.loads(written)).starts
    assert loaded == starts
    assert json.loads(stored(loaded)) == json.loads(written)
    for each, found in zip(starts, json.loads(written)["starts"], strict=True):
        if each is starts[-1] or len(each.corpora) <= 32:
            assert found == each.model_dump(mode="json")


def test_a_restart_costs_the_record_and_the_history_no_more_for_more_corpora():
    growth = []
    for count in (40, 400):
        starts = [start(step, dict.fromkeys(range(count), 1) | {0: step // 10}) for step in range(20)]
        growth.append(len(stored(starts)) - len(stored(starts[-1:])))
    assert growth[0] == growth[1]
    segments = History(record.load_record(json.loads(stored(starts))).starts).segments
    assert len({id(segment.data_schedule.mixture) for segment in segments}) == 2
    assert len({id(segment.launch.recipe.data.corpora) for segment in segments}) == 2
    assert (
        len({id(segment.data_schedule.sizes) for segment in segments})
        == len(segments[-1].data_schedule.batches.phases)
        == 1
    )


@given(st.lists(st.integers(1, 300), max_size=150), st.integers(1, 200))
def test_the_limit_is_the_highest_that_keeps_within_the_budget(held_out, each):
    fitting = [n for n in range(each + 1) if sum(min(n, x) for x in held_out) <= EVAL_BUDGET_FACTOR * each]
    assert validation_token_limit(held_out, each, 0) == max(fitting)
    assert validation_token_limit(held_out, each, 5) == max(*fitting, min(5, each))


def stream_of(recipe, paths, *overrides):
    corpora = json.dumps({f"c{n}": {"path": str(path)} for n, path in enumerate(paths)})
    return open_inputs(llm.load_recipe(recipe, [f"data.corpora={corpora}", *overrides])).dataset


@pytest.mark.parametrize(("count", "each"), [(2, 48), (32, 48), (64, 24), (96, 16), (200, 9)])
def test_corpora_share_the_budget_and_each_has_a_sequence(recipe, workspace, count, each):
    stream = stream_of(recipe, [workspace / "big"] * count, "data.seq_len=8")
    assert stream.corpora["c0"].evaluated_tokens > 48
    found = ValidationSet(stream, 48, True)
    assert list(found) == list(stream.corpora)
    rows, text_bytes = found["c1"]
    ids, wanted_bytes = stream.corpora["c1"].read_validation(each)
    wanted = stream.held_out_samples("c1", ids)
    assert text_bytes == wanted_bytes and found.samples == count * math.ceil(each / 8)
    for ours, theirs in zip(rows, wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_held_out_text_is_checked_at_the_start_and_never_read_again(recipe, workspace, tmp_path):
    stream = stream_of(recipe, [workspace / "big", shutil.copytree(workspace / "small", tmp_path / "copy")])
    found, wanted = (
        ValidationSet(stream, 1000, False),
        stream.held_out_samples("c1", stream.corpora["c1"].read_validation(1000)[0]),
    )
    tokens = tmp_path / "copy/00000.tokens"
    tokens.write_bytes(bytes(tokens.stat().st_size))
    assert (found["c1"][0].ids == wanted.ids).all() and found["c1"][1] is None
    with pytest.raises(llm.UserError, match="tokens does not match its checksum"):
        ValidationSet(stream, 1000, False)


def test_a_run_with_many_corpora_gives_each_the_loss_that_it_has_alone(recipe, workspace, tmp_path):
    def losses(count, tokens):
        corpora = {f"c{n}": {"path": str(workspace / "big"), "weight": int(n == 0)} for n in range(count)}
        overrides = f"data.corpora={json.dumps(corpora)}", f"eval.tokens={tokens}", "train.steps=1"
        lines = []
        llm.train(llm.load_recipe(recipe, overrides), tmp_path / str(count), on_log=lines.append)
        return [lines[-1][f"eval/c{n}/loss"] for n in range(count)]

    assert losses(40, 50) == pytest.approx(40 * losses(1, 40), rel=1e-6)


def test_evaluation_s_microbatch_is_one_that_the_mesh_can_split():
    with jax.set_mesh(devices := mesh(1, 2, 2)):
        trainer = trainer_for("gpt-tiny", devices, "train.batch_size=16", "train.microbatch_size=8")
        assert [ValidationLoss(trainer, {}, n).microbatch for n in (1, 2.5, 6, 100)] == [2, 4, 6, 8]


@given(
    st.lists(st.sampled_from([b'{"step": %d}', b'{"step": %d, "loss": 2}\r', b'{"st%d', b"[%d]"])),
    st.booleans(),
)
def test_the_log_read_backwards_has_the_same_lines(tmp_path_factory, lines, whole):
    folder = tmp_path_factory.getbasetemp() / "backwards"
    folder.mkdir(exist_ok=True)
    (folder / metrics.METRICS).write_bytes(b"\n".join(x % n for n, x in enumerate(lines)) + b"\n" * whole)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "_TAIL_BYTES", 3)
        assert list(metrics.newest_first(folder)) == metrics.read_log(folder)[::-1]
