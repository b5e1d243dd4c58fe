import os
import sys
from pathlib import Path

import pytest
import yaml

from tests.launchers.hosts import FAKES, IN_A_BUCKET, Records


@pytest.fixture
def records(tmp_path, monkeypatch):
    """Puts the stand-ins for llm and the schedulers first on the PATH."""
    folder = tmp_path / "records"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{FAKES}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("RECORDS", str(folder))
    return Records(folder)


@pytest.fixture
def create(cli, tmp_path):
    """A dry run of `llm launch kubernetes`, which gives the JobSet or the error."""

    def run(*options, patch=None, status=0, command=IN_A_BUCKET):
        if patch is not None:
            (tmp_path / "patch.yaml").write_text(patch)
            options = (*options, "--patch", tmp_path / "patch.yaml")
        result = cli(
            "launch", "kubernetes", "--dry-run", "--image", "llm:1", *options, *command, status=status
        )
        return result.err if status else yaml.safe_load(result.out)

    return run
