"""Additions to a JobSet: the hardware's, and the user's volumes, labels and secrets.

A JobSet for GPU nodes, or for TPU slices on GKE.
"""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import yaml

from llm.distributed.chips import CHIPS, Tpu
from llm.distributed.hosts import ACCELERATORS
from llm.errors import UserError, local_path
from llm.launchers.job import ARGUMENT, Hardware, Job, check_pod, is_secret, template
from llm.launchers.supervisor import ATTEMPT, JOBSET, RESTARTS, RUN

# What a patch can reach: the JobSet's metadata, the pods' metadata and spec, and our container.
_PARTS = ("metadata", "podMetadata", "pod", "container")
_OURS = {
    ("metadata", "name"): "Use --name.",
    ("container", "name"): "The failure policy refers to it.",
    ("container", "command"): "Use --program.",
    ("container", "args"): "Put them after --.",
}
_LISTS = (
    ("pod", "volumes", ["name"]),
    ("container", "volumeMounts", ["name", "mountPath"]),
    ("container", "env", ["name"]),
)

Patch = dict[str, dict[str, Any]]

_PORT = 8476
_TPUS = {name: chip.design for name, chip in CHIPS.items() if isinstance(chip.design, Tpu)}
_GKE_GPUS = {
    "nvidia-tesla-a100": "a100-40gb",
    "nvidia-a100-80gb": "a100",
    "nvidia-h100-80gb": "h100",
    "nvidia-h100-mega-80gb": "h100",
    "nvidia-h200-141gb": "h200",
    "nvidia-b200": "b200",
    "nvidia-gb200": "gb200",
}
# JobSet counts the faults that no pod could note, such as a container killed whole for its memory. That count
# never resets, so a run gets this many times --restarts.
_UNNOTED = 10
_MAKE_A_SECRET = "Run `kubectl create secret generic llm --from-env-file=FILE`, and add --secret llm."


def read_patch(path: str) -> Patch:
    try:
        with local_path(path).open("rb") as file:
            patch = yaml.load(file, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(patch, dict) or not all(k in _PARTS and isinstance(v, dict) for k, v in patch.items()):
        raise UserError(f"{path} must be a mapping with a mapping under some of: {', '.join(_PARTS)}.")
    for (part, key), fix in _OURS.items():
        if key in patch.get(part, {}):
            raise UserError(f"{path} cannot set {part}.{key}. {fix}")
    _check_lists(path, patch)
    return patch


def _check_lists(path: str, patch: Patch) -> None:
    """Those that the launcher reads itself. The rest is for the cluster to judge."""
    found = {}
    for part, key, fields in _LISTS:
        found[key] = entries = patch.get(part, {}).get(key, [])
        if not isinstance(entries, list) or not all(
            isinstance(entry, dict) and isinstance(entry.get(field), str)
            for entry in entries
            for field in fields
        ):
            raise UserError(
                f"In {path}, {part}.{key} must be a list of mappings with {' and '.join(fields)}."
            )
    volumes = {"shared-memory", *(volume["name"] for volume in found["volumes"])}
    for mount in found["volumeMounts"]:
        if mount["name"] not in volumes:
            raise UserError(f"{path} mounts the volume {mount['name']}. Add it to pod.volumes.")


def pod_spec(jobset: dict[str, Any]) -> Any:
    return jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]


def apply_patch(jobset: dict[str, Any], patch: Patch) -> None:
    pod = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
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
            raise UserError(
                f"In the patch, {key} must be a {'list' if isinstance(old, list) else 'mapping'}."
            )
        else:
            target[key] = value


