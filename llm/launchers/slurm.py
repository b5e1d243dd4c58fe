"""The Slurm launcher: an sbatch script that supervises the job itself, as nothing stays on the login node."""

import os
import re
from pathlib import PurePosixPath
from typing import NamedTuple

from llm.distributed.hosts import ACCELERATORS
from llm.errors import UserError
from llm.launchers.job import (
    CARRIER_PREFIX,
    NODE_LOCAL_FOLDERS,
    Hardware,
    JobSpec,
    SchedulerOptions,
    as_flags,
    is_node_local,
    query,
    render_template,
)
from llm.launchers.supervisor import SAVED_LINE
from llm.storage import expand_home

_RESERVED_OPTIONS = {
    "signal": "The script needs its own signal. Set how early it comes with --grace.",
    "ntasks": "Use --processes.",
    "wrap": "Put the command after --.",
}


def script(job: JobSpec, processes: int, grace: int, options: SchedulerOptions) -> str:
    """The batch script. It saves `grace` seconds before the time limit."""
    for name, fix in _RESERVED_OPTIONS.items():
        if name in options:
            raise UserError(f"--option {name} cannot be set. {fix}")
    # Slurm may send the signal a minute early. A job that gets it at once would be requeued for ever.
    if 0 < _time_limit_seconds(options.get("time") or "") <= grace + 60:
        raise UserError(
            f"The job stops up to {grace + 60} s before its time limit, so time={options['time']} leaves "
            "none to work in. Raise the limit or lower --grace."
        )
    allocation = _read_allocation(options, processes)
    _check_out_is_shared(job.out, allocation.nodes, os.path.abspath(options.get("chdir") or "."))

    on_cpu = {**os.environ, **job.variables}.get("JAX_PLATFORMS") == "cpu"
    may_waste_gpus = job.uses_accelerators and not allocation.has_gpus and not on_cpu
    if may_waste_gpus and _all_nodes_have_gpus(options):
        raise UserError(
            "The job asks for no GPUs, but every node of its partition has some. Add -o gpus-per-node=N, "
            "or to run on their CPUs, set JAX_PLATFORMS=cpu."
        )
    if allocation.has_gpus:
        if on_cpu:  # a setting meant for the login node must not idle the job's GPUs
            job = job.with_defaults({"JAX_PLATFORMS": ""})
        count_is_known = allocation.gpus and allocation.is_even
        job = job.with_defaults({ACCELERATORS: f"gpu:{allocation.gpus}" if count_is_known else "gpu"})

    return render_template(
        "slurm.sbatch",
        directives=_directives(processes, grace, options),
        command=job.for_bash(),
        restarts=job.restarts,
        trains=int(job.trains),
        unasked=int(may_waste_gpus),
        secrets=" ".join(job.secrets),
        carrier=CARRIER_PREFIX,
        saved=SAVED_LINE,
    )


def sbatch_command(job: JobSpec, options: SchedulerOptions) -> list[str]:
    """The command that submits the script. The job's secrets get through whatever `export` says."""
    export = _setting(options, "export")
    names = export.split(",") if export.upper() not in ("NONE", "NIL") else []
    if not job.secrets or not export or "ALL" in map(str.upper, names):
        return ["sbatch"]
    return ["sbatch", "--export=" + ",".join([*names, *(CARRIER_PREFIX + name for name in job.secrets)])]


def hardware(processes: int, options: SchedulerOptions) -> Hardware:
    allocation = _read_allocation(options, processes)
    return Hardware(processes, allocation.gpus, chip=allocation.chip)


def _directives(processes: int, grace: int, options: SchedulerOptions) -> str:
    directives: dict[str, str | None] = {
        "job-name": "llm",
        "nodes": str(processes),
        "ntasks": str(processes),
        "signal": f"B:USR1@{grace}",
        "requeue": None,
        "open-mode": "append",
    }
    # Slurm's own default is one core and its share of memory, for a process that feeds all a node's GPUs.
    if not options.keys() & {"cpus-per-task", "cpus-per-gpu", "oversubscribe"}:
        directives["exclusive"] = None
        if not options.keys() & {"mem-per-cpu", "mem-per-gpu"}:
            directives["mem"] = "0"
    directives |= {name: value if value is None else _quote(value) for name, value in options.items()}
    return "\n".join(f"#SBATCH {flag}" for flag in as_flags(directives))


