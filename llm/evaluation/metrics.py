"""The metrics of evaluation and fine-tuning, with standard errors. BLEU and ROUGE lie in [0, 1]. No JAX."""

import collections
import functools
import math
import re
import string
import types
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

RESAMPLES = 1000
ROUGES = ("rouge1", "rouge2", "rougeL")

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


class Estimate(NamedTuple):
    value: float
    stderr: float | None
    """None where there is one example only."""


class Result(NamedTuple):
    examples: int
    metrics: dict[str, Estimate]
    records: list[dict[str, Any]]
    """One for each example, in JSON's types."""


def mean(values: Iterable[float]) -> Estimate:
    array = np.fromiter(values, np.float64)
    stderr = float(array.std(ddof=1)) / math.sqrt(len(array)) if len(array) > 1 else None
    return Estimate(float(array.mean()), stderr)


def bootstrap(statistic: Callable[[np.ndarray], float], count: int) -> Estimate:
    """`statistic` takes the indices of examples. The resamples are the same every time."""
    value = float(statistic(np.arange(count)))
    if count < 2:
        return Estimate(value, None)
    generator = np.random.default_rng(0)
    resampled = [statistic(generator.integers(count, size=count)) for _ in range(RESAMPLES)]
    return Estimate(value, float(np.std(resampled, ddof=1)))


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
    """One sum over the other, with the delta method's standard error."""
    above, below = np.asarray(numerators, np.float64), np.asarray(denominators, np.float64)
    value = float(above.sum() / below.sum())
    return Estimate(value, mean((above - value * below) / below.mean()).stderr)


def perplexity(loss: Estimate) -> Estimate:
    """From a loss in nats."""
    value = math.inf if loss.value > 709 else math.exp(loss.value)  # where a float ends
    return Estimate(value, None if loss.stderr is None else value * loss.stderr)


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def exact_match(prediction: str, references: Sequence[str]) -> float:
    """As SQuAD: without letter case, ASCII punctuation and English articles; the best over the references."""
    return float(any(_words(prediction) == _words(reference) for reference in references))


def token_f1(prediction: str, references: Sequence[str]) -> float:
    """The overlap of the words that `exact_match` compares."""

    def f1(ours: list[str], theirs: list[str]) -> float:
        shared = (collections.Counter(ours) & collections.Counter(theirs)).total()
        return 2 * shared / (len(ours) + len(theirs)) if ours or theirs else 1.0

    return max((f1(_words(prediction), _words(reference)) for reference in references), default=0.0)


def bleu(predictions: Sequence[str], references: Sequence[Sequence[str]], tokenize: str = "13a") -> Estimate:
    """sacrebleu's corpus BLEU with its defaults, over 100. `references[n]` are those of `predictions[n]`."""
    from sacrebleu.metrics.bleu import BLEU

    scorer = BLEU(
        tokenize=tokenize, effective_order=True
    )  # the latter changes no count, and spares a warning
    sentences = (scorer.sentence_score(*pair) for pair in zip(predictions, references, strict=True))
    counts = np.array([[*each.counts, *each.totals, each.sys_len, each.ref_len] for each in sentences])

    def corpus(indices: np.ndarray) -> float:
        sums = counts[indices].sum(0).tolist()
        return BLEU.compute_bleu(sums[:4], sums[4:8], sums[8], sums[9], smooth_method="exp").score / 100

    return bootstrap(corpus, len(counts))


def rouge(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, Estimate]:
    """rouge-score's F-measures, without stemming; each the best over an example's references."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(ROUGES, tokenizer=types.SimpleNamespace(tokenize=_any_script))
    scores = [scorer.score_multi(*pair) for pair in zip(references, predictions, strict=True)]
    return {name: mean(score[name].fmeasure for score in scores) for name in ROUGES}


def _any_script(text: str) -> list[str]:
    """On ASCII, the library's own words. It drops every other letter, and would score Russian 0."""
    return "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text.lower()).split()


