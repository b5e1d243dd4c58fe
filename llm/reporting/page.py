"""The report's HTML page, with its charts as inline SVG. It has no script and loads nothing.

A chart holds no text of the user's. Each run's marks have its class, by which CSS hides or highlights them.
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
from llm.reporting.runs import GroupedMetric, RunSummary, eval_metrics, training_loss
from llm.scaling.config import differing_keys
from llm.scaling.plots import LogTicks, count_label, flops_label

GENERATOR_TAG = '<meta name="generator" content="llm report">'
_CSS = """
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
_LOSS_CHARTS = {"step": "Loss against steps", "tokens": "Loss against tokens", "flops": "Loss against FLOPs"}
_OTHER_CHARTS = {
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
    "mfu": "MFU",
}
_FEW_GROUPS = 3

TitledChart = tuple[str, str | None]


class _Html(str):
    """Markup of our own. All other text is escaped."""


def render_page(runs: Sequence[RunSummary]) -> str:
    rules = "".join(
        f"body:has(#show-{n}:not(:checked)) .run-{n} {{ display: none }}\n"
        f"body:has(.name-{n}:hover) .run:not(.run-{n}) {{ opacity: .12 }}\n"
        f".name-{n} i {{ background: {colour} }}\n"
        for n, colour in enumerate(_palette(len(runs)))
    )
    title = _escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">{GENERATOR_TAG}\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title><style>{_CSS}{rules}</style></head>\n<body><h1>{title}</h1>\n"
        + "\n".join(_sections(runs))
        + "\n</body></html>\n"
    )


def _sections(runs: Sequence[RunSummary]) -> Iterator[str]:
    loss = training_loss(runs)
    evaluated = list(eval_metrics(runs))
    metrics = [loss, *evaluated]

    yield "<p>Point at a name to find its lines, and untick it to hide them.</p>"
    heads = ["Run", "Parameters", "Step", "Tokens", "FLOPs", "Restarts", "Rewinds", "Skipped", "Recent loss"]
    heads += [metric.key for metric in evaluated]
    yield _table(heads, (_overview_row(n, run, metrics) for n, run in enumerate(runs)), "runs")

    if groups := [row for metric in metrics for row in _group_rows(runs, metric)]:
        yield "<h2>Values that do not compare</h2>"
        yield "<p>Compare a value only with those of its own group. Each group has its own charts.</p>"
        yield _table(("Value", "Runs", "What sets them apart"), groups)

    yield "<h2>Training</h2>"
    yield "<p>The loss is smoothed, and its axes skip the first steps. ▲ is a restart and ✖ a rewind.</p>"
    others = ((title, chart(runs, "step", key)) for key, title in _OTHER_CHARTS.items())
    yield _figures([*_loss_charts(runs, loss), *others])

    if evaluated:
        yield "<h2>Validation</h2>"
        if len({run.fingerprint for run in runs}) > 1:
            yield "<p>The tokenizers differ, so bits per byte stand in for the loss of causal models.</p>"
        yield _figures(figure for metric in evaluated for figure in _validation_charts(runs, metric))

    if restarts := [row for n, run in enumerate(runs) for row in _restart_rows(n, run)]:
        yield "<h2>Restarts and rewinds</h2>"
        yield _table(("Run", "Time (UTC)", "What", "Devices", "Changes"), restarts)

    yield from _recipe_section(runs)


def _recipe_section(runs: Sequence[RunSummary]) -> Iterator[str]:
    settings = [run.settings for run in runs]
    differing = {key: [_setting(each, key) for each in settings] for key in differing_keys(settings)}
    names = [_run_label(n, run) for n, run in enumerate(runs)]
    if len(runs) > 1:
        yield "<h2>Recipe keys and inputs that differ</h2>"
        if not differing:
            yield "<p>None.</p>"
        elif len(differing) >= len(runs):
            yield _table(("Key", *names), ([key, *values] for key, values in differing.items()))
        else:
            yield _table(("Run", *differing), zip(names, *differing.values(), strict=True))
    shared = [key for key in dict.fromkeys(itertools.chain(*settings)) if key not in differing]
    table = _table(("Key", "Value"), ((key, _setting(settings[0], key)) for key in shared))
    title = "The keys that they share" if len(runs) > 1 else "Recipe"
    yield f"<p></p><details><summary>{title}</summary>{table}</details>"


def _run_label(n: int, run: RunSummary, checkbox: str = "") -> _Html:
    return _Html(f'<label class="name-{n}">{checkbox}<i></i>{_escape(run.name)}</label>')


