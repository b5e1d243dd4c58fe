"""Preflight checks of the command that `llm launch` is about to submit.

`llm launch`.
"""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

from llm.cli import console, options
from llm.cli.options import scheduler_option
from llm.errors import UserError
from llm.launchers import job, supervisor
from llm.launchers.job import (
    Hardware,
    Job,
    Paths,
    check_tpu_vm,
    flags,
    leave_the_process_list,
    parse_environment,
    parse_options,
    submit,
    this_program,
)

_WITH_A_RECIPE = ("train", "check", "tune", "plan")
_WITH_A_MODEL = ("generate", "eval", "predict", "harness")
_ON_ONE_PROCESS = ("plan", "harness")  # and so not on the devices that the job asks for

app = typer.Typer(no_args_is_help=True, help="Run any llm command on several hosts.")

Arguments = Annotated[
    list[str], typer.Argument(metavar="-- ARGS...", help="An llm command, such as: train RECIPE --out RUN")
]
Restarts = Annotated[
    int,
    typer.Option(
        metavar="N", min=0, help="How often to start again after a fault. A new checkpoint renews them."
    ),
]
Env = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[=VALUE]", help="A variable for every process; a secret by its name alone. Repeatable."
    ),
]
Program = Annotated[str | None, typer.Option(metavar="PATH", help="The llm program on the hosts.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print what would be run, and run nothing.")]


def check_command(arguments: Sequence[str], hardware: Hardware, sees_files: bool) -> None:
    """Raises `UserError` at what would end the llm command `arguments` once it had its devices.

    `sees_files` says that this machine has the hosts' file systems. No bucket, hub or accelerator is used.
    """
    name, paths = arguments[0] if arguments else "", Paths(sees_files)
    if name not in (*_WITH_A_RECIPE, "finetune", *_WITH_A_MODEL) or "--help" in arguments:
        return
    given = _parsed(name, arguments[1:])
    with _leaving_the_environment():
        from llm.distributed.runtime import stay_on_cpu

        stay_on_cpu()
        if name in _WITH_A_MODEL:
            _check_inference(name, given, hardware, paths)
        elif given.get("model" if name == "finetune" else "recipe"):
            _check_training(name, given, hardware, paths)
    if paths.unchecked:
        more = f" and {len(paths.unchecked) - 3} more" * (len(paths.unchecked) > 3)
        console.say(f"Not checked, as only the hosts can see it: {', '.join(paths.unchecked[:3])}{more}.")


def _parsed(name: str, arguments: Sequence[str]) -> dict[str, Any]:
    """Whatever can be parsed: the launcher reports a wrong or missing flag itself."""
    from llm.cli import app

    group: Any = typer.main.get_command(app)
    return group.commands[name].make_context(name, list(arguments), resilient_parsing=True).params


def _check_inference(name: str, given: dict[str, Any], hardware: Hardware, paths: Paths) -> None:
    from llm.launchers.preflight import check_mesh

    if given.get("model"):
        paths.is_here(given["model"], "the model")
    mesh = options.mesh_config(given.get("mesh"))
    if name not in _ON_ONE_PROCESS:
        check_mesh(mesh, hardware)


def _check_training(name: str, given: dict[str, Any], hardware: Hardware, paths: Paths) -> None:
    from llm.launchers import preflight
    from llm.launchers.preflight import check_devices, check_known_sizes, may_resume, with_inputs_checked

    source, overrides = given.get("recipe"), list(given.get("overrides") or ())
    out = None if name == "tune" else given.get("out")
    resumes = may_resume(out, paths)
    if name == "finetune":
        paths.is_here(given["model"], "the model", required=not resumes)
        for file in (*(given.get("train") or ()), *(given.get("valid") or ())):
            paths.is_here(file, "a file of examples", required=not any(mark in file for mark in "*?["))
    found, whole = preflight.read(source, overrides, out, paths, partly=name == "finetune")
    if name in _ON_ONE_PROCESS:
        return
    if isinstance(found, dict):
        check_known_sizes(found, hardware, whole)
        return
    if name == "train":
        found = with_inputs_checked(found, paths, resumes)
    # `tune` looks for settings that fit, and `check` runs a shallow model.
    check_devices(found, hardware, memory=name == "train")


