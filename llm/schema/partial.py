"""Validation of a config of which only a part is known, as when its file is on another machine."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic

from llm.errors import UserError, expand_home
from llm.schema.base import Config, is_table, section
from llm.schema.loading import MAX_DEPTH, _find, _Loader


def known_values(cls: type[Config], source: str | None, overrides: Sequence[str]) -> dict[str, Any]:
    """What `source`, if given, and the overrides set. Refuses only what no other key could make right."""
    loader = _Loader(cls)
    if source is not None:
        loader.read(_find(source, Path(), ""), ())
    for override in overrides:
        if source is not None or not _removes_an_entry(cls, override):
            loader.override(override)
    try:
        cls.model_validate(loader.values)
    except pydantic.ValidationError as error:
        # A missing key, and a rule between keys, have their whole section as the input.
        if problems := [each for each in error.errors() if not isinstance(each["input"], dict)]:
            raise UserError("\n".join(loader._explain(each, source or "") for each in problems)) from None
    return loader.values


def absent_file(cls: type[Config], source: str, start: Path = Path(), depth: int = 0) -> Path | None:
    """The first of `source` and the files that it extends that is not on this machine."""
    try:
        path = _find(source, start, "")
    except (UserError, OSError):
        return start / expand_home(source)
    parents: Any = []
    with contextlib.suppress(UserError, OSError, AttributeError):  # loading it explains these
        parents = _Loader(cls)._parse(path.read_bytes(), source, (), {}).get("extends", [])
    for parent in parents if isinstance(parents, list) else [parents]:
        if depth < MAX_DEPTH and (absent := absent_file(cls, str(parent), path.parent, depth + 1)):
            return absent
    return None


def _removes_an_entry(cls: type[Config], override: str) -> bool:
    """As `data.corpora.web=null` does, which only the file can show to be wrong."""
    dotted, _, value = override.partition("=")
    *names, _ = dotted.strip().split(".")
    annotation = None
    for name in names:
        inner = section(annotation) if annotation else cls
        if inner is None or name not in inner.model_fields:
            return False
        annotation = inner.model_fields[name].annotation
    return is_table(annotation) and value.strip() in ("null", "~")
