import os
import sys
from pathlib import Path

import pytest

from tests.launchers.hosts import FAKES, Records


@pytest.fixture
def records(tmp_path, monkeypatch):
    """Puts the stand-ins for llm and the schedulers first on the PATH."""
    folder = tmp_path / "records"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{FAKES}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("RECORDS", str(folder))
    return Records(folder)
