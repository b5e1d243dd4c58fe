"""Commands that write a file: on a full disk, and where something already has the name."""

import contextlib
import resource
import sys
from unittest import mock

import numpy as np
import pytest

from llm import load_recipe, outputs
from llm.autotune.tune import TunedRecipe
from llm.curation.job import CurationJob
from llm.errors import Fault
from llm.scaling import parametric
from tests.curation.test_curate import UNFILTERED
from tests.helpers import stories, thorough
from tests.scaling.test_fit import profiles, written
from tests.test_stored import STORED

LABELLED = STORED / "labelled.csv"
FIT = "--budget", "1e23", "--recipe", "gpt3-125m", "--plots", "out"


@contextlib.contextmanager
def full_after(size):
    """The kernel itself fails a write, part of the way through."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        # Python would take a cut-off .pyc for a whole one, and break every later import of that module.
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(parametric, "RESAMPLES", 50)
    (tmp_path / "text.txt").write_text("\n".join(stories(100, 0)))
    written(tmp_path / "runs.csv", profiles())
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


COMMANDS = [
    (("tokenizer", "train", "text.txt", "--vocab-size", 400, "--out"), "tokenizer.model", 100),
    (("report", STORED / "tuned", "--out"), "report.html", 100),
    thorough(("predict", STORED / "tuned", "--data", LABELLED, "--out"), "labels.csv", 100),
    thorough(
        ("eval", STORED / "tuned", "--task", "classify", "--data", LABELLED, "--records"), "a.jsonl", 100
    ),
    thorough(("scaling", "fit", "runs.csv", *FIT, "--out"), "best.yaml", 10_000),  # room for it, and no plot
]


@pytest.mark.filterwarnings("ignore:Error writing persistent compilation cache")
@pytest.mark.parametrize(("command", "name", "room"), COMMANDS)
def test_a_full_disk_leaves_nothing_in_the_way_of_a_second_try(cli, out, command, name, room):
    import matplotlib.font_manager  # noqa: F401  it writes a cache of its own

    with full_after(room):
        error = cli(*command, f"out/{name}", status=69).err
    assert "Error: out/" in error and "Make room" in error
    assert list(out.iterdir()) == []
    cli(*command, f"out/{name}")
    assert (out / name).stat().st_size > 100


@pytest.mark.parametrize(("command", "name", "room"), COMMANDS)
def test_no_file_of_the_user_s_is_replaced(cli, out, command, name, room):
    (out / name).symlink_to("on-a-disk-that-is-not-mounted")
    assert "exists" in cli(*command, out / name, status=2).err
    (out / name).write_text("mine")
    assert "exists" in cli(*command, out / name, status=2).err
    assert (out / name).read_text() == "mine"


def test_a_folder_that_cannot_be_written_is_refused_before_the_work(cli, out, monkeypatch):
    monkeypatch.setattr(outputs.os, "access", lambda path, mode: False)  # which root would never be told
    assert "may not write" in cli("predict", "no-model", "--data", "no.csv", "--out", "a.csv", status=2).err


def test_tune_keeps_its_result_in_the_log_and_no_part_of_its_recipe(recipe, out, caplog):
    arguments = str(out / "tuned.yaml"), str(recipe), (), load_recipe(recipe)
    with full_after(10), pytest.raises(Fault, match=r"tuned\.yaml.*Make room"):
        TunedRecipe(*arguments)
    output = TunedRecipe(*arguments)
    with full_after(10), pytest.raises(Fault, match=r"tuned\.yaml.*Make room"):
        output.write({"execution.remat": "full"}, "")
    assert "execution.remat" in caplog.text and list(out.iterdir()) == []


def test_curation_says_what_it_could_not_write_and_goes_on_later(cli, out):
    (out.parent / "text.txt").write_text("\n".join(stories(1000, 0)))
    command = "data", "curate", "text.txt", "--split", "line", "--workers", 1, *UNFILTERED, "--out"
    with full_after(2000):
        error = cli(*command, out, status=69).err
    assert str(out) in error and "Make room" in error and not list(out.rglob("*.partial"))
    assert cli(*command, out, "--json").json == cli(*command, "unbroken", "--json").json


def test_curation_s_arrays_fail_with_the_cause_too(out):
    job = CurationJob.__new__(CurationJob)
    object.__setattr__(job, "work", out)
    with full_after(3000), pytest.raises(OSError, match=r"too large.*hashes\.npy"):
        job.save("hashes.npy", np.arange(100_000))
    job.save("hashes.npy", np.arange(100_000))
    assert (job.load("hashes.npy") == np.arange(100_000)).all()
