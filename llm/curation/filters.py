"""Quality filtering of single documents: language ID, Gopher's heuristics, and GPT-3's classifier."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pycld2
import regex
import threadpoolctl
from datatrove.data import Document
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter
from datatrove.pipeline.filters.base_filter import BaseFilter, get_filter_result
from datatrove.utils.word_tokenizers import WordTokenizer

from llm.curation.config import CurationConfig, Language, Quality, Repetition
from llm.curation.dedup import WORD, utf8
from llm.errors import UserError, near_matches, suggestion

_UNSPACED = {"zh", "ja", "th", "lo", "km", "my", "bo", "dz"}
_RENAMED = {"iw": "he", "jw": "jv"}  # CLD2 has the codes that ISO withdrew
_REFUSED_BY_CLD2 = regex.compile(r"[\p{Cc}\p{Cs}\p{Noncharacter_Code_Point}]")
# From datatrove's reasons to ours.
_RULE_NAMES = {
    "gopher_short_doc": "too_few_words",
    "gopher_long_doc": "too_many_words",
    "gopher_below_avg_threshold": "short_words",
    "gopher_above_avg_threshold": "long_words",
    "gopher_too_many_hashes": "hash_signs",
    "gopher_too_many_ellipsis": "ellipses",
    "gopher_too_many_bullets": "bullet_lines",
    "gopher_too_many_end_ellipsis": "ellipsis_lines",
    "gopher_below_alpha_threshold": "alphabetic_words",
    "gopher_enough_stop_words": "stop_words",
    "dup_para_frac": "repeated_paragraphs",
    "dup_para_char_frac": "repeated_paragraph_characters",
    "dup_line_frac": "repeated_lines",
    "dup_line_char_frac": "repeated_line_characters",
    **{f"top_{n}_gram": f"top_{n}_gram" for n in range(2, 5)},
    **{f"duplicated_{n}_n_grams": f"repeated_{n}_grams" for n in range(5, 11)},
}


def _iso_code(cld2: str) -> str:
    return _RENAMED.get(cld2, cld2.partition("-")[0])


def identify_language(text: str) -> str:
    """The language that most of the text is in, or `un`."""
    _, _, found = pycld2.detect(_REFUSED_BY_CLD2.sub(" ", text), isPlainText=True, bestEffort=True)
    return _iso_code(found[0][1])


def check_languages(language: Language) -> None:
    detected = pycld2.DETECTED_LANGUAGES
    names = {_iso_code(code): name.lower() for name, code in pycld2.LANGUAGES if name in detected}
    codes = {name: code for code, name in names.items()} | {"chinese": "zh"}
    unknown = min(set(language.keep) - {*names, "all"}, default=None)
    if unknown is not None:
        near = near_matches(unknown.replace("_", "-").partition("-")[0], [*names, *codes])
        advice = suggestion(sorted({codes.get(each, each) for each in near}))
        raise UserError(
            f"'{unknown}' is not the code of a language that can be identified.{advice} "
            f"The codes: all {' '.join(sorted(names))}"
        )


class _WordSplitter(WordTokenizer):
    """datatrove's own splitters need downloads, and count punctuation as words."""

    def __init__(self, split: Callable[[str], list[str]]) -> None:
        self._split = split

    def word_tokenize(self, text: str) -> list[str]:
        return self._split(text)

    def sent_tokenize(self, text: str) -> list[str]:
        return [text]

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        return [(0, len(text))]


_SPACED, _BY_CHARACTER = _WordSplitter(str.split), _WordSplitter(WORD.findall)


def _gopher_quality(rules: Quality, english: bool, spaced: bool) -> BaseFilter:
    return GopherQualityFilter(
        min_doc_words=rules.min_words,
        max_doc_words=rules.max_words if spaced else None,
        min_avg_word_length=rules.min_word_length if english else None,
        max_avg_word_length=rules.max_word_length if english else None,
        max_symbol_word_ratio=rules.max_symbols,
        max_bullet_lines_ratio=rules.max_bullet_lines,
        max_ellipsis_lines_ratio=rules.max_ellipsis_lines,
        max_non_alpha_words_ratio=rules.min_alphabetic_words if spaced else None,
        min_stop_words=rules.min_stop_words if english else None,
        language=_SPACED if spaced else _BY_CHARACTER,
    )


def _gopher_repetition(rules: Repetition, spaced: bool) -> BaseFilter:
    def limits(name: str, sizes: range) -> list[tuple[int, float]]:
        return [(n, limit) for n in sizes if spaced and (limit := getattr(rules, name.format(n)))]

    return GopherRepetitionFilter(
        dup_line_frac=rules.lines,
        dup_para_frac=rules.paragraphs,
        dup_line_char_frac=rules.line_characters,
        dup_para_char_frac=rules.paragraph_characters,
        top_n_grams=limits("top_{}_gram", range(2, 5)),
        dup_n_grams=limits("repeated_{}_grams", range(5, 11)),
        language=_SPACED,
    )