def _overview_row(n: int, run: RunSummary, metrics: Sequence[GroupedMetric]) -> list[Any]:
    last = run.records[-1] if run.records else {}
    tokens = last.get("tokens", 0)
    return [
        _run_label(n, run, f'<input type="checkbox" id="show-{n}" checked>'),
        count_label(run.parameters) if run.parameters else "",
        f"{last.get('step', 0):,} of {run.total_steps:,}",
        count_label(tokens),
        f"{tokens * run.token_flops:.2e}" if run.token_flops else "",
        len(run.run.record.starts) - 1 - run.run.rewinds,
        run.run.rewinds,
        last.get("skipped_steps", 0),
        *(_last_value(n, run, metric) for metric in metrics),
    ]


def _last_value(n: int, run: RunSummary, metric: GroupedMetric) -> str:
    """The training loss is averaged over the last tenth of the log."""
    averaged = 1 + len(run.records) // 10 if metric.key == "loss" else 1
    values = run.series("step", metric.key)[1, -averaged:]
    if not (len(values) and any(n in group.runs for group in metric.groups)):
        return ""
    return "not finite" if np.isnan(values[-1]) else f"{np.nanmean(values):.4f}{metric.group_label(n)}"


def _group_rows(runs: Sequence[RunSummary], metric: GroupedMetric) -> Iterator[list[Any]]:
    if len(metric.groups) < 2:
        return
    name = "Training loss" if metric.key == "loss" else metric.key
    for group in metric.groups:
        members = _Html("\n".join(_run_label(n, runs[n]) for n in group.runs))
        conditions = "\n".join(f"{key}: {_setting(group.conditions, key)}" for key in group.conditions)
        yield [name + metric.group_label(group.runs[0]), members, conditions]


def _restart_rows(n: int, run: RunSummary) -> Iterator[list[Any]]:
    for before, launch in itertools.pairwise(run.run.record.starts):
        what = f"Resumed from step {launch.step:,}"
        if launch.skipped_through:
            what = f"Diverged at step {launch.skipped_through:,}, and rewound to {launch.step:,}"
        time = datetime.datetime.fromtimestamp(launch.time, datetime.UTC)
        changes = config_diff(before.recipe.model_dump(), launch.recipe.model_dump())
        yield [_run_label(n, run), f"{time:%Y-%m-%d %H:%M}", what, launch.devices, "\n".join(changes)]


def _loss_charts(runs: Sequence[RunSummary], loss: GroupedMetric) -> Iterator[TitledChart]:
    for group in loss.groups:
        # A sweep over mixtures has a group for each run, and the other axes are for comparing.
        alone = len(group.runs) == 1 and len(loss.groups) > _FEW_GROUPS
        for x in ["step"] if alone else list(_LOSS_CHARTS):
            yield _LOSS_CHARTS[x] + loss.group_label(group.runs[0]), chart(runs, x, "loss", group.runs)


def _validation_charts(runs: Sequence[RunSummary], metric: GroupedMetric) -> Iterator[TitledChart]:
    for group in metric.groups:
        members = [runs[n] for n in group.runs]
        tokenizers_differ = len({run.fingerprint for run in members}) > 1
        x = "flops" if tokenizers_differ and all(run.token_flops for run in members) else "tokens"
        title = metric.key.removeprefix("eval/") + metric.group_label(group.runs[0])
        yield title, chart(runs, x, metric.key, group.runs)


def _setting(settings: dict[str, Any], key: str) -> str:
    value = settings.get(key)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _figures(charts: Iterable[TitledChart]) -> str:
    figures = (
        f"<figure><figcaption>{_escape(title)}</figcaption>{svg}</figure>\n" for title, svg in charts if svg
    )
    return f'<div class="charts">{"".join(figures)}</div>'


def _table(heads: Iterable[Any], rows: Iterable[Iterable[Any]], css_class: str = "") -> str:
    def line(tag: str, cells: Iterable[Any]) -> str:
        return f"<tr>{''.join(f'<{tag}>{_escape(cell)}</{tag}>' for cell in cells)}</tr>\n"

    body = "".join(line("td", row) for row in rows)
    return f'<div class="table {css_class}"><table>{line("th", heads)}{body}</table></div>'


def _escape(value: Any) -> str:
    return value if isinstance(value, _Html) else html.escape(str(value))


# Charts

_BINS = 250
_MAX_BANDS = 4  # the most runs whose ranges can be told apart
_X_LABELS = {"step": "Step", "tokens": "Tokens", "flops": "FLOPs"}
_SVG_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "llm", "font.size": 9}


