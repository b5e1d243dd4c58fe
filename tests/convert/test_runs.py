"""`llm convert` and `llm inspect` on runs and converted folders."""

import importlib.util
import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest

import llm
from llm import lock
from llm.checkpoint import orbax_io, restoring, saving
from llm.convert import files
from llm.convert.job import ConvertOptions, convert
from llm.convert.opening import open_model
from llm.convert.stored import flatten_params
from llm.model import transformer
from tests.convert.models import arrays, edit_config, edit_tensors, stored, tensors, weight
from tests.helpers import mesh, thorough


def restored(run, step):
    """By Orbax itself."""
    like = {"backbone": transformer.shapes(open_model(run).config, mesh())}
    return flatten_params(jax.device_get(restoring.restore(run / "checkpoints", step, "params", like)))


@pytest.mark.smoke
@pytest.mark.parametrize("to", ["native", thorough("safetensors"), "hf"])
def test_a_converted_run_is_the_same_model(cli, trained, tmp_path, to):
    out = tmp_path / "out"
    assert "step 12 of" in cli("convert", trained, "--to", to, "--shard-size", "20kB", "--out", out).err
    np.testing.assert_equal(arrays(open_model(out)), restored(trained, 12))
    asked = ["--prompt", "The cat", "--max-tokens", 8, "--json"]
    (ours,), (theirs,) = (cli("generate", model, *asked).json["completions"] for model in (out, trained))
    assert ours["ids"] == theirs["ids"]

    index, found = json.loads((out / files.INDEX).read_text()), tensors(out)
    assert index["weight_map"].keys() == found.keys()
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in found.values())
    for shard in set(index["weight_map"].values()):
        sizes = [found[name].nbytes for name, file in index["weight_map"].items() if file == shard]
        assert sum(sizes) <= 20_000 or len(sizes) == 1


@pytest.mark.parametrize(
    ("options", "steps"),
    [(["--step", 4], [4]), (["--average", "12, 4"], [4, 12]), (["--average-last", 3], [4, 8, 12])],
)
def test_steps_and_their_mean(cli, trained, tmp_path, options, steps):
    assert (
        cli("convert", trained, "--to", "native", *options, "--json", "--out", tmp_path).json["steps"]
        == steps
    )
    each = [restored(trained, step) for step in steps]
    for name, x in arrays(open_model(tmp_path)).items():
        np.testing.assert_allclose(
            x, np.mean([step[name] for step in each], 0, np.float64), rtol=1e-6, atol=1e-8
        )


@pytest.mark.smoke
def test_an_array_is_read_across_the_chunks_of_any_mesh(tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_io, "CHUNK_BYTES", 1 << 20)
    x = np.random.default_rng(0).random((3, 1024, 1024), np.float32)
    split = jax.NamedSharding(mesh(fsdp=2, tensor=2), jax.P(None, "fsdp", "tensor"))
    saver = saving.Saver(tmp_path)
    saver.save(1, {"params": {"a": {"b": jax.device_put(x, split)}, "scalar": jax.numpy.float32(2)}})
    saver.save(2, {"params": {"a": {"b": jax.device_put(3 * x)}, "scalar": jax.numpy.float32(4)}})
    saver.close()
    np.testing.assert_equal(restoring.read_mean(tmp_path, [1], "params", ["a", "b"]), x)
    np.testing.assert_allclose(restoring.read_mean(tmp_path, [1, 2], "params", ["a", "b"]), 2 * x, rtol=1e-6)
    assert restoring.read_mean(tmp_path, [1, 2], "params", ["scalar"]) == 3


def test_a_damaged_checkpoint_is_named_and_leaves_nothing(cli, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    largest = max((run / "checkpoints/12/params").glob("ocdbt.process_0/d/*"), key=lambda x: x.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    assert "12 cannot be read" in cli("convert", run, "--to", "hf", "--out", tmp_path / "out", status=2).err
    assert not (tmp_path / "out").exists()


def test_weights_load_onto_any_mesh(tmp_path):
    model = stored(tmp_path, "llama-tiny")
    like = {"backbone": transformer.shapes(model.config, mesh(fsdp=2, tensor=2))}
    loaded = flatten_params(model.load(like))
    assert {name: x.sharding for name, x in loaded.items()} == {
        name: x.sharding for name, x in flatten_params(like).items()
    }
    np.testing.assert_equal(jax.device_get(loaded), arrays(model))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, thorough(np.float16)])
