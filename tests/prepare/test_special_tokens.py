"""`--special-tokens` in `llm data prepare` and `llm tokenizer train`."""

import json
import os

import pytest
import tokenizers

from llm import UserError, hub
from llm.data.corpus import Corpus
from llm.prepare import special_tokens
from llm.prepare.job import prepare
from llm.readers.base import ReadOptions
from llm.readers.inputs import open_inputs
from llm.tokenizer import load_tokenizer
from testing.synthetic import prepare_texts
from tests.helpers import stories

BYTES = load_tokenizer("bytes")
EOS, CLS = BYTES.eos, BYTES.special_tokens["<cls>"]
TEXTS = stories(200, 0)
CHATS = [f"<cls>{text}</s><cls>Yes.</s>" for text in TEXTS]
PAGE = "Was <s>$20</s>, and is now $10."


def write_lines(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_pages(folder, texts):
    for number, text in enumerate(texts):
        (folder / f"{number:03}.txt").write_text(text)


def run(source, out, split=None, **settings):
    inputs = open_inputs([str(source)], ReadOptions(split=split))
    return prepare(inputs, BYTES, out, **{"cores": 1} | settings).corpus


def ids_of(corpus):
    return [ids.tolist() for ids in corpus]


def never(tokens):
    raise AssertionError("The work has begun.")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def test_a_few_spelled_tokens_stay_text_and_are_counted(cli, tmp_path):
    source = write_lines(tmp_path / "a.jsonl", texts := [PAGE, *TEXTS, "[NLU]"])
    command = "data", "prepare", source, "--tokenizer", "bytes", "--out"
    assert cli(*command, tmp_path / "a", "--json").json["special_token_records"] == 2
    assert "2 record(s) spell a special token, which is kept as text" in cli(*command, tmp_path / "b").out
    assert ids_of(Corpus(tmp_path / "a")) == [list(text.encode()) for text in texts]


@pytest.mark.parametrize("cores", [1, 3])
def test_a_file_that_is_written_in_them_is_refused_before_any_work(folder, tmp_path, cores):
    write_lines(folder / "a.jsonl", TEXTS * 5)
    write_pages(folder, TEXTS[:70])
    write_lines(folder / "z.jsonl", CHATS[:3] + TEXTS[:2])
    with pytest.raises(UserError, match=r"z\.jsonl: 3 of 5 records .* <cls>.*--special-tokens parse"):
        run(folder, tmp_path / "out", cores=cores, part_bytes=2000, progress=never)
    assert not (tmp_path / "out").exists()


def test_a_file_whose_start_looks_plain_is_refused_by_a_part_and_text_keeps_the_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(special_tokens, "_SAMPLED_CHARS", 1000)
    source, reports = write_lines(tmp_path / "a.jsonl", TEXTS + CHATS * 2), []
    with pytest.raises(UserError, match=r"A part of .*a\.jsonl: "):
        run(source, tmp_path / "out", part_bytes=20_000)
    corpus = run(source, tmp_path / "out", part_bytes=20_000, special_tokens="text", progress=reports.append)
    assert (corpus.manifest.special_token_records, reports[-1] < corpus.tokens) == (400, True)


def test_a_file_of_long_records_is_judged_by_several(tmp_path, monkeypatch):
    monkeypatch.setattr(special_tokens, "_SAMPLED_CHARS", 1)
    assert run(write_lines(tmp_path / "a.jsonl", [PAGE, *TEXTS]), tmp_path / "a").documents == 201
    with pytest.raises(UserError, match=r"b\.jsonl, at its start: 9 of 10 records"):
        run(write_lines(tmp_path / "b.jsonl", [TEXTS[0], *CHATS]), tmp_path / "b", progress=never)


def test_a_short_last_part_does_not_speak_for_its_file(tmp_path):
    source = write_lines(tmp_path / "a.jsonl", [*TEXTS, PAGE, PAGE, PAGE])
    corpus = run(source, tmp_path / "out", part_bytes=source.stat().st_size - 2 * len(PAGE) - 40)
    assert corpus.manifest.shards[-1].documents == 2


def test_a_pipe_is_refused_too(tmp_path):
    read, write = os.pipe()
    os.write(write, "</s>".join(TEXTS[:20]).encode())
    os.close(write)
    with pytest.raises(UserError, match="--special-tokens"):
        run(f"/dev/fd/{read}", tmp_path / "out")
    os.close(read)


@pytest.mark.parametrize(
    ("pages", "refused"),
    [
        ([PAGE, TEXTS[0]], False),
        ([PAGE * 9, *TEXTS[:3]], False),
        ([PAGE * 30, *TEXTS[:100]], False),
        ([*CHATS[:3], *TEXTS[:2]], True),
        (["</s>".join(TEXTS[:3])], True),
        (["</s>".join(TEXTS), *TEXTS[:5]], True),
    ],
)
def test_files_of_one_document_are_judged_together(folder, tmp_path, pages, refused):
    write_pages(folder, pages)
    if refused:
        with pytest.raises(UserError, match=r"000\.txt.*--special-tokens"):
            run(folder, tmp_path / "out", progress=never)
    else:
        assert run(folder, tmp_path / "out", part_bytes=100).manifest.special_token_records == 1


@pytest.mark.parametrize("split", ["file", "paragraph", "line"])
def test_plain_text_is_cut_into_documents_at_its_end_of_text_tokens(tmp_path, split):
    groups = ["\n\n".join(TEXTS[n : n + 4]) for n in range(0, 200, 4)]
    (source := tmp_path / "a.txt").write_text("".join(f"{group}\n</s>\n" for group in groups))
    with pytest.raises(UserError, match=r"a\.txt: 50 of 50 records"):
        run(source, tmp_path / "out", split, progress=never)
    corpus = run(source, tmp_path / "out", split, special_tokens="parse")
    found = [bytes(ids).decode().strip() for ids in ids_of(corpus)]
    if split == "paragraph":
        found = [line for text in found for line in text.split("\n")]
    assert found == (groups if split == "file" else TEXTS)
    assert (corpus.manifest.format, len(corpus.held_out) > 0) == (1, True)


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_conversation_stays_one_document_and_its_last_end_is_not_doubled(cli, tmp_path, name):
    source = write_lines(tmp_path / name, CHATS)
    if name == "a.txt":
        source.write_text("\n".join(CHATS))
    corpus = run(source, tmp_path / "out", "line" if name == "a.txt" else None, special_tokens="parse")
    assert ids_of(corpus) == [[CLS, *text.encode(), EOS, CLS, *b"Yes."] for text in TEXTS]
    manifest = corpus.manifest
    assert (manifest.format, manifest.special_tokens, manifest.shards[0].inner_ends) == (2, "parse", 200)
    printed = [json.loads(line)["text"] for line in cli("data", "cat", corpus.path).out.splitlines()]
    assert printed == [chat.removesuffix("</s>") for chat in CHATS]


def test_a_resume_with_another_reading_starts_again(tmp_path):
    def stop(tokens):
        if tokens > 8000:
            raise KeyboardInterrupt

    source = write_lines(tmp_path / "a.jsonl", CHATS)
    with pytest.raises(KeyboardInterrupt):
        run(source, tmp_path / "out", part_bytes=3000, special_tokens="text", progress=stop)
    assert list((tmp_path / "out").glob("*.receipt"))
    corpus = run(source, tmp_path / "out", part_bytes=3000, special_tokens="parse")
    assert {ids[0] for ids in ids_of(corpus)} == {CLS}


@pytest.mark.real_data  # needs the hub
def test_parsed_ids_are_the_librarys_without_the_tokens_that_training_adds(tmp_path):
    name, text = "hf:FacebookAI/roberta-base", "Is it <mask>?</s></s> It is <b>so</b>."
    library = tokenizers.Tokenizer.from_file(str(hub.fetch(name, hub.TOKENIZER_FILES) / "tokenizer.json"))
    library = library.compile() if hasattr(library, "compile") else library
    corpus = prepare_texts([f"<s>{text}</s>", text], load_tokenizer(name), tmp_path, special_tokens="parse")
    assert ids_of(corpus) == [library.encode(text, add_special_tokens=False).ids] * 2


def test_only_a_vocabulary_of_words_depends_on_the_reading(cli, tmp_path):
    command = "tokenizer", "train", write_lines(tmp_path / "a.jsonl", CHATS), "--vocab-size"
    cli(*command, 440, "--out", out := tmp_path / "a.model")
    learned = load_tokenizer(str(out)).vocabulary()[BYTES.vocab_size :]
    assert not any("<" in piece for piece in learned)
    command += 130, "--algorithm", "word", "--out"
    assert "--special-tokens parse" in cli(*command, tmp_path / "a.json", status=2).err
    for mode in ("text", "parse"):
        cli(*command, out := tmp_path / f"{mode}.json", "--special-tokens", mode)
        assert ("cls" in load_tokenizer(str(out)).vocabulary()) == (mode == "text")


def test_the_quick_start_asks_before_it_writes_anything(cli, tmp_path):
    source = write_lines(tmp_path / "a.jsonl", CHATS)
    assert "--special-tokens parse" in cli("quickstart", source, "--out", tmp_path / "out", status=2).err
    assert not (tmp_path / "out").exists()
