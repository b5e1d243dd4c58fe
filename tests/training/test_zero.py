"""ZeRO-1: what `mesh.data` splits, how often it sums, and that it changes only rounding."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import llm
from llm import Objective, load_recipe
from llm.distributed import sharding
from llm.training import optimizer, zero
from llm.training.build import build_trainer
from llm.training.inputs import make_collator
from llm.types import Losses, Mean
from testing.collectives import collectives
from tests.helpers import assert_trees_close, mesh, metrics, random_train_state, thorough

SMALL = "model.vocab_size=401 model.width=32 data.seq_len=32 train.batch_size=8 train.microbatch_size=4"
SMALL += " execution.layers=scan optimizer={kind:adamw,beta1:0,clip_norm:null}"
DROPOUT = "train.dropout=0.2 train.attention_dropout=0.2 train.activation_dropout=0.2"


class Contrastive(Objective):
    """It compares a microbatch's rows, and draws from its key."""

    def loss(self, params, batch, key):
        ((name, weights),) = batch.weights.items()
        states_BD = self.hidden(params, batch, key).mean(1)
        states_BD += jax.random.normal(key, states_BD.shape)
        return Losses({name: Mean(jax.nn.logsumexp(states_BD @ states_BD.T, 1).sum(), weights.sum())}, {})


def trainer_for(recipe, devices, custom=None):
    name, *overrides = recipe.split()
    recipe = load_recipe(name, [each.replace(":", ": ") for each in (*SMALL.split(), *overrides)])
    collator = make_collator(recipe, {})

    def rows(positions):
        example = collator.example(len(positions))
        draws = np.stack([np.random.default_rng(n).random(example.ids.shape[1]) for n in positions])
        text = np.where(draws < 0.06, collator.vocabulary.eos, collator.vocabulary.random(draws))
        return example._replace(ids=text.astype(np.int32))

    return build_trainer(recipe, collator, rows, devices, custom)


def one_step(recipe, devices, custom=None):
    """From random weights: the results, the gradients (as Adam's first mean), and the program."""
    with jax.set_mesh(devices):
        trainer = trainer_for(recipe, devices, custom)
        compiled = trainer.compile(1)
        state, results = compiled(random_train_state(trainer), trainer.loader.load(1).inputs)
        return jax.device_get((results, state.optimizer["mu"])), compiled.as_text()


@pytest.mark.parametrize(
    ("recipe", "sizes", "custom"),
    [
        (f"gpt-tiny {DROPOUT}", {"data": 2, "tensor": 2}, None),
        ("gpt-tiny", {"data": 2}, Contrastive),
        thorough("gpt-tiny train.dropout=0.2 train.dropout_generator=threefry", {"data": 2}, None),
        thorough(f"gpt-tiny {DROPOUT}", {"data": 4}, None),
        thorough(f"llama-tiny {DROPOUT} execution.remat=full", {"data": 2, "sequence": 2}, None),
        thorough("gpt-tiny train.dropout=0.2 train.dropout_generator=threefry", {"data": 2, "fsdp": 2}, None),
        thorough(f"albert-tiny {DROPOUT}", {"data": 2, "fsdp": 2}, None),
        thorough(f"electra-tiny {DROPOUT}", {"data": 2, "tensor": 2}, None),
        thorough(f"xlnet-tiny {DROPOUT}", {"data": 2, "fsdp": 2}, None),
        thorough(f"t5-tiny {DROPOUT} data.target_len=23", {"data": 2, "tensor": 2}, None),
    ],
    ids=lambda value: value.split("-")[0] if "-tiny" in str(value) else "",
)
def test_losses_and_gradients_are_those_of_one_device(recipe, sizes, custom, capfd):
    assert_trees_close(one_step(recipe, mesh(**sizes), custom)[0], one_step(recipe, mesh(), custom)[0])
    assert "involuntary full rematerialization" not in capfd.readouterr().err.lower()


def test_replicas_talk_once_a_step_and_share_out_the_state():
    with jax.set_mesh(devices := mesh(data=4)):
        trainer = trainer_for("gpt-tiny train.batch_size=16", devices)
        found = collectives(trainer.compile(1).as_text())
    weights = sum(4 * x.size for x in jax.tree.leaves(trainer.abstract_state.params))
    assert {each.times for each in found} == {1}
    assert sum(each.sent for each in found) == pytest.approx(2 * weights * 3 / 4, rel=0.02)
    state = jax.tree.leaves_with_path(trainer.abstract_state)
    matrices = [x for path, x in state if path[-1].key in ("kernel", "embedding")]
    assert len(matrices) == 3 * 8
    assert all(math.prod(x.sharding.shard_shape(x.shape)) * 4 == x.size for x in matrices)