@contextlib.contextmanager
def _leaving_the_environment() -> Iterator[None]:
    """The job inherits it, and importing JAX or opening a model sets variables."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@app.command()
def local(
    context: typer.Context,
    arguments: Arguments,
    processes: Annotated[int, typer.Option(metavar="N", min=1, help="They share this machine's GPUs.")] = 1,
    program: Program = None,
    restarts: Restarts = 3,
    env: Env = None,
    dry_run: DryRun = False,
) -> None:
    """Run several processes on this machine."""
    from llm.launchers import local

    leave_the_process_list(env or (), arguments)
    job = _job(context, [program] if program else this_program(), arguments, env, restarts)
    _check(arguments, local.hardware(job, processes), sees_files=True)
    if dry_run:
        print(local.describe(job, processes), end="")
    else:
        raise typer.Exit(local.run(job, processes))


@app.command()
def slurm(
    context: typer.Context,
    arguments: Arguments,
    processes: Annotated[int, typer.Option(metavar="N", min=1, help="One on each node.")] = 1,
    option: Annotated[
        list[str] | None, scheduler_option("sbatch", "time=24:00:00 or gpus-per-node=8")
    ] = None,
    grace: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, max=65535, help="Save this long before the time limit.")
    ] = 300,
    program: Program = None,
    restarts: Restarts = 3,
    env: Env = None,
    dry_run: DryRun = False,
) -> None:
    """Submit a Slurm job that saves before its time limit and requeues itself."""
    from llm.launchers import slurm

    job = _job(context, [program] if program else this_program(), arguments, env, restarts)
    job, options = job if dry_run else job.concealed(), parse_options(option or ())
    script = slurm.script(job, processes, grace, options)
    # A relative path may be another file there, and an earlier job may have yet to make a corpus.
    _check(
        arguments, slurm.hardware(processes, options), sees_files=not options.keys() & {"chdir", "dependency"}
    )
    if dry_run:
        print(script, end="")
    else:
        submit(slurm.sbatch(job, options), script, job.secrets)


@app.command()
def kubernetes(
    context: typer.Context,
    arguments: Arguments,
    image: Annotated[
        str | None, typer.Option("--image", metavar="IMAGE", help="A container image with llm. Required.")
    ] = None,
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The JobSet's name.")] = "llm",
    processes: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Pods. Default: 1, or the hosts of a TPU slice.")
    ] = None,
    gpus: Annotated[int | None, typer.Option(metavar="N", min=0, help="For each pod. Default: 8.")] = None,
    tpu: Annotated[
        str | None, typer.Option(metavar="CHIP:TOPOLOGY", help="A TPU slice on GKE, such as v5p:4x4x8.")
    ] = None,
    slices: Annotated[int, typer.Option(metavar="N", min=1, help="How many such slices.")] = 1,
    patch: Annotated[
        str | None, typer.Option(metavar="FILE", help="YAML to merge in: volumes, labels, a service account.")
    ] = None,
    secret: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A Secret whose keys become variables. Repeatable."),
    ] = None,
    option: Annotated[list[str] | None, scheduler_option("kubectl", "namespace=research")] = None,
    grace: Annotated[
        int,
        typer.Option(
            metavar="SECONDS", min=1, help="An evicted pod's time to save. A Spot node gives about 15."
        ),
    ] = 300,
    program: Program = None,
    restarts: Restarts = 3,
    env: Env = None,
    dry_run: DryRun = False,
) -> None:
    """Create a JobSet on GPU nodes or TPU slices."""
    from llm.launchers import kubernetes
    from llm.launchers.kubernetes import read_patch

    job = _job(context, [program or "llm"], arguments, env, restarts)
    if tpu is not None and gpus is not None:
        raise UserError("Give only one of --gpus and --tpu.")
    if tpu is None and slices > 1:
        raise UserError("--slices needs --tpu. For more GPU nodes, raise --processes.")
    if tpu is None:
        nodes = kubernetes.gpu_nodes(processes or 1, 8 if gpus is None else gpus)
    else:
        nodes = kubernetes.tpu_slices(tpu, slices, processes)
    image = _required(image, "--image IMAGE", dry_run)
    jobset = kubernetes.jobset(
        job, name, image, nodes, grace, secret or (), read_patch(patch) if patch else {}
    )
    _check(arguments, kubernetes.hardware(jobset, nodes), sees_files=False)
    manifest = kubernetes.manifest(jobset)
    # Not `apply`, which would change a job that already has this name.
    command = ["kubectl", "create", *flags(parse_options(option or ())), "--filename=-"]
    if dry_run:
        print(f"# {shlex.join(command)}\n{manifest}", end="")
    else:
        submit(command, manifest)


@app.command("tpu-vm")
def tpu_vm(
    context: typer.Context,
    arguments: Arguments,
    tpu: Annotated[str | None, typer.Option(metavar="NAME", help="A TPU that exists. Required.")] = None,
    option: Annotated[list[str] | None, scheduler_option("gcloud", "zone=us-east5-a")] = None,
    program: Program = None,
    restarts: Restarts = 3,
    env: Env = None,
    dry_run: DryRun = False,
) -> None:
    """Run on all the workers of a Cloud TPU slice, and follow their output."""
    from llm.launchers import tpu_vm

    leave_the_process_list(env or (), arguments)
    job = _job(context, [program or "llm"], arguments, env, restarts)
    target = tpu_vm.Slice(_required(tpu, "--tpu NAME", dry_run), parse_options(option or ()))
    hardware = target.hardware() if tpu else Hardware(1, None)
    check_tpu_vm(job.out, hardware.hosts)
    _check(arguments, hardware, sees_files=False)
    if dry_run:
        print(tpu_vm.describe(job, target), end="")
    else:
        raise typer.Exit(tpu_vm.run(job, target))


@contextlib.contextmanager
def as_launched(arguments: Sequence[str] | None) -> Iterator[list[str]]:
    """The launchers' part in every command: a pod's supervisor, and the secrets in its arguments."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    with supervisor.supervised():
        yield given if given[:1] == ["launch"] else job.reveal(given)


