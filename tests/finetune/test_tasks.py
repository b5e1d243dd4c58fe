"""From examples to rows, and from a head's logits back, on the host."""

import re

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from llm import UserError
from llm.evaluation import metrics
from llm.finetune.labels import entities
from llm.inference.batching import length_buckets
from llm.tokenizer import load_tokenizer
from llm.training.checkpoints import BestStep
from tests.finetune.helpers import BYTES, CLS, EOS, SEP, START, jsonl, prepared, rows

WORDS = st.lists(st.sampled_from(["The", "cat", "naïve", "雪が", "x-1", "mountain.", "🙂"]), min_size=1)
PAIR = {"sentence1": "ab", "sentence2": "c"}
A, B = list(b"ab"), list(b"c")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("tasks") / "a.jsonl"
    return lambda *records: jsonl(path, records)


@pytest.fixture(scope="module")
def pieces(workspace):
    return load_tokenizer(str(workspace / "tokenizer.model"))


def encode(*arguments, **options):
    task, examples = prepared(*arguments, **options)
    return task.encode(examples).batch


def test_bert_reads_a_pair_at_its_first_token(file):
    batch = encode(file(PAIR | {"label": 2}), "classify")
    assert rows(batch.tokens) == [[CLS, *A, SEP, *B, SEP]]
    assert batch.tokens.types[0, :6].tolist() == [0, 0, 0, 0, 1, 1]
    assert (batch.places.tolist(), batch.targets.tolist()) == ([[0]], [2])


def test_the_four_transformations_of_the_first_gpt(file):
    def transformed(task, record):
        batch = encode(file(record | {"label": 1}), task, "decoder")
        found = rows(batch.tokens)
        assert batch.places.ravel().tolist() == [len(row) - 1 for row in found]
        predicted = batch.extras["next_ids"][batch.weights["next_token"] > 0]
        assert predicted.tolist() == [i for row in found for i in row[1:]]
        return found

    assert transformed("classify", {"text": "ab"}) == [[START, *A, CLS]]
    assert transformed("classify", PAIR) == [[START, *A, SEP, *B, CLS]]
    assert transformed("regress", PAIR) == [[START, *A, SEP, *B, CLS], [START, *B, SEP, *A, CLS]]
    choices = {"premise": "ab", "choice1": "c", "choice2": "ab"}
    assert transformed("choice", choices) == [[START, *A, SEP, *B, CLS], [START, *A, SEP, *A, CLS]]


def test_only_the_completion_is_learned(file):
    batch = encode(file({"prompt": "ab", "completion": "c"}), "complete", "decoder")
    assert rows(batch.tokens) == [[*A, *B]]
    assert batch.weights["next_token"][0, :4].tolist() == [0, 1, 1, 0]
    assert batch.targets[0, 1:3].tolist() == [*B, EOS]


def test_text_to_text(file):
    path = file({"text": "ab", "label": "c"}, {"text": "ab", "label": "d"})
    task, examples = prepared(path, "classify", "encoder-decoder", prefix="x: ")
    batch = task.encode(examples).batch
    assert (rows(batch.source)[0], rows(batch.tokens)[0]) == ([*b"x: ab", EOS], [0, *B])
    assert batch.targets[0, :2].tolist() == [*B, EOS]
    predictions = task.predictions(examples, None, [" C", "dog"])
    assert [each["label"] for each in predictions] == ["c", None]
    assert task.metrics(examples, predictions)["accuracy"].value == 0.5


@settings(max_examples=25)
@given(st.lists(WORDS, min_size=1, max_size=3), st.integers(8, 40), st.randoms())
def test_a_head_that_gives_its_targets_gives_the_tags(file, pieces, sentences, length, random):
    tags = [["B-x", *random.choices(["O", "B-x", "B-y"], k=len(words) - 1)] for words in sentences]
    path = file(*({"tokens": words, "tags": own} for words, own in zip(sentences, tags, strict=True)))
    task, examples = prepared(path, "tag", seq_len=length, tokenizer=pieces)
    encoded = task.encode(examples)
    assert encoded.batch.weights["task"].sum() == sum(map(len, sentences))
    predictions = task.predictions(examples, encoded, np.eye(5)[encoded.batch.targets])
    assert [each["tags"] for each in predictions] == tags
    assert task.metrics(examples, predictions)["f1"].value == 1


@given(WORDS, WORDS.map(lambda x: x[:2]), WORDS, st.sampled_from(["encoder", "decoder"]), st.integers(1, 9))
def test_a_head_that_gives_its_targets_gives_the_span(file, pieces, before, answer, after, family, stride):
    start, answer = len(" ".join(before)) + 2, " ".join(answer)
    record = {"question": "The cat", "context": f"{' '.join(before)}  {answer} {' '.join(after)}"}
    path = file(record | {"answers": {"text": [answer], "answer_start": [start]}})
    task, examples = prepared(path, "span", family, 32, pieces, stride=stride)
    encoded = task.encode(examples)
    logits = np.eye(encoded.batch.tokens.ids.shape[1])[encoded.batch.targets].swapaxes(1, 2)
    (found,) = task.predictions(examples, encoded, logits)
    assert (found["answer"], found["start"], found["end"]) == (answer, start, start + len(answer))