def _over(above: float, below: float) -> float:
    return float(above / below) if below else 0.0


def _by_class(statistic: Callable[..., float], true: Sequence[int], predicted: Sequence[int]) -> Estimate:
    """`statistic` takes three counts for each class: right, true and predicted."""
    seen, inverse = np.unique([true, predicted], return_inverse=True)
    both = inverse.reshape(2, -1)

    def of_rows(rows: np.ndarray) -> float:
        gold, ours = both[:, rows]
        counts = (np.bincount(x, minlength=len(seen)) for x in (gold[gold == ours], gold, ours))
        return statistic(*(x.astype(float) for x in counts))

    return bootstrap(of_rows, len(true))


def macro_f1(true: Sequence[int], predicted: Sequence[int]) -> Estimate:
    """As scikit-learn: the mean over the classes that are true or predicted anywhere."""

    def statistic(right: np.ndarray, gold: np.ndarray, ours: np.ndarray) -> float:
        present = gold + ours > 0
        return float(np.mean(2 * right[present] / (gold + ours)[present]))

    return _by_class(statistic, true, predicted)


def of_classes(true: Sequence[int], predicted: Sequence[int]) -> dict[str, Estimate]:
    def matthews(right: np.ndarray, gold: np.ndarray, ours: np.ndarray) -> float:
        n = len(true)
        return _over(right.sum() * n - gold @ ours, np.sqrt((n * n - gold @ gold) * (n * n - ours @ ours)))

    return {
        "accuracy": mean(np.equal(true, predicted)),
        "macro_f1": macro_f1(true, predicted),
        "matthews": _by_class(matthews, true, predicted),
    }


def of_scores(true: Sequence[float], predicted: Sequence[float]) -> dict[str, Estimate]:
    """A correlation with a constant counts as 0."""
    both = np.array([true, predicted], np.float64)
    orders = np.array([np.unique(x, return_inverse=True)[1] for x in both])

    def pearson(x: np.ndarray, y: np.ndarray) -> float:
        varies = np.ptp(x) != 0 and np.ptp(y) != 0
        x, y = x - x.mean(), y - y.mean()
        return _over(x @ y, np.sqrt((x @ x) * (y @ y)) * varies)

    def ranks(order: np.ndarray) -> np.ndarray:
        ties = np.bincount(order)
        return (ties.cumsum() - ties / 2)[order]

    return {
        "pearson": bootstrap(lambda rows: pearson(*both[:, rows]), len(true)),
        "spearman": bootstrap(lambda rows: pearson(*map(ranks, orders[:, rows])), len(true)),
        "mse": mean((both[0] - both[1]) ** 2),
    }


def of_entities(
    true: Sequence[Iterable[Hashable]], predicted: Sequence[Iterable[Hashable]]
) -> dict[str, Estimate]:
    """Micro F1, precision and recall over the entities of all sentences. Sentences are resampled."""
    pairs = ((set(gold), set(ours)) for gold, ours in zip(true, predicted, strict=True))
    counts = np.array([(len(gold & ours), len(gold), len(ours)) for gold, ours in pairs])

    def share(below: tuple[float, ...], rows: np.ndarray) -> float:
        sums = counts[rows].sum(0)
        return _over(sums[0], sums @ below)

    totals = {"f1": (0, 0.5, 0.5), "precision": (0, 0, 1), "recall": (0, 1, 0)}
    return {name: bootstrap(functools.partial(share, below), len(counts)) for name, below in totals.items()}


def of_answers(true: Sequence[Sequence[str]], predicted: Sequence[str]) -> dict[str, Estimate]:
    """SQuAD's. A question without an answer wants the empty text."""
    pairs = [(ours, gold or [""]) for gold, ours in zip(true, predicted, strict=True)]
    return {
        "exact_match": mean(exact_match(*pair) for pair in pairs),
        "f1": mean(token_f1(*pair) for pair in pairs),
    }
