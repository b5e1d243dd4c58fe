"""The output folder: whose it is, and how it goes from unfinished to finished."""

import contextlib
import glob
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fsspec.utils import glob_translate

from llm import lock, schema, storage
from llm.errors import UserError, check_format, expand_home
from llm.readers.formats import split_prefix

FORMAT = 1
_MARK, _LOCK = "curation.json", ".curation.lock"
_RESULTS = ("removed", "kept", "report.html", "report.json")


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