class _Loader(yaml.SafeLoader):
    """PyYAML would keep only the last of two `volumes`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for n, (key, _) in enumerate(node.value):
            if key.value in keys[:n]:
                raise ValueError(f"line {key.start_mark.line + 1} gives {key.value} a second time.")
        return super().construct_mapping(node, deep)


@dataclasses.dataclass(frozen=True)
class Nodes:
    slices: int
    hosts: int  # in each slice
    patch: Patch
    tpu: str | None = None  # the chip


def gpu_nodes(hosts: int, gpus: int) -> Nodes:
    patch: Patch = {
        "pod": {"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]},
        "container": {"resources": {"limits": {"nvidia.com/gpu": gpus}}},
    }
    return Nodes(1, hosts, patch if gpus else {})


def tpu_slices(tpu: str, slices: int, hosts: int | None) -> Nodes:
    kind, _, topology = tpu.partition(":")
    label, axes = (_TPUS[kind].gke_label, _TPUS[kind].axes) if kind in _TPUS else ("", 0)
    if not re.fullmatch("x".join(["[1-9][0-9]*"] * axes), topology) or not label:
        raise UserError(
            f"--tpu takes a node pool's chip and topology, such as v5e:4x4, v6e:8x16, v4:2x2x4 or v5p:4x4x8, "
            f"not {tpu!r}."
        )
    chips = math.prod(map(int, topology.split("x")))
    hosts = hosts or max(1, chips // 4)
    if chips != hosts * 4 and (hosts, chips, axes) not in ((1, 1, 2), (1, 8, 2)):
        raise UserError(f"No {tpu} slice has {hosts} hosts. Check the topology, and leave --processes out.")
    if slices > 1 and hosts == 1:
        raise UserError(f"GKE joins only slices of several hosts, and {tpu} has one. Use a larger topology.")
    selector = {"cloud.google.com/gke-tpu-accelerator": label, "cloud.google.com/gke-tpu-topology": topology}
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


def jobset(
    job: Job, name: str, image: str, nodes: Nodes, grace: int, secret_names: Sequence[str], patch: Patch
) -> dict[str, Any]:
    # A pod's name has these parts, and five random letters.
    room = 63 - len(f"-hosts-{nodes.slices - 1}-{nodes.hosts - 1}-abcde")
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name) or len(name) > room:
        raise UserError(
            f"--name takes up to {room} lower-case letters, digits and inner hyphens, starting with a "
            f"letter, not {name!r}."
        )
    if not re.fullmatch(r"\w[\w./:@-]*", image):
        raise UserError(f"--image takes a reference such as registry.example.com/llm:1, not {image!r}.")
    _check_secrets(job, secret_names, patch)

    whole: dict[str, Any] = yaml.safe_load(template("jobset.yaml"))
    whole["spec"]["failurePolicy"]["maxRestarts"] = job.restarts * (_UNNOTED if job.run else 1)
    (replicated,) = whole["spec"]["replicatedJobs"]
    replicated["replicas"] = nodes.slices
    replicated["template"]["spec"] |= {"parallelism": nodes.hosts, "completions": nodes.hosts}
    program, *arguments = map(_literal, job.command)
    container = {"image": image, "command": [program], "args": arguments, "env": _env(job, name, nodes)}
    if secret_names:
        container["envFrom"] = [{"secretRef": {"name": each}} for each in secret_names]
    ours: Patch = {
        "metadata": {"name": name},
        "pod": {"terminationGracePeriodSeconds": grace},
        "container": container,
    }
    for parts in (ours, nodes.patch, patch):
        apply_patch(whole, parts)

    # From here on, what the patch has changed counts too.
    env, gpus = pod_spec(whole)["containers"][0]["env"], hardware(whole, nodes).devices_per_host
    if (nodes.tpu or gpus) and all(entry["name"] != ACCELERATORS for entry in env):
        env.append({"name": ACCELERATORS, "value": "tpu" if nodes.tpu else f"gpu:{gpus}"})
    check_pod(job.out, pod_spec(whole), nodes.slices * nodes.hosts)
    return whole


def hardware(whole: dict[str, Any], nodes: Nodes) -> Hardware:
    spec = pod_spec(whole)
    limits = spec["containers"][0].get("resources", {}).get("limits", {})
    resource = "google.com/tpu" if nodes.tpu else "nvidia.com/gpu"
    if not (count := str(limits.get(resource, 0))).isdecimal():
        raise UserError(f"In the patch, {resource} must be a whole number.")
    if nodes.tpu:
        return Hardware(nodes.hosts, int(count) * _TPUS[nodes.tpu].devices, nodes.slices, nodes.tpu)
    label = spec.get("nodeSelector", {}).get("cloud.google.com/gke-accelerator")
    return Hardware(nodes.hosts, int(count) or None, chip=_GKE_GPUS.get(label))


def manifest(whole: dict[str, Any]) -> str:
    return yaml.dump(whole, Dumper=_Dumper, sort_keys=False, width=math.inf)


def _check_secrets(job: Job, secret_names: Sequence[str], patch: Patch) -> None:
    """A manifest is stored whole, and anyone who may list pods can read it."""
    if not all(re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name) for name in secret_names):
        raise UserError(f"--secret takes the name of a Kubernetes Secret, not its values. {_MAKE_A_SECRET}")
    if any(name.startswith(ARGUMENT) for name in job.secrets):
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


def _env(job: Job, name: str, nodes: Nodes) -> list[dict[str, Any]]:
    values = {"LLM_COORDINATOR": "auto"}  # JAX reads what GKE sets for a TPU
    annotations = {
        JOBSET: "jobset.sigs.k8s.io/jobset-uid",
        ATTEMPT: "jobset.sigs.k8s.io/restart-attempt",
    }
    if not nodes.tpu:
        values = {"LLM_COORDINATOR": f"{name}-hosts-0-0.{name}:{_PORT}", "LLM_PROCESSES": str(nodes.hosts)}
        annotations["LLM_PROCESS_ID"] = "batch.kubernetes.io/job-completion-index"
    values[RESTARTS] = str(job.restarts)
    if job.run:
        values[RUN] = job.run
    env: list[dict[str, Any]] = [
        {"name": key, "value": _literal(value)} for key, value in {**values, **job.environment}.items()
    ]
    for key, annotation in annotations.items():
        path = f"metadata.annotations['{annotation}']"
        env.append({"name": key, "valueFrom": {"fieldRef": {"fieldPath": path}}})
    return env


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) in commands and variables, and turns $$ into $."""
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"Kubernetes carries only UTF-8, which {text!r} is not. Rename or re-encode it.")
    return text.replace("$", "$$")


class _Dumper(yaml.SafeDumper):
    """Quotes all but plain words. PyYAML leaves `1e6` and `n` bare, which kubectl reads as other types."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        plain = re.fullmatch(r"[A-Za-z][A-Za-z0-9_./-]+", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
