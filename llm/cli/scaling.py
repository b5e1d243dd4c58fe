"""`llm scaling fit`.

`llm report`.

`llm scaling`, and its sweeps.
"""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llm import storage
from llm.cli import console, options, train
from llm.cli.process import take_part
from llm.distributed import hosts
from llm.distributed.hosts import deferred_signals
from llm.errors import UserError, expand_home, local_path
from llm.outputs import finite, new_file

if TYPE_CHECKING:
    from llm.scaling.design import Trial
    from llm.scaling.fits import Fits
    from llm.scaling.folder import Entry, Folder


_PREDICTED = ("parameters", "tokens", "loss")
_TITLES = {
    "parametric": "Parametric: loss = E + A / N^alpha + B / D^beta, so the best N ~ C^a and D ~ C^b",
    "isoflop": "IsoFLOP: the minimum at each budget",
    "envelope": "Envelope: the lowest curve at each budget",
}

app = typer.Typer(no_args_is_help=True, help="Sweep sizes and settings, fit scaling laws, and predict.")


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
    from llm.api import load_recipe
    from llm.distributed.runtime import stay_on_cpu
    from llm.scaling.fits import as_yaml, recipe_for
    from llm.scaling.folder import Folder

    stay_on_cpu()
    start = load_recipe(name) if name else Folder(source)
    recipe, figures = recipe_for(start, fits, predicted["parameters"], predicted["flops"], devices)
    storage.write(file, as_yaml(recipe))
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


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, or a sweep's.")],
    out: Annotated[str, typer.Option(metavar="FILE.html", help="The page. An earlier report is replaced.")],
) -> None:
    """Write one self-contained HTML page that compares runs."""
    from llm.distributed.runtime import stay_on_cpu
    from llm.reporting.page import MARK, page
    from llm.reporting.runs import summaries

    stay_on_cpu()
    path = storage.resolve(out)
    if not (path.is_file() and MARK.encode() in storage.read(path, 0, 200)):
        new_file(out, "--out", (".html", ".htm"))
    found = summaries(runs)
    storage.write(path, page(found).encode(errors="backslashreplace"))
    console.say(f"Wrote {out}, with {len(found)} run(s).")


@app.callback()
def _scaling(context: typer.Context) -> None:
    if context.invoked_subcommand == "work":
        context.with_resource(deferred_signals())
    take_part(on_all_hosts=context.invoked_subcommand == "work")


@app.command()
def sweep(
    file: Annotated[str, typer.Argument(metavar="SWEEP", help="A YAML file, or sweeps/NAME.")],
    overrides: options.Overrides = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="The sweep's folder.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs and their cost.")] = False,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Runs at once. Default: 1, or with --slurm all.")
    ] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit the runs as a Slurm array.")] = False,
    processes: Annotated[int, typer.Option(metavar="N", min=1, help="With --slurm: nodes for each run.")] = 1,
    option: Annotated[list[str] | None, options.scheduler_option("sbatch", "time=4:00:00")] = None,
    as_json: options.Json = False,
) -> None:
    """Train every run of a sweep, or go on with the one in --out."""
    from llm.distributed.accelerators import check_not_alone_on_a_pod
    from llm.distributed.runtime import stay_on_cpu
    from llm.launchers.job import parse_options, submit
    from llm.lock import acquire
    from llm.scaling import design, runner
    from llm.scaling import folder as scaling_folder
    from llm.scaling.config import load_sweep
    from llm.scaling.folder import Data, Folder

    if not slurm and (option or processes > 1):
        raise UserError("--option and --processes are for --slurm. To run several at once here, use --jobs.")
    if out is None and not dry_run:
        raise UserError("Give --out DIR, or --dry-run to list the runs.")
    if not (slurm or dry_run):
        check_not_alone_on_a_pod()
    stay_on_cpu()
    loaded, data = load_sweep(file, overrides or ()), Data()
    folder = Folder(out) if out else None
    trials = design.trials(loaded, list(folder.begun().values()) if folder else ())
    epochs = {each.name: {n: x.epochs for n, x in data.shares(each.recipe).items()} for each in trials}
    scaling_folder.warn(trials, epochs)
    if folder and folder.entries():
        folder.merged(scaling_folder.entries(loaded, trials, data))
    families = design.families(each for each in trials if not (folder and folder.is_settled(each)))
    costs = {name: flops for family in families for name, flops in design.cost(family).items()}
    script = ""
    if slurm and families:
        script = runner.slurm_script(
            folder or Folder("DIR"), families, jobs, processes, parse_options(option or ())
        )
    if dry_run:
        _list(trials, costs, epochs, as_json)
        print(*([] if as_json or not script else ["", script]), sep="\n", end="")
        return

    assert folder
    entries = scaling_folder.entries(loaded, trials, data)
    with contextlib.ExitStack() as stack:
        stack.callback(acquire(folder.lock("sweep"), f"Another sweep is running in {out}.").release)
        folder.store(entries)
        console.say(f"{len(costs)} of {len(trials)} runs to train, for {sum(costs.values()):.2e} FLOPs.")
        if script:
            submit(["sbatch"], script)
            return
        ended, by_name = iter(range(1, len(costs) + 1)), {entry.name: entry for entry in entries}

        def on_end(trial: "Trial") -> None:
            console.say(f"[{next(ended)}/{len(costs)}] {trial.name}: {_ending(folder, by_name[trial.name])}")

        runner.run_here(folder, families, jobs or 1, on_end)
    _sum_up(folder, entries, out or "", as_json)


