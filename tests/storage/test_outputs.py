"""Claiming an output folder, on a disk and in a bucket."""

import os

import pytest

from llm import UserError, lock, storage
from llm.errors import Fault
from llm.outputs import check_folder, claim_folder
from tests.distributed.locks import hurry

OURS = "job.json", "a job's folder"


@pytest.fixture(params=["disk", pytest.param("gcs", marks=pytest.mark.storage)])
def out(request, tmp_path, monkeypatch):
    """It does not exist yet."""
    hurry(monkeypatch)
    if request.param == "disk":
        return tmp_path / "out"
    return storage.resolve(f"{request.getfixturevalue('gcs')}/{tmp_path.name}/out")


def put(folder, *names):
    for name in names:
        storage.make_folder((folder / name).parent)
        storage.write(folder / name, b"x")


def test_a_new_folder_is_free_and_so_is_one_with_only_leftovers(out):
    assert not check_folder(out, *OURS)
    assert not storage.sizes(out.parent)
    put(out, *lock.NAMES, ".job.json.1234.partial")
    assert not check_folder(out, *OURS)
    put(out, "part-1.tmp")
    assert not check_folder(out, *OURS, leftovers=["part-*"])
    with pytest.raises(UserError, match="already exists and is not a job's folder"):
        check_folder(out, *OURS)


def test_a_folder_with_the_marker_is_ours_whatever_else_it_holds(out):
    put(out, "job.json", "notes.txt")
    assert check_folder(out, *OURS)


@pytest.mark.parametrize("name", ["out", "out/notes.txt", "out/.hidden", "out/inner/job.json"])
def test_a_file_or_a_folder_of_the_user_s_is_refused_and_left_alone(out, name):
    put(out.parent, name)
    before = storage.sizes(out)
    with pytest.raises(UserError, match="Choose another --out"), claim_folder(out, *OURS):
        pass
    assert storage.sizes(out) == before and storage.read(out.parent / name) == b"x"


def test_a_claim_keeps_others_out_until_it_ends(out):
    with claim_folder(out, *OURS) as check_lock:
        put(out, "job.json")
        with pytest.raises(UserError, match="Another process is writing"), claim_folder(out, *OURS):
            pass
        check_lock()
    with claim_folder(out, *OURS) as check_lock:
        storage.remove([out / ".lock.lease"])
        with pytest.raises(Fault, match="has lost its lock"):
            check_lock()


def test_what_appears_just_before_the_lock_is_taken_is_noticed(out, monkeypatch):
    acquire = lock.acquire
    monkeypatch.setattr(lock, "acquire", lambda *arguments: put(out, "result") or acquire(*arguments))
    with pytest.raises(UserError, match="already exists"), claim_folder(out, *OURS):
        pass
    assert not lock.is_held(out)


def test_a_claim_that_writes_nothing_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError), claim_folder(tmp_path / "out", *OURS):
        raise ZeroDivisionError
    assert not os.listdir(tmp_path)
