"""A typed value means the same in a file, an override, an option and a call."""

import contextlib
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import typer
import yaml
from hypothesis import given
from hypothesis import strategies as st

from llm import UserError, load_recipe, storage
from llm.cli import app
from llm.config import schema
from llm.curation import config
from llm.evaluation.task import load_task
from llm.inference.sampling import SamplingParams
from llm.storage import local_path
from tests.data.brevity import examples

COMMANDS = typer.main.get_command(app).commands


def in_a_file(folder, text):
    (folder / "recipe.yaml").write_text(f"extends: gpt-tiny\n{text}\n")
    return load_recipe(folder / "recipe.yaml")


def option(command, *arguments):
    return COMMANDS[command].make_context(command, list(arguments)).params


STEPS = {
    "file": lambda text, folder: in_a_file(folder, f"train:\n  steps: {text}").train.steps,
    "override": lambda text, _: load_recipe("gpt-tiny", [f"train.steps={text}"]).train.steps,
    "python": lambda text, _: load_recipe("gpt-tiny").train.replace(steps=text).steps,
    "option": lambda text, _: option("train", "r", "--out=o", f"--until={text}")["until"],
    "task": lambda text, _: load_task("lambada", [f"limit={text}"]).limit,
    "curation": lambda text, _: config.load("gpt3", [f"max_characters={text}"]).max_characters,
}
READ = {"0500": 500, "089": 89, "1E9": 10**9, "1.5e6": 1_500_000, "10B": 10**10, "2k": 2000, "1_000": 1000}
READ |= {"2.5M": 2_500_000, "0x10": 16, "10.0": 10, "+7": 7, "9.007199254740993e15": 2**53 + 1}
REFUSED = ["2:1", "yes", "true", "10.000", "1,000", "2.5", ".inf", ".nan", "inf", "2024-01-01", "5m", "1e999"]


