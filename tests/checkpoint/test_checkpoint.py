"""Checkpoints on storage that fails. Cases that need real I/O errors run in one worker, under io_faults."""

import errno
import gc
import os
import re
import shutil
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm import failures
from llm.checkpoint import files, orbax_io, restoring, saving
from llm.errors import Fault, UserError
from testing.io_faults import READS, WRITES, Faults
from tests.data.brevity import examples
from tests.helpers import mesh, thorough

X = np.arange(3000, dtype=np.float32).reshape(3, 1000)
STORED = Path(__file__).parents[1] / "stored"


def save(folder, step=1, prune=False, x=X):
    saver = saving.Saver(folder)
    try:
        on_commit = (lambda: files.delete(folder / str(step - 1))) if prune else lambda: None
        saver.save(step, {"params": {"x": jnp.asarray(x)}}, {"note": step}, on_commit)
    finally:
        saver.close()


def like(shape=X.shape, dtype=X.dtype):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.sharding.SingleDeviceSharding(jax.devices()[0]))


def restore(folder, step=1):
    np.testing.assert_equal(np.asarray(restoring.restore(folder, step, "params", {"x": like()})["x"]), X)


def export(folder, step=1):
    assert restoring.stored_shapes(folder, step, "params")["x"].shape == X.shape
    np.testing.assert_equal(np.stack(list(restoring.read_layers(folder, [step], "params", ["x"]))), X)


