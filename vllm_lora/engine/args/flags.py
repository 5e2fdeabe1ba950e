"""Derive command-line flags from a dataclass, so that an option is declared once."""

import argparse
import dataclasses
import json
import typing
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

_UNITS = {letter: 1000**power for power, letter in enumerate("kmgt", 1)}
_UNITS |= {letter: 1024**power for power, letter in enumerate("KMGT", 1)}


def option(default: Any, help_text: str, *, repr: bool = True) -> Any:
    return dataclasses.field(default=default, repr=repr, metadata={"help": help_text})


def add_flags(
    parser: Any, options: type, skip: Collection[str] = (), defaults: bool = True
) -> None:
    """Add a flag for each public field. Those declared without `option` are left out of `--help`.
    Without `defaults`, only the flags that were given appear in the result, and lists add up."""
    for field in dataclasses.fields(options):
        if field.name in skip or field.name.startswith("_"):
            continue
        kind = (typing.get_args(field.type) or (field.type,))[0]
        kind = typing.get_origin(kind) or kind
        parsing: dict[str, Any] = {"type": kind, "metavar": kind.__name__.upper()}
        if kind is bool:
            parsing = {"action": argparse.BooleanOptionalAction}
        elif kind is Mapping:
            parsing = {"type": json.loads, "metavar": "JSON"}
        elif kind is list:
            parsing = {"nargs": "+", "action": "store" if defaults else "extend"}
        elif kind is int:
            parsing["type"] = _length if field.name == "max_model_len" else _count
        elif kind is object:
            parsing["type"] = json_or_text
        elif field.name == "hf_token":
            parsing |= {"nargs": "?", "const": True}
        parser.add_argument(
            "--" + field.name.replace("_", "-"),
            default=field.default if defaults else argparse.SUPPRESS,
            help=field.metadata.get("help", argparse.SUPPRESS),
            **parsing,
        )


def from_flags[T](options: type[T], given: Mapping[str, Any], skip: Collection[str] = ()) -> T:
    """Build the dataclass from the parsed flags that are its fields."""
    names = {field.name for field in dataclasses.fields(typing.cast(Any, options))}
    return options(**{name: given[name] for name in names & given.keys() if name not in skip})


def json_or_text(text: str) -> Any:
    """Parse a flag's value as JSON, as Python's True, False or None, or else as plain text."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _count(text: str) -> int:
    """Parse a whole number with an optional unit. As in vLLM, 32k is 32,000 and 32K is 32,768."""
    try:
        unit = _UNITS.get(text.strip()[-1:])
        value = Decimal(text.strip()[:-1]) * unit if unit else int(text)
        if value == int(value):
            return int(value)
    except (ValueError, ArithmeticError):
        pass
    raise argparse.ArgumentTypeError(f"expected a whole number, as in 512 or 32k, got {text!r}")


def _length(text: str) -> int:
    return -1 if text.strip().lower() == "auto" else _count(text)
