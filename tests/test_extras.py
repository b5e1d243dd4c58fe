"""We do not own the package's name on PyPI, so nothing may ask an installer for it."""

import importlib.metadata
import os
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from llm.errors import DISTRIBUTION, install_hint

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
NAME = DISTRIBUTION.replace("-", "[-_.]")
# With an extra or a version; after an installer's command; or the import name, which is another's package.
BY_NAME = re.compile(
    rf"{NAME}\s*(\[|[<>=~!]=)|\b(install|add|uvx|pipx run)\s+(-\S+\s+)*['\"]?{NAME}|pip install ['\"]?llm\b",
    re.IGNORECASE,
)


def test_no_file_asks_an_installer_for_our_name():
    for bad in (f"'{DISTRIBUTION}[{{extra}}]'", f"uv pip install -U {DISTRIBUTION}", f"{DISTRIBUTION}>=1"):
        assert BY_NAME.search(bad)
    files = [path for path in ROOT.iterdir() if path.is_file()]
    for top in ("llm", "configs", "launch", "docs", "tools", ".github"):
        files += [Path(folder, name) for folder, _, names in os.walk(ROOT / top) for name in names]
    texts = {path: path.read_text(errors="replace") for path in files if path.suffix != ".pyc"}
    assert {"Dockerfile", "README.md", "storage.py"} <= {path.name for path in texts}
    assert [f"{path}: {found[0]}" for path, text in texts.items() if (found := BY_NAME.search(text))] == []


@pytest.mark.parametrize("extra", ["cuda", "gcs", "s3", "curate", "harness", "wandb"])
def test_a_hint_installs_what_the_extra_lists(extra):
    pip, install, *wanted = shlex.split(install_hint(extra))
    assert (pip, install) == ("pip", "install")
    assert set(map(Requirement, wanted)) == set(map(Requirement, EXTRAS[extra]))


def test_a_tree_that_is_not_installed_hints_at_its_clone(monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "requires", absent)
    assert install_hint("gcs") == "pip install '.[gcs]' in a clone"


def test_the_developers_extra_has_those_that_the_tests_need():
    assert {*EXTRAS["curate"], *EXTRAS["wandb"]} <= set(EXTRAS["dev"])
