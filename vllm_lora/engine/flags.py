"""Derive command-line flags from a dataclass, so that an option is declared once."""

import argparse
import dataclasses
import json
import typing
from collections.abc import Mapping
from typing import Any


def option(default: Any, help_text: str, *, repr: bool = True) -> Any:
    return dataclasses.field(default=default, repr=repr, metadata={"help": help_text})


def add_flags(
    parser: Any, options: type, skip: tuple[str, ...] = (), defaults: bool = True
) -> None:
    """One flag for each field. Fields declared without `option` are left out of `--help`. Without
    `defaults`, only the flags that were given appear in the result."""
    for field in dataclasses.fields(options):
        if field.name in skip:
            continue
        kind = (typing.get_args(field.type) or (field.type,))[0]
        kind = typing.get_origin(kind) or kind
        parsing: dict[str, Any] = {"type": kind, "metavar": kind.__name__.upper()}
        if kind is bool:
            parsing = {"action": argparse.BooleanOptionalAction}
        elif kind is Mapping:
            parsing = {"type": json.loads, "metavar": "JSON"}
        elif kind is list:
            parsing = {"nargs": "+", "action": "extend"}
        parser.add_argument(
            "--" + field.name.replace("_", "-"),
            default=field.default if defaults else argparse.SUPPRESS,
            help=field.metadata.get("help", argparse.SUPPRESS),
            **parsing,
        )
