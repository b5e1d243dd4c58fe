import csv
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import llm
from llm.errors import Preempted
from llm.scaling import design, points, runner
from llm.scaling.config import load_sweep
from llm.scaling.folder import CorpusCache, RunOutcome, SweepFolder, make_entries
from tests.helpers import metrics, saved, thorough
from tests.launchers.hosts import LLM, until
from tests.test_stored import STORED

WSD = (
    "schedule={kind: wsd, warmup_steps: 2}",
    "sweep={tokens: [2560, 5120], keep: [schedule, eval.every]}",
    "checkpoint.every=1000",
    "eval.every=8",
)


def table(folder, name="results.csv"):
    with (folder / name).open(newline="") as file:
        return {row["run"]: row for row in csv.DictReader(file)}


@pytest.fixture
def steps(monkeypatch):
    """Runs the workers in this process, and collects the steps that they train."""
    trained = []

    def train(recipe, out, until):
        llm.train(recipe, out, until=until, on_log=lambda record: trained.append(record["step"]))

    def run_locally(folder, families, jobs, on_end):
        for family in families:
            runner.train_family(folder, [trial.name for trial in family], family[-1].name, train)

    monkeypatch.setattr(runner, "run_locally", run_locally)
    return trained


def test_a_branch_equals_a_run_of_its_own_and_a_sweep_only_grows(cli, recipe, steps, tmp_path):
    out = tmp_path / "sweep"
    cli("scaling", "sweep", recipe, *WSD, "--out", out)
    assert steps == [*range(1, 11), *range(9, 21)]
    ((short, _),) = design.families(SweepFolder(out).entries().values())
    llm.train(short.recipe, tmp_path / "alone")
    alone, row = metrics(tmp_path / "alone"), table(out)[short.name]
    assert [x["loss"] for x in metrics(out / "runs" / short.name)] == [x["loss"] for x in alone]
    assert float(row["loss"]) == pytest.approx(
        0.75 * alone[-1]["eval/big/loss"] + 0.25 * alone[-1]["eval/small/loss"]
    )
    counted = cli("plan", tmp_path / "alone", "--json").json
    assert [float(row[key]) for key in ("parameters", "tokens", "flops")] == [
        counted[key] for key in ("parameters", "tokens", "dense_train_flops")
    ]

    before = table(out)
    steps.clear()
    changed = "optimizer.weight_decay=0.2", "sweep.tokens=999"
    error = cli("scaling", "sweep", recipe, *WSD, *changed, "--out", out, status=2).err
    assert "optimizer.weight_decay: 0.1 -> 0.2" in error
    cli("scaling", "sweep", recipe, *WSD, "sweep.tokens=[1280, 5120]", "log.every=1", "--out", out)
    assert steps == [1, 2, 3, 4, 5] and len(table(out)) == 3
    assert {name: table(out)[name] for name in before} == before


def test_failures_are_recorded_and_only_those_that_may_mend_are_tried_again(
    cli, recipe, trained, steps, tmp_path
):
    pretrained = tmp_path / "pretrained"
    grid = f"sweep.grid={{optimizer.learning_rate: [1e30, 6e-3], init_from: [{pretrained}]}}"
    command = (
        "scaling",
        "sweep",
        recipe,
        "faults.patience=2",
        "checkpoint.every=1000",
        "eval.every=12",
        grid,
        "--out",
        (out := tmp_path / "sweep"),
    )
    assert "2 run(s) failed" in cli(*command, status=1).err and not table(out)
    assert all(str(pretrained) in row["reason"] for row in table(out, "failures.csv").values())
    shutil.copytree(trained, pretrained)
    assert sorted(run["status"] for run in cli(*command, "--json").json["runs"]) == ["diverged", "finished"]
    assert [row["optimizer.learning_rate"] for row in table(out).values()] == ["0.006"]
    steps.clear()
    assert "0 of 2 runs to train" in cli(*command).err and not steps


def test_runs_on_other_mixtures_are_judged_on_the_same_one(cli, recipe, workspace, monkeypatch, tmp_path):
    def stop(*arguments):
        raise Preempted

    monkeypatch.setattr(runner, "run_locally", stop)
    cli("scaling", "sweep", recipe, "sweep.grid.data.corpora.big.weight=[0, 9]", "--out", tmp_path, status=75)
    assert [entry.weights for entry in SweepFolder(tmp_path).entries().values()] == [
        {"big": 0.75, "small": 0.25}
    ] * 2
    swapped = f"sweep.grid.data.corpora.big.path=[{workspace / 'small'}]"
    assert (
        "held-out text of 'big'" in cli("scaling", "sweep", recipe, swapped, "--out", tmp_path, status=2).err
    )
    assert "not a sweep's folder" in cli("scaling", "sweep", recipe, *WSD, "--out", workspace, status=2).err
    (linked := tmp_path / "linked").mkdir()
    (linked / "results.csv").symlink_to("on-a-disk-that-is-not-mounted")
    assert "Mount it" in cli("scaling", "sweep", recipe, *WSD, "--out", linked, status=2).err
    assert "Give --out" in cli("scaling", "sweep", recipe, *WSD, "--out", "", status=2).err


