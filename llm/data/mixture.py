"""Which corpus each row of a run comes from. Part of the run format, like `order.py`.

Each of 2,000 corpora may change its weight at a time of its own. So only the changes are kept, and a stage's
mixture is made when its rows are asked for.
"""

import bisect
import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from llm.config.data import DataConfig

_OPEN_SPANS = 16  # the data loader reads at two places: its step, and the one that it prefetches
_PRECISION = 128  # bits of a summed share; exact fractions would grow with each stage


def weights(config: DataConfig, tokens: Mapping[str, int], trained: int = 0) -> dict[str, float]:
    """The recipe's weights after `trained` tokens, with its temperature, given each corpus's size."""
    entries = config.corpora.items()
    return {name: _tempered(config, tokens, name, entry.weight_after(trained)) for name, entry in entries}


def _tempered(config: DataConfig, tokens: Mapping[str, int], name: str, weight: float) -> float:
    if config.temperature is None:
        return weight
    size = min(tokens[name], config.size_limit or math.inf)
    # Rounded, so that the last bit of a platform's `pow` does not change the order of rows.
    return float(f"{weight * size ** (1 / config.temperature):.6g}")


@functools.lru_cache(maxsize=1 << 14, typed=True)
def _as_written(weight: float) -> tuple[int, int]:
    return Fraction(str(weight)).as_integer_ratio()


