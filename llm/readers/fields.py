"""Field lookup, by dotted name and in any letter case, and the text in a record that has fields."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from llm.errors import UserError
from llm.readers.base import MAX_DOCUMENT, BadRecord, Document, ReadOptions, RecordOptions, not_text, too_long

_MAX_LISTED = 30


class WrongField(BadRecord):
    """An option names a field that the record lacks, or that holds no text."""


def find_key(keys: Iterable[str], name: str) -> str | None:
    """`name` itself, or else the one key that differs from it only in case and surrounding spaces."""
    if name in keys:
        return name
    alike = [key for key in keys if key.strip().lower() == name.strip().lower()]
    return alike[0] if len(alike) == 1 else None


def lookup(record: Mapping[str, Any], name: str, where: str, option: str) -> tuple[str, Any]:
    """The field that `option` names, as it is spelled, and its value. A dot reaches into a nested object."""
    parents, rest = "", name
    while (key := find_key(record, rest)) is None:
        first, _, rest = rest.partition(".")
        parent = find_key(record, first)
        if parent is None or not isinstance(record[parent], Mapping | None):
            names = listed(parents + other for other in record)
            raise WrongField(f"{where}: no field '{name}' among {names}; pick one with {option}.")
        if record[parent] is None:
            return name, None
        record = record[parent]
        parents += f"{parent}."
    return parents + key, record[key]


def without_text(record: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A copy of the record that lacks the text's field, `name`."""
    key = find_key(record, name)
    if key is not None:
        return {other: value for other, value in record.items() if other != key}
    first, _, rest = name.partition(".")
    parent = find_key(record, first)
    if parent is not None and isinstance(record[parent], Mapping):
        return {**record, parent: without_text(record[parent], rest)}
    return dict(record) if len(record) > 1 else {}  # a lone field is the text, whatever its name


def listed(names: Iterable[str]) -> str:
    """For a message: the first few, each cut short."""
    short = [name if len(name) <= 60 else f"{name[:57]}..." for name in names]
    if len(short) <= _MAX_LISTED:
        return str(short)
    return f"{short[:_MAX_LISTED]} and {len(short) - _MAX_LISTED:,} more"


def resolve_options(first: Mapping[str, Any], options: ReadOptions, where: str) -> ReadOptions:
    """The options with the text's field filled in, given a file's first record.

    If they do not fit that record, the option is the likely cause, so the error is no `BadRecord`.
    """
    if options.text_field is None and not isinstance(options, RecordOptions):
        name = "text"
        # Only a lone field is guessed: among several, the only string may well be an id or a URL.
        if len(first) == 1 and options.target_field is None:
            [(only, value)] = first.items()
            if isinstance(value, str | bytes | Mapping | None):
                name = only
        options = dataclasses.replace(options, text_field=name)
    try:
        if options.text_field is not None:
            _string_value(first, options.text_field, where, "--text-field")
        if options.target_field is not None:
            _string_value(first, options.target_field, where, "--target-field")
    except WrongField as error:
        raise UserError(str(error)) from None
    return options


def to_document(record: Mapping[str, Any], options: ReadOptions, where: str) -> Document:
    """`options` come from `resolve_options`. A wrong field is a `BadRecord`."""
    if isinstance(options, RecordOptions):
        return Document("", fields=record, where=where)
    text = _text(record, options.text_field or "", where, "--text-field", options.encoding)
    if options.target_field is None:
        return Document(text, None, record)
    target = _text(record, options.target_field, where, "--target-field", options.encoding)
    return Document(text, target, record)


def _text(record: Mapping[str, Any], name: str, where: str, option: str, encoding: str) -> str:
    text: Any = record.get(name)
    if type(text) is not str:
        text = _string_value(record, name, where, option) or ""
    if isinstance(text, bytes):
        try:
            text = text.decode(encoding)
        except UnicodeError:
            raise BadRecord(not_text(where, encoding)) from None
    if len(text) > MAX_DOCUMENT:
        raise too_long(where)
    return text


def _string_value(record: Mapping[str, Any], name: str, where: str, option: str) -> str | bytes | None:
    key, value = lookup(record, name, where, option)
    if isinstance(value, Mapping) and value:
        names = listed(f"{key}.{inner}" for inner in value)
        raise WrongField(f"{where}: '{name}' holds an object, not text; pick one of {names} with {option}.")
    if not isinstance(value, str | bytes | None):
        kind = "number" if isinstance(value, int | float) else type(value).__name__
        raise WrongField(f"{where}: '{key}' holds a {kind}, not text; see {option}.")
    return value
