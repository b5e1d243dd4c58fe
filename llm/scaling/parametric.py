"""Chinchilla's approach 3: loss = E + A / N^alpha + B / D^beta, fitted by the Huber loss of its logarithm.

The solver is our own because it fits all the bootstrap's resamples as one batch. SciPy takes one at a time.
"""

import dataclasses

import numpy as np

from llm.scaling.laws import RESAMPLES, Estimates, PowerLaw, UnsupportedFit
from llm.scaling.points import Points, clusters

_CONSTANTS = ("E", "A", "B", "alpha", "beta")
_HUBER_DELTA = 1e-3
_MIN_POINTS = 8
_INITIAL_EXPONENTS = np.geomspace(0.05, 2, 12)
_MAX_BATCH = 1 << 16  # resamples times points


@dataclasses.dataclass(frozen=True)
class ParametricFit:
    E: np.ndarray
    A: np.ndarray
    B: np.ndarray
    alpha: np.ndarray
    beta: np.ndarray
    objective: float
    """The Huber loss of the estimate."""
    points: Points

    def estimates(self) -> Estimates:
        a = self.beta / (self.alpha + self.beta)
        return {name: getattr(self, name) for name in _CONSTANTS} | {"a": a, "b": 1 - a}

    def without_resamples(self) -> "ParametricFit":
        return dataclasses.replace(self, **{name: getattr(self, name)[:1] for name in _CONSTANTS})

    def loss(self, parameters: float | np.ndarray, tokens: float | np.ndarray) -> np.ndarray:
        return self.E + self.A * parameters**-self.alpha + self.B * tokens**-self.beta

    def tokens(self, parameters: np.ndarray, budget: float | np.ndarray) -> np.ndarray:
        """What the budget buys. A parameter costs what it does in the runs, which need not be 6 a token."""
        sizes = self.points.parameters
        cost = PowerLaw.fit(sizes, self.points.flops / sizes / self.points.tokens)
        within = np.clip(parameters, sizes.min(), sizes.max())
        return budget / parameters / (np.exp(cost.log_factor) * within**cost.exponent)

    def optimum(self, budget: float | np.ndarray) -> Estimates:
        """The compute-optimal size, tokens and loss, by ternary search."""

        def at(log_size: np.ndarray) -> Estimates:
            size = np.exp(log_size)
            tokens = self.tokens(size, budget)
            return {"parameters": size, "tokens": tokens, "loss": self.loss(size, tokens)}

        low, high = np.zeros_like(self.E), np.log(budget) + np.zeros_like(self.E)
        for _ in range(50):
            left, right = (2 * low + high) / 3, (low + 2 * high) / 3
            rising = at(left)["loss"] < at(right)["loss"]
            low, high = np.where(rising, low, left), np.where(rising, right, high)
        return at(low)


def fit_parametric(points: Points, generator: np.random.Generator) -> ParametricFit:
    _check_supported(points)
    logs = np.log([points.parameters, points.tokens])
    centres = logs.mean(axis=1)  # so that a change of an exponent leaves its term's size alone
    x, y = logs - centres[:, None]
    problem = _HuberProblem(x, y, np.log(points.loss))
    count = len(points.loss)
    guesses = problem.initial_guesses()
    guesses, objectives = problem.minimise(guesses, np.ones((len(guesses), count)), steps=50)
    guesses = guesses[np.argsort(objectives)[:8]]
    found, objectives = problem.minimise(guesses, np.ones((len(guesses), count)), steps=3000)
    best = found[objectives.argmin()]

    draws = generator.multinomial(count, np.full(count, 1 / count), RESAMPLES)
    resampled, _ = problem.minimise(np.tile(best, (RESAMPLES, 1)), draws, steps=500)
    a, b, e, alpha, beta = np.vstack([best, resampled]).T
    factors = np.exp(a + alpha * centres[0]), np.exp(b + beta * centres[1])
    law = ParametricFit(np.exp(e), *factors, alpha, beta, float(objectives.min()), points)

    for name, exponent in (("size", alpha[0]), ("tokens", beta[0])):
        if not 0.011 < exponent < 3.99:
            raise UnsupportedFit(f"the loss does not fall as a power of the {name}")
    return law


