"""What every task knows, and the files in which the phases leave their results for each other.

The output folder: whose it is, and how it goes from unfinished to finished.
"""

import contextlib
import dataclasses
import glob
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import numpy as np
from fsspec.utils import glob_translate

from llm import failures, lock, storage
from llm.config import schema
from llm.curation.config import Settings
from llm.errors import Fault, UserError, check_format, expand_home
from llm.readers.formats import split_prefix
from llm.readers.parts import Part, Plan

FORMAT = 1
_MARK, _LOCK = "curation.json", ".curation.lock"
_RESULTS = ("removed", "kept", "report.html", "report.json")


class Place(NamedTuple):
    """Of a part. Places sort in input order."""

    corpus: str
    group: int
    stretch: int

    def __str__(self) -> str:
        return f"{self.corpus}-{self.group:06d}-{self.stretch:06d}"


@dataclasses.dataclass(frozen=True)
class Job:
    settings: Settings
    plans: dict[str, Plan]
    """`input`, and perhaps `good` and `against`."""
    work: Path
    text_field: str | None
    skip_bad: bool

    def number(self, place: Place) -> int:
        """A small one that no other part has."""
        groups = max(len(plan.groups) for plan in self.plans.values())
        return (place.stretch * groups + place.group) * 3 + ("input", "against", "good").index(place.corpus)

    def generator(self, place: Place, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, place.group, place.stretch, purpose])

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """The file appears when it is whole. One that stays empty does not."""
        partial, path = self.work / f"{uuid.uuid4().hex}.partial", self.work / name
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file)
            if partial.stat().st_size:
                path.parent.mkdir(parents=True, exist_ok=True)
                partial.replace(path)
        except OSError as error:
            if failures.is_full(error) and not isinstance(error, Fault):  # a failed write names no file
                error.filename = str(path)
            raise
        finally:
            partial.unlink(missing_ok=True)

    def save(self, name: str, value: Any) -> None:
        with self.create(name) as file:
            if name.endswith(".npy"):
                # NumPy writes to a real file with C's calls, and its error for a full disk has no errno.
                np.save(SimpleNamespace(write=file.write), value, allow_pickle=False)
            else:
                file.write(json.dumps(value).encode())

    def load(self, name: str) -> Any:
        path = self.work / name
        return np.load(path, "r").view(np.ndarray) if name.endswith(".npy") else json.loads(path.read_bytes())

    def parts(self, phase: str, corpus: str, rank: int, tasks: int) -> Iterator[tuple[Place, Part]]:
        """A task's share of those that the phase has yet to `finish`. It ends early if another task fails."""
        if corpus not in self.plans:
            return
        names = [path.stem.split("-") for path in (self.work / phase).glob(f"{corpus}-*.json")]
        done = {(int(group), int(stretch)) for _, group, stretch in names}
        for part in self.plans[corpus].parts(rank, tasks, done):
            if (self.work / "failure.json").exists():
                return
            yield Place(corpus, part.group, part.stretch), part

    def finish(self, phase: str, place: Place, part: Part, **results: Any) -> None:
        self.save(f"{phase}/{place}.json", {"following": part.following, **results})

    def results(self, phase: str, corpus: str) -> Iterator[tuple[Place, dict[str, Any]]]:
        """Of every part, in input order."""
        for group in range(len(self.plans[corpus].groups) if corpus in self.plans else 0):
            stretch = 0
            while stretch is not None:
                place = Place(corpus, group, stretch)
                try:
                    result = self.load(f"{phase}/{place}.json")
                except FileNotFoundError:
                    raise Fault(
                        f"No task has left {self.work / phase}/{place}.json. All must see the same inputs "
                        "and the same output folder."
                    ) from None
                yield place, result
                stretch = result["following"]


def check_apart(out: Path, names: Sequence[str]) -> None:
    """Or the next command that reads these inputs would read each document twice."""
    for name in names:
        name = expand_home(split_prefix(name)[0].removeprefix("file://"))
        if not os.path.exists(name):
            name = re.sub(r"@[\w+]+$", "", name)  # a split
        for source, folder in ((Path(os.path.abspath(name)), out), (Path(name).resolve(), out.resolve())):
            file = folder / "kept/000000-000000.jsonl.gz"
            literal = source.exists() or not glob.has_magic(name)
            pattern = re.escape(str(source)) if literal else glob_translate(str(source))
            if any(re.fullmatch(pattern, str(path)) for path in (file, *file.parents)):
                raise UserError(f"{out} would be part of the input {name}. Choose an --out outside it.")


@contextlib.contextmanager
def claim(out: Path, identity: dict[str, Any]) -> Iterator[None]:
    """Holds a folder that is new, or was begun with this identity."""
    mark, work = out / _MARK, out / "work"
    if not mark.is_file() and out.exists():
        ours = (_LOCK, f".{_MARK}.")
        if not out.is_dir() or any(not path.name.startswith(ours) for path in out.iterdir()):
            raise UserError(f"{out} exists, and `llm data curate` did not make it. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    held = lock.acquire(out / _LOCK, f"Another process is writing to {out}. Wait for it, or change --out.")
    try:
        if mark.exists() and (changed := _differences(mark, identity)):
            if not (work / "mistake").exists():
                raise UserError(
                    f"{out} was made with other {'; '.join(changed)}. Choose another --out, or delete it."
                )
            for path in set(work.iterdir()) - {work / "mistake"}:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        storage.write(mark, json.dumps({"format": FORMAT, **identity}, indent=1).encode())
        work.mkdir(exist_ok=True)
        for name in ("mistake", "failure.json"):
            (work / name).unlink(missing_ok=True)
        yield
    finally:
        held.release()


def allow_changes(out: Path) -> None:
    """Mending a mistake changes an input or a setting, and the next command may then start afresh."""
    (out / "work/mistake").touch()


def _differences(mark: Path, identity: dict[str, Any]) -> list[str]:
    try:
        before = json.loads(mark.read_bytes())
        version, old = before["format"], schema.flatten(before["settings"])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"`llm data curate` did not write {mark}. Choose another --out.") from None
    check_format(version, FORMAT, str(mark))
    new = schema.flatten(identity["settings"])
    keys = [key for key in new | old if old.get(key, ...) != new.get(key, ...)]
    changed = [f"settings ({', '.join(keys[:4])})"] if keys else []
    return changed + [name for name in identity if name != "settings" and before.get(name) != identity[name]]


def is_written(out: Path) -> bool:
    return (out / "work/report.json").exists() or (out / "report.json").exists()


def publish(out: Path) -> dict[str, Any]:
    """Moves the results into place, the report last, and gives that. It can be repeated after a kill."""
    for name in _RESULTS:
        if (out / "work" / name).exists():
            (out / "work" / name).replace(out / name)
    shutil.rmtree(out / "work")
    if not (out / "kept").is_dir():
        raise UserError(f"{out} was finished, but its kept/ is gone. Choose another --out, or delete it.")
    return json.loads((out / "report.json").read_bytes())
