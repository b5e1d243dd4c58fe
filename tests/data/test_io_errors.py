"""I/O errors while a corpus is prepared, and while the data loader's workers read it."""

import errno
import itertools
import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from llm.errors import Fault, UserError
from testing.io_faults import Faults
from tests import io_errors
from tests.data.test_loader import assert_is_the_batch_of, opened, positions, running
from tests.helpers import stories, thorough

pytestmark = io_errors.needs_shim


@pytest.fixture(scope="module")
def faults(tmp_path_factory, workspace):
    folder = tmp_path_factory.mktemp("prepare")
    for name in ("a", "b"):
        (folder / "in" / name).mkdir(parents=True)
    (folder / "in/a/part.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in stories(60, 0)))
    pq.write_table(pa.table({"text": stories(60, 1)}), folder / "in/b/part.parquet")
    shutil.copy(workspace / "tokenizer.model", folder)
    return Faults(folder)


@pytest.fixture(scope="module")
def worker(faults):
    with faults.worker() as pool:
        yield pool


@pytest.fixture
def prepare(faults, worker):
    folder = faults.folder
    shutil.rmtree(folder / "out", ignore_errors=True)
    command = ["data", "prepare", folder / "in/*/part.*", "--tokenizer", folder / "tokenizer.model"]
    return lambda: worker.submit(
        io_errors.command, *command, "--workers", 1, "--out", folder / "out"
    ).result()


def corpus_files(out):
    names = (path for path in out.glob("[!.]*") if path.suffix not in (".receipt", ".candidates"))
    return {path.name: path.read_bytes() for path in names}


def test_a_full_disk_is_named_and_blocks_no_retry(faults, prepare):
    with faults.failing("out/*.tokens", "write", errno.ENOSPC):
        outcome = prepare()
    assert outcome.status == 69
    assert re.search(f"\nError: {faults.folder}/out: No space left on device. Make room.*\n$", outcome.err)
    assert not (faults.folder / "out").exists()
    assert prepare().status == 0


@pytest.mark.parametrize("area", ["in", thorough("tokenizer"), thorough("out")])
def test_no_error_at_any_site_changes_the_corpus(faults, prepare, area):
    out = faults.folder / "out"
    with faults.recording() as calls:
        assert prepare().status == 0
    expected, problems, count = corpus_files(out), [], 0
    # A lease that cannot be deleted makes the next start wait for a minute.
    calls = [call for call in calls if call.path.startswith(area) and ".lock" not in call.path]
    for site in io_errors.sites(calls, lambda path: re.sub(r"(staging-\*)/.*", r"\1/*", path), 2):
        for case in io_errors.cases(site):
            shutil.rmtree(out, ignore_errors=True)
            with case.injected(faults):
                outcome = prepare()
            problem, count = io_errors.misreported(case, outcome), count + 1
            if outcome.status and corpus_files(out) != expected:  # the last step only opens the whole corpus
                outcome = prepare()
            if problem or corpus_files(out) != expected:
                problems.append(f"{case}: {problem or 'another corpus: ' + outcome.err}")
                print(problems[-1], flush=True)
    print(f"{count} cases")
    assert count
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(("error", "kind"), [(errno.ESTALE, Fault), thorough(errno.EACCES, UserError)])
def test_a_loader_worker_opens_a_stale_file_again_and_passes_on_a_lasting_error(
    faults, workspace, monkeypatch, error, kind
):
    inputs = opened("gpt", shutil.copytree(workspace / "small", faults.folder / f"corpus-{error}"))
    for name, value in faults.env.items():
        monkeypatch.setenv(name, value)
    with running(inputs, 1) as (_, steps):
        with faults.recording() as calls, faults.failing("*.tokens", "read", errno.ESTALE, times=1):
            for step, batch in itertools.islice(steps, 20):
                assert_is_the_batch_of(inputs, positions(step), batch)
        following = itertools.dropwhile(lambda call: not call.error, calls)
        assert [call.kind for call in itertools.islice(following, 3)] == ["read", "open", "read"]
        with (
            faults.failing("*.tokens", "read", error),
            pytest.raises(kind, match=r"corpus-\d+/00000.tokens: "),
        ):
            list(itertools.islice(steps, 20))