@pytest.mark.processes
@pytest.mark.parametrize("resumes", [False, thorough(True)])  # a trunk resumes in the test of branches too
def test_a_sweep_outlives_a_killed_run_and_resumes_after_a_signal(cli, recipe, tmp_path, resumes):
    settings = "train.steps=100", "eval.every=1000", "checkpoint.every=1000", "--out", tmp_path
    command = "scaling", "sweep", recipe, "sweep.grid.train.seed=[0, 1]", *settings
    log = tmp_path / "logs/seed_1.log"

    def first_worker():
        children = Path(f"/proc/{sweep.pid}/task/{sweep.pid}/children").read_text().split()
        return [int(pid) for pid in children if "seed_0" in Path(f"/proc/{pid}/cmdline").read_text()]

    with subprocess.Popen([*LLM, *command]) as sweep:
        try:
            os.kill(until(first_worker, 300)[0], signal.SIGKILL)
            until(lambda: log.exists() and "step 2/" in log.read_text(), 300)
        finally:
            sweep.send_signal(signal.SIGTERM)
    assert sweep.returncode == 75 and "SIGKILL" in table(tmp_path, "failures.csv")["seed_0"]["reason"]
    assert 0 < max(saved(tmp_path / "runs/seed_1")) < 100
    if resumes:
        cli(*command, "--jobs", 2)
        assert list(table(tmp_path)) == ["seed_0", "seed_1"] and not (tmp_path / "failures.csv").exists()
        assert "Resuming" in log.read_text()
        assert [line["step"] for line in metrics(tmp_path / "runs/seed_1")] == list(range(1, 101))


def test_the_evaluation_before_the_first_step_is_no_point_of_a_curve(tmp_path):
    folder = SweepFolder(shutil.copytree(STORED / "sweep", tmp_path / "sweep"))
    entry = next(each for each in folder.entries().values() if folder.outcome(each))
    outcome = folder.outcome(entry)
    folder.record(entry, outcome)
    before = (folder.path / "curves.csv").read_text()
    outcome.evaluations.insert(0, outcome.evaluations[0] | {"step": 0, "tokens": 0})
    folder.record(entry, outcome)
    assert (folder.path / "curves.csv").read_text() == before


def test_a_grid_excuses_a_change_of_its_own_keys_only(recipe, tmp_path):
    def entries(*overrides):
        sweep = load_sweep(str(recipe), overrides)
        return make_entries(sweep, design.trials(sweep), CorpusCache())

    for n, key in enumerate(("optimizer.weight_decay", "data.corpora.big.weight")):
        folder, (first,) = SweepFolder(tmp_path / str(n)), entries(f"sweep.grid.{key}=[0.1]")
        folder.store([first])
        folder.record(first, RunOutcome(status="diverged"))
        (second,) = entries(more := f"sweep.grid.{key}=[0.2]")
        assert len(folder.merged([second])) == 2
        with pytest.raises(llm.UserError, match="weight_decay_power: 1 -> 2"):
            folder.merged(entries(more, "optimizer.weight_decay_power=2"))
        with pytest.raises(llm.UserError, match=r"the contents of\.small"):
            folder.merged([second.model_copy(update={"corpora": second.corpora | {"small": "other"}})])


def test_losses_at_other_lengths_are_neither_ranked_nor_fitted_together(cli, recipe, monkeypatch, tmp_path):
    def run_locally(folder, families, jobs, on_end):
        for (trial,) in families:
            loss = 100 / trial.recipe.data.seq_len + trial.recipe.optimizer.weight_decay
            line = {"tokens": trial.tokens, "eval/big/loss": loss, "eval/small/loss": loss}
            folder.record(trial, RunOutcome(status="finished", evaluations=[line]))

    monkeypatch.setattr(runner, "run_locally", run_locally)
    grid = "sweep.grid={data: [{seq_len: 16}, {seq_len: 32}], optimizer.weight_decay: [0.1, 0.2]}"
    result = cli("scaling", "sweep", recipe, "train.tokens=5120", grid, "--out", tmp_path)
    assert "The runs differ in data.seq_len" in result.err
    best = [line.split()[-2] for line in result.out.splitlines() if line.endswith("best")]
    assert sorted(best) == ["3.2250", "6.3500"]
    assert "--where data.seq_len=" in cli("scaling", "fit", tmp_path, status=2).err
    chosen = points.Selection(where={"data.seq_len": "16"}, known_units=True)
    assert points.read_points(tmp_path / "results.csv", chosen).loss == pytest.approx([6.35])
