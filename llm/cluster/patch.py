"""Additions to a JobSet: the hardware's, and the user's volumes, labels and secrets."""

from typing import Any

import yaml

from llm.errors import UserError, local_path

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


def apply(jobset: dict[str, Any], patch: Patch) -> None:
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
