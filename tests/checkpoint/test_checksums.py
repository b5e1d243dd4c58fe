import itertools
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from llm import checksums
from llm.checkpoint import restoring, saving
from llm.checkpoint.files import Unreadable
from tests.helpers import mesh

WORD = 2**32
VALUES = np.random.default_rng(0).standard_normal((2, 4, 6), np.float32)


def in_python(array, first=0):
    """The stored format, one element at a time."""
    total = 0
    for index, bits in enumerate(array.view(f"u{array.itemsize}").ravel().tolist(), first):
        x = (bits + index * 0x9E3779B1) % WORD
        x = (x ^ x >> 16) * 0x85EBCA6B % WORD
        x = (x ^ x >> 13) * 0xC2B2AE35 % WORD
        total += x ^ x >> 16
    return total % WORD


def on_host(array):
    return checksums.of_part(array, [slice(0, side) for side in array.shape], array.shape) % WORD


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
def test_any_mesh_and_the_host_give_the_stored_format(dtype):
    x = (VALUES * 20).astype(dtype)
    split = jax.NamedSharding(mesh(fsdp=2, tensor=2), jax.P(None, "fsdp", "tensor"))
    tree = {"a": {"whole": jnp.asarray(x), "split": jax.device_put(x, split)}, "scalar": x[0, 0, 0]}
    expected = {"a/whole": in_python(x), "a/split": in_python(x), "scalar": in_python(x[0, 0, :1])}
    assert checksums.of_tree(tree) == expected
    assert (on_host(x), on_host(x[0, 0, 0, ...])) == (expected["a/whole"], expected["scalar"])


@given(arrays(np.uint32, array_shapes(min_dims=0, max_dims=4)), st.integers(1, 4))
def test_chunks_add_up(x, side):
    cuts = ([slice(n, min(n + side, end)) for n in range(0, end, side)] for end in x.shape)
    parts = [checksums.of_part(x[chunk], chunk, x.shape) for chunk in itertools.product(*cuts)]
    assert sum(parts) % WORD == in_python(x)


def test_a_long_part_past_four_billion_elements():
    x = np.arange(70_000, dtype=np.uint32)[None]
    found = checksums.of_part(x, [slice(99_999, 100_000), slice(0, 70_000)], (100_000, 70_000))
    assert found % WORD == in_python(x, first=99_999 * 70_000)


def test_no_two_flips_of_a_bit_cancel_and_no_values_can_change_places():
    x = VALUES.ravel()[:12].view(np.uint32)
    found = [on_host(x)]
    for i, j in itertools.combinations(range(len(x)), 2):
        swapped = x.copy()
        swapped[[i, j]] = x[[j, i]]
        flipped = [x ^ np.isin(range(len(x)), (i, j)).astype(np.uint32) << bit for bit in range(32)]
        found += map(on_host, [swapped, *flipped])
    assert len(set(found)) == 1 + 66 * 33


def read_both_ways(folder, step):
    shapes = restoring.stored_shapes(folder, step, "params")
    one = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=one), shapes)
    names = [[key.key for key in path] for path, _ in jax.tree.leaves_with_path(like)]
    yield lambda: restoring.restore(folder, step, "params", like)
    yield lambda: [restoring.read_mean(folder, [step], "params", keys) for keys in names]


def overwrite(folder, old, new):
    files = [path for path in folder.glob("params/ocdbt.*/d/*") if old.tobytes() in path.read_bytes()]
    assert files
    for path in files:
        path.write_bytes(path.read_bytes().replace(old.tobytes(), new.tobytes()))


def test_a_checkpoint_with_values_in_the_wrong_order_is_refused(tmp_path):
    x = np.arange(1000, dtype=np.float32)
    saver = saving.Saver(tmp_path)
    saver.save(1, {"params": {"x": jnp.asarray(x)}})
    saver.close()
    assert restoring.read_notes(tmp_path, 1) == {"mixed_checksums": {"params": {"x": in_python(x)}}}
    overwrite(tmp_path / "1", x, np.roll(x, 500))
    for read in read_both_ways(tmp_path, 1):
        with pytest.raises(Unreadable, match="params/x is not what was saved"):
            read()


def test_a_checkpoint_with_plain_sums_opens_and_is_still_verified(tmp_path):
    folder = shutil.copytree(
        Path(__file__).parents[1] / "stored/skipgram/checkpoints", tmp_path / "checkpoints"
    )
    assert "mixed_checksums" not in restoring.read_notes(folder, 3)
    restored, listed = (read() for read in read_both_ways(folder, 3))
    np.testing.assert_equal(jax.device_get(jax.tree.leaves(restored)), listed)
    x = max(listed, key=np.size)
    overwrite(folder / "3", x, x + 1)
    for read in read_both_ways(folder, 3):
        with pytest.raises(Unreadable, match="not what was saved"):
            read()
