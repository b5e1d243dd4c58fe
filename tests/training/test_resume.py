"""Resuming with other settings, judged by the rows that reach the step."""

import collections
import json
import shutil

import pytest

from llm.tokenizer import load_tokenizer
from llm.training.device_loader import DeviceLoader
from testing.synthetic import prepare_texts
from tests.helpers import metrics, stories


@pytest.fixture
def fed(monkeypatch):
    """Each step's input ids, as last put on the devices."""
    steps, load = {}, DeviceLoader.load

    def spy(loader, step):
        result = load(loader, step)
        ids = result.inputs.batch.tokens.ids
        steps[step] = ids.reshape(-1, ids.shape[-1]).tolist()[: len(loader.batch_schedule.positions(step))]
        return result

    monkeypatch.setattr(DeviceLoader, "load", spy)
    return steps


def test_changing_everything_at_once(cli, workspace, recipe, tmp_path, fed):
    run, new = tmp_path / "run", tmp_path / "new"
    prepare_texts(stories(30, 9), load_tokenizer(str(workspace / "tokenizer.model")), new)
    quiet = ["eval.every=0", "train.tokens=4480", "--out", run]
    cli("train", recipe, *quiet, "--until", 5)
    changes = ["train.batch_size=12", "mesh={fsdp: 2, tensor: 2}", "data.corpora.small=null"]
    changes += [f"data.corpora.new={{path: {new}, weight: 9}}", "data.corpora.big.weight=1"]
    assert "step 9/9" in cli("train", recipe, *changes, *quiet, "--until", 9).err
    assert (
        "Resuming: steps 10 to 16 of 16" in cli("train", recipe, *quiet).err
    )  # `small` returns, `new` leaves

    shown = cli("data", "show", run, "--count", 16, "--json").json["rows"]
    assert [[row["ids"][:-1] for row in shown if row["step"] == step] for step in fed] == list(fed.values())
    assert [line["batch_size"] for line in metrics(run)] == [8] * 5 + [12] * 4 + [8] * 7
    assert metrics(run)[-1]["tokens"] == 32 * len(shown)
    counts = collections.Counter(row["corpus"] for row in shown)
    assert counts == {"big": 30 + 5 + 42, "small": 10 + 14, "new": 43}
    for name, path in {"big": workspace / "big", "small": workspace / "small", "new": new}.items():
        alone = [recipe, f"data.corpora={{{name}: {{path: {path}}}}}", "--count", 10, "--json"]
        order = [(row["epoch"], row["row"]) for row in cli("data", "show", *alone).json["rows"]]
        assert [(row["epoch"], row["row"]) for row in shown if row["corpus"] == name] == order[: counts[name]]
    assert max(row["epoch"] for row in shown if row["corpus"] == "new") > 0

    table = cli("data", "mixture", run, "--json").json["corpora"]
    assert {name: round(share["run_tokens"] / 32) for name, share in table.items()} == counts
    starts = json.loads((run / "run.json").read_text())["starts"]
    assert [(start["step"], list(start["corpora"])) for start in starts] == [
        (0, ["big", "small"]),
        (5, ["big", "new"]),
        (9, ["big", "small"]),
    ]

    moved = shutil.move(new, tmp_path / "elsewhere")
    assert "no corpus at" in cli("data", "show", run, "--step", 7, status=2).err
    found = [f"data.corpora.new={{path: {moved}, weight: 0}}", "--count", 16, "--json"]
    assert cli("data", "show", run, *found).json["rows"] == shown
    other = f"data.corpora.new.path={workspace}/small"
    assert "new.contents differ" in cli("train", run, other, "train.steps=20", "--out", run, status=2).err
    assert (
        "would not be the samples"
        in cli("data", "show", run, other, "data.corpora.new.weight=0", "--step", 7, status=2).err
    )


def test_languages_keep_their_numbers_when_corpora_come_and_go(cli, workspace, tmp_path):
    def corpora(*names):
        paths = {"en": "big", "de": "small"}
        return "data.corpora=" + json.dumps({name: {"path": str(workspace / paths[name])} for name in names})

    settings = ["model.width=32", "data.seq_len=16", "eval.every=0", "--out", tmp_path]
    cli("train", "xlm-tiny", corpora("en", "de"), *settings, "--until", 1)
    swapped = cli("train", "xlm-tiny", corpora("de"), "data.languages=[de, en]", *settings, status=2)
    assert "data.corpora.de.languages" in swapped.err
    cli("train", "xlm-tiny", corpora("de"), *settings, "--until", 2)
    rows = cli("data", "show", tmp_path, "--step", 2, "--json").json["rows"]
    assert {kind for row in rows for kind in row["tokens"]["types"]} == {1}
