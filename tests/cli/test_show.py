"""`llm data show`."""

import json
import re

import numpy as np
import pytest

from llm.objectives.collators.causal import CausalCollator
from llm.tokenizer import load_tokenizer
from tests.helpers import stories


def test_it_prints_what_the_model_is_fed(cli, recipe, tmp_path, monkeypatch):
    fed, batch = [], CausalCollator.batch
    monkeypatch.setattr(CausalCollator, "batch", lambda self, rows: fed.append(rows.ids) or batch(self, rows))
    cli("train", recipe, "eval.every=0", "--out", tmp_path, "--until", 3)
    trained_on = np.concatenate(fed[-2:]).tolist()
    rows = cli("data", "show", tmp_path, "--step", 2, "--count", 2, "--json").json["rows"]
    assert [row["ids"] for row in rows] == trained_on
    assert [row["step"] for row in rows] == [2] * 8 + [3] * 8
    assert sorted(row["corpus"] for row in rows) == ["big"] * 12 + ["small"] * 4
    assert cli("data", "show", recipe, "--step", 2, "--count", 2, "--json").json["rows"] == rows
    assert "would not be the samples" in cli("data", "show", tmp_path, "train.seed=1", status=2).err


def test_any_step_can_be_shown(cli, recipe):
    assert cli("data", "show", recipe, "--step", 10**9).out.count("step 1000000000, ") == 8


def shown(cli, workspace, name, corpus):
    """The first row, as its labelled lines and as JSON."""
    arguments = ["data", "show", name, f"data.corpora.a.path={workspace / corpus}", "train.batch_size=1"]
    lines = dict(re.findall(r"^  (\w+): +(.*)", cli(*arguments).out, re.M))
    return lines, cli(*arguments, "--json").json["rows"][0]


def pieces(line):
    """Each special token with the quoted text after it."""
    return [(name, json.loads(text or '""')) for name, text in re.findall(r'(<\S+>|^) ?("[^"]*")?', line)]


def test_span_corruption_s_text_puts_the_row_back_together(cli, workspace):
    lines, row = shown(cli, workspace, "t5-tiny", "big")
    missing = {name: text for name, text in pieces(lines["targets"]) if "extra" in name}
    rebuilt = "".join(missing.get(name, "") + text for name, text in pieces(lines["encoder"]))
    assert len(missing) > 3 and len(rebuilt) > 200
    assert load_tokenizer(str(workspace / "tokenizer.model")).decode(row["ids"]).startswith(rebuilt)


def test_masked_places_are_listed_with_their_targets(cli, workspace):
    lines, row = shown(cli, workspace, "bert-tiny", "big")
    places = [place for place, w in zip(row["places"], row["weights"]["masked_token"], strict=True) if w]
    assert lines["input"].count("<mask>") == row["tokens"]["ids"].count(4) > 10
    assert [int(n) for n in re.findall(r'(?:^|, )(\d+):"', lines["targets"])] == [
        place for place in places if place - 1 not in places
    ]
    assert ("follows" in lines["sentence"]) == (row["extras"]["sentence"] == 0)


@pytest.mark.parametrize("name", ["transformer-tiny", "mbart-tiny"])
def test_packed_pairs_are_shown_apart(cli, workspace, name):
    lines, _ = shown(cli, workspace, name, "pairs")
    sources, targets = (
        [re.search('"(.*)"', x)[1] for x in lines[key].split(" | ")] for key in ("encoder", "targets")
    )
    texts = stories(400, 3)
    assert len(sources) > 1
    assert set(zip(sources, targets, strict=True)) <= set(zip(texts[::2], texts[1::2], strict=True))
