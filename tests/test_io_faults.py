"""The library that injects I/O faults for other tests."""

import errno
import os
from pathlib import Path

import pytest

from testing.io_faults import KINDS, Call, Faults
from tests.io_errors import needs_shim

pytestmark = needs_shim


def use_files(folder: Path) -> None:
    folder.mkdir()
    with (folder / "a").open("wb", buffering=0) as file:
        file.write(b"x")
        os.fsync(file)
    (folder / "a").rename(folder / "b")
    assert (folder / "b").stat().st_size == len((folder / "b").read_bytes())
    assert os.listdir(folder) == ["b"]
    (folder / "b").unlink()


def use_tensorstore(folder: Path) -> bytes:
    import tensorstore

    store = tensorstore.KvStore.open({"driver": "file", "path": f"{folder}/"}).result()
    store.write("key", b"value").result()
    return store.read("key").result().value


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def run(faults):
    with faults.worker() as worker:
        yield lambda *call: worker.submit(*call).result()


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_call_can_fail_and_only_under_the_folder(faults, run, kind, tmp_path):
    with faults.failing("*", kind, errno.ESTALE) as rule:
        run(use_files, tmp_path / "outside")
        assert rule.seen == 0
        with pytest.raises(OSError, match="Stale"):
            run(use_files, faults.folder / kind)


@pytest.mark.parametrize("kind", ["create", "write", "fsync", "rename", "open", "read"])
def test_it_reaches_tensorstore(faults, run, kind):
    with faults.failing("store/key*", kind, errno.EIO), pytest.raises(ValueError, match="Input/output"):
        run(use_tensorstore, faults.folder / "store")
    assert run(use_tensorstore, faults.folder / "store") == b"value"


def test_a_rule_counts_the_calls_that_match(faults, run):
    with faults.recording() as calls, faults.failing("n?", "mkdir", errno.ENOSPC, after=1, times=2) as rule:
        for name in ["n0", "m", "n1", "n2", "n3"]:
            try:
                run(os.mkdir, faults.folder / name)
            except OSError as error:
                assert error.errno == errno.ENOSPC and not (faults.folder / name).exists()
    errors = {"n0": 0, "m": 0, "n1": errno.ENOSPC, "n2": errno.ENOSPC, "n3": 0}
    assert calls == [Call("mkdir", *pair) for pair in errors.items()]
    assert (rule.seen, rule.failed) == (4, 2)
