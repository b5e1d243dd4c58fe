"""`llm data prepare` in real processes: killed, stopped, and launched as several tasks."""

import contextlib
import gzip
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from llm.prepare.job import prepare
from llm.readers.inputs import open_inputs
from llm.tokenizer import load_tokenizer
from testing.hosts import Hosts
from tests.helpers import contents, stories, thorough

pytestmark = pytest.mark.processes
LLM = [sys.executable, "-m", "llm"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The command for a plain and a compressed file of several shards each, and what one core makes."""
    folder = tmp_path_factory.mktemp("job")
    text = "".join(json.dumps({"text": " ".join(stories(10, n))}) + "\n" for n in range(300)).encode() * 100
    (plain := folder / "a.jsonl").write_bytes(text)
    (packed := folder / "b.jsonl.gz").write_bytes(gzip.compress(text, 1))
    corpus = prepare(
        open_inputs([str(plain), str(packed)]), load_tokenizer("bytes"), folder / "one", cores=1
    ).corpus
    assert (corpus.documents, len(corpus.manifest.shards) >= 8) == (60_000, True)
    return ["data", "prepare", plain, packed, "--tokenizer", "bytes", "--json", "--out"], corpus.path


def finished(out):
    return {path.stem: path.with_suffix(".tokens").stat().st_mtime_ns for path in out.glob("*.receipt")}


def test_kills_and_signals_lose_no_finished_shard(job, cli, tmp_path):
    (command, expected), out, done = job, tmp_path / "corpus", {}
    for number, status, workers in [(signal.SIGKILL, -9, "2"), (signal.SIGTERM, 75, "1")]:
        words = [*LLM, *command, out, "--workers", workers]
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
            try:
                while len(finished(out)) == len(done) and process.poll() is None:
                    time.sleep(0.002)
                process.send_signal(number)
                error = process.communicate(timeout=120)[1]  # the pipe ends once the workers have gone too
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        assert (process.returncode, "Traceback" in error) == (status, False)
        before, done = done, finished(out)
        assert before.items() < done.items()
        assert "unfinished" in cli("data", "cat", out, status=2).err
    assert f"Resuming: {len(done)} " in cli(*command, out, "--workers", 1).err
    assert done == {stem: (out / f"{stem}.tokens").stat().st_mtime_ns for stem in done}
    assert contents(out) == contents(expected)


@pytest.mark.parametrize("tasks", ["2", thorough("3")])
def test_launched_tasks_make_the_same_corpus(job, tmp_path, tasks):
    (command, expected), out = job, tmp_path / "corpus"
    launch = [*LLM, "launch", "local", "--processes", tasks, "--", *command, out]
    result = subprocess.run(launch, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["documents"] == 60_000
    assert contents(out) == contents(expected)


@pytest.mark.thorough
def test_hosts_that_see_other_files_are_refused(job, tmp_path):
    (tmp_path / "more.txt").write_text("Only one host has this.")
    with Hosts([*job[0], tmp_path / "corpus"], own={1: [tmp_path / "more.txt"]}) as hosts:
        assert hosts.statuses() == [2, 2]
        assert "different input files" in hosts.log(0) + hosts.log(1)
    assert not (tmp_path / "corpus").exists()
