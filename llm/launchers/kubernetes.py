"""The Kubernetes launcher: a JobSet on GPU nodes, or on TPU slices on GKE.

The manifest is launch/jobset.yaml with three patches: the job's, the hardware's and the user's.
"""

import dataclasses
import math
import posixpath
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import yaml

from llm.distributed.chips import GPUS, TPUS
from llm.distributed.hosts import ACCELERATORS
from llm.distributed.rendezvous import COORDINATOR, PROCESS_ID, PROCESSES
from llm.errors import UserError
from llm.launchers.job import (
    SECRET_ARGUMENT_PREFIX,
    Hardware,
    JobSpec,
    is_node_local,
    is_secret,
    render_template,
)
from llm.launchers.supervisor import POD_ATTEMPT, POD_JOBSET, POD_RESTARTS, POD_RUN
from llm.storage import local_path

JobSet = dict[str, Any]
Patch = dict[str, dict[str, Any]]
"""Additions to a JobSet, under some of `_PATCH_PARTS`."""

_COORDINATOR_PORT = 8476
_IMAGE_WORKDIR = "/workspace"  # as in the Dockerfile
_GKE_GPUS = {label: name for name, gpu in GPUS.items() for label in gpu.gke_labels}
# JobSet counts the faults that no pod could note, such as a container killed whole for its memory. That count
# never resets, so a run gets this many times --restarts.
_MAX_RESTARTS_FACTOR = 10
_MAKE_A_SECRET = "Run `kubectl create secret generic llm --from-env-file=FILE`, and add --secret llm."


@dataclasses.dataclass(frozen=True)
class Nodes:
    """The nodes that a job asks for, and the patch that schedules its pods on them."""

    slices: int
    hosts: int
    """In each slice."""
    patch: Patch
    tpu: str | None = None
    """A key of `CHIPS`."""


