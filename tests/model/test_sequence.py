"""The mesh's `sequence` axis: the results of one device, in a fraction of its memory."""

import jax
import numpy as np
import pytest

from llm import UserError, load_recipe
from llm.data.rows import Rows
from llm.training.build import build_trainer
from llm.training.inputs import make_collator
from tests.helpers import assert_trees_close, mesh, random_train_state, thorough

SMALL = ["model.vocab_size=401", "model.width=32", "data.seq_len=32", "train.batch_size=4"]
FAMILIES = [pytest.mark.families]


def trainer_for(recipe, devices):
    name, *overrides = recipe.split()
    recipe = load_recipe(name, [*SMALL, *overrides])
    collator = make_collator(recipe, {})

    def rows(positions):
        example = collator.example(len(positions))
        draws = Rows.of(example.ids).uniform("text", example.ids.shape[1])
        text = np.where(draws < 0.06, collator.vocabulary.eos, collator.vocabulary.random(draws))
        return example._replace(ids=text.astype(np.int32))

    return build_trainer(recipe, collator, rows, devices)


def loss_and_gradients(recipe, devices):
    """Of the real step, from random weights. Adam's first mean is a multiple of the gradient."""
    with jax.set_mesh(devices):
        adam = "optimizer.kind=adamw optimizer.beta1=0 optimizer.clip_norm=null"
        trainer = trainer_for(f"{recipe} {adam}", devices)
        state = random_train_state(trainer)
        state, results = trainer.compile(1)(state, trainer.loader.load(1).inputs)
        return jax.device_get((results, state.optimizer))


@pytest.mark.parametrize(
    ("recipe", "sizes", "split"),
    [
        pytest.param(
            "llama-tiny model.decoder.windows=[5] train.dropout=0.1 train.attention_dropout=0.1",
            {"sequence": 2, "tensor": 2},  # more devices than key/value heads
            "execution.remat=full",
            marks=pytest.mark.smoke,
        ),
        (  # the target's length is odd
            "t5-tiny data.mask_documents=true data.target_len=23",
            {"fsdp": 2, "sequence": 2},
            "train.microbatch_size=2",
        ),
        thorough(
            "gopher-tiny model.width=48 model.decoder.heads=6",
            {"sequence": 2, "tensor": 2},
            "",
            marks=FAMILIES,
        ),
        thorough("bert-tiny", {"fsdp": 2, "sequence": 2}, "", marks=FAMILIES),
        thorough("xlnet-tiny", {"sequence": 4}, "", marks=FAMILIES),
    ],
    ids=lambda value: value.split("-")[0] if "-tiny" in str(value) else "",
)
def test_losses_and_gradients_are_those_of_one_device(recipe, sizes, split, capfd):
    recipe += " execution.layers=scan"
    expected = loss_and_gradients(recipe, mesh())
    assert_trees_close(loss_and_gradients(f"{recipe} {split}", mesh(**sizes)), expected)
    assert "involuntary full rematerialization" not in capfd.readouterr().err.lower()


def test_activations_and_state_shrink_with_the_axis():
    recipe = "gpt-tiny model.decoder.mlp_width=4096"  # so that the activations outweigh attention's scores

    def compiled(parts):
        with jax.set_mesh(devices := mesh(sequence=parts)):
            trainer = trainer_for(f"{recipe} data.seq_len=512 execution.layers=scan", devices)
            return trainer.compile(1)

    programs = compiled(1), compiled(4)
    # The residual stream is (4 rows, 512 tokens, width 32). No device holds it whole.
    assert ["f32[4,512,32]" in program.as_text() for program in programs] == [True, False]
    whole, split = (program.memory_analysis() for program in programs)
    assert split.temp_size_in_bytes < 0.3 * whole.temp_size_in_bytes
    assert split.alias_size_in_bytes < 0.3 * whole.alias_size_in_bytes


def test_tensor_splits_the_checkpoints_of_the_residual_stream():
    with jax.set_mesh(devices := mesh(tensor=4)):
        recipe = "gpt-tiny model.decoder.layers=3 model.decoder.windows=[null] data.seq_len=96"
        text = (
            trainer_for(f"{recipe} execution.layers=scan execution.remat=full", devices).compile(1).as_text()
        )
    # They are (3 layers, 4 rows, 96 tokens, width 32).
    assert "f32[3,4,24,32]" in text and "f32[3,4,96,32]" not in text


def test_what_does_not_divide_is_refused_or_logged(caplog):
    with pytest.raises(UserError, match=r"data.seq_len is 30, which mesh.sequence=4 does not divide"):
        trainer_for("gpt-tiny data.seq_len=30", mesh(sequence=4))
    trainer_for("gpt-tiny model.decoder.heads=2", mesh(sequence=4))
    assert "also computes 2 empty heads" in caplog.text
