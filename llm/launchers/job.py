"""The devices that a job asks for.

Secrets travel in environment variables, which no command line, script or manifest shows.

What every launcher starts, and the ways to write it down so that it arrives unchanged.

Progress is a newly saved checkpoint. It renews a job's restarts.

Whether a job's `--out` is on storage that all its hosts share, and that outlives it.

Which of a job's inputs the submitting machine can judge.
"""

import dataclasses
import math
import os
import posixpath
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from llm import failures, storage
from llm.distributed.rendezvous import COORDINATOR, PROCESS_ID, PROCESSES
from llm.errors import UserError, expand_home
from llm.failures import redacted

# Under its own name, a variable would also act on sbatch or gcloud. sshd lets LC_* through by default.
CARRIER = "LC_LLM_"
ARGUMENT = "LLM_SECRET_ARGUMENT_"
_REFERENCE = re.compile(r"env:(LLM_SECRET_\w+)$")

_PACKAGE = Path(__file__).parents[1]
_RESERVED = (COORDINATOR, PROCESSES, PROCESS_ID)
_TRAINING = ("train", "finetune", "quickstart", "scaling sweep", "scaling work")

SAVED_LINE = r"Saved step [0-9]+\.$"
"""What the trainer logs, for the scripts that follow a job's output and cannot read its run folder."""

_NODE_LOCAL = ("/tmp", "/var/tmp", "/dev/shm")
_LOST_WITH_THE_POD = {"emptyDir", "ephemeral"}
_READ_ONLY = {"configMap", "secret", "downwardAPI", "projected", "image"}
_ONE_NODE = {"awsElasticBlockStore", "azureDisk", "gcePersistentDisk"}
_IMAGE_FOLDER = "/workspace"  # the Dockerfile's WORKDIR


class Hardware(NamedTuple):
    hosts: int
    """In each slice."""
    devices_per_host: int | None
    """As JAX counts them. None: unknown."""
    slices: int = 1
    chip: str | None = None
    """A key of `CHIPS`. None, or any other name: unknown."""

    def devices(self, sizes: Iterable[Any] = ()) -> int:
        """Where a host's are unknown, the fewest that a mesh of these sizes could have."""
        hosts = self.hosts * self.slices
        if self.devices_per_host:
            return hosts * self.devices_per_host
        return math.lcm(hosts, math.prod(size for size in sizes if size not in ("auto", -1)))


def is_secret(name: str, value: str) -> bool:
    is_switch = value.lower() in ("", "0", "1", "true", "false")
    return (failures.is_secret(name.replace("-", "_")) and not is_switch) or holds_secret(value)


def holds_secret(text: str) -> bool:
    """Such as a signed URL."""
    return failures.redacted(text) != text


def by_name(name: str) -> str:
    value = os.environ.get(CARRIER + name, os.environ.get(name))
    if value is None:
        # Without the name, which may be a token that was pasted in its place.
        raise UserError("A variable that --env names is not set. Export it, or write --env NAME=VALUE.")
    return value


def carried(variables: Mapping[str, str]) -> dict[str, str]:
    """The environment for sbatch or gcloud, from which a script takes `variables`."""
    return {**os.environ, **{CARRIER + name: value for name, value in variables.items()}}


