"""A second `llm quickstart` on the same folder. `tests/cli/test_commands.py` runs the whole command."""

import json
import os

import pytest

from llm import UserError
from llm.quickstart import MARKER, TOKENIZER, claim_output


@pytest.fixture
def again(tmp_path):
    """Claims a folder whose tokenizer has been trained on `texts`."""
    (tmp_path / "texts").mkdir()
    for name in "ab":
        (tmp_path / f"texts/{name}.txt").write_text(name)

    def run(text_field=None, encoding="utf-8"):
        claim_output(tmp_path / "out", [str(tmp_path / "texts")], text_field, encoding)

    run()
    (tmp_path / "out" / TOKENIZER).touch()
    return run


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda texts: (texts / "c.txt").write_text("c"), "c.txt is new"),
        (lambda texts: (texts / "a.txt").write_text("x"), "a.txt has changed"),
        (lambda texts: (texts / "b.txt").unlink(), "b.txt is gone"),
    ],
)
def test_other_text_is_refused_once_anything_is_made_of_it(again, tmp_path, change, message):
    change(tmp_path / "texts")
    with pytest.raises(UserError, match=message):
        again()
    (tmp_path / "out" / TOKENIZER).unlink()
    again()


def test_the_same_text_is_taken_only_with_the_same_options(again, tmp_path):
    os.utime(tmp_path / "texts/a.txt", (4e9, 4e9))
    again()
    for key, value in (("encoding", "latin-1"), ("text_field", "body")):
        with pytest.raises(UserError, match=key):
            again(**{key: value})


def test_a_folder_without_digests_goes_by_the_files_times(again, tmp_path):
    marker = tmp_path / "out" / MARKER
    marker.write_text(json.dumps({k: x for k, x in json.loads(marker.read_text()).items() if k != "files"}))
    os.utime(tmp_path / "texts/a.txt", (4e9, 4e9))
    with pytest.raises(UserError, match=r"a\.txt is newer"):
        again()
    os.utime(tmp_path / "texts/a.txt", (1e9, 1e9))
    again()


def test_only_the_files_that_are_read_count_and_a_pipe_is_refused(again, tmp_path):
    (tmp_path / "texts/README.md").write_text("About them.")
    again()
    (tmp_path / "texts/b.txt").rename(tmp_path / "texts/LICENSE")
    with pytest.raises(UserError, match=r"b\.txt is gone"):
        again()
    os.mkfifo(tmp_path / "texts/c.txt")
    with pytest.raises(UserError, match=r"c\.txt is a pipe"):
        again()


def test_a_folder_with_other_contents_is_refused(again, tmp_path):
    with pytest.raises(UserError, match="is not a quick start"):
        claim_output(tmp_path / "texts", None, None, "utf-8")
