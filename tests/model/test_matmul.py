"""The two matrix products with gradients of our own: a CPU's, and that of 8-bit floats."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from llm import load_recipe
from llm.distributed import sharding
from llm.model import matmul
from llm.training.build import build_objective, execution_for
from llm.training.inputs import make_collator
from tests.helpers import assert_trees_close


def factors(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, np.float32) for shape in shapes]


def with_gradients(function, a, b, d):
    output, backward = jax.vjp(function, a, b)
    return output, *backward(d)


@pytest.mark.parametrize("batch", [(), (2, 3)])
@pytest.mark.parametrize(("inputs", "outputs"), [(4, 6), (6, 4)])
def test_a_cpu_s_product_has_the_usual_gradients(batch, inputs, outputs):
    assert sharding.on_one_cpu()
    a, b, d = factors((*batch, 5, inputs), (*batch, inputs, outputs), (*batch, 5, outputs))
    assert_trees_close(with_gradients(matmul.matmul, a, b, d), (a @ b, d @ b.mT, a.mT @ d))


@pytest.mark.parametrize("project", [matmul.project, matmul.fp8_project])
def test_on_a_large_mesh_a_kernel_s_gradient_is_not_rounded(project, monkeypatch):
    # Small whole numbers, which every type holds. Their long sums do not fit in bfloat16.
    generator = np.random.default_rng(0)
    x, kernel, d = (generator.integers(0, 5, shape) for shape in ((600, 4), (4, 6), (600, 6)))
    arguments = x.astype(jnp.bfloat16), kernel.astype(np.float32), d.astype(jnp.bfloat16)
    small = with_gradients(project, *arguments)
    monkeypatch.setattr(sharding, "MAX_DEVICES_FOR_BFLOAT16_SUMS", 0)
    large = with_gradients(project, *arguments)
    exact = x.T @ d
    assert np.array_equal(large[2], exact) and not np.array_equal(small[2], exact)
    assert np.array_equal(large[0], x @ kernel) and np.array_equal(large[1], d @ kernel.T)


def rounded(x, dtype):
    scale = 2 ** np.ceil(np.log2(np.abs(x).max() / float(ml_dtypes.finfo(dtype).max)))
    return (x / scale).astype(dtype).astype(np.float32) * scale


@pytest.mark.parametrize("size", [1e-9, 1, 1e6])
def test_fp8_rounds_its_factors_at_any_scale(size):
    a, b, d = factors((32, 16), (16, 24), (32, 24))
    a, d = a * np.float32(size), d * np.float32(size)
    found = with_gradients(matmul.fp8_matmul, a, b, d)
    exact = a @ b, d @ b.T, a.T @ d
    a, b = (rounded(x, ml_dtypes.float8_e4m3fn) for x in (a, b))
    d = rounded(d, ml_dtypes.float8_e5m2)
    for ours, wanted, unrounded in zip(found, (a @ b, d @ b.T, a.T @ d), exact, strict=True):
        assert np.linalg.norm(ours - wanted) < 1e-5 * np.linalg.norm(wanted)
        assert 0.01 < np.linalg.norm(ours - unrounded) / np.linalg.norm(unrounded) < 0.1


def test_fp8_takes_zeros_and_passes_on_what_is_not_finite():
    (b,), zeros = factors((4, 4)), jnp.zeros((4, 4))
    assert not np.any(with_gradients(matmul.fp8_matmul, zeros, b, zeros))
    for bad in (np.inf, np.nan):  # so that the step is skipped, and not taken with a clipped value
        assert not np.isfinite(matmul.fp8_matmul(zeros.at[0, 0].set(bad), b)).all()


def test_fp8_is_for_training_alone():
    recipe = load_recipe("gpt-tiny", ["execution.fp8=true"])
    collator = make_collator(recipe, {})
    objective = build_objective(recipe, collator, execution_for(recipe, collator, jax.devices()[0]))
    params, batch = objective.shapes(None), collator.batch(collator.example())
    for key in (jax.random.key(0), None):
        assert ("f8_e4m3fn" in str(jax.make_jaxpr(objective.loss)(params, batch, key))) == (key is not None)