def outcome(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return f"{type(failures.translated(error)).__name__}: {error}"
    return "passed"


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and cc")
    return Faults(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def run(faults):
    with faults.worker() as worker:
        yield lambda *call: worker.submit(outcome, *call).result()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    save(folder := tmp_path_factory.mktemp("saved"))
    return folder


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "checkpoints")


def each_call(faults, kinds, error, times, action, stride=1):
    """Fails the first call, then the second, and so on, for as long as `action` makes that many."""
    for after in range(0, 1000, stride):
        with faults.failing("*", kinds, error, after, times) as rule:
            result = action()
        if not rule.failed:
            assert after and result == "passed"
            return
        yield result


@pytest.mark.parametrize("read", [restore, thorough(export)])
@pytest.mark.parametrize(
    ("error", "times", "allowed"),
    [
        (errno.EIO, 1, "passed"),
        (errno.ENOENT, 1, "passed"),
        thorough(errno.ESTALE, None, "passed|Fault"),
        thorough(errno.ENOENT, None, "passed|Fault"),
        thorough(errno.EACCES, None, "passed|UserError: .*permissions"),
    ],
)
def test_no_error_at_any_read_is_taken_for_damage(faults, run, saved, read, error, times, allowed):
    for result in each_call(faults, READS, error, times, lambda: run(read, saved)):
        assert re.match(allowed, result)


@pytest.mark.parametrize("error", [errno.EIO, errno.ENOENT, errno.EACCES])
def test_reads_that_always_fail(faults, run, saved, error):
    with faults.failing("*/d/*", "open", error):
        for read in (restore, export):
            assert run(read, saved).startswith("UserError" if error == errno.EACCES else "Fault")


DAMAGE = {
    "deleted": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "inverted": lambda path: path.write_bytes(bytes(byte ^ 255 for byte in path.read_bytes())),
}


@pytest.mark.parametrize("read", [restore, export])
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_to_any_file_is_proven_or_harmless(copy, read, kind):
    results = set()
    for path in list(filter(Path.is_file, copy.rglob("*"))):
        whole = path.read_bytes()
        DAMAGE[kind](path)
        result = outcome(read, copy)
        assert re.match("passed|Unreadable", result), path
        results.add(result)
        path.write_bytes(whole)
    assert len(results) > 3


@pytest.mark.parametrize("read", [restore, export])
def test_wrong_values_that_a_second_read_does_not_give_are_no_damage(copy, monkeypatch, read):
    (path,) = (path for path in copy.glob("1/params/ocdbt.*/d/*") if X.tobytes() in path.read_bytes())
    whole = path.read_bytes()
    path.write_bytes(whole.replace(X.tobytes(), (X + 1).tobytes()))
    monkeypatch.setattr(files, "_reopen", lambda folder: path.write_bytes(whole))
    assert re.match("passed" if read is restore else "Fault: Two reads", outcome(read, copy))


def test_weights_that_are_read_in_a_narrower_type_are_verified_as_stored(copy):
    narrow = {"x": like(dtype=jnp.bfloat16)}
    found = restoring.restore(copy, 1, "params", narrow, partly=True)["x"]
    assert found.dtype == jnp.bfloat16 and np.array_equal(found, X.astype(jnp.bfloat16))
    for path in copy.glob("1/params/ocdbt.*/d/*"):
        path.write_bytes(path.read_bytes().replace(X.tobytes(), (X + 1).tobytes()))
    with pytest.raises(files.Unreadable, match="not what was saved"):
        restoring.restore(copy, 1, "params", narrow, partly=True)


def test_an_unknown_error_is_no_damage(saved, monkeypatch):
    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        restore(saved)


@pytest.mark.parametrize(
    "tree",
    [{"y": like()}, {"x": like(), "y": like()}, {"x": like((3, 999))}, {"x": like(dtype=jnp.bfloat16)}],
)
def test_a_tree_of_another_model_is_no_damage(saved, tree):
    assert re.match("UserError: .* does not fit", outcome(restoring.restore, saved, 1, "params", tree))


@pytest.mark.parametrize("read", [restore, export])
@pytest.mark.parametrize("loss", ["notes", "notes and the list", "{}", '{"mixed_checksums": {}}'])
def test_a_checkpoint_that_has_lost_its_checksums_is_damaged(copy, read, loss):
    if loss.startswith("notes"):
        shutil.rmtree(copy / "1/notes")
    else:
        (copy / "1/notes/metadata").write_text(loss)
    if loss.endswith("list"):
        (copy / "1/_CHECKPOINT_METADATA").unlink()
    with pytest.raises(files.Unreadable, match="its notes"):
        read(copy)


def test_a_checkpoint_of_format_1_never_had_notes_and_one_of_format_2_did(tmp_path):
    assert restoring.read_notes(STORED / "run/checkpoints", 3) == {}
    shutil.copytree(STORED / "lstm/checkpoints/3", tmp_path / "3", ignore=shutil.ignore_patterns("notes"))
    with pytest.raises(files.Unreadable, match="its notes"):
        restoring.read_notes(tmp_path, 3)


def test_orbax_opens_a_checkpoint_by_itself(saved):
    with ocp.CheckpointManager(saved, options=ocp.CheckpointManagerOptions(read_only=True)) as manager:
        found = manager.restore(1)
    np.testing.assert_equal(np.asarray(found["params"]["x"]), X)
    assert found["notes"]["note"] == 1


@pytest.mark.parametrize(
    ("kinds", "error", "times", "stride", "allowed"),
    [
        ("write rename", errno.EIO, 1, 1, "passed"),
        thorough("create mkdir unlink", errno.EIO, 1, 2, "passed"),
        thorough(READS, errno.ESTALE, 1, 1, "passed"),
        thorough("fsync", errno.EIO, 1, 2, "passed|Fault"),
        thorough(WRITES, errno.ENOSPC, None, 5, "Fault.*Make room"),
        thorough(f"{WRITES} unlink", errno.EIO, None, 7, "Fault"),
        thorough(f"{WRITES} unlink", errno.EACCES, None, 7, "UserError.*permissions"),
    ],
)
def test_an_error_at_any_call_of_a_save_leaves_only_whole_checkpoints(
    faults, run, saved, tmp_path, kinds, error, times, stride, allowed
):
    def save_and_prune():
        shutil.rmtree(tmp_path)
        shutil.copytree(saved, tmp_path)
        return run(save, tmp_path, 2, True)

    for result in each_call(faults, kinds, error, times, save_and_prune, stride):
        assert re.match(allowed, result, re.DOTALL)
        steps = files.saved_steps(tmp_path)
        assert steps == [2] if result == "passed" else steps
        for step in steps:
            export(tmp_path, step)


def test_a_checkpoint_is_durable_before_an_older_one_is_touched(faults, run, copy):
    with faults.recording() as calls:
        assert run(save, copy, 2, True) == "passed"
    calls = [(kind, faults.folder / path) for kind, path, _ in calls]
    commit = next(n for n, (kind, path) in enumerate(calls) if kind == "rename" and path.match("2.*-tmp"))
    staged, synced = calls[commit][1], {path for kind, path in calls[:commit] if kind == "fsync"}
    for path in (copy / "2", *(copy / "2").rglob("*")):
        path = staged / path.relative_to(copy / "2")
        names = (path.name, f"{path.name}.__lock", f".{path.name}.*.partial")  # as it was before its rename
        assert any(each.parent == path.parent and each.match(name) for each in synced for name in names), path
    assert ("fsync", copy) in calls[commit : calls.index(("rename", copy / "1"))]


def save_in_many_chunks(folder):
    before, orbax_io.CHUNK_BYTES = orbax_io.CHUNK_BYTES, 1 << 20
    try:
        save(folder, 2, True, np.ones((16, 1 << 18), np.float32))
    finally:
        orbax_io.CHUNK_BYTES = before
        assert not [each for each in threading.enumerate() if type(each).__module__.startswith("orbax")]


@pytest.mark.parametrize("after", [after if after in (0, 3, 7) else thorough(after) for after in range(8)])
def test_no_writer_outlives_a_failed_save(faults, run, copy, after):
    with faults.failing("*/params/*", "create", errno.EACCES, after, times=1):  # the other writes succeed
        assert re.match("UserError: Step 2 could not be saved", run(save_in_many_chunks, copy))
    with faults.recording() as late:
        assert run(gc.collect) == "passed"
    assert not late
    (leftover,) = set(copy.iterdir()) - {copy / "1"}
    assert leftover.is_file()  # so nothing can be written under its name
    saving.Saver(copy).close()
    assert [path.name for path in copy.iterdir()] == ["1"]


def test_a_failed_save_deletes_nothing_however_it_is_noticed(copy, monkeypatch):
    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "finalize", full)
    saver = saving.Saver(copy)
    saver.save(2, {"params": {"x": jnp.asarray(X)}}, on_commit=lambda: files.delete(copy / "1"))
    with pytest.raises(Fault, match=r"Step 2 could not be saved.*No space"):
        while True:
            saver.check()
    saver.close()
    assert files.saved_steps(copy) == [1]
    saving.Saver(copy).close()
    assert [path.name for path in copy.iterdir()] == ["1"]


