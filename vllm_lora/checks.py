"""Checks of single arguments. Each returns the value in its plain type, or says what is wrong."""

import math
import numbers
import os
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn

from vllm_lora.exceptions import VLLMValidationError


def invalid(name: str, value: object, requirement: str) -> NoReturn:
    message = f"{name} must be {requirement}, got {reprlib.repr(value)}."
    raise VLLMValidationError(message, parameter=name)


def unsupported(name: str, advice: str = "Leave it unset.") -> NoReturn:
    raise VLLMValidationError(f"{name} is not supported. {advice}", parameter=name)


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    # The plain types come first: asking the abstract ones is slow, and lists can be long.
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        invalid(name, value, "an integer")
    if not low <= int(value) <= high:
        invalid(name, value, _range(low, high))
    return int(value)


def optional_integer(name: str, value: Any, low: float = -math.inf) -> int | None:
    return None if value is None else integer(name, value, low)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A real number that fp32 can hold."""
    is_real = isinstance(value, (float, int, numbers.Real)) and not isinstance(value, bool)
    if not is_real or not abs(value) < 3e38:
        invalid(name, value, "a finite number")
    if not low <= float(value) <= high:
        invalid(name, value, _range(low, high))
    return float(value)


def positive(name: str, value: Any, high: float = math.inf) -> float:
    if number(name, value, high=high) <= 0:
        invalid(name, value, "above 0")
    return float(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        invalid(name, value, "one of " + ", ".join(map(repr, options)))
    return value


def items(name: str, value: Any) -> list[Any]:
    """A list from a list, tuple, set, iterator, array or tensor."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        invalid(name, value, "a list")
    return list(value)


def text(name: str, value: Any) -> str:
    """A non-empty string that has a UTF-8 form."""
    if not isinstance(value, str) or not value:
        invalid(name, value, "a non-empty string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        invalid(name, value, f"valid Unicode (character {error.start} is a lone surrogate)")
    return value


def path_or_name(name: str, value: Any) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else text(name, value)


def listed(names: list[str], max_listed: int) -> str:
    """The first few names, quoted and joined for an error's text."""
    return ", ".join(map(repr, names[:max_listed])) + ", ..." * (len(names) > max_listed)


def _range(low: float, high: float) -> str:
    if high == math.inf:
        return f"at least {low}"
    return f"at most {high}" if low == -math.inf else f"between {low} and {high}"
