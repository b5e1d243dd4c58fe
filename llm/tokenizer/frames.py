"""The special tokens and token types around one text or two, as a `tokenizer.json` has them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Layout = tuple[tuple[int | str, int], ...]
"""Each part is an id, or "A" or "B" for a text, and has a token type."""


class Frame(NamedTuple):
    single: Layout
    pair: Layout


# For one text and for two. A number after a colon is the type.
_FRAMES = {
    "plain": ("A eos", "A eos B eos"),
    "bos": ("bos A eos", "bos A eos eos B eos"),
    "masked": ("cls A sep", "cls A sep B:1 sep:1"),
    "permutation": ("A sep cls:2", "A sep B:1 sep:1 cls:2"),
    "extract": ("start A extract", "start A delimiter B extract"),
}


def named(name: str, roles: Mapping[str, int], typed: bool = True) -> Frame:
    def layout(text: str) -> Layout:
        parts = (part.partition(":") for part in text.split())
        return tuple((n if n.isupper() else roles[n], int(kind or 0) * typed) for n, _, kind in parts)

    return Frame(*map(layout, _FRAMES[name]))


def untyped(single: Sequence[int | str], pair: Sequence[int | str]) -> Frame:
    return Frame(*(tuple((part, 0) for part in layout) for layout in (single, pair)))


def read(processor: dict[str, Any] | None) -> Frame | None:
    """None if this post-processor frames nothing."""
    match processor:
        case {"type": "Sequence", "processors": inner}:
            return next(filter(None, map(read, inner)), None)
        case {"type": "BertProcessing", "cls": [_, cls], "sep": [_, sep]}:
            return named("masked", {"cls": cls, "sep": sep})
        case {"type": "RobertaProcessing", "cls": [_, cls], "sep": [_, sep]}:
            return named("bos", {"bos": cls, "eos": sep})
        case {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}:

            def layout(items: list[dict[str, Any]]) -> Layout:
                return tuple(
                    (part, item["type_id"])
                    for each in items
                    for kind, item in each.items()
                    for part in ([item["id"]] if kind == "Sequence" else special[item["id"]]["ids"])
                )

            return Frame(layout(single), layout(pair))
    return None


def written(frame: Frame, pieces: Sequence[str]) -> dict[str, Any]:
    """As a post-processor."""

    def item(part: int | str, kind: int) -> dict[str, Any]:
        if isinstance(part, str):
            return {"Sequence": {"id": part, "type_id": kind}}
        return {"SpecialToken": {"id": pieces[part], "type_id": kind}}

    single, pair = ([item(*part) for part in layout] for layout in frame)
    ids = [part for layout in frame for part, _ in layout if isinstance(part, int)]
    special = {pieces[i]: {"id": pieces[i], "ids": [i], "tokens": [pieces[i]]} for i in ids}
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}
