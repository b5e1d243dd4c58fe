import importlib.util

import pytest

from llm import UserError, storage
from llm.errors import Fault
from llm.readers.inputs import open_inputs

pytestmark = pytest.mark.storage


def test_files_are_written_listed_read_and_removed(url):
    folder = storage.resolve(url + "/")
    assert (str(folder), storage.is_remote(folder), storage.sizes(folder)) == (url, True, {})
    storage.write(folder / "a b+é", b"0123456789")
    storage.write(storage.resolve(url + "-sibling") / "other", b"x")
    assert storage.sizes(folder) == {"a b+é": 10}
    spans = [(2, 5), (8, 20), (3, 3), (10, 20)]
    assert [storage.read(folder / "a b+é", *span) for span in spans] == [b"234", b"89", b"", b""]
    assert (storage.local_folder(folder, ["a*"]) / "a b+é").read_bytes() == b"0123456789"
    storage.remove([folder / "a b+é", folder / "absent"])
    assert storage.sizes(folder) == {}
    with pytest.raises(FileNotFoundError):
        storage.read(folder / "a b+é", 0, 1)


@pytest.mark.parametrize("data", [b"", b"\n\r\n", b"a\r", b"\r" * (9 << 20)], ids=len)
def test_an_upload_keeps_every_byte(url, tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    storage.upload(tmp_path / "file", path := storage.resolve(url) / "a b+é")
    assert storage.read(path, 0, len(data) + 1) == data


def test_a_missing_bucket_is_named(url):
    with pytest.raises(UserError, match=r"no bucket \w+://llm-tests-absent\. .*(create|mb) "):
        storage.resolve(url.replace("llm-tests", "llm-tests-absent"))


def test_a_refusal_says_how_to_log_in(url, traffic):
    traffic.refuse = lambda request: 403
    with pytest.raises(UserError, match=f"Access to {url} was refused.*(gcloud auth|aws configure)"):
        storage.resolve(url)


@pytest.mark.parametrize("status", [500, 503])
def test_passing_failures_are_retried(url, traffic, no_backoff, status):
    path = storage.resolve(url) / "file"
    statuses = iter([status, status, None] * 2)
    traffic.refuse = lambda request: next(statuses)
    storage.write(path, b"text")
    assert (storage.read(path, 0, 4), list(statuses)) == (b"text", [])


def test_a_lasting_failure_is_unavailable(url, traffic, no_backoff):
    path = storage.resolve(url) / "file"
    traffic.refuse = lambda request: 500
    for request in (lambda: storage.read(path, 0, 4), lambda: storage.sizes(path.parent)):
        with pytest.raises(Fault, match=url):
            request()


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("https://example.invalid/a", "gs:// or s3://"),
        ("gs:///a", "names no bucket"),
        ("s3:/a/b", "lacks a slash"),
    ],
)
def test_a_url_that_cannot_work_is_refused(isolated, location, message):
    with pytest.raises(UserError, match=message):
        storage.resolve(location)


def test_a_missing_client_names_its_extra(isolated, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"needs s3fs\. Run: pip install"):
        storage.resolve("s3://llm-tests/a")


def test_removing_a_tree_removes_a_hierarchical_buckets_folders_and_no_others(gcs, traffic):
    root = storage.resolve(f"{gcs}/hierarchical")
    storage.write(root / "4/params/d/chunk", b"x")
    storage.write(root / "40/kept", b"x")
    others = {"hierarchical/", "hierarchical/40/", "hierarchical/40/empty/"}
    traffic.folders = others | {f"hierarchical/4/{name}" for name in ("", "params/", "params/d/", "notes/")}
    storage.remove_tree(root / "4")
    assert (traffic.folders, list(storage.sizes(root))) == (others, ["40"])
    storage.remove_tree(root / "4")


def test_a_glob_loses_no_folder_to_a_failed_listing(url, traffic, no_backoff):
    for name in ("a/x.txt", "b/x.txt", "b/y.md"):
        storage.write(storage.resolve(url) / name, b"text")
    traffic.reset()
    assert [source.name for source in open_inputs([f"{url}/*/*.txt"])] == [f"{url}/{n}/x.txt" for n in "ab"]
    last = traffic.requests[-1]
    traffic.refuse = lambda request: 500 if request == last else None
    with pytest.raises(Fault):
        open_inputs([f"{url}/*/*.txt"])
