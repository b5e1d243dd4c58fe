"""The ways in which a command stops early. The command line maps each to an exit status.

How to install one of the package's optional dependencies.
"""

import difflib
import importlib.metadata
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

DISTRIBUTION = "llm-pretrain"


class UserError(Exception):
    """A mistake that the user can mend. The message gives the cause and the fix. Exit status 2."""


class Damaged(UserError):
    """A stored file was read, and is not what was written. Exit status 2."""


class Preempted(Exception):
    """A signal stopped training, which can resume from its checkpoint. Exit status 75."""


class Diverged(Exception):
    """The loss or its gradient has been bad for many steps in a row. Exit status 1."""


class Fault(OSError):
    """A machine or its storage failed, and a restart may get past that. Exit status 69."""


class Mismatch(Exception):
    """Two implementations of a model disagree. Exit status 1."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that `word` is most likely a misspelling of."""
    return max(choices, key=lambda choice: difflib.SequenceMatcher(None, word.lower(), choice).ratio())


def first_few(lines: Sequence[str], most: int = 20) -> list[str]:
    """For messages that may have a line for each of thousands of corpora."""
    return [*lines[:most], f"... and {len(lines) - most:,} more."] if len(lines) > most else list(lines)


def check_format(found: object, newest: int, what: str) -> None:
    """Refuses a stored folder whose format version this release does not know."""
    if found not in range(1, newest + 1):
        raise UserError(f"{what} has format {found!r} and this release reads up to {newest}; upgrade llm.")


def expand_home(location: str | os.PathLike[str]) -> str:
    """With the home folder for a leading `~`, which a shell leaves in `--out=~/run` and in quotes."""
    name = os.fspath(location)
    expanded = os.path.expanduser(name)
    if expanded != name and os.path.lexists(name):
        raise UserError(
            f"{name} means {expanded}, but the current folder also holds {name}, in a folder called "
            f"'{Path(name).parts[0]}'. Move that, or write ./{name} to use it."
        )
    return expanded


def local_path(location: str | os.PathLike[str]) -> Path:
    """Refuses a URL, which `Path` would quietly turn into a local folder called `gs:`."""
    if "://" in os.fspath(location):
        raise UserError(
            f"{location}: a URL cannot be used here. Give a path on a local or mounted file system."
        )
    path = Path(expand_home(location))
    # `Path` drops the dot of ./~/run, which the next reader would then look for in the home folder.
    return path.absolute() if path.parts[:1] == ("~",) else path


def install_hint(extra: str) -> str:
    """The extra's own requirements. We do not own our name on PyPI, so pip must never be asked for it."""
    try:
        requirements = importlib.metadata.requires(DISTRIBUTION) or []
    except importlib.metadata.PackageNotFoundError:
        requirements = []
    marked = (re.fullmatch(rf"([^;]+?)\s*;\s*extra == .{re.escape(extra)}.", each) for each in requirements)
    if wanted := [match[1] for match in marked if match]:
        return f"pip install {shlex.join(wanted)}"
    return f"pip install '.[{extra}]' in a clone"
