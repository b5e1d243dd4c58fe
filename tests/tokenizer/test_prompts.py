"""Special tokens in templates and in their fields."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.tokenizer import load_tokenizer, prompts

SPECIAL = ["</s>", "<l>", "<r>", "<n>"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """It adds a space only at the start, and has tokens that strip spaces or match in any letter case."""
    flags = {"<l>": {"lstrip": True}, "<r>": {"rstrip": True}, "<n>": {"normalized": True}}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    pieces = [*SPECIAL, *"▁</>slrnab", "ab", "▁a"]
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": x, "special": True} | plain | flags.get(x, {}) for n, x in enumerate(SPECIAL)
        ],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "model": {
            "type": "BPE",
            "vocab": {x: n for n, x in enumerate(pieces)},
            "merges": [["a", "b"], ["▁", "a"]],
        },
    }
    path = tmp_path_factory.mktemp("prompts") / "tokenizer.json"
    path.write_text(json.dumps(spec))
    return load_tokenizer(str(path))


def templates(own, fields):
    texts = (st.lists(st.sampled_from(pieces), max_size=3).map("".join) for pieces in (own, fields))
    return st.lists(st.tuples(*texts), max_size=3).map(
        lambda pairs: prompts.join(*(x for text, field in pairs for x in (prompts.fixed(text), field)))
    )


@given(templates([*SPECIAL, *"ab "], "ab "))
def test_with_harmless_fields_the_ids_are_those_of_the_whole_text(tokenizer, prompt):
    assert prompts.encode(tokenizer, prompt) == tokenizer.parse(str(prompt)).tolist()


@given(templates([*SPECIAL, "<", "a", " "], [*SPECIAL, "<N>", "l>", "<l", "b"]))
def test_no_field_makes_a_special_token(tokenizer, prompt):
    meant = [x for a, b in prompt.spans for x in tokenizer.special_pattern.findall(prompt[a:b])]
    assert [SPECIAL[i] for i in prompts.encode(tokenizer, prompt) if i < len(SPECIAL)] == meant


def test_a_part_of_a_prompt_knows_its_fields():
    prompt = prompts.join(prompts.fixed(" a"), "b", prompts.fixed("c"), "d ")
    assert prompts.fields(prompts.lstrip(prompts.rstrip(prompt))) == ["", "b", "d"]
    assert prompts.fields(prompts.cut(prompt, 2, 4)) == ["b", ""]
