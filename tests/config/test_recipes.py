import pytest

from llm import load_recipe
from llm.planning.counts import training_budget
from tests.helpers import metrics, thorough

# Brown et al. 2020, Tables 2.1 and D.1: exact parameters, FLOPs, batch tokens, peak learning rate.
GPT3 = {
    "125m": (125_226_240, 2.25e20, 0.5e6, 6e-4),
    "350m": (355_871_744, 6.41e20, 0.5e6, 3e-4),
    "760m": (760_300_032, 1.37e21, 0.5e6, 2.5e-4),
    "1.3b": (1_315_723_264, 2.38e21, 1e6, 2e-4),
    "2.7b": (2_651_553_280, 4.77e21, 1e6, 1.6e-4),
    "6.7b": (6_658_404_352, 1.20e22, 2e6, 1.2e-4),
    "13b": (12_853_386_240, 2.31e22, 2e6, 1e-4),
    "175b": (174_604_259_328, 3.14e23, 3.2e6, 0.6e-4),
}
GPT2 = {"124m": 124_439_808, "355m": 354_823_168, "774m": 774_030_080, "1.5b": 1_557_611_200}


@pytest.mark.parametrize("size", [size if size in ("125m", "175b") else thorough(size) for size in GPT3])
def test_gpt_3_matches_its_paper(cli, size):
    parameters, flops, batch, rate = GPT3[size]
    figures, recipe = cli("plan", f"gpt3-{size}", "--json").json, load_recipe(f"gpt3-{size}")
    assert figures["parameters"] == parameters
    assert figures["train_flops"] == pytest.approx(flops, rel=0.006)  # the paper rounds N to three digits
    assert 0 <= figures["tokens"] - 300e9 < 2048 * recipe.train.batch_size
    assert recipe.train.batch_size * 2048 == pytest.approx(batch, rel=0.05)
    assert (recipe.optimizer.learning_rate, recipe.data.mask_documents) == (rate, False)


@pytest.mark.parametrize("size", [size if size == "124m" else thorough(size) for size in GPT2])
def test_gpt_2_matches_its_checkpoints(size):
    assert training_budget(load_recipe(f"gpt2-{size}"))["parameters"] == GPT2[size]


def test_gpt_3_s_mixture_table(cli):
    table = cli("data", "mixture", "gpt3-175b", "--json").json["corpora"]
    assert [share["weight"] * 101 for share in table.values()] == pytest.approx([60, 22, 8, 8, 3])
    assert table["common_crawl"]["epochs"] == pytest.approx(0.44, abs=0.01)


def test_the_tokenizer_sets_the_vocabulary(cli, recipe):
    expected = 2 * (12 * 32**2 + 13 * 32) + (451 + 32) * 32 + 2 * 32
    assert cli("plan", recipe, "--json").json["parameters"] == expected
    assert cli("plan", recipe, "tokenizer=null", "--json").json["parameters"] == expected
    assert cli("plan", recipe, "data.corpora.big.path=nowhere", "--json").json["parameters"] == expected


@pytest.mark.parametrize("name", ["gpt-tiny", thorough("llama-tiny")])
def test_tiny_recipes_learn(cli, workspace, tmp_path, name):
    cli(
        "train",
        name,
        f"data.corpora.a.path={workspace}/big",
        "data.seq_len=32",
        "train.steps=60",
        "--out",
        tmp_path,
    )
    first, *_, last = metrics(tmp_path)
    assert first["loss"] > 6
    assert last["eval/a/loss"] < 2
