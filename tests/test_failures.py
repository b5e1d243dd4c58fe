"""The classifier, on errors that the libraries themselves make; retries; and redaction."""

import errno
import logging
import os
import pickle
import socket
import ssl
import sys
import urllib.error

import jax
import pytest
import tensorstore
from hypothesis import given
from hypothesis import strategies as st

from llm import failures, storage
from llm.cli import console, process
from llm.errors import Damaged, Fault, UserError
from llm.failures import Kind, classify, is_missing, redacted

pytest.importorskip("s3fs", reason="only the locked environment has the storage clients")
import aiohttp
import botocore.exceptions
import gcsfs.retry
import google.auth.exceptions as auth
import httpx
import requests
import s3fs.errors

SIGNED = "https://bucket.example/a.jsonl?X-Goog-Date=20260101&X-Goog-Signature=0123abcd"


def system(code):
    return OSError(code, os.strerror(code), "/data/file")


def caused(error, cause):
    error.__cause__ = cause
    return error


def raised(action):
    with pytest.raises(Exception) as caught:
        action()
    return caught.value


def from_s3(code, status):
    answer = {"Error": {"Code": code, "Message": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return s3fs.errors.translate_boto_error(botocore.exceptions.ClientError(answer, "GetObject"))


def from_gcs(status):
    return raised(lambda: gcsfs.retry.validate_response(status, b"text", "b/bucket"))


def refresh_in_gcsfs(cause):
    return caused(gcsfs.retry.HttpError({"code": 401, "message": "Invalid Credentials"}), cause)


CASES = {
    Kind.TRANSIENT: [
        *map(system, (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ESHUTDOWN, errno.ENOSPC, errno.EDQUOT)),
        refresh_in_gcsfs(auth.RefreshError("internal_failure", retryable=True)),
        refresh_in_gcsfs(caused(auth.RefreshError("no metadata server"), auth.TransportError("reset"))),
        from_s3("SlowDown", 503),
        from_s3("RequestTimeout", 400),
        botocore.exceptions.EndpointConnectionError(endpoint_url="http://127.0.0.1"),
        caused(FileNotFoundError("http://127.0.0.1/a"), aiohttp.ServerDisconnectedError()),
        urllib.error.URLError(socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")),
        requests.ReadTimeout(),
        httpx.ConnectError("refused"),
        caused(Exception("Orbax's wrapper"), ValueError("UNAVAILABLE: Failed to read [os_error_code='116']")),
        ValueError("ABORTED: All 32 retry attempts failed"),
        Exception("Input/output error (os error 5)"),
        caused(Damaged("cut short"), system(errno.EIO)),
        RuntimeError("Unable to initialize backend 'cuda': FAILED_PRECONDITION: No visible GPU devices."),
        caused(aiohttp.ClientPayloadError(), aiohttp.http_exceptions.ContentLengthError("cut short")),
        jax.errors.JaxRuntimeError("DATA_LOSS: uncorrectable memory error"),
    ],
    Kind.MISTAKE: [
        *map(system, (errno.EACCES, errno.EROFS, errno.ENOENT, errno.EPIPE)),
        UserError("The text 'DATA_LOSS: (os error 5)' is not a number."),
        refresh_in_gcsfs(auth.RefreshError("invalid_grant")),
        auth.DefaultCredentialsError(),
        from_s3("AccessDenied", 403),
        from_s3("ACodeThatS3fsTurnsIntoEIO", 400),
        botocore.exceptions.NoCredentialsError(),
        caused(httpx.ConnectError("no"), ssl.SSLCertVerificationError()),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"),
    ],
    Kind.DAMAGE: [caused(Damaged("is missing"), system(errno.ENOENT))],
    Kind.UNKNOWN: [
        KeyError("a"),
        ValueError("shapes differ"),
        jax.errors.JaxRuntimeError("INVALID_ARGUMENT: a"),
    ],
}


@pytest.mark.parametrize(
    ("kind", "error"), [(kind, error) for kind in CASES for error in CASES[kind]], ids=repr
)
def test_an_error_has_its_kind_also_in_another_process(kind, error):
    assert classify(error) is kind
    if kind is not Kind.UNKNOWN:
        assert classify(pickle.loads(pickle.dumps(failures.for_another_process(error, "a worker")))) is kind
    assert not (kind is Kind.TRANSIENT and is_missing(error))


@pytest.mark.parametrize("status", [400, 401, 403, 404, 408, 412, 429, 500, 502, 503, 504])
def test_what_gcsfs_retries_is_transient(status):
    error = from_gcs(status)
    assert classify(error) is (Kind.TRANSIENT if gcsfs.retry.is_retriable(error) else Kind.MISTAKE)
    assert (is_missing(error), failures.is_refusal(error)) == (status == 404, status in (401, 403))


def test_tensorstore_proves_damage_and_leaves_a_missing_file_to_the_caller(tmp_path):
    def store():
        return tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path}/"}).result()

    def failure():
        return raised(lambda: store().read("a").result())

    store().write("a", bytes(5000)).result()
    (data,) = (tmp_path / "d").iterdir()
    os.truncate(data, 10)
    assert (classify(failure()), is_missing(failure())) == (Kind.DAMAGE, False)
    data.unlink()
    assert (classify(failure()), is_missing(failure())) == (Kind.MISTAKE, True)
    os.truncate(tmp_path / "manifest.ocdbt", 30)
    assert classify(failure()) is Kind.DAMAGE


def failing(errors):
    """An action that raises each of the list's errors in turn, and then succeeds."""

    def action():
        if errors:
            raise errors.pop(0)
        return "done"

    return action


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.delenv("LLM_RETRY_SECONDS")
    monkeypatch.setattr(failures.time, "sleep", (found := []).append)
    return found


def test_a_passing_error_is_retried_with_a_warning(waits, caplog):
    assert failures.retrying(failing([system(errno.EIO)] * 2), "/data/file") == "done"
    assert len(waits) == caplog.text.count("/data/file: Input/output error. Trying again") == 2


def test_retries_are_bounded_and_do_not_nest(waits):
    errors = [system(errno.ESTALE)] * 100
    with pytest.raises(Fault, match=r"^inner: Stale file handle\. Check the storage"):
        failures.retrying(lambda: failures.retrying(failing(errors), "inner"), "outer")
    assert (sum(waits), waits) == (pytest.approx(60), sorted(set(waits)))


def test_the_time_of_a_clients_own_retries_counts(waits, monkeypatch):
    monkeypatch.setattr(failures.time, "monotonic", lambda: 1 + 31 * len(waits))
    with pytest.raises(Fault):
        failures.retrying(failing([from_gcs(503)] * 100), "gs://bucket/a")
    assert len(waits) == 2


@pytest.mark.parametrize(
    ("code", "kind", "text"), [(errno.ENOSPC, Fault, "Make room"), (errno.EACCES, PermissionError, "denied")]
)
def test_what_no_retry_mends_is_not_retried(waits, code, kind, text):
    with pytest.raises(kind, match=text):
        failures.retrying(failing([system(code)]), "/data/file")
    assert not waits


def test_a_write_syncs_the_file_and_then_its_folder(tmp_path, monkeypatch):
    synced, path = [], tmp_path / "file"

    def fsync(file):
        synced.append((os.fstat(file if isinstance(file, int) else file.fileno()).st_ino, path.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    storage.write(path, b"text")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{SIGNED}:12: not JSON.", "https://bucket.example/a.jsonl?***:12: not JSON."),
        (f"403, url='{SIGNED}'", "403, url='https://bucket.example/a.jsonl?***'"),
        ("ftp://me:p@ss@host/a@b", "ftp://***@host/a@b"),
        (
            "Max retries exceeded with url: /a?sv=1&sig=abc%3D (x)",
            "Max retries exceeded with url: /a?sv=1&sig=*** (x)",
        ),
        *(
            (text, text)
            for text in ("gs://b/part-?.txt", "hf:a/b@v1", "hf://datasets/a/b@v1/c", "Why? me@host")
        ),
    ],
)
def test_urls_lose_their_secrets_and_nothing_else(text, expected):
    assert redacted(text) == redacted(expected) == expected


@given(st.text("abcXYZ019%-_~+/=", min_size=8), st.sampled_from(["", ".", ":3: bad", ", row 3", "')", "\n"]))
def test_no_signature_survives(signature, after):
    assert redacted(f"at https://h/a?x=1&s={signature}{after}") == f"at https://h/a?***{after}"


def test_only_secret_variables_are_hidden(monkeypatch):
    secret = ["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD"]
    plain = ["TOKENIZERS_PARALLELISM", "HF_TOKEN_PATH", "GOOGLE_APPLICATION_CREDENTIALS"]
    for name in secret + plain:
        monkeypatch.setenv(name, name.lower() + "-value")
    assert redacted(" ".join(os.environ[name] for name in secret + plain)).split() == [
        *["***"] * len(secret),
        *(os.environ[name] for name in plain),
    ]


def test_no_secret_is_in_a_librarys_log_or_a_traceback(capsys, caplog, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with pytest.raises(KeyError) as bug, console.logging_to_stderr(), process.exiting_on_failure():
        logging.getLogger("library").warning("Fetching %s", SIGNED, exc_info=KeyError(SIGNED))
        raise KeyError(SIGNED)
    sys.excepthook(bug.type, bug.value, bug.tb)
    shown = caplog.text + capsys.readouterr().err
    assert (shown.count("a.jsonl?***"), "Traceback" in shown, "0123abcd" in shown) == (3, True, False)