app.command()(fit)


@app.command(hidden=True)
def work(out: str, tasks: list[str], trunk: str | None = None, array: bool = False) -> None:
    """What a sweep's processes run. A task is the names of a family's runs, with commas between them."""
    from llm.scaling import runner
    from llm.scaling.folder import Folder

    names = tasks[int(os.environ["SLURM_ARRAY_TASK_ID"]) if array else 0].split(",")
    runner.work(Folder(out), names, trunk or names[-1], train.run)
    hosts.gather()


def _list(
    trials: Sequence["Trial"],
    costs: Mapping[str, float],
    epochs: Mapping[str, Mapping[str, float]],
    as_json: bool,
) -> None:
    runs: list[dict[str, Any]] = [
        trial.model_dump(include={"name", "budget", "settings", "parameters", "tokens", "flops"})
        | {"steps": trial.steps, "epochs": epochs[trial.name], "flops_left": costs.get(trial.name, 0.0)}
        for trial in trials
    ]
    total, left = sum(trial.flops for trial in trials), sum(costs.values())
    if as_json:
        console.print_json({"runs": runs, "flops": total, "flops_left": left})
        return
    rows = [("Run", "Layers", "Parameters", "Tokens", "Steps", "Batch", "Rate", "FLOPs", "Epochs")]
    for trial in trials:
        recipe, most = trial.recipe, max(epochs[trial.name].values(), default=None)
        rows.append(
            (
                trial.name,
                "+".join(str(stack.layers) for stack in recipe.model.stacks.values()),
                console.short(trial.parameters),
                console.short(trial.tokens),
                f"{trial.steps:,}",
                f"{recipe.train.batch_size:,}",
                f"{recipe.optimizer.learning_rate:.2e}",
                f"{trial.flops:.2e}",
                "" if most is None else f"{most:.2f}",
            )
        )
    console.print_table(rows)
    print(f"\n{len(trials)} runs, {total:.2e} FLOPs in all.")
    if left < total * 0.999:
        print(f"Without the steps that runs share, and the runs that have ended: {left:.2e}.")


def _ending(folder: "Folder", entry: "Entry") -> str:
    outcome = folder.outcome(entry)
    assert outcome
    if outcome.status == "finished":
        return f"loss {entry.loss(outcome.evaluations[-1]):.4f}"
    return f"{outcome.status}. {outcome.reason}"


def _sum_up(folder: "Folder", entries: Sequence["Entry"], out: str, as_json: bool) -> None:
    from llm.scaling import config

    outcomes = {entry.name: outcome for entry in entries if (outcome := folder.outcome(entry))}
    statuses = [outcome.status for outcome in outcomes.values()]
    losses = {
        entry.name: entry.loss(outcomes[entry.name].evaluations[-1])
        for entry in entries
        if outcomes[entry.name].status == "finished"
    }
    if as_json:
        runs = [{"name": name, "status": x.status, "loss": losses.get(name)} for name, x in outcomes.items()]
        console.print_json({"runs": runs})
    else:
        # Runs whose losses compare compete within a budget, or else at one size and length.
        groups = {
            each.name: (each.budget or (each.parameters, each.tokens), config.conditions(each.recipe))
            for each in entries
        }
        rows = [("Run", "Parameters", "Tokens", "Loss", "")]
        for entry in entries:
            rivals = [loss or 0 for name, loss in losses.items() if groups[name] == groups[entry.name]]
            loss = losses.get(entry.name)
            result = outcomes[entry.name].status if loss is None else f"{loss:.4f}"
            best = "best" if len(rivals) > 1 and loss == min(rivals) else ""
            rows.append(
                (entry.name, console.short(entry.parameters), console.short(entry.tokens), result, best)
            )
        console.print_table(rows)
    if failed := statuses.count("failed"):
        console.say(
            f"Error: {failed} run(s) failed; see {out}/failures.csv. The same command tries them again."
        )
        raise typer.Exit(1)
    console.say(f"The results are in {out}/results.csv. Next: llm scaling fit {out}")
