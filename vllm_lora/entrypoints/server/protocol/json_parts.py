"""JSON, written in short parts and read within a limit, since each call holds Python's lock.

A long list may be given as an iterator, and a value that depends on earlier ones as a function, so
that neither is built before its turn.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pydantic_core

from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.storage.text import decode

_PART_CHARACTERS = 8192
# Strings, lists and objects in a body. Two bytes make one, and it takes some 80 once it is parsed.
_MAX_OBJECTS = 2**19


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


def from_json(content: bytes) -> Any:
    """Parse a request's body, unless it would take far more memory than its size."""
    try:
        content = decode(content).encode()
        if len(content) <= _MAX_OBJECTS or _count_objects(content) <= _MAX_OBJECTS:
            # The parser's cache would keep thousands of clients' short strings for good.
            return pydantic_core.from_json(content, cache_strings=False)
    except ValueError as error:
        raise VLLMValidationError(f"The body is not valid JSON: {error}.") from None
    raise VLLMValidationError(
        f"The body holds more than {_MAX_OBJECTS} strings, lists and objects. Send fewer."
    )


def _count_objects(content: bytes) -> int:
    """How many strings, lists and objects there are in UTF-8 JSON, without parsing it."""
    marks = content.replace(b"\\\\", b"").replace(b'\\"', b"")  # Escapes end no string.
    codes = np.frombuffer(marks.translate(None, bytes(set(range(256)) - set(b'"[{'))), np.uint8)
    # What is not inside a string is a bracket or a closing quote.
    return len(codes) - int(np.count_nonzero(np.logical_xor.accumulate(codes == ord('"'))))
