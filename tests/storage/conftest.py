import asyncio
import uuid

import pytest

from testing import emulators


@pytest.fixture(scope="session")
def isolated():
    with emulators.isolated():
        yield


@pytest.fixture(scope="session")
def gcs(isolated):
    """A bucket's URL. All tests share the bucket."""
    with emulators.gcs() as url:
        yield url


@pytest.fixture(scope="session")
def s3(isolated):
    with emulators.s3() as url:
        yield url


@pytest.fixture(params=["gcs", "s3"])
def url(request):
    """A folder that does not exist yet, in each kind of bucket."""
    return f"{request.getfixturevalue(request.param)}/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def traffic():
    """Lists the emulators' requests, and delays or refuses them."""
    emulators.TRAFFIC.reset()
    yield emulators.TRAFFIC
    emulators.TRAFFIC.reset()


@pytest.fixture
def no_backoff(monkeypatch):
    """The clients retry as often as ever, without the waits."""
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds, *result: sleep(0, *result))
