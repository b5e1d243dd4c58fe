"""A job as every launcher sees it, and how it reaches a scheduler with its arguments unchanged.

Secrets travel only in environment variables, which no command line, script or manifest shows.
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
from llm.errors import UserError

SchedulerOptions = Mapping[str, str | None]
"""Long options for sbatch, kubectl or gcloud, by name. A switch has the value None."""

NODE_LOCAL_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")

CARRIER_PREFIX = "LC_LLM_"
"""A secret travels under this prefix. Under its own name it would also act on sbatch or gcloud, and sshd
lets LC_* through by default."""
SECRET_ARGUMENT_PREFIX = "LLM_SECRET_ARGUMENT_"
_SECRET_REFERENCE = re.compile(r"env:(LLM_SECRET_\w+)$")

_TRAINING_COMMANDS = ("train", "finetune", "quickstart", "scaling sweep", "scaling work")
_ACCELERATOR_COMMANDS = (*_TRAINING_COMMANDS, "check", "tune", "generate", "eval", "predict", "harness")


@dataclasses.dataclass(frozen=True)
class JobSpec:
    """What each process runs."""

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
        return self.name in _TRAINING_COMMANDS

    @property
    def uses_accelerators(self) -> bool:
        return self.name in _ACCELERATOR_COMMANDS

    @property
    def run_folder(self) -> str | None:
        if self.name == "quickstart":
            return f"{self.out}/run"
        return self.out if self.name in ("train", "finetune") else None

    @property
    def variables(self) -> dict[str, str]:
        return {**self.environment, **self.secrets}

    def with_defaults(self, variables: Mapping[str, str]) -> "JobSpec":
        """The user's own variables win."""
        new = {name: value for name, value in variables.items() if name not in self.variables}
        return dataclasses.replace(self, environment={**new, **self.environment})

    def concealed(self) -> "JobSpec":
        """With every variable treated as a secret, since a name does not always tell."""
        return dataclasses.replace(self, environment={}, secrets=self.variables)

    def for_bash(self) -> str:
        """One line, whatever the words hold. It takes each secret from its carrier, or else by its name."""
        settings = [f"{name}={_bash_quote(value)}" for name, value in self.environment.items()]
        settings += [f"{name}=${{{CARRIER_PREFIX}{name}-${name}}}" for name in self.secrets]
        return " ".join([*settings, *map(_bash_quote, self.command)])


class Hardware(NamedTuple):
    """The devices that a job asks for."""

    hosts: int
    """In each slice."""
    devices_per_host: int | None
    """As JAX counts them. None: unknown."""
    slices: int = 1
    chip: str | None = None
    """A key of `CHIPS`. None, or any other name: unknown."""

    def device_count(self, mesh_sizes: Iterable[Any] = ()) -> int:
        """If the devices per host are unknown, the fewest that a mesh of these sizes could have."""
        hosts = self.hosts * self.slices
        if self.devices_per_host:
            return hosts * self.devices_per_host
        return math.lcm(hosts, math.prod(size for size in mesh_sizes if size not in ("auto", -1)))


def llm_program() -> list[str]:
    """The command that runs this installation of llm."""
    if Path.cwd() == Path(__file__).parents[2]:  # a checkout, which may be importable only from here
        return [sys.executable, "-m", "llm"]
    return [sys.executable, "-P", "-m", "llm"]  # so that no file in the working folder shadows a module


def is_node_local(path: str) -> bool:
    normal = PurePosixPath(posixpath.normpath(path))
    return any(normal.is_relative_to(folder) for folder in NODE_LOCAL_FOLDERS)


def _bash_quote(word: str) -> str:
    """In printable ASCII: sbatch refuses some line breaks, and gcloud other alphabets."""
    if word.isascii() and word.isprintable():
        return shlex.quote(word)
    escaped = re.sub(rb"[^ -~]|['\\]", lambda match: b"\\x%02x" % match[0][0], os.fsencode(word))
    return f"$'{escaped.decode()}'"


# Variables and secrets


