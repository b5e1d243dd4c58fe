import copy
import dataclasses
import html.parser
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.config import loader
from llm.data.corpus import Corpus
from llm.reporting import runs
from llm.reporting.page import binned, chart, render_page, smoothed
from llm.tokenizer import load_tokenizer
from testing.synthetic import prepare_texts
from tests.helpers import metrics, stories
from tests.test_stored import STORED

AWKWARD = "<script>alert(1)&amp; $x^{$ é"


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_compares_runs_holds_all_it_needs_and_keeps_text_text(cli, trained, tmp_path):
    moved = shutil.copytree(trained, tmp_path / AWKWARD)
    log = (moved / "metrics.jsonl").read_text().replace("eval/small/", "eval/<b>/")
    (moved / "metrics.jsonl").write_text(log + '{"step": 13, "loss": null, "tokens": 3328}\n{"step": 1')
    cli("report", moved, STORED / "changed", STORED / "tuned", "--out", out := tmp_path / "page.html")
    page = Page(out)
    assert not {"script", "b", "link", "img"} & {tag for tag, _ in page.tags}
    links = [x for _, found in page.tags for name, x in found.items() if name.endswith(("href", "src"))]
    assert links and all(link.startswith("#") for link in links)
    assert any(text.endswith(AWKWARD) for text in page.texts)
    wanted = [
        "Loss against FLOPs (group 1)",
        "Gradient norm",
        "big/loss",
        "<b>/loss",
        "train.batch_size",
        "not finite",
    ]
    assert {*wanted, "Resumed from step 3", "Diverged at step 8, and rewound to 5"} <= set(page.texts)
    assert {found.get("class") for _, found in page.tags} >= {"run run-0", "run run-1", "run run-2"}

    cli("report", trained, "--out", out)
    out.write_text("mine")
    assert "exists" in cli("report", trained, "--out", out, status=2).err
    assert "not a run folder" in cli("report", tmp_path, "--out", tmp_path / "new.html", status=2).err


def like(summary, *overrides, fingerprint=None, **digests):
    """The same log, from a run with other settings or inputs."""
    run, start = copy.copy(summary.run), summary.run.record.starts[-1]
    recipe = loader.amend(start.recipe, overrides)
    start = start.model_copy(update={"recipe": recipe, "corpora": start.corpora | digests})
    changes = {"starts": [start], "fingerprint": fingerprint or run.record.fingerprint}
    run.recipe, run.record = recipe, run.record.model_copy(update=changes)
    return dataclasses.replace(summary, run=run)


def groups(*summaries):
    found = runs.training_loss(summaries), *runs.eval_metrics(summaries)
    return {each.key: [group.runs for group in each.groups] for each in found}


def test_only_losses_that_measure_the_same_share_a_group(trained):
    (run,) = runs.load_summaries([str(trained)])
    together, apart = [[0, 1]], [[0], [1]]
    for other, expected in (
        (like(run, "optimizer.learning_rate=1", "train.seed=5"), [together, together, together]),
        (like(run, "data.corpora.big.weight=1"), [apart, together, together]),
        (like(run, "objective.label_smoothing=0.1"), [apart, together, together]),
        (like(run, small="other"), [apart, together, apart]),
        (like(run, "eval.tokens=99"), [together, apart, apart]),
        (like(run, "data.seq_len=16"), [apart, apart, apart]),
        (like(run, "objective.kind=prefix"), [apart, apart, apart]),
    ):
        assert groups(run, other) == dict(
            zip(("loss", "eval/big/loss", "eval/small/loss"), expected, strict=True)
        )


def test_runs_with_other_tokenizers_are_compared_in_bits_per_byte(trained, tmp_path):
    (run,) = runs.load_summaries([str(trained)])
    for name, texts in (("big", stories(400, 1)), ("small", stories(12, 3))):
        prepare_texts(texts, load_tokenizer("bytes"), tmp_path / name)
    paths = [f"data.corpora.{name}.path={tmp_path / name}" for name in ("big", "small")]
    digests = {name: Corpus(tmp_path / name).digest for name in ("big", "small")}
    other = like(run, *paths, fingerprint="0123", **digests)
    assert groups(run, other) == {
        "loss": [[0], [1]],
        "eval/big/bits_per_byte": [[0, 1]],
        "eval/small/bits_per_byte": [[0], [1]],  # of another text
    }
    assert groups(run, like(other, big="replaced"))["eval/big/bits_per_byte"] == [[0], [1]]
    (tmp_path / "page.html").write_text(render_page([run, other]))
    texts = Page(tmp_path / "page.html").texts
    bits = f"{metrics(trained)[-1]['eval/big/bits_per_byte']:.4f}"
    assert {bits, "tokenizer's fingerprint", "0123", "small/bits_per_byte (group 2)"} <= set(texts)
    assert "eval/big/loss" not in texts


def test_the_axis_of_flops_ends_at_the_run_s_cost(cli, trained):
    (summary,) = runs.load_summaries([str(trained)])
    flops, losses = summary.series("flops", "loss")
    assert flops[-1] == cli("plan", trained, "--json").json["dense_train_flops"]
    assert list(losses) == [line["loss"] for line in metrics(trained)]


@given(st.integers(1, 100_000), st.floats(0, 1), st.booleans())
def test_a_long_run_draws_small_and_keeps_its_spike(steps, where, logarithmic):
    values = np.ones(steps)
    values[int(where * (steps - 1))] = 50
    at, mean, least, greatest = binned(np.arange(1.0, steps + 1), values, logarithmic)
    assert (
        len(smoothed(mean)) == len(at) <= 250
        and greatest.max() == 50
        and (np.diff(at) > 0).all()
        and (least <= mean).all()
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("evaluations", [0, 30, 300])
def test_the_evaluation_before_the_first_step_is_drawn(trained, evaluations):
    (summary,) = runs.load_summaries([str(trained)])
    later = [
        {"step": n, "tokens": 9 * n, "loss": 4.0, "eval/big/loss": 4 + 1 / n} for n in range(1, evaluations)
    ]
    summary = dataclasses.replace(summary, records=[{"step": 0, "tokens": 0, "eval/big/loss": 9.0}, *later])
    svg = chart([summary], "tokens", "eval/big/loss")
    ticks = set(re.findall(r">([^<]+)</text>", svg))
    assert "0" in ticks and (evaluations != 30 or "9" in ticks)  # a long run's points are averaged
    assert f"{len(later):,} of 12" in render_page([summary])