@pytest.mark.parametrize("where", STEPS)
def test_a_count_is_read_or_refused_alike_everywhere(where, tmp_path):
    assert {text: STEPS[where](text, tmp_path) for text in READ} == READ
    for text in REFUSED:
        with pytest.raises((UserError, ValueError, typer.BadParameter)):
            STEPS[where](text, tmp_path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.weight_decay=yes", "expected a finite number.*got 'yes'"),
        ("optimizer.weight_decay_power=true", "expected a whole number"),
        ("optimizer.learning_rate=0,001", "with no comma"),
        ("optimizer.learning_rate=3m", "million, milli or minutes"),
        ("data.corpora.a.weight=2:1", "data.corpora.a.weight: expected a finite number"),
        ("train.seed=no", "expected a whole number"),
        ("mesh.tensor=on", "expected a whole number"),
        ("train.steps=10.000", "write 10000"),
        ("data.seq_len=2k", "2000 or 2048"),
        ("model.vocab_size=32K", "32000 or 32768"),
        ("train.microbatch_size=1k", "1000 or 1024"),
        ("train.stages=[[2k, 50B]]", "2000 or 2048"),
        ("model.decoder.windows=[1,024]", "the comma in 1,024"),
        ("train={steps: 1,500}", "the comma in 1,500"),
        ("model.decoder.bias=2", "expected true or false"),
    ],
)
def test_what_is_no_number_or_could_be_two_is_refused(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("gpt-tiny", [override])


def test_a_key_s_type_decides_what_its_text_means(tmp_path):
    recipe = in_a_file(
        tmp_path,
        "model: {decoder: {bias: no, windows: [064,128], layers: 2}}\n"
        "train: {stages: [[8, 500M]], steps: 1e6}\n"
        "optimizer: {weight_decay: 010, weight_decay_power: 2}\n"
        "data: {corpora: {007: {weight: 3B, language: no}}}\n"
        "log: {wandb: {project: 1e3, group: 2024-01-01, name: 12:30}}",
    )
    assert (recipe.model.decoder.bias, recipe.model.decoder.windows) == (False, (64, 128))
    assert (recipe.train.stages, recipe.optimizer.weight_decay) == (((8, 500_000_000),), 10)
    assert (recipe.data.corpora["007"].weight, recipe.data.corpora["007"].language) == (3e9, "no")
    assert [x for _, x in recipe.log.wandb] == ["1e3", None, "2024-01-01", "12:30"]
    (tmp_path / "task.yaml").write_text("kind: generation\nprompt: on\nanswer: 1.10\ndelimiter: =\n")
    task = load_task(str(tmp_path / "task.yaml"))
    assert (task.prompt, task.answer, task.delimiter) == ("on", "1.10", "=")


def test_python_s_truth_values_are_no_numbers():
    recipe = load_recipe("gpt-tiny")
    for section, key in ((recipe.optimizer, "weight_decay"), (recipe.train, "seed"), (recipe.mesh, "data")):
        with pytest.raises(ValueError, match="expected a"):
            section.replace(**{key: True})
    with pytest.raises(UserError, match="top_k: expected a whole number"):
        SamplingParams(top_k=True)
    assert SamplingParams(max_tokens=1e2, top_k=np.int64(5), temperature=np.float32(0.5)) == SamplingParams(
        100, 0.5, 5
    )
    assert type(SamplingParams(max_tokens=1e2).max_tokens) is int


def test_an_option_keeps_its_range_and_asks_about_sizes(cli):
    train = "tokenizer", "train", "a.txt", "--out", "t.model"
    assert "32000 or 32768" in cli(*train, "--vocab-size", "32k", status=2).err
    assert "at least 1" in cli(*train, "--vocab-size", "3.2e4", "--sample-chars", "0", status=2).err
    assert "at most" in cli("generate", "run", "--seed", "5B", status=2).err
    assert "finite" in cli("scaling", "fit", "runs.csv", "--budget", "nan", status=2).err


def test_every_numeric_option_is_read_in_that_way():
    def numeric(commands):
        for name, command in commands.items():
            yield from numeric(getattr(command, "commands", {}))
            for each in command.params:
                with contextlib.suppress(typer.BadParameter):
                    if isinstance(each.process_value(typer.Context(command), "10.000"), int):
                        yield name, each.name

    assert not list(numeric(COMMANDS))


@given(
    st.integers(0, 2**64 - 1),
    st.sampled_from(["{}", "{:_}", "{:030}", "+{}", "{:#x}", " {}.0 ", "{}e0", "{}0E-1"]),
)
def test_a_whole_number_is_exact(number, form):
    assert schema.parse_int(form.format(number), "seed") == number


@given(st.integers(0, 10**6), st.integers(0, 999), st.sampled_from("kKMBGT"))
def test_a_suffix_is_a_power_of_1000(before, after, suffix):
    exact = (before + Fraction(after, 1000)) * {"k": 10**3, "m": 10**6, "t": 10**12}.get(
        suffix.lower(), 10**9
    )
    text = f"{before}.{after:03}{suffix}"
    assert (schema.parse_int(text, "tokens"), schema.parse_float(text)) == (exact, float(exact))


@given(st.text("0123456789.,_:eE+- inaf", max_size=8))
def test_text_is_refused_or_means_what_python_reads(text):
    try:
        number = schema.parse_float(text)
    except ValueError:
        return
    assert number == float(text)


@examples(20, 60)
@given(st.floats(0, 1e30), st.text(st.sampled_from("0189:.-_ enoyx~#'"), min_size=1))
def test_a_recipe_that_we_wrote_reads_back_the_same(tmp_path_factory, decay, name):
    recipe, path = (
        load_recipe("gpt-tiny", ["log.wandb.project=p"]),
        tmp_path_factory.getbasetemp() / "back.yaml",
    )
    recipe = recipe.replace(
        optimizer=recipe.optimizer.replace(weight_decay=decay),
        log=recipe.log.replace(wandb=recipe.log.wandb.replace(name=name)),
    )
    path.write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
    assert load_recipe(path) == recipe


def test_a_key_is_within_whole_keys_only():
    keys = ["optimizer.weight_decay", "optimizer.weight_decay_power", "train.ramp.start", "train"]
    found = [schema.is_within(key, ["optimizer.weight_decay", "train.ramp"]) for key in keys]
    assert found == [True, False, True, False]


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("home", "here"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "home"


def test_a_tilde_is_the_home_folder(home, cli):
    (home / "a.txt").write_text("Some text.")
    (home / "r.yaml").write_text("extends: gpt-tiny\ndata: {corpora: {a: {path: ~/c}}}")
    cli("data", "prepare", "~/a.txt", "--tokenizer=bytes", "--out=~/c")
    assert (home / "c").is_dir()
    corpora = load_recipe("~/r.yaml", ["data.corpora.b.path=~/c"]).data.corpora
    assert [each.path for each in corpora.values()] == [str(home / "c")] * 2
    assert local_path(Path("~/c")) == home / "c"
    assert not list(Path().iterdir())


def test_a_folder_called_tilde_is_not_passed_over(home):
    """Or a run that is in one would start again from step 1, in the home folder."""
    (run := Path("~/run").absolute()).mkdir(parents=True)
    with pytest.raises(UserError, match=r"write \./~/run"):
        storage.resolve("~/run")
    assert storage.resolve(storage.resolve("./~/run")) == run
