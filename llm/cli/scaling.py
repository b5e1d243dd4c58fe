"""`llm scaling`, and its sweeps."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llm import hosts
from llm.cli import console, options, train
from llm.cli.fit import fit
from llm.cli.job import take_part
from llm.errors import UserError
from llm.training.interrupt import deferred_signals

if TYPE_CHECKING:
    from llm.scaling.design import Trial
    from llm.scaling.folder import Entry, Folder

app = typer.Typer(no_args_is_help=True, help="Sweep sizes and settings, fit scaling laws, and predict.")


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
    from llm.cluster.job import parse_options, submit
    from llm.experiment.runtime import stay_on_cpu
    from llm.hosts.accelerators import check_not_alone_on_a_pod
    from llm.lock import acquire
    from llm.scaling import branches, checking, design, runner
    from llm.scaling.config import load_sweep
    from llm.scaling.folder import Folder

    if not slurm and (option or processes > 1):
        raise UserError("--option and --processes are for --slurm. To run several at once here, use --jobs.")
    if out is None and not dry_run:
        raise UserError("Give --out DIR, or --dry-run to list the runs.")
    if not (slurm or dry_run):
        check_not_alone_on_a_pod()
    stay_on_cpu()
    loaded, data = load_sweep(file, overrides or ()), checking.Data()
    folder = Folder(out) if out else None
    trials = design.trials(loaded, list(folder.begun().values()) if folder else ())
    epochs = {each.name: {n: x.epochs for n, x in data.shares(each.recipe).items()} for each in trials}
    checking.warn(trials, epochs)
    if folder and folder.entries():
        folder.merged(checking.entries(loaded, trials, data))
    families = branches.families(each for each in trials if not (folder and folder.is_settled(each)))
    costs = {name: flops for family in families for name, flops in branches.cost(family).items()}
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
    entries = checking.entries(loaded, trials, data)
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
    from llm.scaling import worker
    from llm.scaling.folder import Folder

    names = tasks[int(os.environ["SLURM_ARRAY_TASK_ID"]) if array else 0].split(",")
    worker.work(Folder(out), names, trunk or names[-1], train.run)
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
    from llm.scaling import comparing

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
            each.name: (each.budget or (each.parameters, each.tokens), comparing.conditions(each.recipe))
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
