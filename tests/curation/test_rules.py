"""Each rule, with a document at its threshold and one just past it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array, csgraph

from llm.curation import config, dedup, filters
from llm.curation.filters import HeuristicFilters, identify_language
from llm.errors import UserError
from tests.curation.helpers import distinct, jaccard, near_copy, text
from tests.helpers import thorough


def prose(count, length=6, extra=()):
    return " ".join(["that", "with", *extra, *distinct(count - 2 - len(extra), length=length)])


def lines(marked, form):
    return "\n".join((form if n < marked else "{}").format(f"the of {text(9, n)}") for n in range(100))


def repeated(pieces, copies, separator):
    return separator.join([*pieces, *[pieces[0]] * copies])


def padded(start, characters):
    """With one more word, which brings it to this length."""
    return start + " " + "z" * (characters - len(start) - 1)


def twice(n, characters):
    """An n-gram of 6-letter words comes twice, with different words around."""
    return padded(f"{text(n)} x {text(n)} y", characters)


PAIRS = {
    "too_few_words": (prose(50), prose(49)),
    "too_many_words": ("the of " + "word " * 99_998, "the of " + "word " * 99_999),
    "short_words": ("the and " + "abc " * 58, "the and ab " + "abc " * 57),
    "long_words": (prose(100, 10, ["a" * 22]), prose(100, 10, ["a" * 23])),
    "hash_signs": (prose(100, extra=["#tag"] * 10), prose(100, extra=["#tag"] * 11)),
    "ellipses": (prose(100, extra=["so...", "so…"] * 5), prose(100, extra=["so...", "so…"] * 5 + ["so…"])),
    "bullet_lines": (lines(90, "• {}"), lines(91, "• {}")),
    "ellipsis_lines": (lines(30, "{}..."), lines(31, "{}...")),
    "alphabetic_words": (prose(100, extra=["1234"] * 20), prose(100, extra=["1234"] * 21)),
    "stop_words": (f"{text(60)} the be", f"{text(60)} the"),
}
for unit, gap in (("paragraph", "\n\n"), ("line", "\n")):
    short = ["a", *distinct(69)]
    PAIRS[f"repeated_{unit}s"] = repeated(short, 30, gap), repeated(short[:-1], 31, gap)
    long = repeated(["b" * 200, *distinct(9)], 1, gap) + gap + "c"
    PAIRS[f"repeated_{unit}_characters"] = padded(long, 1000), padded(long, 999)
for n, percent in ((2, 20), (3, 18), (4, 16)):
    least = -(-2 * (7 * n - 1) * 100 // percent)
    PAIRS[f"top_{n}_gram"] = twice(n, least), twice(n, least - 1)
for n, percent in zip(range(5, 11), range(15, 9, -1), strict=True):
    least = -(-6 * n * 100 // percent)
    PAIRS[f"repeated_{n}_grams"] = twice(n, least), twice(n, least - 1)


def broken(document, *overrides):
    return HeuristicFilters(config.load("massivetext", overrides)).broken_rule(document)


@pytest.mark.parametrize("rule", config.STAGES["quality"])
def test_quality(rule):
    assert [broken(each, "language=off", "repetition=off") for each in PAIRS[rule]] == [None, rule]


@pytest.mark.parametrize("rule", config.STAGES["repetition"])
def test_repetition(rule):
    keys = dict(zip(config.STAGES["repetition"], config.Repetition.model_fields, strict=True))
    alone = [
        "language=off",
        "quality=off",
        *(f"repetition.{key}=off" for key in keys.values() if key != keys[rule]),
    ]
    assert [broken(each, *alone) for each in PAIRS[rule]] == [None, rule]
    assert broken(PAIRS[rule][1], *alone, f"repetition.{keys[rule]}=0.5") is None


def test_empty_and_large_documents():
    found = [
        broken(each, "language=off", "quality=off", "max_characters=3") for each in (" \n", "abc", "abcd")
    ]
    assert found == ["empty", None, "too_large"]


GERMAN = (
    "Am Morgen ging die Lehrerin zum Fluss, weil sie dort einen alten Freund treffen wollte. Er hatte ihr "
    "geschrieben, dass sein Boot endlich fertig sei, und bat um Hilfe bei der ersten Fahrt. Gegen Mittag "
    "kam Wind auf, doch beide blieben ruhig und erreichten vor Einbruch der Nacht das andere Ufer, wo schon "
    "ein warmes Essen auf sie wartete."
)
CHINESE = (
    "早上老师走到河边，因为她想在那里见一位老朋友。他来信说船终于造好了，请她帮忙完成第一次航行。"
    "中午起了风，但两个人都很镇定，在天黑以前到达了对岸，那里已经准备好热腾腾的晚饭。"
)


@pytest.mark.parametrize(("code", "document"), [("de", GERMAN), ("zh", CHINESE)], ids=["de", "zh"])
def test_english_rules_spare_other_languages(code, document):
    assert broken(document) == "language"
    assert broken(document, f"language.keep=en,{code.upper()}") is None
    assert broken(document, "language.keep=all") is None
    assert broken(document, "language=off") in ("stop_words", "too_few_words")
    assert broken(document[:40], "language.keep=all") == "too_few_words"
    assert broken(f"{document}\n" * 3, "language.keep=all") == "repeated_lines"


@given(st.text(st.characters(exclude_categories=())))
def test_no_character_hides_the_language(noise):
    assert identify_language(f"{GERMAN * 3}\0\x85\ufffe\U0001ffff\ud800 {noise[:30]}") == "de"


@given(st.text(st.sampled_from("aİΣß 中の๏ก\u0e31'.—€\n\x1c\xa0\u200b")) | st.text())
def test_spans_are_those_of_the_hashed_words(document):
    spans, hashed = dedup.word_spans(document), dedup.hash_words(document)
    assert [len(dedup.hash_words(document[start:end])) for start, end in spans] == [1] * len(hashed)


def test_case_punctuation_and_spacing_are_ignored_and_order_is_not():
    def grams(document):
        return list(dedup.ngrams(dedup.hash_words(document), 13))

    assert grams("Don’t  GO — there,\n“Ann”!") == grams("dont go there ann") != grams("go dont there ann")
    assert len(grams(text(20))) == 8 and len(grams("中" * 20)) == 8 and grams("?!") == []


@pytest.mark.parametrize(
    ("threshold", "similarity", "least", "most"),
    [thorough(0.8, 0.9, 0.95, 1), (0.8, 0.8, 0.35, 0.65), thorough(0.8, 0.5, 0, 0.01), (0.5, 0.7, 0.95, 1)],
)
def test_the_share_of_pairs_with_a_band_in_common(threshold, similarity, least, most):
    keys = dedup.DuplicateKeys(config.load("massivetext", [f"near_duplicates.threshold={threshold}"]))
    for n in range(200):
        original = distinct(107, n)
        copy = near_copy(original, similarity, n)
        assert jaccard(original, copy) == pytest.approx(similarity, abs=0.01)
        for each in map(" ".join, (original, copy)):
            keys.add(n, each, dedup.hash_words(each))
    found = set()
    for _, data in keys.files(0):
        entries = np.frombuffer(data, "<u8, <u4")
        found |= set(entries["f1"][1:][entries["f0"][1:] == entries["f0"][:-1]])
    assert least <= len(found) / 200 <= most


@given(
    st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), min_size=1), st.integers(0, 5), st.randoms()
)
def test_clusters_are_the_components_in_any_order_of_pairs(tmp_path_factory, pairs, others, generator):
    def roots(batches):
        clusters = dedup.Clusters(tmp_path_factory.getbasetemp() / "clusters", 30, 0, others)
        for batch in batches:
            clusters.join(np.array(batch))
        return clusters.roots(np.arange(30)).tolist()

    found = roots([pairs])
    assert found == roots([pair[::-1]] for pair in generator.sample(pairs, len(pairs)))
    _, labels = csgraph.connected_components(coo_array(([1] * len(pairs), np.array(pairs).T), (30, 30)))
    assert len(set(zip(found, labels, strict=True))) == len(set(found)) == len(set(labels))
    assert all(root < others for root in found[:others])


def test_overlap_is_the_share_of_one_passage():
    passage = distinct(112)
    examples = passage, passage[:40] + distinct(200, 1)
    index = dedup.TestIndex.build((dedup.hash_words(" ".join(each)) for each in examples), config.Matching())
    for shared in (0, 80, 81, 100):
        page = f"{text(500, 2)} {' '.join(passage[: 12 + shared])} {text(500, 3)}"
        assert index.overlap(dedup.hash_words(page)) == shared / 100


WORDS = st.lists(st.sampled_from("ab"), min_size=1, max_size=9)


@given(st.lists(WORDS, min_size=1), WORDS)
def test_matches_are_those_of_a_plain_search(examples, page):
    rules = config.Matching(ngram=6, min_words=3)
    index = dedup.TestIndex.build((dedup.hash_words(" ".join(each)) for each in examples), rules)
    texts, spans = ["".join(each) for each in examples], index.find(dedup.hash_words(" ".join(page)))[0]

    def matches(text):
        if len(text) == 6:
            return any(text in each for each in texts)
        return text in texts and (3 <= len(text) < 6 or len(text) == len(page) < 6)

    every = [[a, b] for a in range(len(page)) for b in range(a, len(page))]
    assert sorted(spans.tolist()) == [[a, b] for a, b in every if matches("".join(page[a : b + 1]))]


def cut(*gaps):
    """Thirteen words stand between each two runs of so many characters."""
    page = text(13).join(f" {'x' * (gap - 2)} " for gap in gaps)
    matches = np.arange(1, 14 * (len(gaps) - 1), 14)[:, None] + [0, 12]
    pieces, rule = dedup.cut_out(page, matches, config.Decontamination())
    return [len(piece) for piece in pieces], rule


def test_cutting():
    assert cut(400, 1000) == ([200, 800], None)
    assert cut(399, 600, 599, 3) == ([200], None)
    assert cut(399, 399) == ([], "contaminated")
    assert cut(*[700] * 10) == ([500, *[300] * 8, 500], None)
    assert cut(*[700] * 11) == ([], "too_many_pieces")
    assert cut(700, *[400] * 20, 700) == ([500, 500], None)


@pytest.mark.parametrize(("score", "rate"), [(0, 0.00195), (0.5, 0.0260), (0.9, 0.424), (1, 1)])
def test_the_keep_rate(score, rate):
    generator, draws = np.random.default_rng(0), 50_000
    kept = sum(filters.keeps(score, 9, generator) for _ in range(draws))
    assert abs(kept - rate * draws) <= 4 * (draws * rate * (1 - rate)) ** 0.5


def test_the_classifier_learns_a_difference_and_finds_none_that_is_not_there():
    def examples(mark, seeds):
        return [(filters.fold(each), each) for each in (f"{text(9, n)} {mark}" for n in seeds)]

    good = examples("Alas", range(200))
    models, accuracy = filters.train_classifier(good, examples("click", range(200, 250)))
    assert accuracy == 1
    assert filters.score(models, f"{text(9, 999)} ALAS") > 0.9 > 0.1 > filters.score(models, "click")
    assert filters.score(models, "click " * 1000 + "alas " * 9000) > 0.9
    models, accuracy = filters.train_classifier(good[:100], good[100:])
    assert 0.35 < accuracy < 0.65
    assert np.mean([filters.score(models, each) for _, each in good[100:]]) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("quality.min_word=20", "Did you mean 'quality.min_words'"),
        ("min_words=20", "Did you mean 'quality.min_words'"),
        ("repetition.lines=0", "greater than 0"),
        ("repetition.lines=30", "less than or equal to 1"),
    ],
)
def test_mistaken_settings_are_refused(override, message):
    with pytest.raises(UserError, match=message):
        config.load("massivetext", [override])
