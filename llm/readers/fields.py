"""The document in a record that has named fields."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from llm.errors import UserError
from llm.readers.base import MAX_DOCUMENT, BadRecord, Document, Options, Whole, too_long
from llm.readers.text import not_text

_LISTED = 30


class WrongField(BadRecord):
    """An option names a field that the record lacks, or that holds no text."""


def document(record: Mapping[str, Any], options: Options, where: str) -> Document:
    """For a record that has the fields of all the others, so that a wrong field is no `BadRecord`."""
    try:
        return extract(record, _chosen(record, options), where)
    except WrongField as error:
        raise UserError(str(error)) from None


def settle(first: Mapping[str, Any], options: Options, where: str) -> Options:
    """The options with which to `extract` from a whole file. They must fit its first record."""
    options = _chosen(first, options)
    for name, option in ((options.text_field, "--text-field"), (options.target_field, "--target-field")):
        try:
            if name is not None:
                _value(first, name, where, option)
        except WrongField as error:
            raise UserError(str(error)) from None
    return options


def _chosen(record: Mapping[str, Any], options: Options) -> Options:
    if options.text_field is not None or isinstance(options, Whole):
        return options
    # Among several, the only string may well be an id or a URL.
    only = len(record) == 1 and options.target_field is None
    only = only and isinstance(next(iter(record.values())), str | bytes | Mapping | None)
    return dataclasses.replace(options, text_field=next(iter(record)) if only else "text")


def extract(record: Mapping[str, Any], options: Options, where: str) -> Document:
    """With options from `settle`. A wrong field is a `BadRecord`."""
    if isinstance(options, Whole):
        return Document("", None, record, None, where)
    text = _text(record, options.text_field or "", where, "--text-field", options.encoding)
    if options.target_field is None:
        return Document(text, None, record)
    target = _text(record, options.target_field, where, "--target-field", options.encoding)
    return Document(text, target, record)


def _text(record: Mapping[str, Any], name: str, where: str, option: str, encoding: str) -> str:
    text: Any = record.get(name)
    if type(text) is not str:
        text = _value(record, name, where, option) or ""
    if isinstance(text, bytes):
        try:
            text = text.decode(encoding)
        except UnicodeError:
            raise BadRecord(not_text(where, encoding)) from None
    if len(text) > MAX_DOCUMENT:
        raise too_long(where)
    return text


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
        record, parents = record[parent], f"{parents}{parent}."
    return parents + key, record[key]


def _value(record: Mapping[str, Any], name: str, where: str, option: str) -> str | bytes | None:
    key, value = lookup(record, name, where, option)
    if isinstance(value, Mapping) and value:
        names = listed(f"{key}.{inner}" for inner in value)
        raise WrongField(f"{where}: '{name}' holds an object, not text; pick one of {names} with {option}.")
    if not isinstance(value, str | bytes | None):
        kind = "number" if isinstance(value, int | float) else type(value).__name__
        raise WrongField(f"{where}: '{key}' holds a {kind}, not text; see {option}.")
    return value


def find_key(keys: Iterable[str], name: str) -> str | None:
    if name in keys:
        return name
    alike = [key for key in keys if key.strip().lower() == name.strip().lower()]
    return alike[0] if len(alike) == 1 else None


def listed(names: Iterable[str]) -> str:
    short = [name if len(name) <= 60 else f"{name[:57]}..." for name in names]
    return str(short) if len(short) <= _LISTED else f"{short[:_LISTED]} and {len(short) - _LISTED:,} more"
