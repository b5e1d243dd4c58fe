"""The norms' own backward pass, against finite differences of NumPy's forward pass in float64."""

import jax
import numpy as np
import pytest

from llm.config.model import StackConfig
from llm.model.layers import Norm
from tests.helpers import mesh


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("rows", ["usual", "far from 0", "an outlier first", "constant"])
def test_gradients(kind, rows):
    generator = np.random.default_rng(0)
    x, d_y = generator.standard_normal((2, 3, 64), np.float32)
    params = {
        name: generator.standard_normal(64, np.float32) for name in ("scale", "bias")[: 1 + (kind == "layer")]
    }
    x = {
        "usual": x,
        "far from 0": x + 300,
        "an outlier first": x + 300 * np.eye(1, 64),
        "constant": 0 * x + 3,
    }
    x = x[rows].astype(np.float32)

    def plain(params, x):
        x = x - x.mean(-1, keepdims=True) * (kind == "layer")
        return np.sum(
            d_y
            * (
                x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5) * params["scale"]
                + params.get("bias", 0)
            )
        )

    norm = Norm(StackConfig(layers=1, heads=1, norm=kind))
    with jax.set_mesh(mesh(2)):  # one CPU device uses autodiff
        found = jax.grad(lambda params, x: (norm.apply({"params": params}, x) * d_y).sum(), (0, 1))(params, x)
    wide = jax.tree.map(lambda x: x.astype(np.float64), (params, x))
    for ours, values in zip(*map(jax.tree.leaves, (found, wide)), strict=True):
        expected = np.zeros_like(values)
        for place in np.ndindex(values.shape):
            values[place] += 1e-6
            above = plain(*wide)
            values[place] -= 2e-6
            expected[place] = (above - plain(*wide)) / 2e-6
            values[place] += 1e-6
        np.testing.assert_allclose(ours, expected, atol=1e-4 * abs(expected).max() + 1e-6)
