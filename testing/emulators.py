"""Google Cloud Storage and S3 on loopback, in threads of this process, which child processes reach too."""

import contextlib
import dataclasses
import functools
import http.server
import logging
import os
import socket
import tempfile
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

from testing.loopback import in_background

BUCKET = "llm-tests"


class Request(NamedTuple):
    method: str
    path: str
    """Unquoted, with its query."""
    range: str | None


@dataclasses.dataclass
class Traffic:
    """What the emulators are asked, and how they misbehave."""

    requests: list[Request] = dataclasses.field(default_factory=list)
    latency: float = 0
    refuse: Callable[[Request], int | None] = lambda request: None
    """Gives the HTTP status with which a request fails, or None to let it through."""
    folders: set[str] = dataclasses.field(default_factory=set)
    """Those of a hierarchical namespace in GCS. They stay until they are deleted, whatever is in them."""

    def reset(self) -> None:
        vars(self).update(vars(Traffic()))

    def admit(self, method: str, path: str, span: str | None) -> int | None:
        self.requests.append(request := Request(method, urllib.parse.unquote(path), span))
        time.sleep(self.latency)
        return self.refuse(request)


TRAFFIC = Traffic()


def _endpoints(gcs: str | None = None, s3: str | None = None) -> dict[str, str]:
    names = {"STORAGE_EMULATOR_HOST": gcs, "TENSORSTORE_GCS_HTTP_URL": gcs, "AWS_ENDPOINT_URL": s3}
    return {name: f"http://{address}" for name, address in names.items() if address}


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Hides all credentials, and points every client at a port of ours that refuses connections.

    Orbax and etils ask Google's control service about a bucket if they find any credentials, whatever
    `STORAGE_EMULATOR_HOST` says. So there must be none to find.
    """
    with socket.socket() as closed, tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ):
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        for name in list(os.environ):
            if name.startswith(("AWS_", "GOOGLE_", "GCE_", "GCSFS_", "CLOUDSDK_", "FSSPEC_", "BOTO_")):
                del os.environ[name]
        os.environ |= _endpoints(nowhere, nowhere) | {
            "HOME": home,
            "no_proxy": "127.0.0.1",
            "NO_GCE_CHECK": "true",
            "GCE_METADATA_HOST": nowhere,
            "GCE_METADATA_ROOT": nowhere,
            "GCE_METADATA_IP": nowhere,
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "EPATH_USE_TF": "false",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        yield


@contextlib.contextmanager
def _serving(server: http.server.HTTPServer) -> Iterator[str]:
    assert os.environ.get("GOOGLE_AUTH_TOKEN_FOR_TESTING"), "start emulators inside isolated()"
    server.socket.listen(256)  # a prefetcher opens more connections at once than the default queue holds
    with in_background(server) as at:
        yield at


@contextlib.contextmanager
def gcs() -> Iterator[str]:
    """Yields an empty bucket's URL."""
    from gcp_storage_emulator import server
    from gcp_storage_emulator.handlers import buckets
    from gcp_storage_emulator.storage import Storage

    logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)  # it logs each 404
    store, lock = Storage(use_memory_fs=True), threading.Lock()
    buckets.create_bucket(BUCKET, store)

    class Handler(server.RequestHandler):
        """Adds generations and conditions on them, which TensorStore needs and the emulator lacks."""

        generation = "0"

        def answer(self) -> None:
            status = TRAFFIC.admit(self.command, self.path, self.headers["Range"])
            with lock, contextlib.suppress(ConnectionError):  # clients get killed
                if status := status or self.unmet_condition():
                    self.rfile.read(int(self.headers["Content-Length"] or 0))
                    response = server.Response(self)
                    response.status = http.HTTPStatus(status)
                    if status >= 400:
                        response.json({"error": {"code": status, "message": response.status.phrase}})
                    response.close()
                elif answer := TRAFFIC.folders and self.about_folders():
                    response = server.Response(self)
                    response.status = http.HTTPStatus(answer[0])
                    response.json(answer[1])
                    response.close()
                else:
                    server.Router(self).handle(self.command)

        def about_folders(self) -> tuple[int, dict[str, object]] | None:
            """The JSON API: folders.list, in pages of one, folders.delete, and folders as prefixes."""
            url = urllib.parse.urlsplit(self.path)
            query = dict(urllib.parse.parse_qsl(url.query))
            matching = sorted(name for name in TRAFFIC.folders if name.startswith(query.get("prefix", "")))
            if url.path.endswith("/folders"):
                first, *rest = (name for name in matching if name >= query.get("pageToken", ""))
                return 200, {"items": [{"name": first}]} | ({"nextPageToken": rest[0]} if rest else {})
            if name := urllib.parse.unquote(url.path.partition("/folders/")[2]):
                inside = {*TRAFFIC.folders, *store.objects.get(BUCKET, {})} - {name}
                if any(other.startswith(name) for other in inside):
                    return 409, {"error": {"code": 409, "message": "The folder is not empty."}}
                TRAFFIC.folders.remove(name)
                return 200, {}
            if query.get("includeFoldersAsPrefixes") == "true":
                level = [name for name in matching if "/" not in name[len(query["prefix"]) : -1]]
                return 200, {"prefixes": level}
            return None

        def unmet_condition(self) -> int | None:
            url = urllib.parse.urlsplit(self.path)
            query = dict(urllib.parse.parse_qsl(url.query))
            name = query.get("name") or urllib.parse.unquote(url.path.partition("/o/")[2])
            self.generation = str(store.objects.get(BUCKET, {}).get(name, {}).get("generation", 0))
            if self.generation == "0" and self.command == "GET":
                return None
            if query.get("ifGenerationMatch", self.generation) != self.generation:
                return 412
            return 304 if query.get("ifGenerationNotMatch") == self.generation else None

        def end_headers(self) -> None:
            if self.command == "GET" and self.generation != "0":
                self.send_header("x-goog-generation", self.generation)
            super().end_headers()

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    # The emulator's own server takes one request at a time, so latencies would add up.
    with _serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, store))) as at:
        os.environ |= _endpoints(gcs=at)
        yield f"gs://{BUCKET}"


@contextlib.contextmanager
def s3() -> Iterator[str]:
    """Yields an empty bucket's URL."""
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug import Request, Response, serving

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    # moto's objects share a file position between readers.
    moto, lock = create_backend_app("s3"), threading.Lock()
    codes = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}

    @Request.application
    def app(request: Request) -> Response:
        if status := TRAFFIC.admit(request.method, request.full_path, request.headers.get("Range")):
            error = f"<Code>{codes[status]}</Code><Message>{http.HTTPStatus(status).phrase}</Message>"
            return Response(f"<Error>{error}</Error>", status)
        with lock:
            return Response.from_app(moto, request.environ, buffered=True)

    with _serving(serving.make_server("127.0.0.1", 0, app, threaded=True)) as at:
        os.environ |= _endpoints(s3=at)
        urllib.request.urlopen(urllib.request.Request(f"http://{at}/{BUCKET}", method="PUT")).close()
        yield f"s3://{BUCKET}"