def parse_environment(settings: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Splits `--env` into plain variables and secrets: those given by name, and those that look like one."""
    plain: dict[str, str] = {}
    secrets: dict[str, str] = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise UserError(
                "--env takes NAME or NAME=VALUE, such as HF_TOKEN or NCCL_DEBUG=WARN. A name has only "
                "letters, digits and underscores."
            )
        if name in (COORDINATOR, PROCESSES, PROCESS_ID):
            raise UserError(f"The launcher sets {name} itself. Leave it out of --env.")
        plain.pop(name, None)
        secrets.pop(name, None)
        if not equals:
            secrets[name] = _exported_value(name)
        elif is_secret(name, value):
            secrets[name] = value
        else:
            plain[name] = value
    return plain, secrets


def _exported_value(name: str) -> str:
    value = os.environ.get(CARRIER_PREFIX + name, os.environ.get(name))
    if value is None:
        # Without the name, which may be a token that was pasted in its place.
        raise UserError("A variable that --env names is not set. Export it, or write --env NAME=VALUE.")
    return value


def is_secret(name: str, value: str) -> bool:
    is_switch = value.lower() in ("", "0", "1", "true", "false")
    return (failures.is_secret(name.replace("-", "_")) and not is_switch) or _holds_secret(value)


def _holds_secret(text: str) -> bool:
    """Such as a signed URL."""
    return failures.redacted(text) != text


def carrier_environment(secrets: Mapping[str, str]) -> dict[str, str]:
    """The environment for sbatch or gcloud, from which the job's script takes its secrets."""
    return {**os.environ, **{CARRIER_PREFIX + name: value for name, value in secrets.items()}}


def conceal_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The arguments with `env:LLM_SECRET_...` for each secret, and the variables that they refer to."""
    # `reexec_without_secrets` may have concealed some already.
    variables = {name: value for name, value in os.environ.items() if name.startswith(SECRET_ARGUMENT_PREFIX)}
    concealed = list(arguments)
    for index, argument in enumerate(arguments):
        if _holds_secret(argument):
            key, value = re.findall(r"(?s)^([\w.-]+=)?(.*)", argument)[0]
            name = f"{SECRET_ARGUMENT_PREFIX}{index}"
            variables[name] = value
            concealed[index] = f"{key}env:{name}"
    return concealed, variables


def reveal_arguments(arguments: Sequence[str]) -> list[str]:
    """Undoes `conceal_arguments`, in the process that runs the command."""
    return [_SECRET_REFERENCE.sub(lambda ref: os.environ.get(ref[1], ref[0]), each) for each in arguments]


def reexec_without_secrets(settings: Sequence[str], arguments: Sequence[str]) -> None:
    """Starts this launcher again with its secrets passed by name, since `ps` shows its command line."""
    concealed, environment = conceal_arguments(arguments)
    replacements = dict(zip(arguments, concealed, strict=True))
    for setting in settings:
        name, equals, value = setting.partition("=")
        if equals and is_secret(name, value):
            replacements |= {setting: name, f"--env={setting}": f"--env={name}"}
            environment[CARRIER_PREFIX + name] = value
    command = [replacements.get(word, word) for word in sys.orig_argv]
    if command != sys.orig_argv:
        os.execve(sys.executable, [sys.executable, *command[1:]], {**os.environ, **environment})


# Schedulers


def parse_options(settings: Iterable[str]) -> SchedulerOptions:
    """Reads `--option`."""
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


def as_flags(options: SchedulerOptions) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in options.items()]


def render_template(name: str, **values: object) -> str:
    """A file of `launch/`. Each @NAME@ is filled in one pass, so no value is taken for a placeholder."""
    text = (storage.bundled("launch") / name).read_text()
    return re.sub(r"@([A-Z]+)@", lambda match: str(values[match[1].lower()]), text)


def require_program(program: str) -> None:
    if not shutil.which(program):
        raise UserError(f"{program} is not on the PATH. Run this where it is, or only print with --dry-run.")


def query(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Runs a program for its output, which is empty if the program is missing or hangs."""
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return subprocess.CompletedProcess(command, 1, "", "")


def submit(command: Sequence[str], text: str, secrets: Mapping[str, str] | None = None) -> None:
    """Pipes a script or a manifest into sbatch or kubectl."""
    require_program(command[0])
    if subprocess.run(command, input=text.encode(), env=carrier_environment(secrets or {})).returncode:
        raise UserError(f"{command[0]} refused the job, and says why above. --dry-run prints the job.")