class HeuristicFilters:
    def __init__(self, settings: CurationConfig) -> None:
        self._settings = settings
        self._by_language: dict[str, list[BaseFilter]] = {}

    def broken_rule(self, text: str) -> str | None:
        """The first one. Without a language stage, all text counts as English."""
        settings = self._settings
        if not text.strip():
            return "empty"
        if len(text) > settings.max_characters:
            return "too_large"
        language = "en"
        if settings.language:
            language = identify_language(text)
            if not {language, "all"} & set(settings.language.keep):
                return "language"
        if language not in self._by_language:
            self._by_language[language] = self._build(language)
        for each in self._by_language[language]:
            passed, reason = get_filter_result(each.filter(Document(text, id="")))
            if not passed:
                return _RULE_NAMES[reason]
        return None

    def _build(self, language: str) -> list[BaseFilter]:
        spaced = language not in _UNSPACED
        built = []
        if self._settings.quality:
            built.append(_gopher_quality(self._settings.quality, language == "en", spaced))
        if self._settings.repetition:
            built.append(_gopher_repetition(self._settings.repetition, spaced))
        return built


# GPT-3's quality classifier: logistic regression on hashed term frequencies.
# A model remembers that its raw examples were raw, and would remove them for that alone. So documents fall
# into two folds, and each is scored by a model that was trained on the other.

_FEATURES = 1 << 18  # as in Spark's HashingTF
WINDOW = 10_000  # characters. A longer text is scored in pieces, so that its length says nothing.
_PENALTY = 0.01  # on half the squared weights, against the summed loss


def _features(text: str) -> tuple[np.ndarray, np.ndarray]:
    terms = np.fromiter((zlib.crc32(utf8(term)) % _FEATURES for term in WORD.findall(text.lower())), np.int32)
    present, counts = np.unique(terms, return_counts=True)
    return present, counts / np.linalg.norm(counts)


def _sigmoid(logits: Any) -> Any:
    return (1 + np.tanh(logits / 2)) / 2


def fold(text: str) -> int:
    return zlib.crc32(utf8(text)) % 2


def score(models: np.ndarray, text: str) -> float:
    """The probability that it is from the good corpus. A model's last weight is the bias."""
    weights = models[fold(text)]
    count = math.ceil(len(text) / WINDOW)
    windows = (_features(text[n * len(text) // count : (n + 1) * len(text) // count]) for n in range(count))
    return float(_sigmoid(np.mean([weights[at] @ values for at, values in windows]) + weights[-1]))


def keeps(score: float, shape: float, rng: np.random.Generator) -> bool:
    """With probability (2 - score)^-shape: NumPy's Pareto draw is Lomax, and starts at 0."""
    return rng.pareto(shape) > 1 - score


def train_classifier(
    good: Sequence[tuple[int, str]], raw: Sequence[tuple[int, str]]
) -> tuple[np.ndarray, float]:
    """From folds and texts: a model for each fold, and their held-out accuracy, averaged over the classes."""
    from scipy import sparse

    folds, texts = zip(*good, *raw, strict=True)
    columns, values = zip(*map(_features, texts), strict=True)
    flat = np.concatenate(columns)
    used = np.unique(flat)
    ends = np.cumsum([0, *map(len, columns)])
    matrix = sparse.csr_array((np.concatenate(values), used.searchsorted(flat), ends))
    labels = np.repeat([1, 0], [len(good), len(raw)])
    models = np.zeros((2, _FEATURES + 1))
    correct = np.zeros(len(labels), bool)
    for number, model in enumerate(models):
        held_out = np.array(folds) == number
        model[np.append(used, -1)] = _fit_logistic(matrix[~held_out], labels[~held_out])
        correct[held_out] = (matrix[held_out] @ model[used] + model[-1] > 0) == labels[held_out]
    return models, float(np.mean([correct[labels == label].mean() for label in (0, 1)]))


def _fit_logistic(x: Any, y: np.ndarray) -> np.ndarray:
    from scipy import optimize

    class_weights = len(y) / 2 / np.bincount(y)[y]  # the classes weigh the same

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights = parameters[:-1]
        logits = x @ weights + parameters[-1]
        errors = class_weights * (_sigmoid(logits) - y)
        value = class_weights @ (np.logaddexp(0, logits) - y * logits) + _PENALTY / 2 * weights @ weights
        return value, np.append(errors @ x + _PENALTY * weights, errors.sum())

    # Threads would make the sums depend on the machine, and on a busy one they are many times slower.
    with threadpoolctl.threadpool_limits(1):
        return optimize.minimize(loss, np.zeros(x.shape[1] + 1), jac=True, method="L-BFGS-B").x
