import collections
import math

import numpy as np
import pytest

from llm.curation import config, filters
from llm.curation.filters import HeuristicFilters, identify_language
from tests.curation.helpers import NO_FILTERS, curate, jaccard, near_copy, read, real, real_records, write
from tests.helpers import thorough

pytestmark = pytest.mark.real_data
LAMBADA = "eval/lambada/lambada_test.jsonl"
NQ = "eval/nq_open/NQ-open.dev.jsonl"


def texts(corpus):
    return [each["text"] for each in real_records(f"corpora/{corpus}.jsonl.gz")]


def bare(text):
    return "".join(c for c in text.lower() if c.isalnum() or c.isspace()).split()


@pytest.mark.parametrize(
    ("corpus", "documents", "kept"), [thorough("web_c4", 1200, 1031), ("web_noisy", 414, 114)]
)
def test_the_gopher_filters_keep_what_datatrove_alone_does(tmp_path, corpus, documents, kept):
    stages = ["language=off", "exact_duplicates=off", "near_duplicates=off"]
    report = curate(real(f"corpora/{corpus}.jsonl.gz"), tmp_path / "out", *stages)
    assert (report["documents"], report["kept"]) == (documents, kept)


@pytest.mark.parametrize("every", [5, thorough(1)])
def test_languages_are_identified_and_survive_when_asked_for(every):
    records = real_records("corpora/multilingual.jsonl.gz")[::every]
    assert [identify_language(each["text"]) for each in records] == [each["lang"] for each in records]
    assert {identify_language(text) for text in texts("web_c4")[::every]} == {"en"}
    filters = HeuristicFilters(config.load("massivetext", ["language.keep=ru,zh,de,ur,sw"]))
    kept = collections.Counter(each["lang"] for each in records if not filters.broken_rule(each["text"]))
    for language, count in collections.Counter(each["lang"] for each in records).items():
        assert kept[language] >= 0.8 * count, language


@pytest.mark.thorough
def test_planted_near_duplicates(tmp_path):
    pages = [words[:300] for words in map(bare, texts("web_c4")) if len(words) >= 150]
    records = []
    for similarity, some in ((0.9, pages[::2]), (0.5, pages[1::2])):
        for n, words in enumerate(some):
            copy = near_copy(words, similarity, len(records))
            if abs(jaccard(words, copy) - similarity) < 0.01:
                records += [
                    {"text": " ".join(each), "similarity": similarity, "pair": n} for each in (words, copy)
                ]
    curate(write(tmp_path / "in.jsonl", records), tmp_path / "out", *NO_FILTERS)
    planted = collections.Counter(each["similarity"] for each in records[::2])
    gone = collections.Counter(each["similarity"] for each in read(tmp_path / "out/removed"))
    assert min(planted.values()) > 300
    assert 0.95 * planted[0.9] <= gone[0.9] <= planted[0.9] and gone[0.5] <= 0.01 * planted[0.5]


@pytest.mark.parametrize("recipe", ["massivetext", thorough("gpt3")])
def test_planted_questions_are_removed_and_clean_pages_stay(tmp_path, recipe):
    questions, pages = [each["question"] for each in real_records(NQ)], texts("web_c4")
    planted = [each for each in questions if 8 <= len(bare(each)) < 13][::15]
    for n, question in enumerate(planted):
        middle = pages[n].find(" ", len(pages[n]) // 2)
        pages[n] = f"{pages[n][:middle]} {question.capitalize()}? {pages[n][middle:]}"
    source = write(tmp_path / "in.jsonl", [{"text": text, "id": n} for n, text in enumerate(pages)])
    off = *NO_FILTERS, "classifier=off", "near_duplicates=off"
    report = curate(source, tmp_path / "out", *off, recipe=recipe, test_sets=f"{real(NQ)}#question")
    kept = read(tmp_path / "out/kept")
    left = " ".join(word for each in kept for word in bare(each["text"]))
    assert len(planted) > 200 and not any(" ".join(bare(each)) in left for each in planted)
    assert [each["text"] for each in kept if each["id"] >= len(planted)] == pages[len(planted) :]
    short = sum(len(bare(each)) < 8 for each in questions)
    assert list(report["test_sets"].values()) == [{"examples": 3610, "short": short}]


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ["massivetext", "gpt3"])
def test_planted_lambada_passages_are_all_removed(tmp_path, recipe):
    passages, pages = [each["text"] for each in real_records(LAMBADA)[::13]], texts("web_c4")[:600]
    alone, inside = passages[:200], passages[200:]
    for n, passage in enumerate(inside):
        middle = pages[n].find(" ", len(pages[n]) // 2)
        pages[n] = f"{pages[n][:middle]} {passage} {pages[n][middle:]}"
    source = write(tmp_path / "in.jsonl", [{"text": text, "id": n} for n, text in enumerate(pages + alone)])
    curate(source, tmp_path / "out", *NO_FILTERS, "classifier=off", recipe=recipe, test_sets=real(LAMBADA))

    def grams(texts):
        return {tuple(words[n : n + 8]) for words in map(bare, texts) for n in range(len(words) - 7)}

    kept = read(tmp_path / "out/kept")
    assert not grams(passages) & grams(each["text"] for each in kept)
    assert [each["text"] for each in kept if each["id"] >= len(inside)] == pages[len(inside) :]
    assert any(each["id"] < len(inside) for each in kept) == (recipe == "gpt3")


@pytest.mark.thorough
def test_the_keep_rate_follows_the_score(tmp_path, monkeypatch):
    scores, score = [], filters.score
    monkeypatch.setattr(filters, "score", lambda *given: scores.append(score(*given)) or scores[-1])
    articles = [part for text in texts("wikipedia") for part in text.split("\n") if len(part) > 300][::2]
    pages = [part for text in texts("web_c4") for part in text.split("\n") if len(part) > 300][::2]
    good = write(tmp_path / "good.jsonl", articles[::2])
    source = write(
        tmp_path / "in.jsonl", [{"text": t, "id": n} for n, t in enumerate(pages + articles[1::2])]
    )
    stages = ["exact_duplicates=off", "near_duplicates=off"]
    report = curate(source, tmp_path / "out", *stages, recipe="gpt3", good=good)
    kept = np.isin(range(len(scores)), [each["id"] for each in read(tmp_path / "out/kept")])
    chances = (2 - np.array(scores)) ** -9.0
    for low, high in ((0, 0.25), (0.25, 0.5), (0.5, 0.75), (0.75, 1)):
        band = (low <= np.array(scores)) & (np.array(scores) < high)
        assert band.sum() > 100
        assert abs(kept[band].sum() - chances[band].sum()) < 3.5 * math.sqrt(
            chances[band] @ (1 - chances[band])
        )
    assert kept[len(pages) :].mean() > 3 * kept[: len(pages)].mean(), report["classifier"]
