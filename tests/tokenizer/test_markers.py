"""Special tokens in users' files."""

import pytest

from llm.errors import UserError
from llm.tokenizer.base import Bytes
from llm.tokenizer.prompts import SpecialTokenCount


def counted(*texts):
    count = SpecialTokenCount()
    for text in texts:
        count.add(Bytes(), text)
    return count


def test_a_file_that_is_written_in_special_tokens_is_refused_until_the_user_chooses():
    count = counted("<s>a", "b</s>", "c")
    with pytest.raises(UserError, match=r"a.jsonl: 2 of 3 records .* <s>.*--special-tokens parse"):
        count.check("a.jsonl", None)
    count.check("a.jsonl", "text")
    count.check("a.jsonl", "parse")


def test_a_few_special_tokens_stay_text_and_are_counted(caplog):
    caplog.set_level("INFO")
    counted("<s>a", "b").check("a.jsonl", None)
    assert "1 of 2 records" in caplog.text
