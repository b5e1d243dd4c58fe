"""Corpora, runs, conversions, sweeps in each format. Every later release must open them; never regenerate."""

import json
import shutil
from pathlib import Path

import pytest

import llm
from tests.convert.models import tensors
from tests.helpers import metrics, stories, thorough

pytestmark = pytest.mark.smoke
STORED = Path(__file__).parent / "stored"
UNBROKEN = [6.05503, 5.97619, 5.70084, 5.6218, 5.50482, 5.4346]  # the run is stored at step 3


def test_the_corpus_opens(cli):
    lines = cli("data", "cat", STORED / "corpus").out.splitlines()
    assert [json.loads(line)["text"] for line in lines] == stories(30, 0)


def test_the_run_scores_and_resumes(cli, tmp_path):
    run = shutil.copytree(STORED, tmp_path / "stored") / "run"
    (score,) = llm.load_model(run).score("The cat sees the river.")
    assert score.log_probability == pytest.approx(-72.4797, abs=1e-3)
    assert "Resuming: steps 4 to 6" in cli("train", run, "--out", run).err
    assert [line["loss"] for line in metrics(run)] == pytest.approx(UNBROKEN, abs=1e-4)


def test_a_run_with_a_history_keeps_its_rows_and_resumes(cli, tmp_path):
    """In format 2. At step 3 it changed its batch and corpora, and at step 5 it skipped three steps' rows."""
    run = shutil.copytree(STORED, tmp_path / "stored") / "changed"
    removed = f"data.corpora.b={{path: {STORED}/corpus, weight: 0}}"
    rows = cli("data", "show", run, removed, "--count", 10, "--json").json["rows"]
    assert " ".join(f"{row['corpus']}{row['row']}" for row in rows) == (
        "a12 b98 a14 a36 b54 a31 a9 b57 a44 a7 b39 a39 c14 a13 c49 a33 c30 a27 c70 a15 c45 a94 a41 a71 "
        "c3 a46 a80 a26 a34 a75 c20 a5 a35"
    )
    assert "Resuming: steps 8 to 10" in cli("train", run, "mesh={sequence: 2, tensor: 2}", "--out", run).err
    assert [line["loss"] for line in metrics(run)[7:]] == pytest.approx([4.95921, 4.94668, 4.92781], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "unbroken"),
    [
        ("bert", [6.49036, 6.32233, 6.42225]),
        ("t5", [6.69382, 6.09235, 5.87243]),
        ("lstm", [5.33828, 5.24324, 5.10855]),
        ("skipgram", [4.14298, 4.13274, 4.12571]),  # on the corpus `words`
        ("llama", [5.84962, 5.7636, 5.75988]),  # in format 3, with Muon, muP and the current checksums
    ],
)
def test_other_models_resume_with_the_same_noise(cli, tmp_path, name, unbroken):
    run = shutil.copytree(STORED, tmp_path / "stored") / name
    assert "Resuming: steps 4 to 6" in cli("train", run, "--out", run).err
    assert [line["loss"] for line in metrics(run)[3:]] == pytest.approx(unbroken, abs=1e-4)


def test_a_stored_checkpoint_is_held_to_its_checksums(cli, tmp_path):
    run = shutil.copytree(STORED, tmp_path / "stored") / "llama"
    notes = json.loads((run / "checkpoints/3/notes/metadata").read_text())
    notes["mixed_checksums"]["params"]["backbone/embedding/embedding"] ^= 1
    (run / "checkpoints/3/notes/metadata").write_text(json.dumps(notes))
    assert "backbone/embedding/embedding" in cli("train", run, "--out", run, status=2).err


@pytest.mark.parametrize("command", ["ramped.yaml", thorough("ramped")])
def test_a_run_keeps_its_ramp_and_its_dropout_masks(cli, tmp_path, command):
    """In format 2, whose ramps grew by microbatches and whose dropout drew from Threefry."""
    stored = shutil.copytree(STORED, tmp_path / "stored")
    for until in (5, 7):
        cli("train", stored / command, "--until", until, "--out", stored / "ramped")
    lines = metrics(stored / "ramped")
    assert [line["batch_size"] for line in lines] == [32, 32, 64, 64, 96, 96, 128]
    assert [line["loss"] for line in lines[3:]] == pytest.approx(
        [5.22378, 4.87175, 4.57496, 4.22859], abs=1e-4
    )


@pytest.mark.parametrize("name", ["converted", "imported"])
def test_a_converted_folder_scores_and_exports(cli, tmp_path, name):
    """Both hold the run's weights; the second by way of a Hugging Face folder with older names."""
    cli("convert", STORED / name, "--to", "hf", "--out", tmp_path)
    for folder in (STORED / name, tmp_path):
        (score,) = llm.load_model(folder).score("The cat sees the river.")
        assert score.log_probability == pytest.approx(-72.4797, abs=1e-3)
    assert ({"wte.weight", "h.0.attn.bias"} <= tensors(tmp_path).keys()) == (name == "imported")


def test_fine_tuned_runs_predict_and_resume(cli, tmp_path):
    """Both trained LoRA on the import: one with a head and new tokens, and one to write the label."""
    (score,) = llm.load_model(STORED / "writing").score("The cat sees the river.")
    assert score.log_probability == pytest.approx(-72.3681, abs=1e-3)
    run = shutil.copytree(STORED, tmp_path / "stored") / "tuned"
    first = json.loads(cli("predict", run, "--data", STORED / "labelled.csv").out.splitlines()[0])
    assert first["prediction"] == {"label": "alive", "probability": pytest.approx(0.60173, abs=1e-4)}
    cli("train", run, "--out", run)
    assert [line["loss"] for line in metrics(run)[2:]] == pytest.approx([3.49582, 3.47616], abs=1e-4)


@pytest.mark.processes
def test_a_sweep_opens_and_goes_on(cli, tmp_path):
    """The first of its two runs has finished, and its folder has been removed."""
    stored = shutil.copytree(STORED, tmp_path / "stored")
    command = "scaling", "sweep", stored / "recipe.yaml", "sweep.grid.train.seed=[0, 1]", "eval.every=6"
    result = cli(*command, "--out", stored / "sweep", "--json")
    assert "1 of 2 runs to train" in result.err
    assert [run["loss"] for run in result.json["runs"]] == pytest.approx([5.46168, 5.10235], abs=1e-4)
