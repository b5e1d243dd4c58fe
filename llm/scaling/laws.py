"""Power laws, and the bootstrap's arrays: the first entry is the estimate, and the rest are its resamples.

Kaplan et al. 2020: loss = (scale / x)^alpha, for x the size, the tokens or the FLOPs alone.

Chinchilla's first approach: at each of many budgets, the size whose curve of loss against FLOPs is lowest.

A size's curves are those of its runs, and the line that joins their final losses.

Chinchilla's second approach: a parabola through each budget's losses, then power laws of the minima.
"""

from typing import NamedTuple

import numpy as np

from llm.scaling.points import Points, clusters

RESAMPLES = 1000
Figures = dict[str, np.ndarray]

AXES = ("parameters", "tokens", "flops")
_FEWEST = 3

_BUDGETS, _RESAMPLES, _FEWEST_FOR_ENVELOPE = 1500, 200, 3

_SPREAD = 1.2  # of the FLOPs in one budget, where the table names none


class Unsupported(Exception):
    """The data cannot support a fit. The message says why."""


def interval(samples: np.ndarray) -> tuple[float, float] | None:
    """The central 95%."""
    if len(samples) < 2:
        return None
    low, high = np.percentile(samples[1:], [2.5, 97.5])
    return float(low), float(high)


class PowerLaw(NamedTuple):
    log_factor: np.ndarray
    exponent: np.ndarray

    @classmethod
    def through(cls, x: np.ndarray, y: np.ndarray) -> "PowerLaw":
        """Least squares in the logarithms, along the last axis."""
        x, y = np.log(x), np.log(np.atleast_2d(y))
        centred = x - x.mean(-1, keepdims=True)
        exponent = (centred * y).sum(-1) / np.square(centred).sum(-1)
        return cls(y.mean(-1) - exponent * x.mean(-1), exponent)

    def __call__(self, x: float | np.ndarray) -> np.ndarray:
        return np.exp(self.log_factor + np.multiply.outer(np.log(x), self.exponent)).T


class Frontier(NamedTuple):
    """The best size and tokens, against FLOPs. The loss levels off, so no power law should predict it."""

    parameters: PowerLaw
    tokens: PowerLaw

    def figures(self) -> Figures:
        return {"a": self.parameters.exponent, "b": self.tokens.exponent}

    def best(self, budget: float) -> Figures:
        return {name: law(budget) for name, law in self._asdict().items()}


def noise(residuals: np.ndarray, freedom: int, size: int, generator: np.random.Generator) -> np.ndarray:
    """Rows of resampled residuals, after one of zeros.

    Few residuals say little of their own scale, so each row's is drawn too, as in Student's t.
    """
    if freedom < 1:
        return np.zeros((1, size))
    scales = np.sqrt(len(residuals) / generator.chisquare(freedom, (RESAMPLES, 1)))
    return np.vstack([np.zeros(size), scales * generator.choice(residuals, (RESAMPLES, size))])


class Single(NamedTuple):
    law: PowerLaw
    x: np.ndarray
    loss: np.ndarray

    def figures(self) -> Figures:
        alpha = -self.law.exponent
        return {"alpha": alpha, "scale": np.exp(np.clip(self.law.log_factor / alpha, -600, 600))}


def along(points: Points, axis: str) -> np.ndarray:
    """Their sizes leave the embeddings out."""
    known = axis == "parameters" and points.non_embedding_parameters.all()
    return points.non_embedding_parameters if known else getattr(points, axis)


def fit_kaplan(points: Points, axis: str, generator: np.random.Generator) -> Single:
    """Through the runs that beat all those with no more of `axis`: the ones that the rest hold back least."""
    x = along(points, axis)
    labels = clusters(x, 0.05)
    order = np.lexsort((points.loss, labels))
    before = np.minimum.accumulate(np.append(np.inf, points.loss[order]))[:-1]
    best = order[points.loss[order] < before]
    if len(best) < _FEWEST:
        raise Unsupported(
            f"too few points: {len(best)} beat all those with fewer {axis}, and it needs {_FEWEST}"
        )
    x, loss = x[best], points.loss[best]
    line = PowerLaw.through(x, loss)(x)[0]
    errors = noise(np.log(loss / line), len(x) - 2, len(x), generator)
    return Single(PowerLaw.through(x, line * np.exp(errors)), x, loss)


