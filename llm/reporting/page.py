"""Charts as inline SVG. They hold no text of the user's, and each run's marks have its class.

The page. It has no script and loads nothing; CSS hides and highlights runs.
"""

import datetime
import html
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from llm.config.schema import config_diff
from llm.reporting import runs as reporting_runs
from llm.reporting.runs import Measure, Summary, training_loss
from llm.scaling.plots import Ticks, count_label, flops_label

_BINS = 250
_BANDED = 4  # the most runs whose ranges can be told apart
_X_LABELS = {"step": "Step", "tokens": "Tokens", "flops": "FLOPs"}
_CHART_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "llm", "font.size": 9}

MARK = '<meta name="generator" content="llm report">'
_STYLE = """
body { font: 14px/1.4 system-ui, sans-serif; color: #222; background: #fff }
body { margin: 1.5em auto; max-width: 1500px; padding: 0 1em }
h2 { margin: 1.4em 0 .4em } p { color: #555; margin: .3em 0 }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .8em; text-align: left; border-bottom: 1px solid #e4e4e4; vertical-align: top }
th:first-child, td:first-child { white-space: nowrap } td { white-space: pre-wrap }
tr:hover { background: #f5f5f5 }
.runs { position: sticky; top: 0; max-height: 32vh; background: #fff; border-bottom: 2px solid #bbb }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(380px, 100%), 1fr)); gap: .8em }
figure { margin: 0 } figcaption { font-weight: 600; overflow-wrap: anywhere } svg { width: 100% }
i { display: inline-block; width: 1.4em; height: .4em; margin: 0 .5em .15em .2em }
"""
_LOSS = {"Loss against steps": "step", "Loss against tokens": "tokens", "Loss against FLOPs": "flops"}
_FEW_GROUPS = 3
_TRAINING = {
    "Learning rate": ("step", "learning_rate"),
    "Gradient norm": ("step", "grad_norm"),
    "Tokens a second": ("step", "tokens_per_second"),
    "MFU": ("step", "mfu"),
}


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
    with matplotlib.rc_context(_CHART_STYLE):  # type: ignore[arg-type]
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = re.sub(r'<g id="(run-\d+)-\d+"', r'<g class="run \1"', text.getvalue())
    svg = re.sub(
        r'<g id="[^"]*"|<style.*?</style>', lambda m: "<g" * m[0].startswith("<g"), svg, flags=re.DOTALL
    )
    view = re.search(r'viewBox="[^"]*"', svg)
    assert view
    return f"<svg {view[0]}>" + re.sub(r"\s+", " ", svg[svg.index("<defs") :])


class _Html(str):
    """Ours. All other text is escaped."""


def page(runs: Sequence[Summary]) -> str:
    rules = "".join(
        f"body:has(#show-{n}:not(:checked)) .run-{n} {{ display: none }}\n"
        f"body:has(.name-{n}:hover) .run:not(.run-{n}) {{ opacity: .12 }}\n"
        f".name-{n} i {{ background: {colour} }}\n"
        for n, colour in enumerate(palette(len(runs)))
    )
    title = _text(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">{MARK}\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title><style>{_STYLE}{rules}</style></head>\n<body><h1>{title}</h1>\n"
        + "\n".join(_sections(runs))
        + "\n</body></html>\n"
    )


def _sections(runs: Sequence[Summary]) -> Iterator[str]:
    yield "<p>Point at a name to find its lines, and untick it to hide them.</p>"
    loss, evaluated = training_loss(runs), list(reporting_runs.evaluations(runs))
    heads = "Run", "Parameters", "Step", "Tokens", "FLOPs", "Restarts", "Rewinds", "Skipped", "Recent loss"
    rows = (
        [*_overview(n, run), *(_last(n, run, each) for each in (loss, *evaluated))]
        for n, run in enumerate(runs)
    )
    yield _table((*heads, *(each.key for each in evaluated)), rows, "runs")
    if apart := [row for each in (loss, *evaluated) for row in _groups(runs, each)]:
        yield "<h2>Values that do not compare</h2>"
        yield "<p>Compare a value only with those of its own group. Each group has its own charts.</p>"
        yield _table(("Value", "Runs", "What sets them apart"), apart)
    yield "<h2>Training</h2>"
    yield "<p>The loss is smoothed, and its axes skip the first steps. ▲ is a restart and ✖ a rewind.</p>"
    others = ((title, chart(runs, *axes)) for title, axes in _TRAINING.items())
    yield _figures([*_loss_charts(runs, loss), *others])
    if evaluated:
        yield "<h2>Validation</h2>"
        if len({run.run.record.fingerprint for run in runs}) > 1:
            yield "<p>The tokenizers differ, so bits per byte stand in for the loss of causal models.</p>"
        yield _figures(figure for each in evaluated for figure in _validation_charts(runs, each))
    if starts := [row for n, run in enumerate(runs) for row in _starts(n, run)]:
        yield "<h2>Restarts and rewinds</h2>"
        yield _table(("Run", "Time (UTC)", "What", "Devices", "Changes"), starts)
    settings = [run.settings for run in runs]
    values = {
        key: [_value(each, key) for each in settings] for key in dict.fromkeys(itertools.chain(*settings))
    }
    differing = {key: row for key, row in values.items() if len(set(row)) > 1}
    names = list(itertools.starmap(_name, enumerate(runs)))
    if len(runs) > 1:
        yield "<h2>Recipe keys and inputs that differ</h2>"
        if not differing:
            yield "<p>None.</p>"
        elif len(differing) >= len(runs):
            yield _table(("Key", *names), ([key, *row] for key, row in differing.items()))
        else:
            yield _table(("Run", *differing), zip(names, *differing.values(), strict=True))
    shared = _table(("Key", "Value"), ((key, row[0]) for key, row in values.items() if key not in differing))
    title = "The keys that they share" if len(runs) > 1 else "Recipe"
    yield f"<p></p><details><summary>{title}</summary>{shared}</details>"