def test_a_narrower_type(cli, trained, tmp_path, dtype):
    name = np.dtype(dtype).name
    cli("convert", trained, "--to", "hf", "--dtype", name, "--out", tmp_path)
    assert {x.dtype.name for x in tensors(tmp_path).values()} == {name}
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == name
    np.testing.assert_equal(
        arrays(open_model(tmp_path)), {k: x.astype(dtype) for k, x in restored(trained, 12).items()}
    )
    (ours,), (exact,) = (llm.load_model(model).score("The cat sees.") for model in (tmp_path, trained))
    assert ours.log_probability == pytest.approx(exact.log_probability, rel=0.01)


def test_an_overflow_is_refused(tmp_path):
    model, name = stored(tmp_path, "gpt-tiny"), "backbone/decoder/norm/scale"
    model.weights[name] = weight(name, np.full(32, 7e4, np.float32))
    with pytest.raises(llm.UserError, match=f"{name} has values that are too large"):
        convert(model, tmp_path / "out", ConvertOptions("native", "float16"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--step", 5], "no checkpoint at step 5; it has 4, 8, 12"),
        (["--average", "4,9"], "no checkpoint at step 9"),
        (["--average", "4-12"], "commas"),
        (["--average-last", 4], "only those of the steps 4, 8, 12"),
        (["--step", 4, "--average-last", 2], "only one of"),
        (["--shard-size", "5"], "--shard-size takes"),
        (["--verify"], "needs --to hf or a Hugging Face model"),
    ],
)
def test_mistaken_options(cli, trained, tmp_path, options, message):
    assert (
        message
        in cli("convert", trained, "--to", "native", *options, "--out", tmp_path / "out", status=2).err
    )


def test_verify_says_what_to_install(cli, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "[torch]" in cli("convert", trained, "--to", "hf", "--verify", "--out", tmp_path, status=2).err


def test_nothing_is_overwritten_but_an_unfinished_conversion(cli, trained, tmp_path):
    command = ["convert", trained, "--to", "native", "--out"]
    assert "already exists" in cli(*command, trained, status=2).err
    (stage := tmp_path / files.UNFINISHED / "files").mkdir(parents=True)
    (stage / "model-00001-of-00009.safetensors").touch()
    assert "has not finished" in cli("inspect", tmp_path, status=2).err
    with lock.acquire(stage.with_name(".lock"), ""):
        assert "Another process" in cli(*command, tmp_path, status=2).err
    assert stage.exists()
    cli(*command, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "config.json",
        "model.safetensors",
        "tokenizer.model",
    ]
    assert "already exists" in cli(*command, tmp_path, status=2).err


def test_a_damaged_or_newer_converted_folder_is_refused(cli, trained, tmp_path):
    cli("convert", trained, "--to", "native", "--out", tmp_path)
    assert "no steps to choose from" in cli("generate", tmp_path, "--step", 4, status=2).err
    edit_tensors(tmp_path, {"backbone/decoder/layers/1/mlp/up/bias": None})
    assert "mlp/up/bias has the shape (1, 128)" in cli("inspect", tmp_path, status=2).err
    edit_config(tmp_path, model={"width": 32})
    assert "config.json is damaged: model" in cli("inspect", tmp_path, status=2).err
    edit_config(tmp_path, format=3)
    assert "upgrade llm" in cli("inspect", tmp_path, status=2).err


def test_inspect(cli, trained, tmp_path):
    facts, weights = cli("inspect", trained, "--step", 8, "--json").json, restored(trained, 8)
    assert {name: tuple(x["shape"]) for name, x in facts["weights"].items()} == {
        k: x.shape for k, x in weights.items()
    }
    assert (facts["kind"], facts["steps"], facts["step"]) == ("run", [4, 8, 12], 8)
    assert facts["bytes"] == 4 * facts["parameters"] == sum(x.nbytes for x in weights.values())
    assert facts["optimizer_bytes"] == pytest.approx(2 * facts["bytes"], abs=8)  # Adam's two moments
    assert facts["exports_as"] == "GPT2LMHeadModel"

    cli("convert", trained, "--to", "native", "--average-last", 2, "--out", tmp_path)
    text = cli("inspect", tmp_path).out
    assert "the mean of 8, 12" in text
    assert "2 x 32 x 128" in text
    assert "Optimizer" not in text
    assert "write hf:gpt2" in cli("inspect", "gpt2", status=2).err
