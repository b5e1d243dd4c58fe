"""A command's `--out`: claiming an output folder, and writing files of results."""

import contextlib
import csv
import fnmatch
import io
import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from llm import lock, storage
from llm.errors import UserError

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (".jsonl", *_DELIMITERS)
# What a spreadsheet would compute: text that starts like a formula, and is not just a number.
_FORMULA = re.compile(r"(?![-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\Z)([\t\r]|\s*[-+=@])")

Records = Sequence[Mapping[str, Any]]


def check_folder(out: Path, marker: str, what: str, leftovers: Collection[str] = ()) -> bool:
    """Refuses an output folder unless it is new, is empty, or holds `marker`. Returns whether it does.

    `marker` is what an earlier attempt of the same command has left, and `what` names such a folder. A lock,
    a half-written marker and the patterns in `leftovers` do not count as contents.
    """
    names = storage.sizes(out).keys()
    if marker in names:
        return True
    ignored = (*lock.NAMES, f".{marker}.*", *leftovers)
    has_contents = any(not any(fnmatch.fnmatch(name, each) for each in ignored) for name in names)
    with storage.explained(out):
        # In a bucket, access may be limited to the prefix, and then `stat` of its bare name is refused.
        is_file = out.is_file() if storage.is_remote(out) else storage.is_file(out)
    if has_contents or is_file:
        raise UserError(f"{out} already exists and is not {what}. Choose another --out.")
    return False


@contextlib.contextmanager
def claim_folder(
    out: Path, marker: str, what: str, leftovers: Collection[str] = ()
) -> Iterator[Callable[[], None]]:
    """`check_folder`, then makes the folder and locks it. What it yields raises if the lock is lost."""
    check_folder(out, marker, what, leftovers)
    with lock.holding(out, busy_message(out)) as check_lock:
        check_folder(out, marker, what, leftovers)  # the lock's last holder may have just finished
        yield check_lock


def busy_message(out: Path) -> str:
    return f"Another process is writing {out}. Wait for it, or choose another --out."


def new_file(name: str, flag: str, suffixes: Collection[str] = ()) -> Path:
    """The path of an output file, checked before the work begins. `flag` is the option that names it."""
    path = storage.resolve(name)
    if suffixes and path.suffix.lower() not in suffixes:
        raise UserError(f"{flag} {name}: the name must end in {' or '.join(suffixes)}.")
    if is_taken(path):
        raise UserError(f"{name} exists. Remove it, or give {flag} another name.")
    if not storage.is_remote(path):
        if not storage.is_dir(path.parent):
            raise UserError(f"There is no folder {path.parent} for {flag}. Make it first.")
        check_writable(path.parent, flag)
    return path


def is_taken(path: Path) -> bool:
    """Unlike `exists`, it counts a link to a file that is not mounted, and raises if the storage fails."""
    if storage.is_remote(path):
        return path.name in storage.sizes(path.parent)
    return storage.status(path) is not None or os.path.islink(path)


def check_writable(folder: Path, flag: str) -> None:
    """Call it before the work whose result would be lost."""
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UserError(f"You may not write in {folder}. Change its permissions, or give another {flag}.")


def finite(value: Any) -> Any:
    """`value` with None in place of NaN and infinity, which JSON lacks."""
    if isinstance(value, Mapping):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_lines(records: Records, escape: bool = False) -> Iterator[str]:
    for record in records:
        line = json.dumps(finite(record), ensure_ascii=escape, default=str)
        yield line.encode(errors="backslashreplace").decode() + "\n"


def encode_records(records: Records, suffix: str, spread: str = "") -> bytes:
    """A file of records, as JSONL, CSV or TSV. In a table, each part of the field `spread` gets a column."""
    delimiter = _DELIMITERS.get(suffix.lower())
    if not delimiter:
        return "".join(json_lines(records)).encode()
    rows = [
        {name: x for name, x in record.items() if name != spread}
        | {f"{spread}.{name}": x for name, x in (record.get(spread) or {}).items()}
        for record in records
    ]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> str:
    """Guards against CSV injection: an apostrophe keeps a formula text."""
    if isinstance(value, list | tuple | Mapping):
        return json.dumps(finite(value), ensure_ascii=False, default=str)
    text = "" if value is None else str(value)
    return f"'{text}" if _FORMULA.match(text) else text