def _required(value: str | None, usage: str, dry_run: bool) -> str:
    """A dry run shows a placeholder instead."""
    if value is None and not dry_run:
        raise UserError(f"This launcher needs {usage}.")
    return usage.split()[1] if value is None else value


def _job(
    context: typer.Context, program: list[str], arguments: list[str], env: list[str] | None, restarts: int
) -> Job:
    if arguments[0] in ("llm", "launch"):
        raise UserError(f"Leave out '{arguments[0]}' after --, as in: -- train RECIPE --out RUN")
    concealed, referred_to = job.conceal(arguments)
    name, out = "", None
    if arguments != ["--version"]:  # which parsing would answer, for this machine and not the hosts
        parsed = _parse(context.find_root().command, "llm", concealed, None)
        name, out = parsed.command_path.removeprefix("llm "), parsed.params.get("out")
    plain, hidden = parse_environment(env or ())
    return Job([*program, *concealed], plain, restarts, referred_to | hidden, name, out)


def _parse(command: Any, name: str, arguments: list[str], parent: Any) -> Any:
    """Shows a misspelt flag, or the help, now and not after hours in a queue. Runs no command."""
    context = command.make_context(name, list(arguments), parent)
    if not hasattr(command, "resolve_command"):
        return context
    name, command, rest = command.resolve_command(context, list(arguments))
    return _parse(command, name, rest, context)


def _check(arguments: list[str], hardware: Hardware, sees_files: bool) -> None:
    check_command(job.reveal(arguments), hardware, sees_files)
