"""The entries of `--api-keys-file`. No message here quotes anything that might be a key."""

import tomllib
from collections.abc import Iterator
from typing import Any, NamedTuple

_ENTRY = 'a [[keys]] table with key = "..." and models = ["name", "prefix-*"]'
_LIMITS = "max_concurrent_sequences", "requests_per_minute", "tokens_per_minute"
_OPTIONAL = "name", *_LIMITS, "global_priority", "role"


class KeyEntry(NamedTuple):
    """One key and what it allows. A limit of None is no limit."""

    where: str  # For errors.
    key: str
    name: str  # For metrics and logs.
    patterns: tuple[str, ...] | None  # None for an administrator.
    max_concurrent_sequences: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    global_priority: bool = False
    is_metrics_only: bool = False


def checked_key(where: str, key: Any) -> str:
    key = key.strip() if isinstance(key, str) else ""
    if not (key and key.isascii() and key.isprintable()):
        raise ValueError(f"{where} needs a key: a non-empty string of printable ASCII characters.")
    return key


def parse_entries(text: str, path: str, may_be_empty: bool) -> Iterator[KeyEntry]:
    file = f"--api-keys-file {path!r}"
    try:
        tables = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        _, is_placed, place = str(error).rpartition(" (at ")
        place = f" (at {place}" if is_placed else ""
        raise ValueError(f"{file} is not valid TOML{place}. Each key is {_ENTRY}.") from None
    entries = tables["keys"] if tables.keys() == {"keys"} else None
    if not isinstance(entries, list) or not (entries or may_be_empty):
        raise ValueError(f"{file} must hold one or more keys and nothing else, each {_ENTRY}.")
    for number, fields in enumerate(entries, 1):
        yield _entry(fields, f"Entry {number} of {file}", f"key-{number}")


def _entry(fields: Any, where: str, default_name: str) -> KeyEntry:
    role = fields.get("role") if isinstance(fields, dict) else None
    if role not in (None, "metrics"):
        raise ValueError(f'{where} has an unknown role. The only one is "metrics".')
    if role and fields.keys() - {"name"} != {"key", "role"}:
        raise ValueError(f"{where} only reads metrics, so it takes a key and a name, and no more.")
    if not role and (
        not isinstance(fields, dict) or fields.keys() - _OPTIONAL != {"key", "models"}
    ):
        raise ValueError(
            f"{where} must be {_ENTRY}, and no other field but {', '.join(_OPTIONAL)}."
        )
    models = fields.get("models", [])
    models = models if isinstance(models, list) else [models]
    if not all(isinstance(model, str) and model.strip() for model in models):
        raise ValueError(f"{where} must list its models as non-empty strings.")
    if not isinstance(global_priority := fields.get("global_priority", False), bool):
        raise ValueError(f"{where} must have true or false as its global_priority.")
    return KeyEntry(
        where,
        checked_key(where, fields["key"]),
        str(fields.get("name", "")).strip() or default_name,
        tuple(model.strip() for model in models),
        **{name: _limit(where, name, fields.get(name)) for name in _LIMITS},
        global_priority=global_priority,
        is_metrics_only=bool(role),
    )


def _limit(where: str, name: str, value: Any) -> Any:
    is_whole = type(value) is int or (type(value) is float and value.is_integer())  # As in 1e6.
    if value is not None and not (is_whole and 1 <= value < 2**63):
        raise ValueError(
            f"{where} must have a whole number from 1 up, with no quotes, as its {name}. For no "
            "limit, leave it out."
        )
    return value and int(value)