def _whole_numbers(weights: Iterable[float]) -> list[int]:
    """In the same proportions."""
    ratios = list(map(_as_written, weights))
    scale = math.lcm(*{denominator for _, denominator in ratios})
    return [numerator * (scale // denominator) for numerator, denominator in ratios]


def _left(rows: Any, sums: Any, low: Any, middle: Any, high: Any) -> Any:
    """How many of a fork's first `rows` go left. For one fork, or for arrays of them."""
    part, whole = sums[middle] - sums[low], sums[high] - sums[low]
    return (2 * rows * part + whole) // (2 * whole)


@functools.lru_cache(maxsize=8)
def _forks(leaves: int) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The tree's low, middle and high bounds, a level at a time from the root."""
    levels, low, high = [], np.array([0]), np.array([leaves])
    while (forks := high - low > 1).any():
        low, high = low[forks], high[forks]
        middle = (low + high) // 2
        levels.append((low, middle, high))
        low, high = np.concatenate([low, middle]), np.concatenate([middle, high])
    return levels


class Mixture:
    """Deals rows to corpora in proportion to their weights, in exact integer arithmetic.

    The corpora are the leaves of a balanced binary tree. Of the first n rows that reach a fork, n times
    the left side's share, rounded, go left. Each fork is off by at most half a row, so at every moment a
    corpus is within log2(corpora) / 2 rows (rounding the logarithm up) of its exact share.
    """

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._names = sorted(name for name, weight in weights.items() if weight)
        self._sums = [0, *itertools.accumulate(_whole_numbers(weights[name] for name in self._names))]

    def __getitem__(self, row: int) -> tuple[str, int]:
        """The corpus of the run's `row`, and how many rows that corpus gave before."""
        low, high = 0, len(self._names)
        while high - low > 1:
            middle = (low + high) // 2
            left = _left(row, self._sums, low, middle, high)
            if _left(row + 1, self._sums, low, middle, high) > left:
                row, high = left, middle
            else:
                row, low = row - left, middle
        return self._names[low], row


class Stages:
    """A recipe's weights over time. Stage `n` holds from `first_rows[n]`. `tokens` has each corpus's size."""

    def __init__(self, config: DataConfig, tokens: Mapping[str, int]) -> None:
        self.names = sorted(config.corpora)
        given = {
            (corpus, -(-turn // config.seq_len)): _tempered(config, tokens, name, weight)
            for corpus, name in enumerate(self.names)
            for turn, weight in config.corpora[name].weights
        }
        self.first_rows = sorted({0, *(row for _, row in given)})
        stage_of, count = {row: n for n, row in enumerate(self.first_rows)}, len(self.first_rows)
        # The weights are listed by corpus, and then by stage.
        self._keys = np.array([corpus * count + stage_of[row] for corpus, row in given], np.int64)
        whole = _whole_numbers(given.values())
        self._weights = np.array(whole, np.int64 if sum(whole) < 1 << 63 else object)

        changes: list[list[tuple[int, int]]] = [[] for _ in range(count)]
        latest = [0] * len(self.names)
        for (corpus, row), weight in zip(given, whole, strict=True):
            changes[stage_of[row]].append((latest[corpus], weight))
            latest[corpus] = weight
        self._totals = list(itertools.accumulate(sum(new - old for old, new in each) for each in changes))
        self.new_mixtures = [
            stage
            for stage, (before, after) in enumerate(itertools.pairwise(self._totals), 1)
            if any(old * after != new * before for old, new in changes[stage])
        ]
        """The stages whose shares differ from those of the stage before."""

    def at(self, row: int) -> int:
        return bisect.bisect_right(self.first_rows, row) - 1

    def _of(self, stage: int) -> np.ndarray:
        wanted = np.arange(len(self.names)) * len(self.first_rows) + stage
        return self._weights[np.searchsorted(self._keys, wanted, "right") - 1]

    def ratios(self, stage: int) -> dict[str, int]:
        """The positive weights in lowest terms, so that equal mixtures have equal ratios."""
        found = self._of(stage).tolist()
        divisor = math.gcd(*found)
        return {name: weight // divisor for name, weight in zip(self.names, found, strict=True) if weight}

    def counts(self, stage: int, rows: int) -> np.ndarray:
        """How many of its first `rows` a stage's `Mixture` deals to each of `names`."""
        found = self._of(stage)
        dtype = np.int64 if 2 * (rows + 1) * self._totals[stage] < 1 << 63 else object
        leaves = np.flatnonzero(found)
        sums = np.append(0, found[leaves]).astype(dtype).cumsum()
        before = np.zeros_like(sums)  # the rows of all the leaves to the left
        before[-1] = rows
        for low, middle, high in _forks(len(leaves)):
            before[middle] = before[low] + _left(before[high] - before[low], sums, low, middle, high)
        counts = np.zeros(len(found), np.int64)
        counts[leaves] = np.diff(before)
        return counts

    def _positive(self) -> Iterator[tuple[str, int, int, int]]:
        """Each weight above 0, with its corpus, its first stage, and the stage after its last."""
        count = len(self.first_rows)
        keys = [*self._keys.tolist(), len(self.names) * count]
        for (key, following), weight in zip(itertools.pairwise(keys), self._weights.tolist(), strict=True):
            if weight:
                corpus, first = divmod(key, count)
                yield self.names[corpus], weight, first, first + following - key

    def summed_shares(self, lengths: Mapping[int, int]) -> dict[str, int]:
        """Each corpus's shares times the stages' `lengths`, summed, in units of `2 ** -_PRECISION`."""
        extra = max(self._totals).bit_length()
        parts = ((lengths.get(n, 0) << _PRECISION + extra) // total for n, total in enumerate(self._totals))
        before, sums = [0, *itertools.accumulate(parts)], collections.Counter[str]()
        for name, weight, first, end in self._positive():
            sums[name] += weight * (before[end] - before[first])
        return {name: total >> extra for name, total in sums.items()}

    def mean_shares(self) -> dict[str, float]:
        """With each stage counted alike, of the corpora that ever have a weight."""
        count = len(self.first_rows)
        sums = self.summed_shares(dict.fromkeys(range(count), 1))
        return {name: total / (count << _PRECISION) for name, total in sums.items()}

    def largest_shares(self) -> dict[str, float]:
        """Of the corpora that ever have a weight."""
        largest: dict[str, float] = {}
        for name, weight, first, end in self._positive():
            largest[name] = max(largest.get(name, 0), weight / min(self._totals[first:end]))
        return largest

    def first_difference(self, other: "Stages") -> int | None:
        """The first row at which the two have other shares."""
        if (self.first_rows, list(self._positive())) == (other.first_rows, list(other._positive())):
            return None
        rows = sorted({*self.first_rows, *other.first_rows})
        return next((row for row in rows if self.ratios(self.at(row)) != other.ratios(other.at(row))), None)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Span:
    """A stretch of a run's rows with one mixture."""

    first_row: int
    stages: Stages
    stage: int
    after_skip: Mapping[str, int] | None = None
    """Where a rewind left each corpus. Such a span has the mixture of the one before it."""


class _Open(NamedTuple):
    mixture: Mixture
    drawn: Mapping[str, int]
    """The rows that each corpus gave before the span, those of corpora that have left the mixture too."""


@dataclasses.dataclass(frozen=True, eq=False)
class MixtureSchedule:
    """A run's mixtures, one after another. Each corpus goes on in its own order from where it stopped."""

    spans: tuple[Span, ...] = ()
    _plan: tuple[int, Any] | None = None
    """The row from which the spans follow one recipe, and what they take from it."""
    _open: dict[Span, _Open] = dataclasses.field(default_factory=dict)
    """The spans that were used last. Those made from this object share it."""

    def _upto(self, row: int) -> int:
        return bisect.bisect_right(self.spans, row, key=lambda span: span.first_row)

    def __getitem__(self, row: int) -> tuple[str, int]:
        """The corpus of the run's `row`, and how many rows that corpus gave before."""
        index = self._upto(row) - 1
        mixture, drawn = self._opened(index)
        name, draw = mixture[row - self.spans[index].first_row]
        return name, drawn.get(name, 0) + draw

    def _opened(self, index: int) -> _Open:
        span = self.spans[index]
        found = self._open.pop(span, None)
        if not found:
            found = _Open(Mixture(span.stages.ratios(span.stage)), self._drawn_before(index))
            for unused in list(self._open)[:-_OPEN_SPANS]:
                self._open.pop(unused, None)
        self._open[span] = found
        return found

    def _drawn_before(self, index: int) -> Mapping[str, int]:
        """Counts on from the nearest span for which that is known."""
        for first in range(index, -1, -1):
            found = self._open.get(self.spans[first])
            known = found.drawn if found else self.spans[first].after_skip
            if known is not None:
                break
        return _added(known or {}, self.spans[first:index], self.spans[index].first_row)

    def drawn(self, rows: int) -> dict[str, int]:
        """How many rows each corpus has given, or had skipped, after `rows` of the run."""
        if not self.spans:
            return {}
        index = self._upto(rows) - 1
        return _added(self._opened(index).drawn, self.spans[index : index + 1], rows)

    def shares(self, rows: int) -> dict[str, Fraction]:
        """Over the first `rows`, before any rounding to whole rows. Without the corpora that have none."""
        totals = collections.Counter[str]()
        for stages, lengths in _by_recipe(self.spans[: self._upto(rows)], rows):
            by_stage = collections.Counter[int]()
            for stage, length in lengths:
                by_stage[stage] += length
            totals.update(stages.summed_shares(by_stage))
        return {name: Fraction(total, rows << _PRECISION) for name, total in totals.items() if total}

    def changes(self) -> list[int]:
        """The rows at which a new mixture begins."""
        return [span.first_row for span in self.spans[1:] if span.after_skip is None]

    def then(self, row: int, config: DataConfig, tokens: Mapping[str, int]) -> "MixtureSchedule":
        """The same before `row`, and as in `config` from there. A mixture that stays the same goes on."""
        plan = config.corpora, config.seq_len, config.size_limit, config.temperature, tokens
        if self._plan and self._plan[0] <= row and self._plan[1] == plan:
            return self
        stages, spans = Stages(config, tokens), list(self.spans[: self._upto(row)])
        now = stages.at(row)
        if not (spans and stages.ratios(now) == spans[-1].stages.ratios(spans[-1].stage)):
            spans.append(Span(row, stages, now))
        spans += [Span(stages.first_rows[n], stages, n) for n in stages.new_mixtures if n > now]
        return MixtureSchedule(tuple(spans), (row, plan), self._open if self.spans else {})

    def skipping(self, row: int, end: int) -> "MixtureSchedule":
        """At `row`, each corpus jumps to where it would have been at `end`."""
        kept = self.spans[: self._upto(row)]
        return MixtureSchedule(
            (*kept, Span(row, kept[-1].stages, kept[-1].stage, self.drawn(end))), None, self._open
        )


def _by_recipe(spans: tuple[Span, ...], end: int) -> Iterator[tuple[Stages, list[tuple[int, int]]]]:
    """Each span's stage and length, where the last stops at row `end`."""
    ends = [*(span.first_row for span in spans[1:]), end]
    for stages, group in itertools.groupby(zip(spans, ends, strict=False), lambda each: each[0].stages):
        yield stages, [(span.stage, stop - span.first_row) for span, stop in group]


def _added(drawn: Mapping[str, int], spans: tuple[Span, ...], end: int) -> dict[str, int]:
    """`drawn`, with the rows of these spans up to row `end`."""
    total = dict(drawn)
    for stages, lengths in _by_recipe(spans, end):
        counts = functools.reduce(np.add, itertools.starmap(stages.counts, lengths))
        for name, count in zip(stages.names, counts.tolist(), strict=True):
            if count:
                total[name] = total.get(name, 0) + count
    return total
