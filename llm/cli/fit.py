"""`llm scaling fit`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llm import storage
from llm.cli import console, options
from llm.errors import UserError, expand_home, local_path
from llm.results import finite, new_file

if TYPE_CHECKING:
    from llm.scaling.fits import Fits

_PREDICTED = ("parameters", "tokens", "loss")
_TITLES = {
    "parametric": "Parametric: loss = E + A / N^alpha + B / D^beta, so the best N ~ C^a and D ~ C^b",
    "isoflop": "IsoFLOP: the minimum at each budget",
    "envelope": "Envelope: the lowest curve at each budget",
}


def fit(
    source: Annotated[str, typer.Argument(metavar="DIR|CSV", help="A sweep's folder, or a table of runs.")],
    budget: Annotated[
        float | None, typer.Option(metavar="FLOPS", help="Predict the best run for this.")
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="FILE.yaml", help="Write that run's recipe.")] = None,
    recipe: Annotated[
        str | None,
        typer.Option("--recipe", metavar="RECIPE", help="The one to resize. Default: the sweep's."),
    ] = None,
    devices: Annotated[
        int, typer.Option(min=1, metavar="N", help="Round its batch and width to split over this many.")
    ] = 1,
    plots: Annotated[
        str | None, typer.Option(metavar="DIR", help="For figures. Default: in the sweep.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT=NAME", help="The column of parameters, tokens, flops or loss. Repeatable."
        ),
    ] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Keep only these runs. Repeatable.")
    ] = None,
    max_loss: Annotated[float, typer.Option(metavar="X", help="Leave out higher losses.")] = math.inf,
    max_flops: Annotated[float, typer.Option(metavar="FLOPS", help="Leave out larger runs.")] = math.inf,
    encoding: options.Encoding = "utf-8",
    as_json: options.Json = False,
) -> None:
    """Fit scaling laws to finished runs, and predict the best size, tokens and loss for a budget."""
    from llm.scaling import folder, points
    from llm.scaling.fits import fit_all

    flops, source = budget, expand_home(source)
    if flops is not None and not 1e6 <= flops < points.LARGEST:
        raise UserError(f"--budget {flops:g}: give FLOPs, as in 1e21.")
    is_sweep = folder.is_sweep(Path(source))
    if Path(source).is_dir() and not is_sweep:
        raise UserError(f"{source} is not a sweep's folder (no {folder.RECORD}). Give one, or a CSV file.")
    if (out and not flops) or ((recipe or devices > 1) and not out):
        raise UserError("To write a recipe, give both --budget FLOPS and --out FILE.yaml.")
    if out and not (is_sweep or recipe):
        raise UserError("A table holds no recipe. Name the one to resize with --recipe.")
    file = new_file(out, "--out", (".yaml", ".yml")) if out else None

    columns = {name.lower(): x for name, x in _pairs(column, "--column", "loss=val_loss").items()}
    chosen = points.Selection(
        columns, _pairs(where, "--where", "optimizer.kind=muon"), max_loss, max_flops, encoding, is_sweep
    )
    runs, curves = points.read_points(Path(source, folder.RESULTS) if is_sweep else source, chosen), None
    if is_sweep and not columns and (table := Path(source, folder.CURVES)).exists():
        curves = points.read_points(table, points.Selection(known_units=True), limit=None)
    fits = fit_all(runs, curves)
    summary = fits.summary(flops)
    drawn = ""
    place = local_path(plots) if plots else Path(source, "plots") if is_sweep else None
    if file and "prediction" in summary:
        drawn, place = _draw(fits, flops, place), None  # first, as the recipe would block a second try
        summary["recipe"] = _write_recipe(file, summary["prediction"], fits, source, recipe, devices)
    if as_json:
        console.print_json(finite(summary))
    else:
        _print(summary, fits, out)

    if drawn := drawn or _draw(fits, flops, place):
        console.say(drawn)
    if flops and "prediction" not in summary:
        raise UserError(f"These runs support no prediction: {fits.parametric}.")
    if all(
        "unsupported" in each for each in (*(summary[name] for name in _TITLES), *summary["kaplan"].values())
    ):
        raise UserError(f"These runs support no fit: {fits.parametric}.")


def _draw(fits: "Fits", flops: float | None, folder: Path | None) -> str:
    """Returns what to tell the user."""
    if folder is None:
        return ""
    from llm.scaling.plots import draw

    names = dict.fromkeys(path.stem for path in draw(fits, flops, folder))
    return f"Drew {', '.join(names)} in {folder}." if names else ""


def _pairs(given: Sequence[str] | None, flag: str, example: str) -> dict[str, str]:
    parts = [each.partition("=") for each in given or ()]
    if not all(name.strip() and equals for name, equals, _ in parts):
        raise UserError(f"{flag} takes two parts, as in {flag} {example}.")
    return {name.strip(): value for name, _, value in parts}


def _write_recipe(
    file: Path, predicted: Mapping[str, Any], fits: "Fits", source: str, name: str | None, devices: int
) -> dict[str, Any]:
    from llm.experiment.load import load_recipe
    from llm.experiment.runtime import stay_on_cpu
    from llm.scaling import prediction
    from llm.scaling.folder import Folder

    stay_on_cpu()
    start = load_recipe(name) if name else Folder(source)
    recipe, figures = prediction.recipe_for(start, fits, predicted["parameters"], predicted["flops"], devices)
    storage.write(file, prediction.as_yaml(recipe))
    return figures


def _figure(found: Mapping[str, Any], name: str) -> tuple[str, str]:
    """The estimate, and its interval."""

    def text(value: float) -> str:
        if name in ("parameters", "tokens"):
            return console.short(value)
        return f"{value:.4g}" if name in ("A", "B", "scale") else f"{value:.4f}"

    spread = found.get("intervals", {}).get(name)
    return text(found[name]), f"({text(spread[0])} to {text(spread[1])})" if spread else ""


def _print(summary: Mapping[str, Any], fits: "Fits", out: str | None) -> None:
    print(
        f"{summary['points']} points. N is parameters, D tokens and C FLOPs; 95% intervals are in brackets."
    )
    kaplan = {f"Kaplan: loss = (scale / {axis})^alpha": each for axis, each in summary["kaplan"].items()}
    for title, found in ({title: summary[name] for name, title in _TITLES.items()} | kaplan).items():
        print(f"\n{title}")
        if "unsupported" in found:
            print(f"  No fit: {found['unsupported']}.")
        else:
            console.print_table([(f"  {name}", *_figure(found, name)) for name in found["intervals"]], left=3)
        for each in found.get("budgets", ()):
            best = each.get("unsupported") or _run(each)
            print(f"  At {each['flops']:.2e} FLOPs, of {each['runs']} runs: {best}")
    if predicted := summary.get("prediction"):
        beyond = predicted["flops"] / fits.points.flops.max()
        print(f"\nFor {predicted['flops']:.2e} FLOPs, {beyond:,.3g} times the largest run:")
        rows: list[tuple[str, ...]] = [("  By", "Parameters", "Tokens", "Loss")]
        for name in _TITLES:
            if found := summary[name].get("prediction"):
                cells = (" ".join(_figure(found, x)) if x in found else "" for x in _PREDICTED)
                rows.append((f"  {name}", *cells))
        console.print_table(rows, left=4)
    if written := summary.get("recipe"):
        print(f"\nWrote {out}: {_run(written)}. Next: llm train {out} --out RUN")


def _run(found: Mapping[str, Any]) -> str:
    size, tokens = (console.short(found[name]) for name in ("parameters", "tokens"))
    loss = f", loss {' '.join(_figure(found, 'loss')).strip()}" if "loss" in found else ""
    return f"{size} parameters, {tokens} tokens{loss}"
