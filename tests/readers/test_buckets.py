import gzip
import io
import pickle
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from llm import UserError
from llm.readers.inputs import Texts, open_inputs
from testing import emulators
from testing.emulators import TRAFFIC
from tests.helpers import thorough

pytestmark = pytest.mark.storage


@pytest.fixture(scope="module", params=["gcs", "s3"])
def bucket(request):
    with emulators.isolated(), getattr(emulators, request.param)() as url:
        clients = fsspec.get_filesystem_class(request.param)
        clients.clear_instance_cache()  # each remembers its server's address
        yield url
        clients.clear_instance_cache()


@pytest.fixture
def url(bucket):
    yield f"{bucket}/{uuid.uuid4().hex[:8]}"
    TRAFFIC.reset()


def put(url, files):
    filesystem, root = fsspec.url_to_fs(url)
    for name, content in files.items():
        filesystem.pipe_file(f"{root}/{name}", content)
    TRAFFIC.reset()


@pytest.mark.parametrize("pattern", ["", thorough("/"), thorough("/*"), "/*/*.parquet"])
def test_opening_costs_no_request_for_each_file(url, pattern):
    sizes = {f"{n // 20}/{n:02}.parquet": n + 1 for n in range(40)}
    put(url, {name: b"x" * size for name, size in sizes.items()} | {".hidden/a.parquet": b"x"})
    inputs = open_inputs([url + pattern])
    assert [each.name for each in inputs] == [f"{url}/{name}" for name in sizes]
    assert [each.source.size for each in inputs if each.size and each.stamp] == list(sizes.values())
    assert len(TRAFFIC.requests) < 20


def test_files_are_read_and_sought(url):
    table = io.BytesIO()
    pq.write_table(pa.table({"text": ["c", "d"]}), table)
    lines = b'{"text": "a"}\n{"text": "b"}\n'
    put(url, {"1.jsonl": lines, "2.parquet": table.getvalue(), "3.csv.gz": gzip.compress(b"text\ne")})
    inputs = pickle.loads(pickle.dumps(open_inputs([url])))
    assert list(Texts(inputs)) == [*"abcde"]
    assert [record.load().text for record in inputs[0].records(5)] == ["b"]


def test_a_stamp_is_the_same_however_the_file_is_found(url):
    put(url, {"a.txt": b"one"})
    (stamp,) = {open_inputs([url + pattern])[0].stamp for pattern in ("", "/a.txt", "/*.txt")}
    put(url, {"a.txt": b"two"})
    assert open_inputs([url])[0].stamp != stamp


def test_failures_are_explained(url):
    put(url, {"a.txt": b"a", "b.txt.gz": gzip.compress(b"b")[:-4]})
    whole, cut = open_inputs([url])
    with pytest.raises(UserError, match=f"{url}/b.txt.gz:1: .*cut short"):
        list(Texts([cut]))
    with pytest.raises(UserError, match="No file matches"):
        open_inputs([f"{url}/c.txt"])
    with pytest.raises(UserError, match="There is no bucket"):
        open_inputs([f"{url[:5]}no-such-bucket/a.txt"])
    TRAFFIC.refuse = lambda request: 403
    with pytest.raises(UserError, match=f"Access to {url}/a.txt was refused"):
        list(Texts([whole]))
    with pytest.raises(UserError, match=f"Access to {url} was refused"):
        open_inputs([url])
