"""Follows the processes of `fakes/llm`."""

import os
import sys
import time
from pathlib import Path

FAKES = Path(__file__).with_name("fakes")
FAKE_LLM = FAKES / "llm"
LLM = [sys.executable, "-m", "llm"]
TRAIN = ["--", "train", "/elsewhere/recipe.yaml", "--out", "/elsewhere/run"]
IN_A_BUCKET = [*TRAIN[:-1], "gs://bucket/run"]
QUICK = ["--", "recipes"]  # no preflight check imports JAX for it
SAVE = "echo 'Saved step 10.' >&2"
SAVE_ON_TERM = "trap 'kill $!; exit 75' TERM; idle"


def until(condition, seconds=60, interval=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(interval)
    return result


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


class Records:
    """A start is named PROCESS-ATTEMPT."""

    def __init__(self, folder):
        self.folder = folder

    def starts(self):
        return sorted(path.name for path in self.folder.glob("[0-9]*"))

    def _words(self, start, name):
        return os.fsdecode((self.folder / start / name).read_bytes()).split("\0")[:-1]

    def arguments(self, start):
        return self._words(start, "arguments")

    def environment(self, start):
        return dict(setting.split("=", 1) for setting in self._words(start, "environment"))

    def idle(self, *starts):
        """Waits for them to be idle, and gives their pids, each followed by its child's."""
        files = [self.folder / start / "idle" for start in starts]
        until(lambda: all(file.exists() for file in files))
        return [int(pid) for file in files for pid in file.read_text().split()]

    def assert_all_gone(self):
        pids = self.idle(*(file.parent.name for file in self.folder.glob("*/idle")))
        assert pids
        until(lambda: not any(map(alive, pids)), 10)