def _check_supported(points: Points) -> None:
    if len(points.loss) < _MIN_POINTS:
        raise UnsupportedFit(
            f"too few points: {len(points.loss)}, and five constants need at least {_MIN_POINTS}"
        )
    for name in ("parameters", "tokens"):
        distinct = clusters(getattr(points, name), 0.05).max() + 1
        if distinct < 3:
            raise UnsupportedFit(
                f"too few points: it needs 3 different numbers of {name}, and has {distinct}"
            )
    if points.flops.max() < 1.5 * points.flops.min():
        raise UnsupportedFit(
            "a single budget cannot tell the effect of size from that of tokens; add budgets"
        )
    line = PowerLaw.fit(points.parameters, points.tokens)
    if np.log(points.tokens / line(points.parameters)).std() < 0.1:
        raise UnsupportedFit(
            "the tokens follow from the size in every run; train some sizes for other lengths"
        )


@dataclasses.dataclass
class _HuberProblem:
    """A row of constants is ln A, ln B, ln E, alpha and beta. Many rows are solved side by side."""

    x: np.ndarray
    """ln N, centred."""
    y: np.ndarray
    """ln D, centred."""
    log_loss: np.ndarray

    def initial_guesses(self) -> np.ndarray:
        """Given the exponents, the law is linear in the rest."""
        loss = np.exp(self.log_loss)
        rows = []
        for alpha in _INITIAL_EXPONENTS:
            for beta in _INITIAL_EXPONENTS:
                terms = np.stack([np.exp(-alpha * self.x), np.exp(-beta * self.y), np.ones_like(loss)], 1)
                factors = np.linalg.lstsq(terms / loss[:, None], np.ones_like(loss))[0]
                rows.append([*np.log(np.maximum(factors, 0.01 * loss.min())), alpha, beta])
        return np.array(rows)

    def minimise(self, rows: np.ndarray, weights: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows and their objectives. `weights` says how often each row takes each point."""
        size = max(1, _MAX_BATCH // len(self.x))
        parts = [
            self._descend(rows[n : n + size].copy(), weights[n : n + size], steps)
            for n in range(0, len(rows), size)
        ]
        return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])

    def _terms(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each term's share of the law, and the residuals."""
        a, b, e, alpha, beta = rows.T[..., None]
        terms = np.stack(
            np.broadcast_arrays(np.exp(a - alpha * self.x), np.exp(b - beta * self.y), np.exp(e)), 1
        )
        total = terms.sum(1)
        return terms / total[:, None], np.log(total) - self.log_loss

    def _objective(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        size = np.abs(self._terms(rows)[1])
        inner = np.minimum(size, _HUBER_DELTA)
        return (weights * inner * (size - inner / 2)).sum(1)

    def _descend(self, rows: np.ndarray, weights: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Levenberg-Marquardt on reweighted squares. Those understate the step, so it grows while it can."""
        objectives = self._objective(rows, weights)
        active = np.arange(len(rows))
        damping = np.full(len(rows), 1e-3)
        stride = np.ones(len(rows))
        for _ in range(steps):
            shares, residuals = self._terms(rows[active])
            jacobian = np.concatenate([shares, -shares[:, :2] * np.stack([self.x, self.y])], 1)
            huber_weights = weights[active] * _HUBER_DELTA / np.maximum(np.abs(residuals), _HUBER_DELTA)
            weighted = jacobian * huber_weights[:, None]
            curvature = weighted @ jacobian.mT
            ridge = damping[active] * np.trace(curvature, axis1=1, axis2=2)
            step = np.linalg.solve(
                curvature + ridge[:, None, None] * np.eye(5), weighted @ residuals[..., None]
            )
            tried = rows[active] - stride[active, None] * step[..., 0]
            tried = np.clip(tried, [-30, -30, -30, 0.01, 0.01], [30, 30, 30, 4, 4])
            gain = objectives[active] - self._objective(tried, weights[active])

            better = gain > 0
            unit_stride = stride[active] == 1
            rows[active[better]] = tried[better]
            objectives[active[better]] -= gain[better]
            damping_factor = np.where(better, 0.2, np.where(unit_stride, 10, 1))
            damping[active] = np.maximum(damping[active] * damping_factor, 1e-13)
            stride[active] = np.where(better, stride[active] * 1.6, 1)
            converged = better & unit_stride & (gain < 1e-9 * objectives[active]) & (damping[active] < 1e-8)
            active = active[~converged & (damping[active] < 1e4)]
            if not len(active):
                break
        return rows, objectives
