"""Text with `{field}` in it. Nothing is evaluated, and what a field holds is never read for more."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from llm.errors import UserError
from llm.readers.fields import find_key, listed
from llm.readers.records import Entry
from llm.tokenizer import prompts

_FIELD = re.compile(r"\{(\w[\w .-]*)\}")
_PARTS = re.compile(r"\{\{|\}\}|" + _FIELD.pattern)


def checked(template: Any) -> Any:
    if isinstance(template, dict):
        raise ValueError('YAML reads text that starts with { as a mapping; put it in quotes: "{field}"')
    if isinstance(template, str) and re.search("[{}]", _PARTS.sub("", template)):
        raise ValueError("only a field's name can stand in braces; for a brace itself, write {{ or }}")
    return template


def names(template: str) -> list[str]:
    return [name for name in _PARTS.findall(template) if name]


def fill(template: str, entry: Entry, parse: bool = False) -> str:
    """With `parse`, a special token in a field is that token, as one in the template is."""
    parts: list[str] = []
    end = 0
    for match in _PARTS.finditer(template):
        parts.append(prompts.fixed(template[end : match.start()]))
        parts.append(text(entry, match[1]) if match[1] else prompts.fixed(match[0][0]))
        end = match.end()
    filled = prompts.join(*parts, prompts.fixed(template[end:]))
    return prompts.fixed(filled) if parse else filled


def expand(templates: Sequence[str], entry: Entry, parse: bool = False) -> list[str]:
    """As `fill`, but a placeholder that stands alone gives every item of a list."""
    found = []
    for template in templates:
        if (alone := _FIELD.fullmatch(template)) and isinstance(items := value(entry, alone[1]), list):
            found += [_as_text(item, alone[1], entry.where) for item in items]
        else:
            found.append(fill(template, entry))
    return [prompts.fixed(each) for each in found] if parse else found


def has(entry: Entry, name: str) -> bool:
    return find_key(entry.fields, name) is not None


def value(entry: Entry, name: str) -> Any:
    """A dot reaches into a nested object. Letter case does not count."""
    found, rest = entry.fields, name
    while (key := find_key(found, rest)) is None:
        first, _, rest = rest.partition(".")
        if (key := find_key(found, first)) is None or not isinstance(found[key], Mapping):
            raise UserError(
                f"{entry.where}: the task reads the field '{name}', which is not among {listed(found)}. "
                "Check that the file is this task's, or name its fields: prompt='{FIELD}' answer='{FIELD}'."
            )
        found = found[key]
    return found[key].tolist() if hasattr(found[key], "tolist") else found[key]


def text(entry: Entry, name: str) -> str:
    return _as_text(value(entry, name), name, entry.where)


def _as_text(item: Any, name: str, where: str) -> str:
    if isinstance(item, int | float):
        return str(item).lower()
    try:
        if isinstance(item, bytes | str):
            return (item if isinstance(item, bytes) else item.encode()).decode()
    except UnicodeError:
        raise UserError(f"{where}: '{name}' is not valid Unicode; give it in UTF-8.") from None
    kind = "nothing" if item is None else "a list" if isinstance(item, list) else "an object"
    raise UserError(f"{where}: '{name}' holds {kind}, where the task needs text.")
