"""JSON in short parts. One call of the encoder holds Python's lock until it returns.

A long list may be given as an iterator, and a value that depends on earlier ones as a function, so
that neither is built before its turn.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

_PART_CHARACTERS = 8192


@dataclass
class LargeItems:
    """A list whose items are each too large for one part."""

    items: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)


def _build(value: Any) -> Any:
    return value() if callable(value) else list(value)


# ASCII only, so that any string can be sent and no client sees a line break inside an event.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_build).encode


def json_parts(value: Any) -> Iterator[str]:
    """Strings that join to `to_json(value)`. Keys outside of plain lists must be strings."""
    if isinstance(value, dict) and value:
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' if number else '{'}{to_json(key)}:"
            yield from json_parts(item)
        yield "}"
    elif isinstance(value, LargeItems):
        yield "["
        for number, item in enumerate(value):
            yield "," if number else ""
            yield from json_parts(item)
        yield "]"
    elif isinstance(value, list | Iterator):
        yield from _list_parts(iter(value))
    elif isinstance(value, str) and len(value) > _PART_CHARACTERS:
        yield '"'
        for start in range(0, len(value), _PART_CHARACTERS):
            yield to_json(value[start : start + _PART_CHARACTERS])[1:-1]
        yield '"'
    else:
        yield to_json(value)


def _list_parts(items: Iterator[Any]) -> Iterator[str]:
    """A list, some items at a time. A short text may be slow to make, so their number is capped."""
    yield "["
    count, separator = 2, ""
    while some := list(islice(items, count)):
        text = to_json(some)[1:-1]
        yield separator + text
        count, separator = min(count * _PART_CHARACTERS // len(text) + 1, 4 * count, 64), ","
    yield "]"
