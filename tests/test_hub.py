"""Fetching from the hub, against a small one on this machine."""

import hashlib
import json
import re
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_api, snapshot_download

from llm import UserError
from llm.convert.opening import open_model
from llm.errors import Fault
from llm.hub import commit, fetch
from testing.loopback import in_background

FILES = {path.name: path.read_bytes() for path in (Path(__file__).parent / "stored/imported").iterdir()}
TAGGED = "7" * 40


class BusyHub(BaseHTTPRequestHandler):
    """Every model has `FILES` and the tag `v1`, and gets a new commit whenever its newest is looked up."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked.append(path)
        if failure := self.server.failure(len(self.server.asked)):
            self.answer(*failure)
        elif file := re.fullmatch(r"/\w+/\w+/resolve/(\w{40})/(.+)", path):
            body = FILES[file[2]]
            self.answer(200, body, {"X-Repo-Commit": file[1], "ETag": hashlib.sha1(body).hexdigest()})
        elif path.endswith("/resolve/main/config.json"):
            self.answer(200, FILES["config.json"], {"X-Repo-Commit": TAGGED, "ETag": "0"})
        elif "/tree/" in path and "mirrored" in path and TAGGED not in path:
            self.answer(404, b"")
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
                for name, body in FILES.items()
            ]
            self.answer(200, json.dumps(tree).encode())
        elif model := re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/(main|v1))?", path):
            commit = TAGGED if model[2] == "v1" else f"{len(self.server.asked):040x}"
            self.answer(200, json.dumps({"id": model[1], "sha": commit}).encode())
        else:
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), BusyHub)
    server.asked, server.failure = [], lambda number: None
    with in_background(server) as at:
        endpoint = f"http://{at}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield SimpleNamespace(model=f"hf:someone/{uuid.uuid4().hex}", asked=server.asked, server=server)


def test_all_files_come_from_one_commit_while_the_branch_moves(hub):
    folder = open_model(hub.model).folder
    assert (folder / "model.safetensors").read_bytes() == FILES["model.safetensors"]
    assert open_model(hub.model).folder == folder
    assert {path.split("/")[4] for path in hub.asked if "/resolve/" in path} == {folder.name}


@pytest.mark.parametrize("revision", ["v1", TAGGED])
def test_a_revision_is_honoured(hub, revision):
    assert fetch(hub.model, ["config.json"]).name != TAGGED
    assert fetch(f"{hub.model}@{revision}", ["config.json"]).name == TAGGED


def test_a_mirror_that_describes_a_commit_that_it_lacks_gives_the_one_that_it_serves(hub):
    folder = open_model(hub.model + "mirrored").folder
    assert (folder.name, (folder / "model.safetensors").read_bytes()) == (TAGGED, FILES["model.safetensors"])


def test_the_files_that_another_program_cached_are_not_taken_for_all(hub):
    name = hub.model.removeprefix("hf:") + "mirrored"
    cache = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    (cache / "snapshots" / commit(name, "").resolved).mkdir(parents=True)
    assert (fetch(f"hf:{name}", ["config.json"]) / "config.json").is_file()


def test_an_unknown_revision_is_named(hub):
    with pytest.raises(UserError, match=f"Could not fetch {hub.model}@v2"):
        fetch(f"{hub.model}@v2", ["config.json"])


def test_offline_only_what_was_fetched_opens(hub, monkeypatch):
    name = hub.model.removeprefix("hf:")
    folder = Path(snapshot_download(name))
    hub.asked.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model(hub.model).folder == folder
    with pytest.raises(UserError, match="offline mode is enabled"):
        open_model(hub.model + "x")
    assert not hub.asked


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)


@pytest.mark.parametrize("first", [1, 2, 3])
def test_an_outage_is_retried_and_then_a_fault(hub, no_backoff, first):
    hub.server.failure = lambda number: (503, b"") if number >= first else None
    with pytest.raises(Fault, match=f"Could not fetch {hub.model}: .*Check the network"):
        fetch(hub.model, ["config.json"])
    ends = len(hub.asked) + 3
    hub.server.failure = lambda number: (503, b"") if number < ends else None
    assert (fetch(hub.model, ["config.json"]) / "config.json").read_bytes() == FILES["config.json"]


@pytest.mark.parametrize(("status", "code"), [(401, "RepoNotFound"), (403, "GatedRepo")])
def test_a_wrong_name_or_a_gated_model_is_a_mistake(hub, status, code):
    hub.server.failure = lambda number: (status, b"", {"X-Error-Code": code})
    with pytest.raises(UserError, match="A gated or private model needs HF_TOKEN"):
        fetch(hub.model, ["config.json"])
    assert len(hub.asked) == 1