class Envelope(NamedTuple):
    frontier: Frontier
    flops: np.ndarray
    lowest: Figures
    """At each of those."""

    def figures(self) -> Figures:
        return self.frontier.figures()

    def best(self, budget: float) -> Figures:
        return self.frontier.best(budget)


def fit_envelope(points: Points, curves: Points | None, generator: np.random.Generator) -> Envelope:
    if points.flops.max() < 1.5 * points.flops.min():
        raise Unsupported("a single budget gives no exponent; add budgets")
    budgets = np.geomspace(points.flops.min(), points.flops.max(), _BUDGETS)
    during = np.full((len(points.loss), _BUDGETS), np.inf)
    for index, run in enumerate(points.run if curves else ()):
        assert curves
        during[index] = _along(budgets, curves.take(curves.run == run))
    flops, lowest = _lowest(budgets, points, during)
    if (winners := len(np.unique(lowest["parameters"]))) < _FEWEST_FOR_ENVELOPE:
        raise Unsupported(
            f"too few points: {winners} size(s) beat both a smaller and a larger one at some budget, and it "
            f"needs {_FEWEST_FOR_ENVELOPE}"
        )
    found = [(flops, lowest)]
    for _ in range(_RESAMPLES):
        chosen = np.unique(generator.integers(len(points.loss), size=len(points.loss)))
        found.append(_lowest(budgets, points.take(chosen), during[chosen]))
    found = [(x, best) for x, best in found if len(x) > 1]
    laws = (np.hstack([PowerLaw.through(x, best[name]) for x, best in found]) for name in Frontier._fields)
    return Envelope(Frontier(*(PowerLaw(*law) for law in laws)), flops, lowest)


def _along(budgets: np.ndarray, points: Points) -> np.ndarray:
    if not len(points.loss):
        return np.full(len(budgets), np.inf)
    flops, loss = np.log([points.flops, points.loss])[:, np.argsort(points.flops)]
    return np.exp(np.interp(np.log(budgets), flops, loss, np.inf, np.inf))


def _lowest(budgets: np.ndarray, points: Points, during: np.ndarray) -> tuple[np.ndarray, Figures]:
    """Only where the winner has a rival on either side: elsewhere an untried size might be better."""
    labels = clusters(points.parameters)
    groups = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    losses = np.stack(
        [np.minimum(_along(budgets, points.take(runs)), during[runs].min(0)) for runs in groups]
    )
    winners, present = losses.argmin(0), np.isfinite(losses)
    inside = (present.argmax(0) < winners) & (winners < len(groups) - 1 - present[::-1].argmax(0))
    first, flops = points.take(np.array([runs[0] for runs in groups])[winners[inside]]), budgets[inside]
    tokens = first.tokens * flops / first.flops
    return flops, {"parameters": first.parameters, "tokens": tokens, "loss": losses.min(0)[inside]}


class Profile(NamedTuple):
    budget: float
    points: Points
    problem: str | None
    """Why it has no minimum that counts."""

    def parabola(self, losses: np.ndarray | None = None) -> np.ndarray:
        """In the logarithm of the size, highest power first; a column for each row of `losses`."""
        return np.polyfit(np.log(self.points.parameters), self.points.loss if losses is None else losses.T, 2)

    def minimum(self, losses: np.ndarray) -> Figures:
        sizes, (square, linear, constant) = np.log(self.points.parameters), self.parabola(losses)
        # A resample may have none, and then counts as one far out on its lower side.
        middle, reach = sizes.mean(), np.ptp(sizes)
        where = middle - (2 * square * middle + linear) / (2 * np.maximum(square, 1e-12))
        where = np.clip(where, sizes.min() - reach, sizes.max() + reach)
        bought = PowerLaw.through(
            self.points.parameters, self.points.tokens * self.budget / self.points.flops
        )
        loss = np.maximum((square * where + linear) * where + constant, 1e-9)
        return {"parameters": np.exp(where), "tokens": bought(np.exp(where))[0], "loss": loss}