@pytest.mark.parametrize("name", ["bert-tiny", thorough("electra-tiny"), thorough("xlnet-tiny")])
def test_the_gathered_copy_rounds_only_what_the_model_would(name):
    with jax.set_mesh(devices := mesh()):
        trainer = trainer_for(f"{name} execution.dtype=bfloat16", devices)
        objective, generator = trainer.objective, np.random.default_rng(0)
        params = jax.tree.map(
            lambda x: generator.normal(size=x.shape).astype(x.dtype), objective.shapes(None)
        )
        rounded = jax.tree.map(lambda x, dtype: x.astype(dtype).astype(x.dtype), params, objective.dtypes())
        batch = objective.batch(trainer.loader.read(range(2)))
        loss = jax.jit(lambda params: objective.loss(params, batch, None))
        assert_trees_close(loss(rounded), loss(params), 0)
    assert objective.dtypes()["backbone"]["embedding"]["embedding"] == jnp.bfloat16


@pytest.mark.parametrize(
    ("layers", "sizes"),
    [(3, {"data": 2, "tensor": 2}), thorough(5, {"fsdp": 2, "sequence": 2}), thorough(4, {"fsdp": 4})],
)
def test_muon_on_a_mesh_equals_one_device_s_and_trades_each_matrix_once(layers, sizes):
    def updated(devices):
        with jax.set_mesh(devices):
            trainer = trainer_for(f"gpt-tiny model.decoder.layers={layers} optimizer.kind=muon", devices)
            objective, like, generator = trainer.objective, trainer.abstract_state, np.random.default_rng(0)
            zeros = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding), like)
            grads = jax.tree.map(
                lambda x: jax.device_put(generator.normal(size=x.shape).astype(x.dtype), x.sharding),
                like.params,
            )
            update = functools.partial(
                optimizer.update,
                trainer.recipe.optimizer,
                objective.param_infos(),
                like=zero.trainable_shapes(objective),
            )
            compiled = jax.jit(update).lower(*zeros, grads, 1.0).compile()
            return jax.device_get(compiled(*zeros, grads, 1.0)), collectives(compiled.as_text())

    ours, found = updated(mesh(**sizes))
    assert_trees_close(ours, updated(mesh())[0])
    own = 4 * 12 * 32**2 * math.ceil(layers / 4)  # bytes of a device's layers
    assert {each.times for each in found} == {1}
    assert own < sum(each.sent for each in found) < 2.1 * own  # there and back


@pytest.mark.parametrize("most", [thorough(64), thorough(2)])
def test_bfloat16_changes_only_rounding_whichever_type_sums(most, monkeypatch):
    recipe = "gpt-tiny execution.dtype=bfloat16"
    (_, expected), _ = one_step(recipe, mesh())
    monkeypatch.setattr(sharding, "MAX_DEVICES_FOR_BFLOAT16_SUMS", most)
    (_, ours), _ = one_step(recipe, mesh(data=2, fsdp=2))
    assert optax.tree.norm(optax.tree.sub(ours, expected)) < 0.02 * optax.tree.norm(expected)


@pytest.mark.thorough
def test_a_run_with_a_ramp_goes_from_replicas_to_another_mesh_and_back(recipe, tmp_path):
    settings = ["train.microbatch_size=4", "train.ramp={start: 4, tokens: 512}", "optimizer.epsilon=1e-4"]
    settings += ["schedule={kind: constant, warmup_tokens: 0}"]
    llm.train(load_recipe(recipe, [*settings, "train.steps=8"]), tmp_path / "whole")
    for steps, sizes in ((4, "{data: 4}"), (6, "{data: 1, fsdp: 4}"), (8, "{data: 2, fsdp: 2}")):
        llm.train(
            load_recipe(recipe, [*settings, f"train.steps={steps}", f"mesh={sizes}"]), tmp_path / "moved"
        )

    def losses(name):
        lines = metrics(tmp_path / name)
        return [x["loss"] for x in lines if "loss" in x] + [x["eval/big/loss"] for x in lines[-1:]]

    assert len(losses("moved")) == 9
    assert losses("moved") == pytest.approx(losses("whole"), abs=1e-4)
