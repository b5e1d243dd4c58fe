import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import llm
from llm.scaling.config import load_sweep
from tests.helpers import metrics
from tools import recipe_index, recipe_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    ]


def test_imports_go_one_way():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_recipe_reference_is_current():
    assert (ROOT / "docs/recipe-reference.md").read_text() == recipe_reference.page(), "run `make docs`"


def test_the_index_of_recipes_is_current(cli):
    assert cli("recipes", "--json").json == json.loads(recipe_index.text()), "run `make docs`"


def test_the_lock_file_holds_no_address():
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/]*)?", line) for line in lines)


def test_public_names_exist_and_are_documented():
    page = (ROOT / "docs/python.md").read_text()
    assert all(getattr(llm, name) and f"`{name}" in page for name in llm.__all__)


def test_links_between_pages_lead_somewhere():
    for page in (*PAGES, *(ROOT / "docs/tutorials").glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                titles = re.findall("^#+ (.+)", path.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name}: {target}#{anchor}"


def test_recipes_in_the_docs_load(tmp_path):
    recipes = [block for block in blocks("yaml") if "extends" in yaml.safe_load(block)]
    assert recipes
    for text in recipes:
        (tmp_path / "recipe.yaml").write_text(text)
        load = (lambda path: load_sweep(path).base) if "\nsweep:" in text else llm.load_recipe
        assert load(str(tmp_path / "recipe.yaml")).data.corpora


def test_commands_in_the_docs_parse(cli):
    script = "\n".join(blocks("sh")).replace("\\\n", "")
    lines = [line for line in script.splitlines() if line.startswith("llm ")]
    assert len(lines) > 5
    for line in lines:
        words = shlex.split(line, comments=True)[1:]
        words = words[: words.index("--")] if words[0] == "harness" else words  # the rest are not ours
        assert "Usage" in cli(*words, "--help").out


@pytest.fixture
def examples(workspace, tmp_path, monkeypatch):
    (tmp_path / "corpora").mkdir()
    (tmp_path / "corpora/web").symlink_to(workspace / "big")
    monkeypatch.chdir(tmp_path)
    training, objective = blocks("python")
    return training, objective


def test_the_python_example_runs(examples, capsys):
    exec(examples[0], {})
    assert "Score(log_probability=-" in capsys.readouterr().out


def test_the_example_of_a_new_objective_learns_and_resumes(cli, examples, tmp_path):
    exec(examples[1], names := {})
    first, *_, last = metrics(tmp_path / "spot")
    assert last["eval/web/loss"] < first["loss"] - 0.15
    assert "objective=YourObjective" in cli("train", "spot", "train.steps=31", "--out", "spot", status=2).err
    llm.train(llm.load_recipe("spot", ["train.steps=31"]), "spot", objective=names["SpotMoved"])
    assert metrics(tmp_path / "spot")[-1]["loss"] == pytest.approx(last["loss"], abs=0.1)
