"""What surrounds the step for speed's sake: the allocator, and traces."""

import platform
import resource

import jax
import numpy as np
import pytest

from llm import UserError, load_recipe
from llm.distributed import host_memory


def test_a_trace_holds_the_chosen_steps(cli, recipe, tmp_path):
    cli("train", recipe, "log.trace_steps=[2, 3]", "--until", 4, "--out", tmp_path)
    trace = tmp_path / "tensorboard/plugins/profile/steps-2-3/host-0.xplane.pb"
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    assert sorted(int(dict(e.stats)["step_num"]) for e in events if e.name == "train") == [2, 3]
    assert any("dot" in event.name or "fusion" in event.name for event in events)

    # The setting may change on resuming, and a run that stops among the steps keeps those that it took.
    cli("train", recipe, "log.trace_steps=[4, 900]", "--until", 6, "--out", tmp_path)
    assert {path.name for path in trace.parents[1].iterdir()} == {"steps-2-3", "steps-5-6"}


def test_steps_to_trace_come_in_order():
    with pytest.raises(UserError, match="first step, and then the last"):
        load_recipe("gpt-tiny", ["log.trace_steps=[3, 2]"])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told")
def test_freed_memory_is_kept_only_for_the_while():
    def faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        np.frombuffer(bytearray(size), np.uint8)[::4096] = 1
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    size = 256 << 20
    with host_memory.keeping_freed() as tidy:
        *_, kept = (tidy() or faults() for _ in range(4))
    *_, anew = (faults() for _ in range(2))
    assert kept * 10 < anew