@given(st.lists(st.integers(1, 120), min_size=1, max_size=90), st.sampled_from([1, 4]))
def test_buckets_hold_every_row_once_and_whole(file, lengths, parts):
    batch = encode(file(*({"text": "x" * n, "label": 1} for n in lengths)), "classify")
    found = {}
    for numbers, part in length_buckets(batch, parts):
        assert (len(part.targets) % parts, part.weights["task"].sum()) == (0, len(numbers))
        found |= dict(zip(numbers.tolist(), rows(part.tokens), strict=False))
    assert [found[n] for n in range(len(lengths))] == rows(batch.tokens)


@given(st.text("OabAB", max_size=12))
def test_entities_are_a_begin_and_what_follows_inside(letters):
    tags = [x if x == "O" else f"{'B' if x.isupper() else 'I'}-{x.lower()}" for x in letters]
    expected = [(x[0][0].lower(), *x.span()) for x in re.finditer("[Aa]a*|[Bb]b*", letters)]
    assert entities(tags) == expected


@pytest.mark.parametrize("end", ["", "</s>", "</s>\n"])
def test_a_parsed_completion_has_one_start_and_one_end(tmp_path, end):
    path = jsonl(tmp_path / "a.jsonl", [{"prompt": "<s>a<sep>", "completion": f"b{end}"}])
    task, examples = prepared(path, "complete", "decoder", opening=(START,), special_tokens="parse")
    batch, expected = task.encode(examples).batch, [START, *b"a", SEP, *b"b", EOS, *b"\n" * end.count("\n")]
    assert rows(batch.tokens) == [expected[:-1]]
    assert batch.targets[batch.weights["next_token"] > 0].tolist() == expected[3:]
    assert task.prompts(examples) == [expected[1:3]]
    assert task.metrics(examples, [{"text": "b"}])["exact_match"].value == 1


def test_a_prefix_has_special_tokens_and_a_field_cannot_forge_one(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"source": "p><sep>", "target": "b"}])
    for parsed, start in ((True, [CLS]), (None, b"<cls>")):
        task, examples = prepared(path, "seq2seq", "encoder-decoder", prefix="<cls><se", parse_prefix=parsed)
        assert rows(task.encode(examples).batch.source) == [[*start, *b"<sep><sep>", EOS]]


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("classify", {"text": "a<mask>b", "label": 1}),
        ("choice", {"text": "a", "choices": ["<mask>", "b"], "label": 0}),
        ("tag", {"tokens": ["a", "<mask>"], "tags": ["x", "y"]}),
        ("span", {"question": "q", "context": "a<mask>bc", "answer": "b"}),
    ],
)
def test_a_head_reads_special_tokens_only_if_told_to(tmp_path, name, record):
    path, mask = jsonl(tmp_path / "a.jsonl", [record]), BYTES.special_tokens["<mask>"]
    for mode in ("text", "parse"):
        task, examples = prepared(path, name, special_tokens=mode)
        batch = task.encode(examples).batch
        assert (mask in batch.tokens.ids) == (mode == "parse")
        if name == "span":
            assert batch.tokens.ids[0, batch.targets[0]].tolist() == list(b"bb")
    with pytest.raises(UserError, match="--special-tokens parse"):
        examples.check_special_tokens(BYTES, task.config.replace(special_tokens=None))


def test_the_metrics():
    true, ours = [["B-a", "I-a", "O", "B-b"], ["B-a"]], [["B-a", "O", "O", "B-b"], ["O"]]
    found = {
        name: each.value
        for name, each in metrics.entity_metrics(
            *([entities(x) for x in side] for side in (true, ours))
        ).items()
    }
    assert found == pytest.approx({"precision": 1 / 2, "recall": 1 / 3, "f1": 0.4})

    x, y = np.random.default_rng(0).integers(5, size=(2, 30))
    found = metrics.regression_metrics(x, x + y)
    assert found["pearson"].value == pytest.approx(scipy.stats.pearsonr(x, x + y)[0])
    assert found["spearman"].value == pytest.approx(scipy.stats.spearmanr(x, x + y)[0])
    assert metrics.classification_metrics(x > 1, x + y > 3)["matthews"].value == pytest.approx(
        np.corrcoef(x > 1, x + y > 3)[0, 1]
    )
    assert metrics.classification_metrics([0, 0, 1, 2], [0, 1, 1, 1])["macro_f1"].value == pytest.approx(
        (2 / 3 + 1 / 2) / 3
    )


def test_the_best_step_has_the_highest_metric_and_then_the_lowest_loss():
    best, results = BestStep("m", "l"), [(0.5, 2), (0.7, 3), (0.7, 1), (0.7, 1), (np.nan, 0), (0.6, 0)]
    seen = [best.update(step, {"m": metric, "l": loss}) for step, (metric, loss) in enumerate(results)]
    assert (seen, best.step) == ([True, True, True, False, False, False], 2)
