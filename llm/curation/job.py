"""A curation job's folders: `work/`, where phases leave results for each other, and the output around it."""

import contextlib
import dataclasses
import functools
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

from llm import failures, outputs, storage
from llm.config import schema
from llm.curation.config import CurationConfig
from llm.errors import Fault, UserError, check_format
from llm.readers.formats import split_prefix
from llm.readers.parts import Part, Partition, markers_in_order
from llm.storage import expand_home

FORMAT = 1
_MARKER = "curation.json"
_RESULTS = ("removed", "kept", "report.html", "report.json")


class PartId(NamedTuple):
    """They sort in input order."""

    corpus: str
    group: int
    byte_range: int

    def __str__(self) -> str:
        return f"{self.corpus}-{self.group:06d}-{self.byte_range:06d}"


class PartResult(NamedTuple):
    """The done marker of a part in one phase."""

    id: PartId
    following: int | None
    values: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class CurationJob:
    """What every task gets."""

    settings: CurationConfig
    partitions: dict[str, Partition]
    """Of the corpus `input`, and perhaps of `good` and `against`."""
    work: Path
    text_field: str | None
    skip_bad: bool

    def part_number(self, part: PartId) -> int:
        """A small one that no other part has."""
        groups = max(len(partition.groups) for partition in self.partitions.values())
        return (part.byte_range * groups + part.group) * 3 + ("input", "against", "good").index(part.corpus)

    def rng(self, part: PartId, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, part.group, part.byte_range, purpose])

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """An atomic write in `work/`. A file that stays empty does not appear.

        Not `storage.replacing`: a kill would leave its partial file in kept/, or among datatrove's inputs.
        """
        path = self.work / name
        partial = self.work / f"{uuid.uuid4().hex}.partial"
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

    def parts_to_do(self, phase: str, corpus: str, rank: int, tasks: int) -> Iterator[tuple[PartId, Part]]:
        """A task's share of the parts that have no done marker. It ends early if another task fails."""
        if corpus not in self.partitions:
            return
        names = [path.stem.split("-") for path in (self.work / phase).glob(f"{corpus}-*.json")]
        done = {(int(group), int(byte_range)) for _, group, byte_range in names}
        for part in self.partitions[corpus].parts(rank, tasks, done):
            if (self.work / "failure.json").exists():
                return
            yield PartId(corpus, part.group, part.byte_range), part

    def mark_done(self, phase: str, part_id: PartId, part: Part, **values: Any) -> None:
        self.save(f"{phase}/{part_id}.json", {"following": part.following, **values})

    def results(self, phase: str, corpus: str) -> Iterator[PartResult]:
        """Of every part, in input order."""
        groups = len(self.partitions[corpus].groups) if corpus in self.partitions else 0
        return markers_in_order(range(groups), functools.partial(self._result, phase, corpus))

    def _result(self, phase: str, corpus: str, group: int, byte_range: int) -> PartResult:
        part_id = PartId(corpus, group, byte_range)
        try:
            values = self.load(f"{phase}/{part_id}.json")
        except FileNotFoundError:
            raise Fault(
                f"No task has left {self.work / phase}/{part_id}.json. All must see the same inputs "
                "and the same output folder."
            ) from None
        return PartResult(part_id, values["following"], values)


def check_outside_inputs(out: Path, names: Sequence[str]) -> None:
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
def claim_output(out: Path, identity: dict[str, Any]) -> Iterator[None]:
    """Holds an output folder that is new, or was begun with the same settings and inputs: `identity`."""
    marker, work = out / _MARKER, out / "work"
    with outputs.claim_folder(out, _MARKER, "an output of `llm data curate`", leftovers=[".curation.lock*"]):
        changed = _differences(marker, identity) if marker.exists() else []
        if changed and not (work / "mistake").exists():
            raise UserError(
                f"{out} was made with other {'; '.join(changed)}. Choose another --out, or delete it."
            )
        if changed:
            for path in set(work.iterdir()) - {work / "mistake"}:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        storage.write(marker, json.dumps({"format": FORMAT, **identity}, indent=1).encode())
        work.mkdir(exist_ok=True)
        storage.remove([work / "mistake", work / "failure.json"])
        yield


def allow_changes(out: Path) -> None:
    """Mending a mistake changes an input or a setting, and the next command may then start afresh."""
    (out / "work/mistake").touch()


def _differences(marker: Path, identity: dict[str, Any]) -> list[str]:
    new = identity["settings"]
    try:
        before = json.loads(marker.read_bytes())
        version, old = before["format"], before["settings"]
        keys = list(schema.changed_keys(old, new))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"`llm data curate` did not write {marker}. Choose another --out.") from None
    check_format(version, FORMAT, str(marker))
    # A stage without settings, such as exact_duplicates, has no key to differ in when it is switched.
    keys = keys or [stage for stage in new if old.get(stage) != new[stage]]
    changed = [f"settings ({', '.join(keys[:4])})"] if keys else []
    return changed + [name for name in identity if name != "settings" and before.get(name) != identity[name]]


def has_report(out: Path) -> bool:
    return (out / "work/report.json").exists() or (out / "report.json").exists()


def publish(out: Path) -> dict[str, Any]:
    """Moves the results into place, the report last, and returns that. It can be repeated after a kill."""
    for name in _RESULTS:
        if (out / "work" / name).exists():
            (out / "work" / name).replace(out / name)
    shutil.rmtree(out / "work")
    if not (out / "kept").is_dir():
        raise UserError(f"{out} was finished, but its kept/ is gone. Choose another --out, or delete it.")
    return json.loads((out / "report.json").read_bytes())
