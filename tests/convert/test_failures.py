"""`llm convert` on storage that fails, and beside a user's files."""

import errno
import shutil

import numpy as np
import pytest

import llm
from llm.checkpoint import files as checkpoint_files
from llm.checkpoint import orbax_io
from llm.convert import files
from llm.convert.job import ConvertOptions, convert
from llm.convert.opening import open_model
from llm.convert.stored import STACKED
from testing.io_faults import WRITES
from tests.checkpoint import test_checkpoint
from tests.convert.models import arrays
from tests.helpers import thorough

faults = test_checkpoint.faults
run = test_checkpoint.run


def converted(model, out, to):
    convert(open_model(model), out, ConvertOptions(to, shard_bytes=50_000))


@pytest.fixture(scope="module")
def native(trained, tmp_path_factory):
    converted(trained, out := tmp_path_factory.mktemp("native"), "native")
    return out


@pytest.mark.parametrize(
    ("to", "stride"), [("hf", 5), ("word2vec", 1), thorough("hf", 3), thorough("native", 1)]
)
def test_a_disk_that_fills_at_any_call_leaves_nothing(faults, run, native, tmp_path, to, stride):
    out = tmp_path / "out"
    for result in test_checkpoint.each_call(
        faults, WRITES, errno.ENOSPC, None, lambda: run(converted, native, out, to), stride
    ):
        if result == "passed":  # only the lock could not be released
            shutil.rmtree(out)
            continue
        assert result.startswith(f"Fault: {out}") and "No space" in result and "Make room" in result
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("pattern", "kind"), [("*/out/*.safetensors", "write"), ("*.safetensors", "read")])
def test_a_passing_error_is_retried(faults, run, native, tmp_path, pattern, kind):
    with faults.failing(pattern, kind, errno.EIO, after=2, times=1) as rule:
        assert run(converted, native, tmp_path / "out", "native") == "passed"
    assert rule.failed
    np.testing.assert_equal(arrays(open_model(tmp_path / "out")), arrays(open_model(native)))


def test_a_folder_of_the_users_with_the_stages_name_stays(native, tmp_path):
    (tmp_path / files.UNFINISHED).mkdir()
    (own := tmp_path / files.UNFINISHED / "notes.txt").write_text("mine")
    with pytest.raises(llm.UserError, match="already exists"):
        converted(native, tmp_path, "native")
    assert own.read_text() == "mine"


def test_a_file_that_appears_meanwhile_stays(native, tmp_path):
    own = tmp_path / files.CONFIG
    with pytest.raises(llm.UserError, match="appeared during"):
        convert(open_model(native), tmp_path, ConvertOptions("native"), lambda *_: own.write_text("mine"))
    assert (list(tmp_path.iterdir()), own.read_text()) == ([own], "mine")


@pytest.mark.parametrize("to", ["hf", thorough("native")])
def test_a_run_is_exported_by_layer_and_its_last_layer_is_verified(trained, tmp_path, monkeypatch, to):
    monkeypatch.setattr(orbax_io, "CHUNK_BYTES", 64)  # so that this model's stacks count as large
    copy = shutil.copytree(trained, tmp_path / "run")
    stacks = {name: x for name, x in open_model(copy).weights.items() if STACKED.match(name)}
    kernel = max(stacks.values(), key=lambda x: x.bytes)
    assert all(
        (part if part.base is None else part.base).nbytes < kernel.bytes for part in kernel.read_parts()
    )

    values = kernel.whole()[-1].ravel()[:4].tobytes()
    for path in copy.glob("checkpoints/12/params/ocdbt.*/d/*"):
        path.write_bytes(path.read_bytes().replace(values, bytes(len(values))))
    with pytest.raises(checkpoint_files.Unreadable, match="not what was saved"):
        converted(copy, tmp_path / "out", to)
    assert not (tmp_path / "out").exists()