def conceal(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The arguments with `env:LLM_SECRET_N` for each secret, and the variables that they refer to."""
    # Those of this launcher, from before it left the process list.
    variables = {name: value for name, value in os.environ.items() if name.startswith(ARGUMENT)}
    concealed = []
    for n, argument in enumerate(arguments):
        if holds_secret(argument):
            key, value = re.findall(r"(?s)^([\w.-]+=)?(.*)", argument)[0]
            name = f"{ARGUMENT}{n}"
            variables[name], argument = value, f"{key}env:{name}"
        concealed.append(argument)
    return concealed, variables


def reveal(arguments: Sequence[str]) -> list[str]:
    """Undoes `conceal`, in the process that runs the command."""
    return [_REFERENCE.sub(lambda match: os.environ.get(match[1], match[0]), each) for each in arguments]


def leave_the_process_list(settings: Sequence[str], arguments: Sequence[str]) -> None:
    """Starts this launcher again with its secrets passed by name, which `ps` would otherwise show."""
    concealed, environment = conceal(arguments)
    safe = dict(zip(arguments, concealed, strict=True))
    for setting in settings:
        name, equals, value = setting.partition("=")
        if equals and is_secret(name, value):
            safe |= {setting: name, f"--env={setting}": f"--env={name}"}
            environment[CARRIER + name] = value
    command = [safe.get(word, word) for word in sys.orig_argv]
    if command != sys.orig_argv:
        os.execve(sys.executable, [sys.executable, *command[1:]], {**os.environ, **environment})


_COMPUTING = (*_TRAINING, "check", "tune", "generate", "eval", "predict", "harness")


@dataclasses.dataclass(frozen=True)
class Job:
    command: Sequence[str]
    environment: Mapping[str, str]
    restarts: int
    secrets: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    """More variables, whose values are never written down."""
    name: str = ""
    """Of the llm command, such as `data prepare`."""
    out: str | None = None

    @property
    def trains(self) -> bool:
        return self.name in _TRAINING

    @property
    def computes(self) -> bool:
        """Whether it has a use for accelerators."""
        return self.name in _COMPUTING

    @property
    def run(self) -> str | None:
        """The run folder that it trains."""
        if self.name == "quickstart":
            return f"{self.out}/run"
        return self.out if self.name in ("train", "finetune") else None

    @property
    def variables(self) -> dict[str, str]:
        return {**self.environment, **self.secrets}

    def with_defaults(self, variables: Mapping[str, str]) -> "Job":
        """The user's own variables win."""
        new = {name: value for name, value in variables.items() if name not in self.variables}
        return dataclasses.replace(self, environment={**new, **self.environment})

    def concealed(self) -> "Job":
        """With every variable as a secret, since a name does not always tell."""
        return dataclasses.replace(self, environment={}, secrets=self.variables)

    def for_bash(self) -> str:
        """One line, whatever the words hold. It takes each secret from its carrier, or else by its name."""
        settings = [f"{name}={quote(value)}" for name, value in self.environment.items()]
        settings += [f"{name}=${{{CARRIER}{name}-${name}}}" for name in self.secrets]
        return " ".join([*settings, *map(quote, self.command)])


def this_program() -> list[str]:
    # -P: a file in the working folder must not shadow a module, unless that is where we came from.
    return [sys.executable, *([] if Path.cwd() == _PACKAGE.parent else ["-P"]), "-m", "llm"]


def quote(word: str) -> str:
    """For bash, in printable ASCII: sbatch refuses some line breaks, and gcloud other alphabets."""
    if word.isascii() and word.isprintable():
        return shlex.quote(word)
    escaped = re.sub(rb"[^ -~]|['\\]", lambda match: b"\\x%02x" % match[0][0], os.fsencode(word))
    return f"$'{escaped.decode()}'"


def parse_environment(settings: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The plain variables, and the secrets: those given by name, and those that look like one."""
    plain: dict[str, str] = {}
    hidden: dict[str, str] = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise UserError(
                "--env takes NAME or NAME=VALUE, such as HF_TOKEN or NCCL_DEBUG=WARN. A name has only "
                "letters, digits and underscores."
            )
        if name in _RESERVED:
            raise UserError(f"The launcher sets {name} itself. Leave it out of --env.")
        plain.pop(name, None)
        hidden.pop(name, None)
        if equals and not is_secret(name, value):
            plain[name] = value
        else:
            hidden[name] = value if equals else by_name(name)
    return plain, hidden


def parse_options(settings: Iterable[str]) -> dict[str, str | None]:
    """A scheduler's long options, by name. A switch has no value."""
    options: dict[str, str | None] = {}
    for setting in settings:
        name, equals, value = setting.removeprefix("--").partition("=")
        inner = re.findall(r"(\w+)=([^,]*)", value)  # as in sbatch's export=ALL,NAME=VALUE
        if any(is_secret(*pair) for pair in [(name, value), *inner]):
            raise UserError(
                f"--option {name} holds a secret, which other users could read. Pass a variable with "
                "--env NAME, and keep the scheduler's own credentials in its configuration."
            )
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name) or not value.isprintable():
            raise UserError(
                f"--option takes a long option, as NAME or NAME=VALUE on one line, not {setting!r}."
            )
        if name in options:
            raise UserError(f"--option {name} is given twice. Give it once.")
        options[name] = value if equals else None
    return options


def flags(options: Mapping[str, str | None]) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in options.items()]


def template(name: str, **values: object) -> str:
    """Fills each @NAME@ in one pass, so that a value is never taken for a placeholder."""
    text = (storage.bundled("launch") / name).read_text()
    return re.sub(r"@([A-Z]+)@", lambda match: str(values[match[1].lower()]), text)


def require(program: str) -> None:
    if not shutil.which(program):
        raise UserError(f"{program} is not on the PATH. Run this where it is, or only print with --dry-run.")


