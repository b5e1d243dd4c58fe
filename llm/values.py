"""Numbers as users type them: in a YAML file, an override, an option or a call."""

import math
import numbers
import re
from decimal import Decimal
from typing import Any

from llm.errors import UserError

_DIGITS = r"\d+(?:_\d+)*"
_NUMBER = re.compile(
    rf"(?P<digits>[-+]?(?:{_DIGITS}\.?|(?:{_DIGITS})?\.{_DIGITS}))"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})| ?(?P<suffix>[kKmMbBgGtT]))?",
    re.ASCII,
)
_HEX = re.compile(r"0[xX][0-9a-fA-F]{1,16}")
_DOT_OF_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}", re.ASCII)
_THOUSANDS = {"k": 1, "m": 2, "b": 3, "g": 3, "t": 4}
_LONGEST = 100  # characters

# In these, everybody means 1000 by k. In a length, a width or a batch size, many mean 1024.
_AMOUNTS = re.compile(
    r"(\w+_)?(steps?|every|chars|characters|words|documents)|(warmup_|decay_)?tokens"
    r"|until|limit|sample|schedule"
)
_LARGEST_SIZE = 1 << 24


def real(value: Any) -> float:
    """A finite number, from one or from text such as 0.5, 3e-4 or 10B. Raises `ValueError`."""
    number = float(_decimal(value, "a finite number, such as 0.5 or 3e-4")[0])
    if not math.isfinite(number):
        raise ValueError("expected a finite number")
    return number


def whole(value: Any, name: str) -> int:
    """A whole number, from one or from text such as 500, 1e9 or 10B. Raises `ValueError`.

    `name` is that of the key or the option. It decides whether 2k is 2000 or is ambiguous.
    """
    expected = "a whole number, such as 500 or 1e6"
    number, thousands = _decimal(value, expected)
    if isinstance(value, str) and _DOT_OF_THOUSANDS.fullmatch(text := value.strip()):
        raise ValueError(f"the dot may be a decimal point or mark thousands; write {text.replace('.', '')}")
    if number != number.to_integral_value():
        raise ValueError(f"expected {expected}")
    if abs(number) >= 1 << 64:
        raise ValueError("expected a whole number under 2^64")
    if thousands and 0 < number <= _LARGEST_SIZE and not _AMOUNTS.fullmatch(name):
        binary = round(number * Decimal("1.024") ** thousands)
        raise ValueError(f"this may mean {int(number)} or {binary}; write the number out")
    return int(number)


def argument(kind: type, name: str, value: Any) -> Any:
    """An `int` or a `float` that was given to the Python interface."""
    try:
        return whole(value, name) if kind is int else real(value)
    except ValueError as error:
        raise UserError(f"{name}: {error}, got {value!r}.") from None


def _decimal(value: Any, expected: str) -> tuple[Decimal, int]:
    """The exact number, and the power of 1000 that its suffix stands for."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return Decimal(int(value)), 0
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        return Decimal(float(value)), 0
    text = value.strip() if isinstance(value, str) and len(value) <= _LONGEST else ""
    if _HEX.fullmatch(text):
        return Decimal(int(text, 16)), 0
    match = _NUMBER.fullmatch(text)
    if not match:
        advice = ", with no comma" if "," in text else ""
        raise ValueError(f"expected {expected}{advice}")
    if match["suffix"] == "m":
        raise ValueError("m may mean million, milli or minutes; write M for million, or the number itself")
    thousands = _THOUSANDS[match["suffix"].lower()] if match["suffix"] else 0
    return Decimal(f"{match['digits']}e{match['exponent'] or 3 * thousands}"), thousands