def gpu_nodes(hosts: int, gpus: int) -> Nodes:
    patch: Patch = {
        "pod": {"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]},
        "container": {"resources": {"limits": {"nvidia.com/gpu": gpus}}},
    }
    return Nodes(1, hosts, patch if gpus else {})


def tpu_slices(tpu: str, slices: int, hosts: int | None) -> Nodes:
    """`tpu` is CHIP:TOPOLOGY."""
    kind, _, topology = tpu.partition(":")
    design = TPUS.get(kind)
    if not design or not re.fullmatch("x".join(["[1-9][0-9]*"] * design.axes), topology):
        raise UserError(
            f"--tpu takes a node pool's chip and topology, such as v5e:4x4, v6e:8x16, v4:2x2x4 or v5p:4x4x8, "
            f"not {tpu!r}."
        )
    chips = math.prod(map(int, topology.split("x")))
    hosts = hosts or max(1, chips // 4)
    fits_one_host = hosts == 1 and design.axes == 2 and chips in (1, 8)
    if chips != hosts * 4 and not fits_one_host:
        raise UserError(f"No {tpu} slice has {hosts} hosts. Check the topology, and leave --processes out.")
    if slices > 1 and hosts == 1:
        raise UserError(f"GKE joins only slices of several hosts, and {tpu} has one. Use a larger topology.")
    selector = {
        "cloud.google.com/gke-tpu-accelerator": design.gke_label,
        "cloud.google.com/gke-tpu-topology": topology,
    }
    patch: Patch = {
        "pod": {"nodeSelector": selector, "hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"},
        "container": {
            "ports": [{"containerPort": 8471}, {"containerPort": 8080}],  # within and between slices
            "resources": {"limits": {"google.com/tpu": chips // hosts}},
        },
    }
    if hosts > 1:  # a node pool is then a slice, and each Job needs a whole one
        exclusive = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
        patch["metadata"] = {"annotations": exclusive}
    return Nodes(slices, hosts, patch, kind)


def build_jobset(
    job: JobSpec, name: str, image: str, nodes: Nodes, grace: int, secret_names: Sequence[str], patch: Patch
) -> JobSet:
    # A pod's name has these parts, and five random letters.
    longest = 63 - len(f"-hosts-{nodes.slices - 1}-{nodes.hosts - 1}-abcde")
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name) or len(name) > longest:
        raise UserError(
            f"--name takes up to {longest} lower-case letters, digits and inner hyphens, starting with a "
            f"letter, not {name!r}."
        )
    if not re.fullmatch(r"\w[\w./:@-]*", image):
        raise UserError(f"--image takes a reference such as registry.example.com/llm:1, not {image!r}.")
    _check_no_secret_shows(job, secret_names, patch)

    jobset: JobSet = yaml.safe_load(render_template("jobset.yaml"))
    max_restarts = job.restarts * _MAX_RESTARTS_FACTOR if job.run_folder else job.restarts
    jobset["spec"]["failurePolicy"]["maxRestarts"] = max_restarts
    (replicated,) = jobset["spec"]["replicatedJobs"]
    replicated["replicas"] = nodes.slices
    replicated["template"]["spec"] |= {"parallelism": nodes.hosts, "completions": nodes.hosts}
    program, *arguments = map(_escape, job.command)
    container = {"image": image, "command": [program], "args": arguments, "env": _env(job, name, nodes)}
    if secret_names:
        container["envFrom"] = [{"secretRef": {"name": each}} for each in secret_names]
    job_patch: Patch = {
        "metadata": {"name": name},
        "pod": {"terminationGracePeriodSeconds": grace},
        "container": container,
    }
    for each in (job_patch, nodes.patch, patch):
        _apply_patch(jobset, each)

    # From here on, what the user's patch has changed counts too.
    pod = _pod_template(jobset)["spec"]
    env = pod["containers"][0]["env"]
    gpus = hardware(jobset, nodes).devices_per_host
    if (nodes.tpu or gpus) and all(entry["name"] != ACCELERATORS for entry in env):
        env.append({"name": ACCELERATORS, "value": "tpu" if nodes.tpu else f"gpu:{gpus}"})
    _check_out_is_shared(job.out, pod, nodes.slices * nodes.hosts)
    return jobset


def hardware(jobset: JobSet, nodes: Nodes) -> Hardware:
    pod = _pod_template(jobset)["spec"]
    limits = pod["containers"][0].get("resources", {}).get("limits", {})
    resource = "google.com/tpu" if nodes.tpu else "nvidia.com/gpu"
    count = str(limits.get(resource, 0))
    if not count.isdecimal():
        raise UserError(f"In the patch, {resource} must be a whole number.")
    if nodes.tpu:
        return Hardware(nodes.hosts, int(count) * TPUS[nodes.tpu].devices, nodes.slices, nodes.tpu)
    label = pod.get("nodeSelector", {}).get("cloud.google.com/gke-accelerator")
    return Hardware(nodes.hosts, int(count) or None, chip=_GKE_GPUS.get(label))


def manifest(jobset: JobSet) -> str:
    return yaml.dump(jobset, Dumper=_QuotingDumper, sort_keys=False, width=math.inf)


class _QuotingDumper(yaml.SafeDumper):
    """Quotes all but plain words. PyYAML leaves `1e6` and `n` bare, which kubectl reads as other types."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        plain = re.fullmatch(r"[A-Za-z][A-Za-z0-9_./-]+", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if plain else '"')


_QuotingDumper.add_representer(str, _QuotingDumper.represent_str)


def _pod_template(jobset: JobSet) -> Any:
    return jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]


def _env(job: JobSpec, name: str, nodes: Nodes) -> list[dict[str, Any]]:
    annotations = {
        POD_JOBSET: "jobset.sigs.k8s.io/jobset-uid",
        POD_ATTEMPT: "jobset.sigs.k8s.io/restart-attempt",
    }
    if nodes.tpu:
        values = {COORDINATOR: "auto"}  # JAX reads what GKE sets for a TPU
    else:
        values = {COORDINATOR: f"{name}-hosts-0-0.{name}:{_COORDINATOR_PORT}", PROCESSES: str(nodes.hosts)}
        annotations[PROCESS_ID] = "batch.kubernetes.io/job-completion-index"
    values[POD_RESTARTS] = str(job.restarts)
    if job.run_folder:
        values[POD_RUN] = job.run_folder
    values.update(job.environment)
    env: list[dict[str, Any]] = [{"name": key, "value": _escape(value)} for key, value in values.items()]
    for key, annotation in annotations.items():
        path = f"metadata.annotations['{annotation}']"
        env.append({"name": key, "valueFrom": {"fieldRef": {"fieldPath": path}}})
    return env


def _escape(text: str) -> str:
    """Kubernetes expands $(NAME) in commands and variables, and turns $$ into $."""
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"Kubernetes carries only UTF-8, which {text!r} is not. Rename or re-encode it.")
    return text.replace("$", "$$")


def _check_no_secret_shows(job: JobSpec, secret_names: Sequence[str], patch: Patch) -> None:
    """A manifest is stored whole, and anyone who may list pods can read it."""
    if not all(re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name) for name in secret_names):
        raise UserError(f"--secret takes the name of a Kubernetes Secret, not its values. {_MAKE_A_SECRET}")
    if any(name.startswith(SECRET_ARGUMENT_PREFIX) for name in job.secrets):
        raise UserError(
            "An argument holds a secret, such as a URL's query, and a manifest would show it. Write "
            f"env:LLM_SECRET_URL in its place, and put LLM_SECRET_URL=VALUE in a file. {_MAKE_A_SECRET}"
        )
    patched = patch.get("container", {}).get("env", [])
    exposed = list(job.secrets)
    exposed += [each["name"] for each in patched if is_secret(each["name"], str(each.get("value", "")))]
    if exposed:
        raise UserError(
            f"A manifest would show the value of {exposed[0]}. Put {exposed[0]}=VALUE in a file instead. "
            f"{_MAKE_A_SECRET}"
        )


def _check_out_is_shared(out: str | None, pod: dict[str, Any], pods: int) -> None:
    """`--out` must be in a bucket, or on a volume that all the pods can write to and that outlives them."""
    if out is None or "://" in out:
        return
    container = pod["containers"][0]
    path = PurePosixPath(posixpath.normpath(posixpath.join(container.get("workingDir", _IMAGE_WORKDIR), out)))
    mounts = [mount for mount in container["volumeMounts"] if path.is_relative_to(mount["mountPath"])]
    if not mounts or out.startswith("~"):
        problem = "on no volume, so it would be lost with the pod"
    else:
        mount = max(mounts, key=lambda each: len(PurePosixPath(each["mountPath"]).parts))
        volume = next(each for each in pod["volumes"] if each["name"] == mount["name"])
        flaw = _volume_flaw(mount, volume, pods)
        if not flaw:
            return
        problem = f"on the volume {mount['name']}, which {flaw}"
    where = out if posixpath.isabs(out) or out.startswith("~") else f"{out} ({path})"
    raise UserError(
        f"--out {where} is {problem}. Give gs://BUCKET/FOLDER, or mount a shared volume there with --patch, "
        "as docs/launching.md shows."
    )


def _volume_flaw(mount: dict[str, Any], volume: dict[str, Any], pods: int) -> str | None:
    kind = next((key for key in volume if key != "name"), "emptyDir")
    source = volume[kind] if isinstance(volume.get(kind), dict) else {}
    if kind in ("emptyDir", "ephemeral"):
        return f"is lost with the pod ({kind})"
    always_read_only = kind in ("configMap", "secret", "downwardAPI", "projected", "image")
    if always_read_only or mount.get("readOnly") or source.get("readOnly"):
        return "is read-only"
    # Any other hostPath may be a parallel file system that every node has mounted.
    if kind == "hostPath" and is_node_local(str(source.get("path"))):
        return "is on a node's own disk"
    if kind in ("awsElasticBlockStore", "azureDisk", "gcePersistentDisk") and pods > 1:
        return "only one node can write to"
    return None


# Patches

# The JobSet's metadata, the pods' metadata and spec, and our container.
_PATCH_PARTS = ("metadata", "podMetadata", "pod", "container")
_RESERVED_KEYS = {
    ("metadata", "name"): "Use --name.",
    ("container", "name"): "The failure policy refers to it.",
    ("container", "command"): "Use --program.",
    ("container", "args"): "Put them after --.",
}


def read_patch(path: str) -> Patch:
    """The user's `--patch`. Only what the launcher reads itself is checked; the cluster checks the rest."""
    try:
        with local_path(path).open("rb") as file:
            patch = yaml.load(file, _UniqueKeyLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(patch, dict) or not all(
        part in _PATCH_PARTS and isinstance(values, dict) for part, values in patch.items()
    ):
        raise UserError(f"{path} must be a mapping with a mapping under some of: {', '.join(_PATCH_PARTS)}.")
    for (part, key), fix in _RESERVED_KEYS.items():
        if key in patch.get(part, {}):
            raise UserError(f"{path} cannot set {part}.{key}. {fix}")

    def checked_list(part: str, key: str, *fields: str) -> list[dict[str, Any]]:
        entries = patch.get(part, {}).get(key, [])
        if not isinstance(entries, list) or not all(
            isinstance(entry, dict) and isinstance(entry.get(field), str)
            for entry in entries
            for field in fields
        ):
            wanted = " and ".join(fields)
            raise UserError(f"In {path}, {part}.{key} must be a list of mappings with {wanted}.")
        return entries

    volumes = {"shared-memory", *(volume["name"] for volume in checked_list("pod", "volumes", "name"))}
    mounts = checked_list("container", "volumeMounts", "name", "mountPath")
    checked_list("container", "env", "name")
    for mount in mounts:
        if mount["name"] not in volumes:
            raise UserError(f"{path} mounts the volume {mount['name']}. Add it to pod.volumes.")
    return patch


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML would keep only the last of two `volumes`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} gives {key.value} a second time.")
            seen.append(key.value)
        return super().construct_mapping(node, deep)


def _apply_patch(jobset: JobSet, patch: Patch) -> None:
    pod = _pod_template(jobset)
    _merge(jobset["metadata"], patch.get("metadata", {}))
    _merge(pod["spec"]["containers"][0], patch.get("container", {}))
    _merge(pod["spec"], patch.get("pod", {}))
    if "podMetadata" in patch:
        _merge(pod, {"metadata": patch["podMetadata"]})


def _merge(target: dict[str, Any], patch: dict[str, Any]) -> None:
    """Mappings merge, lists grow, and the rest is replaced."""
    for key, value in patch.items():
        old = target.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            _merge(old, value)
        elif isinstance(old, list) and isinstance(value, list):
            target[key] = old + value
        elif isinstance(old, dict | list):
            kind = "list" if isinstance(old, list) else "mapping"
            raise UserError(f"In the patch, {key} must be a {kind}.")
        else:
            target[key] = value