def test_a_folder_that_cannot_be_emptied_is_a_fault_and_no_checkpoint(faults, run, copy):
    with faults.failing("*/1.*", "unlink", errno.ENOTEMPTY, after=2):
        assert re.match("Fault: .*1 could not be deleted", run(save, copy, 2, True))
    assert files.saved_steps(copy) == [2]


def test_nothing_of_the_users_is_overwritten_or_cleared(copy):
    for name in ("007", "1.old", "best"):
        (copy / name).mkdir()
    with pytest.raises(UserError, match="never overwritten"):
        save(copy, x=X + 1)
    assert {path.name for path in copy.iterdir()} == {"007", "1", "1.old", "best"}
    assert files.saved_steps(copy) == [1]
    restore(copy)


@pytest.mark.parametrize("error", [errno.EMFILE, errno.ENOTSUP, errno.ENOSYS])
def test_a_mount_that_cannot_rename_folders_is_refused_before_any_save(faults, run, tmp_path, error):
    with faults.failing("*", "rename", error):
        assert re.match("UserError: .* --out gs://", run(saving.Saver, tmp_path))
    assert not list(tmp_path.iterdir())


def test_listing_and_deleting_need_no_jax():
    code = f"import sys, {files.__name__}; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def test_layers_are_read_without_holding_their_stack(tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_io, "CHUNK_BYTES", 1 << 20)
    x = np.random.default_rng(0).random((32, 512, 512), np.float32)
    save(tmp_path, x=x)

    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    before = bytes_read()
    tracemalloc.start()
    try:
        for found, layer in zip(restoring.read_layers(tmp_path, [1], "params", ["x"]), x, strict=True):
            assert np.array_equal(found, layer)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * x[0].nbytes
    assert x.nbytes <= bytes_read() - before < 1.5 * x.nbytes  # each chunk has a part of every layer


@examples(4, 8)
@given(
    shape=st.sampled_from([(6,), (4, 6), (3, 4, 6)]),
    chunk_bytes=st.tuples(st.integers(4, 200), st.integers(4, 200)),
    split=st.booleans(),
)
def test_layers_are_right_whatever_the_chunks(tmp_path_factory, shape, chunk_bytes, split):
    folder, x = tmp_path_factory.mktemp("chunks"), np.random.default_rng(0).random(shape, np.float32)
    spec = jax.P(*[None] * (len(shape) - 1), "fsdp") if split else jax.P()
    sharding = jax.NamedSharding(mesh(data=2, fsdp=2), spec)  # each replica writes a part
    with pytest.MonkeyPatch.context() as patch:
        for step, size in enumerate(chunk_bytes):
            patch.setattr(orbax_io, "CHUNK_BYTES", size)
            save(folder, step, x=jax.device_put(x + step, sharding))
        layers = list(restoring.read_layers(folder, [0, 1], "params", ["x"]))
    np.testing.assert_equal(np.stack(layers), (x + (x + 1)) / 2)


def test_saves_leave_no_array_thread_or_open_file_behind(tmp_path):
    saver, held = saving.Saver(tmp_path), []
    for step in range(1, 9):
        saver.save(step, {"params": {"x": jnp.arange(9.0) + step}})
        saver.wait()
        gc.collect()
        held.append((len(jax.live_arrays()), threading.active_count(), len(os.listdir("/proc/self/fd"))))
    saver.close()
    assert all(last <= early for last, early in zip(held[-1], held[2], strict=True))
