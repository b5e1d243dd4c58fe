"""Against transformers."""

import pytest

from llm.tokenizer import load_tokenizer
from tests.finetune.helpers import jsonl, prepared, rows

pytestmark = [pytest.mark.reference, pytest.mark.thorough]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_parsed_chat_has_the_ids_of_its_chat_template(tmp_path):
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(MODEL)
    turns = [
        {"role": "user", "content": "Name the capital of Peru."},
        {"role": "assistant", "content": "Lima."},
    ]
    prompt = theirs.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)
    whole = theirs.apply_chat_template(turns, tokenize=False)
    path = jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": whole.removeprefix(prompt)}])
    ours = load_tokenizer(f"hf:{MODEL}")
    task, examples = prepared(path, "complete", "decoder", tokenizer=ours, special_tokens="parse")
    batch, expected = task.encode(examples).batch, theirs(whole).input_ids
    assert rows(batch.tokens) == [expected[:-1]]
    assert (
        batch.targets[batch.weights["next_token"] > 0].tolist() == expected[len(theirs(prompt).input_ids) :]
    )
