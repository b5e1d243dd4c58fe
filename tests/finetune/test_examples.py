"""Labelled files as users have them."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm import UserError
from llm.config.finetune import TaskConfig
from llm.config.model import HeadConfig
from llm.finetune.examples import Example, Examples, check_overlap, read_examples
from llm.finetune.heads import head_fits, infer_labels
from llm.outputs import encode_records
from tests.finetune.helpers import read


def written(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'sentence,label\n"Good, really",1\nNot so good,0\n'),
        ("a.csv", "\ufeffReviews\r\n\r\nid;Review;LABEL\r\n1;Good, really;1.0\r\n;;\r\n2;Not so good; 0\r\n"),
        ("a.csv", '"Good, really",1\nNot so good,0\n'),
        ("a.csv", '"Good, really",1,\nNot so good,0,\n'),
        ("a.tsv", "label\tsentence\n1\tGood, really\n0\tNot so good"),
        (
            "a.jsonl",
            '{"idx": 0, "x": "Good, really", "label": 1}\n{"idx": 1, "x": "Not so good", "label": "0"}',
        ),
    ],
)
def test_the_sole_other_column_is_the_text(tmp_path, name, text):
    found = [example[:3] for example in read(written(tmp_path, name, text))]
    assert found == [(("Good, really",), (), "1"), (("Not so good",), (), "0")]


@pytest.mark.parametrize(
    ("labels", "settings", "expected"),
    [
        ("10 2 0", {}, tuple(map(str, range(11)))),
        ("pos Neg neg neg", {}, ("neg", "pos")),
        ("1 0", {"labels": "bad,good"}, ("bad", "good")),
        (
            "5 1 3 2 4",
            {"label_map": {1: "negative", 2: "negative", 3: "neutral", 4: "positive", 5: "positive"}},
            ("negative", "neutral", "positive"),
        ),
        ("5 1 3", {"label_map": {5: "up", 3: None, 1: "down"}}, ("up", "down")),
    ],
)
def test_the_labels_of_a_head(tmp_path, labels, settings, expected):
    path = written(tmp_path, "a.csv", "text,label\n" + "".join(f"a b,{x}\n" for x in labels.split()))
    assert infer_labels(TaskConfig(task="classify", **settings), read(path, **settings)).labels == expected


def test_a_head_is_kept_only_if_it_has_every_label(tmp_path):
    head, config = HeadConfig(task="classify", labels=("NO", "YES")), TaskConfig(task="classify")
    for labels, kept in {"0 1": True, "yes no": True, "0 2": False, "yes maybe": False}.items():
        path = written(tmp_path, "a.csv", "text,label\n" + "".join(f"a b,{x}\n" for x in labels.split()))
        assert head_fits(config, read(path), head) == kept


def test_an_object_among_numbered_fields_is_no_label(tmp_path):
    (example,) = read(written(tmp_path, "a.jsonl", '{"1": "a b", "2": 1, "3": {"id": 7}}'))
    assert example[:3] == (("a b",), (), "1")


def test_a_row_of_totals_gets_a_warning(tmp_path, caplog):
    read(written(tmp_path, "a.csv", "a b,c d,1.5\ne f,g h,2\nTotal,,3.5\n"), "regress")
    assert f"1 example(s) have an empty text; the first is at {tmp_path}/a.csv:3" in caplog.text


def test_conll(tmp_path):
    text = "-DOCSTART- -X- O\r\n\r\nEU NNP B-ORG\r\n# SYM O\r\n\t\r\nPeter NNP I-PER\r\n"
    examples = read(written(tmp_path, "a.conll", text), "tag")
    assert [(x.texts, x.label) for x in examples] == [(("EU", "#"), ("B-ORG", "O")), (("Peter",), ("I-PER",))]
    assert infer_labels(TaskConfig(task="tag"), examples).labels == (
        "O",
        "B-ORG",
        "I-ORG",
        "B-PER",
        "I-PER",
    )


def test_squad(tmp_path, caplog):
    questions = [
        {"question": "Who?", "answers": [{"text": "cat", "answer_start": 12}]},
        {"question": "Why?", "answers": [], "is_impossible": True},
    ]
    data = {"data": [{"paragraphs": [{"context": "A cat saw a cat.", "qas": questions}]}]}
    examples = read(written(tmp_path, "a.json", json.dumps(data)), "span")
    assert [example.label for example in examples] == [(("cat", 12),), ()]
    assert infer_labels(TaskConfig(task="span"), examples).unanswerable
    assert "answer_start" not in caplog.text


def test_another_file_may_name_its_fields_otherwise(tmp_path):
    config = TaskConfig(task="classify")
    like = config.replace(text_fields=("body",), label_field="stars")
    for text in ("title,body,stars\nx y,a b,1\n", "text,label\na b,1\n"):
        (example,) = read_examples([str(written(tmp_path, "a.csv", text))], config, like=like)
        assert example[:3] == (("a b",), (), "1")
    with pytest.raises(UserError, match=r"learned from \['body'\], and would read"):
        read_examples(
            [str(written(tmp_path, "a.csv", "text_a,text_b,label\nx y,a b,1\n"))], config, like=like
        )


@pytest.mark.parametrize(
    ("task", "text", "message"),
    [
        ("classify", "text,label\na b,1\nc d,\n", r"a.csv:3: the label is missing"),
        ("classify", "text,label\na b,1\nc d,-1\n", r"a.csv:3: .*label_map"),
        ("classify", "text,label\na b,1\nc d,0.5\n", r"a.csv:3: .*--task regress"),
        ("classify", "text,label\na b,1\nc d,0\ne f,I\n", r"a.csv:4: .*among numbers"),
        ("classify", "text,label\na b,1\nc d,2019\n", r"a.csv:3: .*far from the others"),
        ("classify", "text,label\na b,x\n", "two labels or more"),
        ("classify", "text,mood\na b,1\n", "which of .* is the label. Name it with --label-field"),
        ("classify", "text,label_name,label\na b,good,1\n", "is the text. Name it with --text-field"),
        ("classify", "text,label,comment\na b,1,so sad\n", "is the text. Name it with --text-field"),
        ("classify", "a b,1,so sad\nc d,0,so glad\n", "is the text. Name it with --text-field"),
        ("seq2seq", "source,target,note\na b,c d,by me\n", "is the text. Name it with --text-field"),
        ("classify", "text,label\n", "no example"),
        ("regress", "text,score\na b,1\nc d,high\n", r"a.csv:3: the score 'high'"),
        ("choice", "premise,choice1,choice2,label\na b,c,d,3\n", r"a.csv:2: .*not among the 2 choices"),
        ("tag", "tokens,tags\na b,O\n", r"a.csv:2: there are 2 word\(s\) and 1 tag"),
        ("span", "question,context,answer\nWho?,A cat.,dog\n", r"a.csv:2: the answer 'dog' is not in"),
    ],
)
def test_mistakes(tmp_path, task, text, message):
    with pytest.raises(UserError, match=message):
        infer_labels(TaskConfig(task=task), read(written(tmp_path, "a.csv", text), task))


def test_a_table_of_predictions_holds_no_formula():
    texts = ["=1+1", " @x", "-2+3", "-2.5", 'say "a,\nb"', ["=x"]]
    table = encode_records(
        [{"=h": text, "p": {"label": "+a", "score": -1e-9}} for text in texts], ".CSV", "p"
    )
    header, *lines = csv.reader(io.StringIO(table.decode()))
    assert (header, lines[0][1:]) == (["'=h", "p.label", "p.score"], ["'+a", "-1e-09"])
    assert [line[0] for line in lines] == ["'=1+1", "' @x", "'-2+3", "-2.5", texts[4], '["=x"]']


@given(st.sets(st.integers(0, 999), min_size=10), st.floats(0.1, 0.9), st.randoms())
def test_held_out_texts_have_no_copy_in_training_and_ignore_the_order(numbers, share, generator):
    texts = [text for n in numbers for text in (f"Film {n}", f" film  {n}")[: 1 + n % 2]]

    def sides():
        generator.shuffle(texts)
        parts = Examples([Example((text,), (), "a", "", {}) for text in texts], None).split(share)
        assert sorted(each.texts[0] for part in parts for each in part) == sorted(texts)
        return [{int(each.texts[0].split()[1]) for each in part} for part in parts]

    train, valid = sides()
    assert not train & valid and len(valid) == round(share * len(numbers))
    assert sides() == [train, valid]


def test_questions_are_held_out_by_their_context():
    examples = Examples([Example((f"Why {n}?", f"Text {n % 4}"), (), (), "", {}) for n in range(20)], None)
    _, valid = examples.split(0.25, slice(1, None))
    assert len(valid) == 5 and len({each.texts[1] for each in valid}) == 1
    with pytest.raises(UserError, match=r"0\.1 of 4 different text"):
        examples.split(0.1, slice(1, None))


@pytest.mark.parametrize(
    "names",
    [
        "premise,hypothesis",
        "sentence_A,sentence_B",
        "question1,question2",
        "question,sentence",
        "question,passage",
    ],
)
def test_the_usual_names_of_a_pair(tmp_path, names):
    (example,) = read(written(tmp_path, "a.csv", f"id,{names},label\n1,a b,c d,0\n"))
    assert example.texts == ("a b", "c d")


def test_validation_examples_are_not_the_training_examples(caplog):
    def examples(texts):
        return Examples([Example((text,), (), "a", f"line {n}", {}) for n, text in enumerate(texts, 1)], None)

    for train, valid in (("abcd", "abcd"), ("abcd", "xAb"), ("aabb", "abab")):
        with pytest.raises(UserError, match=r"also training examples.*--hold-out"):
            check_overlap(examples(train), examples(valid))
    check_overlap(examples("abcd"), examples("xyz"))
    assert not caplog.text
    check_overlap(examples("abcd"), examples("xay"))
    assert "1 of 3 validation examples" in caplog.text and "line 2" in caplog.text
    check_overlap(examples("aaabbbc"), examples("ab"))  # texts that recur anyway
    assert "2 of 2 validation examples" in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "id,text\n,\n1,a b\n\n2,\n3,c d\n"),
        ("a.jsonl", '{}\n{"text": "a b"}\n{"text": " "}\n{"text": null}\n{"text": "c d"}\n'),
    ],
)
def test_without_labels_every_row_is_kept(tmp_path, name, text):
    examples = read(written(tmp_path, name, text), labelled=False)
    assert [example.empty for example in examples] == [True, False, True, True, False]
