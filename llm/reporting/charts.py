"""Charts as inline SVG. They hold no text of the user's, and each run's marks have its class."""

import io
import itertools
import re
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from llm.reporting.runs import Summary
from llm.scaling.plots import Ticks, count_label, flops_label

_BINS = 250
_BANDED = 4  # the most runs whose ranges can be told apart
_X_LABELS = {"step": "Step", "tokens": "Tokens", "flops": "FLOPs"}
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "llm", "font.size": 9}


def palette(runs: int) -> list[str]:
    shades = matplotlib.colormaps["tab10"](range(runs)) if runs <= 10 else None
    shades = matplotlib.colormaps["turbo"](np.linspace(0.03, 0.97, runs)) if shades is None else shades
    return [colors.to_hex(shade) for shade in shades]


def binned(x: np.ndarray, y: np.ndarray, logarithmic: bool) -> np.ndarray:
    """Rows of x, and of y's mean, least and greatest: a long run draws small, and keeps its spikes."""
    if len(x) <= _BINS:
        return np.stack([x, y, y, y])
    edges = (np.geomspace if logarithmic else np.linspace)(x[0], x[-1], _BINS)
    starts = np.unique(np.searchsorted(x, edges).clip(max=len(x) - 1))
    sizes = np.diff(starts, append=len(x))
    means = (np.add.reduceat(each, starts) / sizes for each in (x, y))
    return np.stack([*means, np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)])


def smoothed(y: np.ndarray) -> np.ndarray:
    """Each becomes a mean over a tenth of the way so far, to either side. A gap stays one."""
    return np.array(
        [np.nanmean(y[n - n // 10 : n + n // 10 + 1]) if y[n] == y[n] else np.nan for n in range(len(y))]
    )


def chart(runs: Sequence[Summary], x: str, y: str, among: Sequence[int] = ()) -> str | None:
    """Of the runs at the places `among`, or of all. None if none of them has logged it."""
    among, colours = among or range(len(runs)), palette(len(runs))
    series = [runs[n].series(x, y) for n in among]
    if not any(np.isfinite(each[1]).any() for each in series):
        return None
    figure = Figure(figsize=(5.2, 3.3))
    axes = figure.add_axes((0.12, 0.14, 0.85, 0.83))
    # A run that starts from a model is evaluated at step 0, for which a logarithmic axis has no place.
    is_loss = y.rpartition("/")[2] in ("loss", "bits_per_byte")
    losses = is_loss and not any((each[0] == 0).any() for each in series)
    logarithmic, ids = losses and x != "step", itertools.count()
    for n, each in zip(among, series, strict=True):
        run, colour = runs[n], colours[n]
        at, mean, least, greatest = binned(each[0], each[1], logarithmic)
        line = smoothed(mean) if y == "loss" else greatest if y == "grad_norm" else mean
        marks = [*axes.plot(at, line, color=colour, lw=1.1, marker="." if len(at) < 30 else None)]
        if y == "loss" and len(among) <= _BANDED:
            least, greatest = np.fmin(least, line), np.fmax(greatest, line)
            marks.append(axes.fill_between(at, least, greatest, color=colour, alpha=0.2, lw=0))  # type: ignore[arg-type]
        for start in run.run.record.starts[1:] if x == "step" and len(at) else ():
            style = {"marker": "X" if start.skipped_through else "^", "markeredgecolor": "black", "ms": 7}
            marks += axes.plot(start.step, np.interp(start.step, at, line), color=colour, **style)  # type: ignore[arg-type]
        for mark in marks:
            mark.set_gid(f"run-{n}-{next(ids)}")
    _scales(axes, x, y, logarithmic, series if losses else ())
    return _inline(figure)


def _scales(axes: Axes, x: str, y: str, logarithmic: bool, losses: Sequence[np.ndarray]) -> None:
    axes.set_xlabel(_X_LABELS[x])
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    # A run's first losses would flatten the rest.
    later = np.hstack(
        [np.zeros((2, 0)), *(each[:, each[0] >= each[0].max(initial=0) / 30] for each in losses)]
    )
    later = later[:, np.isfinite(later).all(0)]
    if logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=Ticks(), minor_formatter=ticker.NullFormatter())
    if later.size and (spread := np.ptp(later[1])):
        axes.set_ylim(later[1].min() - 0.05 * spread, later[1].max() + 0.05 * spread)
        if logarithmic:
            axes.set_xlim(later[0].min() / 1.2, later[0].max() * 1.2)
    axes.xaxis.set_major_formatter(flops_label if x == "flops" else count_label)
    if y == "grad_norm":
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=Ticks(), minor_formatter=ticker.NullFormatter())
    elif y in ("learning_rate", "tokens_per_second", "mfu"):
        axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(count_label if y == "tokens_per_second" else "{x:g}")


def _inline(figure: Figure) -> str:
    text = io.StringIO()
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = re.sub(r'<g id="(run-\d+)-\d+"', r'<g class="run \1"', text.getvalue())
    svg = re.sub(
        r'<g id="[^"]*"|<style.*?</style>', lambda m: "<g" * m[0].startswith("<g"), svg, flags=re.DOTALL
    )
    view = re.search(r'viewBox="[^"]*"', svg)
    assert view
    return f"<svg {view[0]}>" + re.sub(r"\s+", " ", svg[svg.index("<defs") :])
