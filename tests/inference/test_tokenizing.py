"""From a prompt to ids, and from generated ids to text, for each kind of tokenizer."""

import functools
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from llm.inference.decode import Hypothesis, ScoredToken
from llm.inference.sampling import SamplingParams
from llm.inference.tokenizing import Detokenizer, PromptEncoder
from llm.tokenizer import classes
from llm.tokenizer.huggingface import HuggingFace, added_tokens
from tests.helpers import GPT, model_config
from tests.tokenizer.test_tokenizer import with_its_export

pytestmark = pytest.mark.smoke
KINDS = ["bytes", "bytes exported", "bpe", "bpe exported", "prefixed", "prefixed exported", "byte-level"]
PARTS = ["ሰ", "ሰሰሰ", "🙂", "é", "\ufffd", " cat", "a", "<s>", "<s>" * 8]


@functools.cache
def tokenizer_of(kind):
    if kind != "byte-level":
        return with_its_export(kind.split()[0])["exported" in kind]
    # One merge holds the end of ሰ and the start of the next.
    pieces = [*(chr(n) for n in (*range(33, 127), *range(161, 173), *range(174, 324))), "°á", "<s>", "</s>"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    special = {piece: vocab[piece] for piece in pieces[-2:]}
    spec = {"version": "1.0", "added_tokens": added_tokens(special, special, spaced=False)}
    spec |= classes.CLASSES["GPT2"].steps({})
    spec["model"] = {"type": "BPE", "vocab": vocab, "merges": [["°", "á"]]}
    return HuggingFace(json.dumps(spec), "</s>", kind)


def generated(tokenizer, before, ids, stop=()):
    """The completion if the model wrote `ids`, and the text that would stream after each."""
    sampling = SamplingParams(max_tokens=len(ids), stop=stop, logprobs=1)
    detokenize = Detokenizer(tokenizer).for_stops(stop).added_text
    hypothesis, shown = Hypothesis(sampling, detokenize, (), before, len(ids)), []
    while not hypothesis.finish:
        i = ids[len(hypothesis.tokens)]
        hypothesis = hypothesis.extended(ScoredToken(i, -1.0, [(i, -1.0)]))
        shown.append(hypothesis.stable_text())
    return hypothesis.completion(), shown


def split(tokenizer, prompt, answer):
    """The ids of the two as one text, cut where the prompt's ids end."""
    before, whole = tokenizer.parse(prompt).tolist(), tokenizer.parse(prompt + answer).tolist()
    assert whole[: len(before)] == before
    return before, whole[len(before) :]


@pytest.mark.parametrize("kind", KINDS)
@given(
    prompt=st.lists(st.sampled_from(PARTS), max_size=6), answer=st.lists(st.sampled_from(PARTS), max_size=4)
)
@example(prompt=["ሰሰሰ"], answer=["ሰ"])
@example(prompt=["a", "<s>" * 8], answer=[])
def test_a_completion_is_what_its_ids_add_to_the_prompt_s_text(kind, prompt, answer):
    tokenizer = tokenizer_of(kind)
    before, ids = split(tokenizer, "".join(prompt), "".join(["🙂", *answer]))
    completion, shown = generated(tokenizer, before, ids)
    assert tokenizer.decode(before) + completion.text == tokenizer.decode(before + ids)
    assert completion.text.replace(" ", "") == "".join(["🙂", *answer]).replace("<s>", "").replace(" ", "")
    assert all(completion.text.startswith(text) for text in shown)
    assert "".join(token.text for token in completion.tokens) == completion.text
    assert all(token.alternatives[0].text == token.text for token in completion.tokens)


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_any_ids_stream_as_they_end_up_and_leave_the_prompt_alone(kind, data):
    tokenizer = tokenizer_of(kind)
    before = tokenizer.parse(data.draw(st.sampled_from(["", "a", "ሰሰሰ", "a" + " " * 20]))).tolist()
    pool = sorted(set(tokenizer.parse("".join(PARTS)).tolist()))
    ids = data.draw(st.lists(st.sampled_from(pool), min_size=1, max_size=12))
    completion, shown = generated(tokenizer, before, ids)
    assert tokenizer.decode(before) + completion.text == tokenizer.decode(before + ids)
    assert all(completion.text.startswith(text) for text in shown)
    assert "".join(token.text for token in completion.tokens) == completion.text


@pytest.mark.parametrize("kind", KINDS)
def test_a_completion_that_ends_inside_a_character_keeps_those_before(kind):
    before, ids = split(tokenizer_of(kind), "ሰሰሰ", "🙂é")
    assert generated(tokenizer_of(kind), before, ids[:-1])[0].text == "🙂\ufffd"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stop", ["ሰ", "<s>", "<s>ሰ"])
def test_a_stop_string_may_be_of_bytes_or_spell_a_special_token(kind, stop):
    tokenizer = tokenizer_of(kind)
    before, ids = split(tokenizer, "ሰሰሰ", "🙂")
    ids += [tokenizer.special_tokens["<s>"], *split(tokenizer, "a", "ሰé")[1]]
    completion, shown = generated(tokenizer, before, ids, [stop])
    assert (completion.text, completion.finish, completion.ids) == ("🙂", "stop", ids[:4])
    assert set(shown) == {"", "🙂"}


@pytest.mark.parametrize("parse", [False, True])
@pytest.mark.parametrize("kind", ["bpe", "bpe exported"])
def test_an_encoder_s_mask_is_one_in_either_mode(kind, parse):
    tokenizer = tokenizer_of(kind)
    config = model_config("gpt", vocab_size=tokenizer.vocab_size, decoder=None, encoder=GPT)
    ids = PromptEncoder(tokenizer, config).encode("The [MASK]<sep>", parse)
    end = [tokenizer.special_tokens["<sep>"]] if parse else tokenizer.encode("<sep>").tolist()
    assert ids == [*tokenizer.encode("The"), tokenizer.special_tokens["<mask>"], *end]