def ask(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """A query to a scheduler. If the program is missing or hangs, the answer is empty."""
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return subprocess.CompletedProcess(command, 1, "", "")


def submit(command: Sequence[str], text: str, variables: Mapping[str, str] | None = None) -> None:
    require(command[0])
    if subprocess.run(command, input=text.encode(), env=carried(variables or {})).returncode:
        raise UserError(f"{command[0]} refused the job, and says why above. --dry-run prints the job.")


def saved_step(run: str | None) -> int | None:
    """The newest checkpoint's step, or 0. None if there is no run yet, or it cannot be read."""
    if run is None:
        return None
    from llm.training.run_dir import Run

    try:
        return Run(storage.resolve(run)).record.saved or 0
    except (UserError, OSError):
        return None


def check_slurm(out: str | None, nodes: int, working_folder: str) -> None:
    """The nodes must share the working folder anyway, so what is in it is taken to be shared."""
    if out is None or "://" in out or nodes == 1:
        return
    path = PurePosixPath(os.path.normpath(os.path.join(working_folder, expand_home(out))))
    in_working_folder = path.is_relative_to(working_folder) and working_folder not in ("/", *_NODE_LOCAL)
    if _is_node_local(str(path)) and not in_working_folder:
        raise UserError(
            f"--out {out} is on each node's own disk, and the job has {nodes} nodes. Choose a folder on a "
            "file system that they share."
        )


def check_tpu_vm(out: str | None, workers: int) -> None:
    if out is None or "://" in out or workers == 1:
        return
    if not posixpath.isabs(out) or _is_node_local(out):
        raise UserError(
            f"--out {out} is on each worker's own disk, and this TPU has {workers} workers. Give "
            "gs://BUCKET/FOLDER, or the full path of a folder on a mount that they share."
        )


def check_pod(out: str | None, pod: dict[str, Any], pods: int) -> None:
    """`pod` is a pod's spec, with the user's patch in it."""
    if out is None or "://" in out:
        return
    container = pod["containers"][0]
    path = PurePosixPath(posixpath.normpath(posixpath.join(container.get("workingDir", _IMAGE_FOLDER), out)))
    mounts = [mount for mount in container["volumeMounts"] if path.is_relative_to(mount["mountPath"])]
    if not mounts or out.startswith("~"):
        problem = "on no volume, so it would be lost with the pod"
    else:
        mount = max(mounts, key=lambda each: len(PurePosixPath(each["mountPath"]).parts))
        volume = next(each for each in pod["volumes"] if each["name"] == mount["name"])
        if not (flaw := _flaw(mount, volume, pods)):
            return
        problem = f"on the volume {mount['name']}, which {flaw}"
    where = out if posixpath.isabs(out) or out.startswith("~") else f"{out} ({path})"
    raise UserError(
        f"--out {where} is {problem}. Give gs://BUCKET/FOLDER, or mount a shared volume there with --patch, "
        "as docs/launching.md shows."
    )


def _flaw(mount: dict[str, Any], volume: dict[str, Any], pods: int) -> str | None:
    kind = next((key for key in volume if key != "name"), "emptyDir")
    source = volume[kind] if isinstance(volume.get(kind), dict) else {}
    if kind in _LOST_WITH_THE_POD:
        return f"is lost with the pod ({kind})"
    if kind in _READ_ONLY or mount.get("readOnly") or source.get("readOnly"):
        return "is read-only"
    # Any other hostPath may be a parallel file system that every node has mounted.
    if kind == "hostPath" and _is_node_local(str(source.get("path"))):
        return "is on a node's own disk"
    if kind in _ONE_NODE and pods > 1:
        return "only one node can write to"
    return None


def _is_node_local(path: str) -> bool:
    return any(PurePosixPath(posixpath.normpath(path)).is_relative_to(folder) for folder in _NODE_LOCAL)


@dataclasses.dataclass
class Paths:
    sees_files: bool
    """Whether this machine has the hosts' file systems, as a Slurm login node does."""
    unchecked: list[str] = dataclasses.field(default_factory=list)

    def is_here(self, location: str, what: str, required: bool = True) -> bool:
        """Whether to open it. Raises if it is `required`, and the hosts will not find it either.

        Buckets and the hub are left alone: this machine's network and credentials are not the hosts'.
        """
        if self.sees_files and not is_remote(location):
            path = Path(os.path.abspath(expand_home(location)))
            if os.path.exists(path):
                return True
            if required and not _may_be_mounted_there(path):
                raise UserError(f"There is no {location} ({what}). Check the path.")
        if (described := f"{what} ({redacted(location)})") not in self.unchecked:
            self.unchecked.append(described)
        return False


def is_remote(location: str) -> bool:
    return "://" in location or location.startswith(("hf:", "tfds:"))


def _may_be_mounted_there(path: Path) -> bool:
    """Whether it ends, here, at what a mount point looks like: an empty folder, or one such as `/mnt`."""
    nearest = next(folder for folder in path.parents if os.path.exists(folder))
    if nearest == Path.cwd():
        return False
    if len(nearest.parts) <= 2 or not os.access(nearest, os.R_OK | os.X_OK):
        return True
    return nearest.is_dir() and not any(nearest.iterdir())
