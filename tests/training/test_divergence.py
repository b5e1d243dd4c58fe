"""The divergence monitor, on made-up losses."""

import dataclasses
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.config.training import FaultConfig
from llm.errors import Diverged
from llm.training.divergence import DivergenceMonitor, Health, rewind_target

UNTRAINED = 10.0


def watch(losses, new_data=(), batch=64, ends=False, restarts=(), untrained=UNTRAINED, **settings):
    last = len(losses) + (not ends)
    monitor = DivergenceMonitor(
        FaultConfig(**settings), Health(), range(1, last + 1), last, untrained, new_data
    )
    try:
        for step, loss in enumerate(losses, 1):
            monitor.update(step, float(loss), 1.0, batch)
            if step in restarts:
                monitor.health = Health.saved_at(
                    step, json.loads(json.dumps(dataclasses.asdict(monitor.health)))
                )
    except Diverged:
        pass
    return monitor


def trouble(losses, **settings):
    return watch(losses, **settings).trouble or None


def test_only_a_lasting_rise_is_a_divergence():
    assert trouble([3, 3, 9, 9, 3, math.nan, math.inf, 3], patience=3, rewinds=1) is None
    assert trouble([3, 3, 9, math.nan, 4.6], patience=3, rewinds=1) == range(3, 6)
    assert trouble([3, 3, 9, 9, 9], new_data={3}, patience=3, rewinds=1) is None


def test_a_spike_has_longer_to_pass_while_the_model_is_better_than_an_untrained_one():
    before = [3] * 100
    assert trouble(before + [80] * 20) == range(101, 121)
    assert trouble(before + [80] * 19 + [7] * 180 + [3] * 10) is None
    assert trouble(before + [7] * 200) == range(101, 301)
    assert trouble([10] + [80] * 20, batch=1) == range(2, 22)


def test_a_run_does_not_end_well_in_a_spike():
    before = [3] * 100
    assert trouble(before + [80] * 2, ends=True) == range(101, 103)
    assert trouble(before + [7] * 5, ends=True) == range(101, 106)
    assert trouble([*before, 80], ends=True) is None
    assert trouble(before + [7] * 4, ends=True) is None
    assert trouble(before + [7] * 15, ends=True, batch=4) is None
    assert trouble(before + [7] * 16, ends=True, batch=4) == range(101, 117)


def test_a_run_that_recovers_only_in_part_does_not_end_well():
    spike = [3] * 100 + [80] * 10
    assert trouble(spike + [4] * 300, ends=True) == range(101, 411)
    assert trouble([*spike, *[4] * 300, 3.2], ends=True) is None
    assert trouble(spike + [4] * 300) is None
    assert trouble([3] * 100 + [4] * 300, ends=True) is None


def test_a_slow_rise_is_found_and_the_healthy_step_lies_before_it():
    losses = [3] * 100 + [3 * 1.0005**n for n in range(3000)]
    monitor = watch(losses)
    assert losses[monitor.trouble[0] - 1] == pytest.approx(1.5 * 3, rel=1e-3)
    assert losses[monitor.health.healthy_step - 1] == pytest.approx(1.1 * 3, rel=1e-3)


@pytest.mark.parametrize("batch", [1, 16, 512])
def test_new_data_excuses_its_own_loss_and_no_blow_up(batch):
    before = [2] * 100
    assert trouble(before + [16] * 300, new_data={101}, batch=batch) is None
    assert trouble([*before, 3] + [80] * 20, new_data={101}, batch=batch) == range(102, 122)
    assert trouble(before + [80] * 20, new_data={105, 110}, batch=batch) == range(101, 121)


def classifying(generator, steps, batch):
    """The training set is learnt by heart, but for the wrong labels, which get confident answers."""
    sure = np.linspace(0, 7, steps)[:, None]
    wrong = generator.random((steps, batch)) < 0.05
    return np.logaddexp(0, np.where(wrong, sure, -sure)).mean(1), UNTRAINED


def regressing(generator, steps, batch):
    labels = 1000 * generator.standard_t(3, (steps, batch))
    return ((labels * np.linspace(1, 0.2, steps)[:, None]) ** 2).mean(1), (labels**2).max()


def mixture(generator, steps, batch):
    easy = generator.random((steps, batch)) < 0.4
    return (np.where(easy, 0.8, 5) * generator.lognormal(0, 0.2, easy.shape)).mean(1), UNTRAINED


@pytest.mark.parametrize("kind", [classifying, regressing, mixture])
@pytest.mark.parametrize("batch", [1, 2, 8, 32])
@pytest.mark.parametrize("rewinds", [0, 1])
def test_noise_is_no_divergence(kind, batch, rewinds):
    for seed in range(20):
        losses, untrained = kind(np.random.default_rng(seed), 100 * (1 + seed), batch)
        assert not trouble(losses, batch=batch, ends=True, untrained=untrained, rewinds=rewinds)


@given(
    st.lists(st.sampled_from([0.1, 2, 3, 7, 80, math.nan]), max_size=60),
    st.sets(st.integers(1, 60)),
    st.sets(st.integers(1, 60), max_size=3),
)
def test_restarts_change_no_verdict(losses, restarts, new_data):
    unbroken, broken = (watch(losses, new_data, 16, restarts=each, patience=3) for each in ((), restarts))
    assert (broken.trouble, broken.health) == (unbroken.trouble, unbroken.health)


def test_a_checkpoint_of_format_2_brings_its_level():
    health = Health.saved_at(50, {"skipped_steps": 1, "bad_in_a_row": 0, "usual_loss": 3.0})
    monitor = DivergenceMonitor(FaultConfig(), health, range(51, 99), 98, UNTRAINED)
    assert [monitor.update(step, loss, 1.0, 8) for step, loss in ((51, 4.4), (52, 4.6))] == [True, False]
    assert health.healthy_step == 51


def test_a_rewind_goes_back_some_way():
    assert rewind_target([100, 200, 300, 400], range(390, 410), 100) == 300
    assert rewind_target([400], range(400, 420), 0) is None
