"""Inputs on a web server, which counts requests and may fail now and then, or for good."""

import gzip
import io
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from llm import UserError
from llm.errors import Fault
from llm.readers.base import ReadOptions
from llm.readers.inputs import Texts, open_inputs
from llm.readers.parts import Partition
from testing.loopback import in_background
from tests.helpers import stories, thorough

TEXTS = stories(200, 0)
QUERY = "?expires=1&signature=0123abcd"


def stored():
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
    pq.write_table(pa.table({"text": TEXTS}), table := io.BytesIO(), row_group_size=100)
    return {"/a.jsonl": lines, "/a.jsonl.gz": gzip.compress(lines), "/a.parquet": table.getvalue()}


class Server(BaseHTTPRequestHandler):
    """`fault` has a request's number, and gives None, a status, or `cut` to hang up halfway."""

    def do_GET(self):
        self.server.count += 1
        fault = self.server.fault(self.server.count)
        body = self.server.files.get(self.path.removesuffix(QUERY))
        if isinstance(fault, int) or body is None:
            return self.send_error(fault if isinstance(fault, int) else 404)
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        body = body[int(span[1]) : int(span[2]) + 1] if span else body
        if self.command == "GET":
            self.server.sent.append(len(body))
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", len(body))
        if not self.server.ranges:
            self.send_header("Accept-Ranges", "none")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Server)
    server.files, server.count, server.fault, server.ranges = stored(), 0, lambda number: None, True
    server.sent = []
    with in_background(server) as at:
        server.url = f"http://{at}"
        yield server


def read(web, name, fault):
    web.count, web.fault = 0, fault
    return list(Texts(open_inputs([web.url + name])))


@pytest.mark.parametrize(
    ("name", "ranges", "fault"),
    [
        ("/a.jsonl", True, 503),
        ("/a.jsonl", False, "cut"),
        ("/a.parquet", True, "cut"),
        thorough("/a.jsonl", True, "cut"),
        thorough("/a.jsonl", False, 503),
        thorough("/a.jsonl.gz", True, 503),
        thorough("/a.jsonl.gz", True, "cut"),
        thorough("/a.parquet", True, 503),
    ],
)
def test_any_request_may_fail_once_and_an_outage_is_a_fault(web, name, ranges, fault):
    web.ranges = ranges
    assert read(web, name + QUERY, lambda number: None) == TEXTS
    for first in range(1, web.count + 1):
        assert (
            read(web, name + QUERY, lambda n, first=first: fault if first <= n <= first + 1 else None)
            == TEXTS
        )
        with pytest.raises(Fault, match=rf"^{web.url}{name}\?\*\*\*: .*Check the network") as error:
            read(web, name + QUERY, lambda n, first=first: fault if n >= first else None)
        assert "0123abcd" not in str(error.value)


def test_a_wrong_name_and_a_refusal_are_mistakes(web):
    with pytest.raises(UserError, match=r"No file matches \S+/b.jsonl\?\*\*\*\."):
        read(web, "/b.jsonl" + QUERY, lambda number: None)
    with pytest.raises(UserError, match=r"a.jsonl\?\*\*\* was refused \(HTTP status 403\).*expired"):
        read(web, "/a.jsonl" + QUERY, lambda number: 403)
    with pytest.raises(UserError, match="Give the whole URL again"):
        read(web, "/a.jsonl?***", lambda number: None)


def test_a_file_that_is_replaced_during_a_retry_is_not_joined_to_the_old(web):
    (source,) = open_inputs([f"{web.url}/a.jsonl"])
    with pytest.raises(UserError, match="changed while it was read"), source.source.open() as file:
        web.files["/a.jsonl"] += b"\n"
        web.count, web.fault = 0, lambda number: 503 if number == 1 else None
        file.read()


def test_no_signature_is_printed_or_stored(web, cli, tmp_path, monkeypatch):
    web.files["/a.jsonl"] += b"not JSON\n"
    monkeypatch.setattr("llm.prepare.output.OutputFolder.clear", lambda *_, **__: None)  # keeps the markers
    command = ["data", "prepare", f"{web.url}/a.jsonl{QUERY}", "--tokenizer", "bytes", "--skip-bad"]
    shown = cli(*command, "--out", tmp_path / "corpus").err
    written = b"".join(path.read_bytes() for path in (tmp_path / "corpus").iterdir()).decode("latin-1")
    for text in (shown, written):
        assert "a.jsonl?***:201" in text
        assert "0123abcd" not in text


def large(name, rows):
    """Each row has 16 kB, in two columns."""
    row = {"text": "a" * 12_000, "html": "b" * 4_000}
    if name == "a.jsonl":
        return (json.dumps(row) + "\n").encode() * rows
    table, file = pa.Table.from_pylist([row] * 100), pa.BufferOutputStream()
    table = pa.concat_tables([table] * (rows // 100))
    if name == "a.arrow":
        with pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)
    else:
        group = 100 if name == "small groups.parquet" else rows
        pq.write_table(table, file, group, compression="none", use_dictionary=False, write_batch_size=50)
    return memoryview(file.getvalue())


@pytest.mark.parametrize(
    "name", ["small groups.parquet", *map(thorough, ["one group.parquet", "a.arrow", "a.jsonl"])]
)
def test_a_gigabyte_takes_under_50_requests_of_bounded_size(web, name):
    def requests(rows):
        path = f"/{name.replace(' ', '-')}"
        web.files[path], web.count, web.sent = large(name, rows), 0, []
        plan = Partition(open_inputs([web.url + path], ReadOptions(all_fields=True)))
        assert sum(len(record.load().text) for part in plan.parts() for record in part) == 12_000 * rows
        return web.count

    to_open = requests(100)
    assert requests(10_000) - to_open < 50 * 0.16
    assert max(web.sent) < 70e6 and sum(web.sent) < 1.5 * 160e6
