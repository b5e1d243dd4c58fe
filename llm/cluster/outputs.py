"""Whether a job's `--out` is on storage that all its hosts share, and that outlives it."""

import os
import posixpath
from pathlib import PurePosixPath
from typing import Any

from llm.errors import UserError, expand_home

_NODE_LOCAL = ("/tmp", "/var/tmp", "/dev/shm")
_LOST_WITH_THE_POD = {"emptyDir", "ephemeral"}
_READ_ONLY = {"configMap", "secret", "downwardAPI", "projected", "image"}
_ONE_NODE = {"awsElasticBlockStore", "azureDisk", "gcePersistentDisk"}
_IMAGE_FOLDER = "/workspace"  # the Dockerfile's WORKDIR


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