def _name(n: int, run: Summary, box: str = "") -> _Html:
    return _Html(f'<label class="name-{n}">{box}<i></i>{_text(run.name)}</label>')


def _overview(n: int, run: Summary) -> list[Any]:
    last = run.records[-1] if run.records else {}
    tokens = last.get("tokens", 0)
    return [
        _name(n, run, f'<input type="checkbox" id="show-{n}" checked>'),
        count_label(run.parameters) if run.parameters else "",
        f"{last.get('step', 0):,} of {run.steps:,}",
        count_label(tokens),
        f"{tokens * run.token_flops:.2e}" if run.token_flops else "",
        len(run.run.record.starts) - 1 - run.run.rewinds,
        run.run.rewinds,
        last.get("skipped_steps", 0),
    ]


def _last(n: int, run: Summary, measure: Measure) -> str:
    averaged = 1 + len(run.records) // 10 if measure.key == "loss" else 1
    values = run.series("step", measure.key)[1, -averaged:]
    if not (len(values) and any(n in group.runs for group in measure.groups)):
        return ""
    return "not finite" if np.isnan(values[-1]) else f"{np.nanmean(values):.4f}{measure.mark(n)}"


def _groups(runs: Sequence[Summary], measure: Measure) -> Iterator[list[Any]]:
    name = "Training loss" if measure.key == "loss" else measure.key
    for group in measure.groups if len(measure.groups) > 1 else ():
        names = _Html("\n".join(_name(n, runs[n]) for n in group.runs))
        conditions = "\n".join(f"{key}: {_value(group.conditions, key)}" for key in group.conditions)
        yield [name + measure.mark(group.runs[0]), names, conditions]


def _loss_charts(runs: Sequence[Summary], loss: Measure) -> Iterator[tuple[str, str | None]]:
    for group in loss.groups:
        # A sweep over mixtures has a group for each run, and the other axes are for comparing.
        alone = len(group.runs) == 1 and len(loss.groups) > _FEW_GROUPS
        for title, x in list(_LOSS.items())[: 1 if alone else None]:
            yield title + loss.mark(group.runs[0]), chart(runs, x, "loss", group.runs)


def _validation_charts(runs: Sequence[Summary], measure: Measure) -> Iterator[tuple[str, str | None]]:
    for group in measure.groups:
        members = [runs[n] for n in group.runs]
        tokens_differ = len({run.run.record.fingerprint for run in members}) > 1
        x = "flops" if tokens_differ and all(run.token_flops for run in members) else "tokens"
        title = measure.key.removeprefix("eval/") + measure.mark(group.runs[0])
        yield title, chart(runs, x, measure.key, group.runs)


def _starts(n: int, run: Summary) -> Iterator[list[Any]]:
    for before, start in itertools.pairwise(run.run.record.starts):
        what = f"Resumed from step {start.step:,}"
        if start.skipped_through:
            what = f"Diverged at step {start.skipped_through:,}, and rewound to {start.step:,}"
        time = datetime.datetime.fromtimestamp(start.time, datetime.UTC)
        changes = config_diff(before.recipe.model_dump(), start.recipe.model_dump())
        yield [_name(n, run), f"{time:%Y-%m-%d %H:%M}", what, start.devices, "\n".join(changes)]


def _value(settings: dict[str, Any], key: str) -> str:
    value = settings.get(key)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _figures(drawn: Iterable[tuple[str, str | None]]) -> str:
    figures = (
        f"<figure><figcaption>{_text(title)}</figcaption>{svg}</figure>\n" for title, svg in drawn if svg
    )
    return f'<div class="charts">{"".join(figures)}</div>'


def _table(heads: Iterable[Any], rows: Iterable[Iterable[Any]], kind: str = "") -> str:
    def line(tag: str, cells: Iterable[Any]) -> str:
        return f"<tr>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in cells)}</tr>\n"

    body = "".join(line("td", row) for row in rows)
    return f'<div class="table {kind}"><table>{line("th", heads)}{body}</table></div>'


def _text(value: Any) -> str:
    return value if isinstance(value, _Html) else html.escape(str(value))
