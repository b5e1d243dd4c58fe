"""Labels are read in one way for a whole file, in evaluation and in fine-tuning alike."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm import UserError
from llm.config.finetune import TaskConfig
from llm.evaluation.examples import ChoiceQuestion, infer_label_format
from llm.evaluation.examples import read_examples as read_task
from llm.finetune.examples import read_examples
from llm.finetune.heads import infer_labels
from tests.evaluation.helpers import jsonl, own_task

TASK = 'kind: choice\nprompt: "{question}"\nchoices: ["{choices}"]\nanswer: "{label}"\n'


def records(choices, labels):
    return [{"question": f"Q {n}", "choices": list(choices), "label": x} for n, x in enumerate(labels)]


@pytest.fixture(params=["eval", "finetune"])
def read(request, tmp_path):
    def indices(choices, labels, **given):
        if request.param == "eval":
            examples = read_task(own_task(tmp_path, TASK, records(choices, labels), **given))
            return [each.choices.index(each.answers[0]) for each in examples]
        files = jsonl(tmp_path / "own.jsonl", *records(choices, labels))
        return [each.label for each in read_examples(files, TaskConfig(task="choice", **given))]

    return indices


@pytest.mark.parametrize(
    ("choices", "labels"),
    [
        ("xyz", [0, 1, 2]),
        ("xyz", [1.0, "2", " 3"]),
        ("xyz", "AbC"),
        ("xyz", "xYz"),
        ("123", "123"),
        ("215", "215"),
    ],
)
def test_one_way_fits(read, choices, labels):
    assert read(choices, labels) == [0, 1, 2]


@pytest.mark.parametrize(
    ("choices", "labels", "message"),
    [
        ("1234", "2", ":1: .*a number from 0 or a choice's text.*label_format=from_0"),
        ("bac", "ab", ":1: .*a letter or a choice's text"),
        ("xyz", "12" * 10, ":1: .*a number from 0 or a number from 1"),
        ("xyz", "003", ":3: .*as a number from 0"),
        ("xyz", "ab1", ":3: .*as a letter"),
    ],
)
def test_no_way_or_two_are_refused(read, choices, labels, message):
    with pytest.raises(UserError, match=f"own.jsonl{message}"):
        read(choices, labels)


def test_the_option_settles_it(read):
    assert [read("1234", "2", label_format=form) for form in ("from_0", "text")] == [[2], [1]]


def test_a_limit_changes_no_label_and_demonstrations_count_as_the_data_does(tmp_path):
    (example,) = read_task(own_task(tmp_path, TASK, records("xy", "12"), limit=1))
    assert example.answers == ["x"]
    demos = jsonl(tmp_path / "demos.jsonl", {"question": "D", "choices": ["x", "y"], "label": 1})
    assert read_task(own_task(tmp_path, TASK, records("xy", "12"), shots=1, demos=demos))[0].demos == ("D x",)


def test_later_files_are_read_as_the_training_file_was(tmp_path):
    config = TaskConfig(task="choice")
    like = infer_labels(config, read_examples(jsonl(tmp_path / "train.jsonl", *records("xy", "12")), config))

    def later(labels):
        files = jsonl(tmp_path / "test.jsonl", *records("xy", labels))
        return [each.label for each in read_examples(files, config, like=like)]

    assert (later("1"), later("ba")) == ([0], [1, 0])
    with pytest.raises(UserError, match=r"test.jsonl:2: .*finetune.label_format=from_0"):
        later("10")


@given(st.data(), st.sampled_from(["from_0", "from_1", "letter", "text"]))
def test_a_file_of_some_length_is_read_as_it_was_written_or_refused(data, form):
    choices = st.lists(st.sampled_from("012abx"), min_size=2, max_size=4, unique=True)
    rows = data.draw(st.lists(st.tuples(choices, st.integers(0, 3)), min_size=1, max_size=5)) * 20
    right = [n % len(each) for each, n in rows]
    questions = [
        ChoiceQuestion(
            [{"from_0": str(n), "from_1": str(n + 1), "letter": "abcd"[n], "text": each[n]}[form]], each, ""
        )
        for (each, _), n in zip(rows, right, strict=True)
    ]
    try:
        found = infer_label_format(questions, "key")
    except UserError as error:
        assert "Say which" in str(error)
    else:
        assert [each.indices(found) for each in questions] == [[n] for n in right]
