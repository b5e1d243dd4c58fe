"""Which of a job's inputs the submitting machine can judge."""

import dataclasses
import os
from pathlib import Path

from llm.errors import UserError, expand_home
from llm.failures import redacted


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
