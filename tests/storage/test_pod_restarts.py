"""The pods' count of faults, for a run in a bucket."""

import pytest

from llm import storage
from llm.launchers import supervisor

pytestmark = pytest.mark.storage


def test_pods_count_their_faults_in_the_bucket(url, trained):
    def verdict(attempt, status):
        return supervisor.pod_exit_status(
            status, False, supervisor.RestartLedger(url, "uid", str(attempt)), restarts=1
        )

    assert verdict(0, 137) == 69 and not storage.sizes(storage.resolve(url))
    storage.write(storage.resolve(url) / "run.json", (trained / "run.json").read_bytes())
    assert [verdict(1, 137), verdict(1, 69), verdict(2, 75), verdict(3, 69)] == [75, 75, 75, 1]
