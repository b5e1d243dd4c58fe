"""One writer to a folder: on a disk, and where flock is missing or guards only one node."""

import errno
import fcntl
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from llm import UserError, lock
from llm.errors import Fault
from llm.lock import lease
from tests.distributed.locks import ask, expiring, forbid_waiting, holder, hurry
from tests.helpers import thorough


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    hurry(monkeypatch)


def without_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)


def enter(folder):
    with lock.holding(folder, "It is busy.") as check:
        check()


@pytest.mark.parametrize("flocks", ["none", "local", "shared"])
def test_a_live_holder_on_another_node_keeps_us_out_and_a_killed_one_does_not(tmp_path, monkeypatch, flocks):
    if flocks == "none":
        without_flock(monkeypatch)
    with holder(tmp_path, flocks, "other") as other:
        assert lock.is_held(tmp_path)
        with pytest.raises(UserError, match=f"It is busy. .* pid {other.pid} on"):
            enter(tmp_path)
        assert ask(other, "check()") == "ok"
    with expiring(monkeypatch):
        enter(tmp_path)
    assert not lock.is_held(tmp_path) and os.listdir(tmp_path) == [".lock"]


@pytest.mark.parametrize(("flocks", "machine"), [("shared", "container"), thorough("none", "same")])
def test_on_one_machine_a_restart_after_a_kill_does_not_wait(tmp_path, monkeypatch, flocks, machine):
    with holder(tmp_path, flocks, machine), pytest.raises(UserError, match="It is busy"):
        enter(tmp_path)
    forbid_waiting(monkeypatch)
    assert not lock.is_held(tmp_path)
    enter(tmp_path)


@pytest.mark.parametrize("flocks", ["local", "shared"])
def test_a_frozen_holder_loses_the_lock_and_finds_out(tmp_path, monkeypatch, flocks):
    """With shared flocks, this is also a node that has died while its NFS server keeps its locks."""
    with holder(tmp_path, flocks, "other") as other:
        other.send_signal(signal.SIGSTOP)
        with expiring(monkeypatch), lock.holding(tmp_path, "") as check:
            other.send_signal(signal.SIGCONT)
            assert ask(other, "check()").startswith(f"UserError Another process (pid {os.getpid()} on")
            other.stdin.close()
            other.wait()
            check()  # its release has left ours alone
            assert lock.is_held(tmp_path)


def test_a_holder_that_leaves_by_the_watchdog_releases_its_lease(tmp_path):
    with holder(tmp_path, "none", "other") as other:
        ask(other, "watchdog.fail('stalled', 69)")
        assert other.wait() == 69
    assert os.listdir(tmp_path) == [".lock"]


@pytest.mark.parametrize("copy", [shutil.copy2, os.link])
@pytest.mark.parametrize("flocks", [True, False])
def test_a_copy_of_a_locked_folder_is_free(tmp_path, monkeypatch, copy, flocks):
    if not flocks:
        without_flock(monkeypatch)
    forbid_waiting(monkeypatch)
    with lock.holding(tmp_path / "run", "") as check:
        shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=copy)
        assert not lock.is_held(tmp_path / "copy")
        enter(tmp_path / "copy")
        check()


def test_a_folder_is_locked_under_any_name(tmp_path, monkeypatch):
    without_flock(monkeypatch)
    with lock.holding(tmp_path / "run", ""):
        (tmp_path / "link").symlink_to("run")
        with pytest.raises(UserError, match="It is busy"):
            enter(tmp_path / "link")


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_the_clocks_need_not_agree(tmp_path, monkeypatch, skew):
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + skew)
    with holder(tmp_path, "local", "other") as other:
        with pytest.raises(UserError, match="It is busy"):
            enter(tmp_path)
        with monkeypatch.context() as patch:  # in place of the time in which a live holder renews
            patch.setattr(lease.time, "sleep", lambda _: ask(other, "check.__self__._lease._renew()"))
            assert lock.is_held(tmp_path)
    assert not lock.is_held(tmp_path)
    with expiring(monkeypatch):
        enter(tmp_path)


def test_asking_writes_nothing_and_keeps_nobody_out(tmp_path):
    assert not lock.is_held(tmp_path / "absent") and not lock.is_held(tmp_path)
    assert not os.listdir(tmp_path)
    (tmp_path / ".lock").touch()
    with open(tmp_path / ".lock") as asking:  # as `is_held` has it for a moment
        fcntl.flock(asking, fcntl.LOCK_SH)
        threading.Timer(0.1, fcntl.flock, (asking, fcntl.LOCK_UN)).start()
        enter(tmp_path)


def test_a_lease_that_is_deleted_is_a_fault(tmp_path):
    with lock.holding(tmp_path, "") as check:
        (tmp_path / ".lock.lease").unlink()
        with pytest.raises(Fault, match="has lost its lock"):
            check()


def test_a_half_written_lease_does_not_block(tmp_path):
    (tmp_path / ".lock.lease").write_text('{"token": "a')
    enter(tmp_path)


def test_a_full_disk_can_be_locked_to_make_room(tmp_path, monkeypatch):
    def create(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(lease.FileStore, "create", create)
    with lock.holding(tmp_path, "") as check:
        check()
        with pytest.raises(UserError, match="It is busy"):
            enter(tmp_path)


def test_an_unused_new_folder_is_removed(tmp_path):
    enter(tmp_path / "new")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("flocks", [True, False])
def test_those_who_wait_take_turns(tmp_path, monkeypatch, flocks):
    if not flocks:
        without_flock(monkeypatch)
    monkeypatch.setattr(lease.FileStore, "renew_seconds", 0.5)
    (count := tmp_path / "count").write_text("0")

    def add(_):
        with lock.waiting(tmp_path / "lock"):
            before = int(count.read_text())
            time.sleep(0.005)
            count.write_text(str(before + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(12)))
    assert count.read_text() == "12"
