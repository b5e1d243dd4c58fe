"""The nodes and GPUs that sbatch's options ask for.

A batch script for Slurm. The script does the supervising, since nothing stays on the login node.
"""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from llm.distributed.hosts import ACCELERATORS
from llm.errors import UserError
from llm.launchers.job import CARRIER, SAVED_LINE, Hardware, Job, ask, check_slurm, flags, template

Options = Mapping[str, str | None]

_REFUSED = {
    "signal": "The script needs its own signal. Set how early it comes with --grace.",
    "ntasks": "Use --processes.",
    "wrap": "Put the command after --.",
}


class Allocation(NamedTuple):
    nodes: int
    has_gpus: bool = False
    gpus: int | None = None
    """For each process. None: unknown."""
    is_even: bool = True
    """False where Slurm may give one process more GPUs than another."""
    chip: str | None = None


def setting(options: Options, name: str) -> str:
    """sbatch's environment variables override the directives in a script."""
    return os.environ.get("SBATCH_" + name.upper().replace("-", "_")) or options.get(name) or ""


def read_allocation(options: Options, processes: int) -> Allocation:
    most_nodes = re.search(r"\d+$", options.get("nodes") or "")
    nodes = min(processes, int(most_nodes[0])) if most_nodes else processes
    per_task = _requests(setting(options, "gpus-per-task")) or _gres(setting(options, "tres-per-task"))
    per_node = _requests(setting(options, "gpus-per-node")) or _gres(setting(options, "gres"))
    per_job = _requests(setting(options, "gpus"))
    requests = per_task or per_node or per_job
    count = sum(number for _, number in requests)
    if not count:
        return Allocation(nodes, has_gpus=bool(_requests(setting(options, "gpus-per-socket"))))
    if nodes < processes and not per_task:
        raise UserError(
            f"{processes} processes on {nodes} node(s) would each take all of their node's GPUs. Start one "
            "process on each node, or ask with -o gpus-per-task=N."
        )
    chip = requests[0][0].lower() if len(requests) == 1 else None
    if per_task or per_node or processes == 1:
        return Allocation(nodes, True, count, chip=chip or None)
    if count % processes:
        raise UserError(
            f"{processes} processes cannot have equal shares of gpus={count}. Use -o gpus-per-node=N."
        )
    return Allocation(nodes, True, count // processes, is_even=False, chip=chip or None)


def _requests(text: str) -> list[tuple[str, int]]:
    """The type and number of each [TYPE:]NUMBER in a list. What else it holds is left to sbatch."""
    return [(kind, int(number)) for kind, number in re.findall(r"(?:^|,)(?:([^:,]+):)?(\d+)(?=,|$)", text)]


def _gres(text: str) -> list[tuple[str, int]]:
    """The same of each gpu[:TYPE][:NUMBER] in a list of generic resources."""
    pattern = r"(?:^|,)(?:gres[:/])?gpu(?::(?!\d+(?:,|$))([^:,=]+))?(?:[:=](\d+))?(?=,|$)"
    return [(kind, int(number or 1)) for kind, number in re.findall(pattern, text)]


def only_gpu_nodes(options: Options) -> bool:
    """Whether sinfo says that every node on which the job could run has GPUs."""
    if setting(options, "clusters"):
        return False
    wanted = setting(options, "partition").split(",")
    listing = ask(["sinfo", "--noheader", "--all", "--format=%P %G"])
    rows = [line.partition(" ")[::2] for line in listing.stdout.splitlines()]
    if wanted == [""]:
        resources = [gres for name, gres in rows if name.endswith("*")]
    else:
        resources = [gres for name, gres in rows if name.removesuffix("*") in wanted]
    return bool(resources) and all("gpu:" in gres for gres in resources)


def hardware(processes: int, options: Options) -> Hardware:
    asked = read_allocation(options, processes)
    return Hardware(processes, asked.gpus, chip=asked.chip)


def sbatch(job: Job, options: Options) -> list[str]:
    """The command that submits the script. The job's secrets get through whatever `export` says."""
    export = setting(options, "export")
    names = export.split(",") if export.upper() not in ("NONE", "NIL") else []
    if not job.secrets or not export or "ALL" in map(str.upper, names):
        return ["sbatch"]
    return ["sbatch", "--export=" + ",".join([*names, *(CARRIER + name for name in job.secrets)])]


def script(job: Job, processes: int, grace: int, options: Options) -> str:
    for name in options.keys() & _REFUSED:
        raise UserError(f"--option {name} cannot be set. {_REFUSED[name]}")
    # Slurm may send the signal a minute early. A job that gets it at once would be requeued for ever.
    if 0 < _seconds(options.get("time") or "") <= grace + 60:
        raise UserError(
            f"The job stops up to {grace + 60} s before its time limit, so time={options['time']} leaves "
            "none to work in. Raise the limit or lower --grace."
        )
    asked = read_allocation(options, processes)
    check_slurm(job.out, asked.nodes, os.path.abspath(options.get("chdir") or "."))
    on_cpu = {**os.environ, **job.variables}.get("JAX_PLATFORMS") == "cpu"
    may_waste_gpus = job.computes and not asked.has_gpus and not on_cpu
    if may_waste_gpus and only_gpu_nodes(options):
        raise UserError(
            "The job asks for no GPUs, but every node of its partition has some. Add -o gpus-per-node=N, "
            "or to run on their CPUs, set JAX_PLATFORMS=cpu."
        )
    if asked.has_gpus and on_cpu:  # a setting meant for the login node must not idle the job's GPUs
        job = job.with_defaults({"JAX_PLATFORMS": ""})
    if asked.has_gpus:
        job = job.with_defaults(
            {ACCELERATORS: f"gpu:{asked.gpus}" if asked.gpus and asked.is_even else "gpu"}
        )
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
    lines = "\n".join(f"#SBATCH {flag}" for flag in flags(directives))
    return template(
        "slurm.sbatch",
        directives=lines,
        command=job.for_bash(),
        restarts=job.restarts,
        trains=int(job.trains),
        unasked=int(may_waste_gpus),
        secrets=" ".join(job.secrets),
        carrier=CARRIER,
        saved=SAVED_LINE,
    )


def _quote(value: str) -> str:
    """sbatch splits a directive at spaces and ends it at #, by rules that are not quite a shell's."""
    return (
        value if re.fullmatch(r"[\w%+,./:=@-]+", value) else '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    )


def _seconds(limit: str) -> int:
    """Of M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. Anything else gives 0, and is left to sbatch."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        return 0
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