def _quote(value: str) -> str:
    """sbatch splits a directive at spaces and ends it at #, by rules that are not quite a shell's."""
    if re.fullmatch(r"[\w%+,./:=@-]+", value):
        return value
    return '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'


def _check_out_is_shared(out: str | None, nodes: int, working_folder: str) -> None:
    """The nodes must share the working folder anyway, so what is in it is taken to be shared."""
    if out is None or "://" in out or nodes == 1:
        return
    path = PurePosixPath(os.path.normpath(os.path.join(working_folder, expand_home(out))))
    if path.is_relative_to(working_folder) and working_folder not in ("/", *NODE_LOCAL_FOLDERS):
        return
    if is_node_local(str(path)):
        raise UserError(
            f"--out {out} is on each node's own disk, and the job has {nodes} nodes. Choose a folder on a "
            "file system that they share."
        )


# Reading sbatch's options


class _Allocation(NamedTuple):
    """The nodes and GPUs that the options ask for."""

    nodes: int
    has_gpus: bool = False
    gpus: int | None = None
    """For each process. None: unknown."""
    is_even: bool = True
    """False where Slurm may give one process more GPUs than another."""
    chip: str | None = None


def _read_allocation(options: SchedulerOptions, processes: int) -> _Allocation:
    max_nodes = re.search(r"\d+$", options.get("nodes") or "")
    nodes = min(processes, int(max_nodes[0])) if max_nodes else processes
    per_task = _gpu_list(_setting(options, "gpus-per-task")) or _gres_list(_setting(options, "tres-per-task"))
    per_node = _gpu_list(_setting(options, "gpus-per-node")) or _gres_list(_setting(options, "gres"))
    per_job = _gpu_list(_setting(options, "gpus"))
    requests = per_task or per_node or per_job
    count = sum(number for _, number in requests)
    if not count:
        return _Allocation(nodes, has_gpus=bool(_gpu_list(_setting(options, "gpus-per-socket"))))
    if nodes < processes and not per_task:
        raise UserError(
            f"{processes} processes on {nodes} node(s) would each take all of their node's GPUs. Start one "
            "process on each node, or ask with -o gpus-per-task=N."
        )
    chip = requests[0][0].lower() if len(requests) == 1 else None
    if per_task or per_node or processes == 1:
        return _Allocation(nodes, has_gpus=True, gpus=count, chip=chip or None)
    if count % processes:
        raise UserError(
            f"{processes} processes cannot have equal shares of gpus={count}. Use -o gpus-per-node=N."
        )
    return _Allocation(nodes, has_gpus=True, gpus=count // processes, is_even=False, chip=chip or None)


def _setting(options: SchedulerOptions, name: str) -> str:
    """sbatch's environment variables override the directives in a script."""
    return os.environ.get("SBATCH_" + name.upper().replace("-", "_")) or options.get(name) or ""


def _gpu_list(text: str) -> list[tuple[str, int]]:
    """The type and number of each [TYPE:]NUMBER in a list. What else it holds is left to sbatch."""
    return [(kind, int(number)) for kind, number in re.findall(r"(?:^|,)(?:([^:,]+):)?(\d+)(?=,|$)", text)]


def _gres_list(text: str) -> list[tuple[str, int]]:
    """The type and number of each gpu[:TYPE][:NUMBER] in a list of generic resources."""
    pattern = r"(?:^|,)(?:gres[:/])?gpu(?::(?!\d+(?:,|$))([^:,=]+))?(?:[:=](\d+))?(?=,|$)"
    return [(kind, int(number or 1)) for kind, number in re.findall(pattern, text)]


def _all_nodes_have_gpus(options: SchedulerOptions) -> bool:
    """Whether sinfo says that every node on which the job could run has GPUs."""
    if _setting(options, "clusters"):
        return False
    wanted = _setting(options, "partition").split(",")
    listing = query(["sinfo", "--noheader", "--all", "--format=%P %G"])
    partitions = [line.partition(" ")[::2] for line in listing.stdout.splitlines()]
    if wanted == [""]:
        resources = [gres for name, gres in partitions if name.endswith("*")]  # the default partition
    else:
        resources = [gres for name, gres in partitions if name.removesuffix("*") in wanted]
    return bool(resources) and all("gpu:" in gres for gres in resources)


def _time_limit_seconds(limit: str) -> int:
    """Of M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. Anything else gives 0, and is left to sbatch."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)
    if not match:
        return 0
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