def chart(runs: Sequence[RunSummary], x: str, y: str, indices: Sequence[int] = ()) -> str | None:
    """The logged `y` against `x` as SVG, for the runs at `indices` or for all. None if none has logged it."""
    indices = indices or range(len(runs))
    series = [runs[n].series(x, y) for n in indices]
    if not any(np.isfinite(values).any() for _, values in series):
        return None
    figure = Figure(figsize=(5.2, 3.3))
    axes = figure.add_axes((0.12, 0.14, 0.85, 0.83))
    # A run that starts from a model is evaluated at step 0, which a logarithmic axis cannot show.
    is_loss = y.rpartition("/")[2] in ("loss", "bits_per_byte")
    skips_start = is_loss and not any((at == 0).any() for at, _ in series)
    logarithmic = skips_start and x != "step"
    colours = _palette(len(runs))
    ids = itertools.count()
    for n, (at, values) in zip(indices, series, strict=True):
        at, line, least, greatest = binned(at, values, logarithmic)
        if y == "loss":
            line = smoothed(line)
        elif y == "grad_norm":
            line = greatest
        colour = colours[n]
        marks: list[Any] = axes.plot(at, line, color=colour, lw=1.1, marker="." if len(at) < 30 else None)
        if y == "loss" and len(indices) <= _MAX_BANDS:
            least, greatest = np.fmin(least, line), np.fmax(greatest, line)
            marks.append(axes.fill_between(at, least, greatest, color=colour, alpha=0.2, lw=0))
        if x == "step" and len(at):
            for launch in runs[n].run.record.starts[1:]:
                marker = "X" if launch.skipped_through else "^"
                height = np.interp(launch.step, at, line)
                marks += axes.plot(launch.step, height, color=colour, marker=marker, mec="black", ms=7)
        for mark in marks:
            mark.set_gid(f"run-{n}-{next(ids)}")
    _format_axes(axes, x, y, logarithmic, series if skips_start else ())
    return _inline_svg(figure)


def binned(x: np.ndarray, y: np.ndarray, logarithmic: bool) -> np.ndarray:
    """Rows of x, and of y's mean, minimum and maximum: a long run draws small, and keeps its spikes."""
    if len(x) <= _BINS:
        return np.stack([x, y, y, y])
    edges = (np.geomspace if logarithmic else np.linspace)(x[0], x[-1], _BINS)
    starts = np.unique(np.searchsorted(x, edges).clip(max=len(x) - 1))
    sizes = np.diff(starts, append=len(x))
    means = (np.add.reduceat(each, starts) / sizes for each in (x, y))
    return np.stack([*means, np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)])


def smoothed(y: np.ndarray) -> np.ndarray:
    """A moving average, whose window reaches a tenth of the way so far to either side. NaN stays NaN."""
    return np.array(
        [np.nan if np.isnan(y[n]) else np.nanmean(y[n - n // 10 : n + n // 10 + 1]) for n in range(len(y))]
    )


def _palette(runs: int) -> list[str]:
    if runs <= 10:
        shades = matplotlib.colormaps["tab10"](range(runs))
    else:
        shades = matplotlib.colormaps["turbo"](np.linspace(0.03, 0.97, runs))
    return [colors.to_hex(shade) for shade in shades]


def _format_axes(axes: Axes, x: str, y: str, logarithmic: bool, losses: Sequence[np.ndarray]) -> None:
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
        axes.xaxis.set(major_locator=LogTicks(), minor_formatter=ticker.NullFormatter())
    if later.size and (spread := np.ptp(later[1])):
        axes.set_ylim(later[1].min() - 0.05 * spread, later[1].max() + 0.05 * spread)
        if logarithmic:
            axes.set_xlim(later[0].min() / 1.2, later[0].max() * 1.2)
    axes.xaxis.set_major_formatter(flops_label if x == "flops" else count_label)
    if y == "grad_norm":
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=LogTicks(), minor_formatter=ticker.NullFormatter())
    elif y in ("learning_rate", "tokens_per_second", "mfu"):
        axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(count_label if y == "tokens_per_second" else "{x:g}")


def _inline_svg(figure: Figure) -> str:
    text = io.StringIO()
    with matplotlib.rc_context(_SVG_STYLE):  # type: ignore[arg-type]
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = re.sub(r'<g id="(run-\d+)-\d+"', r'<g class="run \1"', text.getvalue())
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)
    svg = re.sub(r"<style.*?</style>", "", svg, flags=re.DOTALL)
    view = re.search(r'viewBox="[^"]*"', svg)
    assert view
    return f"<svg {view[0]}>" + re.sub(r"\s+", " ", svg[svg.index("<defs") :])