class IsoFlop(NamedTuple):
    frontier: Frontier
    minima: dict[float, Figures]

    def figures(self) -> Figures:
        return self.frontier.figures()

    def best(self, budget: float) -> Figures:
        return self.frontier.best(budget)


def profiles(points: Points) -> list[Profile]:
    if points.budget.all():
        groups = {float(budget): points.take(points.budget == budget) for budget in np.unique(points.budget)}
    else:
        groups = {float(np.median(group.flops)): group for group in _alike_in_flops(points)}
    return [_judged(Profile(budget, group, None)) for budget, group in sorted(groups.items())]


def _alike_in_flops(points: Points) -> list[Points]:
    """The fullest windows first. Runs that are there only by chance make thin ones."""
    points, groups, needed = points.take(np.argsort(points.flops)), [], 3
    while len(flops := points.flops):
        counts = np.searchsorted(flops, flops * _SPREAD, "right") - np.arange(len(flops))
        if counts[first := counts.argmax()] < needed:
            break
        needed, group = max(needed, 0.4 * counts[first]), points.take(slice(first, first + counts[first]))
        groups.append(group)
        middle = np.median(group.flops)
        points = points.take((flops < middle / _SPREAD) | (flops > middle * _SPREAD))
    return groups


def _judged(profile: Profile) -> Profile:
    sizes, logs = clusters(profile.points.parameters), np.log(profile.points.parameters)
    if sizes.max() < 2:
        return profile._replace(problem=f"too few sizes: {sizes.max() + 1}, and a parabola needs 3")
    lowest = (np.bincount(sizes, profile.points.loss) / np.bincount(sizes)).argmin()
    square, linear, _ = profile.parabola()
    falls_first, rises_last = 2 * square * logs.min() + linear < 0, 2 * square * logs.max() + linear > 0
    if lowest == 0 or (rises_last and not falls_first and lowest != sizes.max()):
        return profile._replace(problem="the minimum is at the edge; add smaller models")
    if lowest == sizes.max() or (falls_first and not rises_last):
        return profile._replace(problem="the minimum is at the edge; add larger models")
    return profile if square > 0 else profile._replace(problem="the losses have no valley")


def fit_isoflop(found: list[Profile], generator: np.random.Generator) -> IsoFlop:
    usable = [profile for profile in found if not profile.problem]
    if len(usable) < 2:
        if not found:
            raise Unsupported("no three runs share a budget")
        if len(found) == 1:
            raise Unsupported("a single budget gives no exponent; add budgets")
        problem = next(profile.problem for profile in found if profile.problem)
        raise Unsupported(
            f"it needs 2 budgets with a minimum, and has {len(usable)} of {len(found)}: {problem}"
        )
    fitted = [np.polyval(each.parabola(), np.log(each.points.parameters)) for each in usable]
    residuals = np.concatenate(
        [each.points.loss / line - 1 for each, line in zip(usable, fitted, strict=True)]
    )
    errors = noise(residuals, len(residuals) - 3 * len(usable), len(residuals), generator)
    parts = np.split(errors, np.cumsum([len(line) for line in fitted])[:-1], axis=1)
    minima = {
        each.budget: each.minimum(line * (1 + part))
        for each, line, part in zip(usable, fitted, parts, strict=True)
    }
    laws = (
        PowerLaw.through(np.array(list(minima)), np.stack([best[name] for best in minima.values()], 1))
        for name in Frontier._fields
    )
    return IsoFlop(Frontier(*laws), minima)
