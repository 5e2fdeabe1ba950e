"""API keys, and the models that each may use. No message here quotes anything that might be a
key."""

import fnmatch
import hashlib
import hmac
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_lora.storage.text import read_text

_ENTRY = 'a [[keys]] table with key = "..." and models = ["name", "prefix-*"]'


@dataclass(frozen=True)
class Caller:
    number: int  # Tells the keys apart.
    patterns: tuple[str, ...] | None  # None for an administrator.

    @property
    def is_administrator(self) -> bool:
        return self.patterns is None

    def may_use(self, model: str) -> bool:
        return self.patterns is None or any(fnmatch.fnmatchcase(model, p) for p in self.patterns)

    def cache_salt(self, own: str | None) -> str:
        """The prefix cache's salt for a request. None can choose one that another key's have."""
        return f"{self.number}:{own or ''}"


class Keys:
    def __init__(self, administrators: Sequence[str], path: str | None) -> None:
        entries: list[tuple[str, Any, tuple[str, ...] | None]]
        entries = [("--api-key", key, None) for key in dict.fromkeys(administrators)]
        entries += _read_entries(path) if path is not None else []
        self._callers: dict[bytes, Caller] = {}
        for where, key, patterns in entries:
            digest = _digest(_checked_key(where, key))
            if digest in self._callers:
                raise ValueError(f"{where} repeats an earlier key. Give each key once.")
            self._callers[digest] = Caller(len(self._callers), patterns)

    def __bool__(self) -> bool:
        return bool(self._callers)

    def identify(self, authorization: bytes) -> Caller | None:
        """The caller for an Authorization header, found in a time that no match changes."""
        if not self._callers:
            return Caller(0, None)
        scheme, _, key = authorization.strip().partition(b" ")
        digest = _digest(key.strip())
        found = [who for known, who in self._callers.items() if hmac.compare_digest(known, digest)]
        return found[0] if found and scheme.lower() == b"bearer" else None


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _checked_key(where: str, key: Any) -> bytes:
    key = key.strip() if isinstance(key, str) else ""
    if not (key and key.isascii() and key.isprintable()):
        raise ValueError(f"{where} needs a key: a non-empty string of printable ASCII characters.")
    return key.encode()


def _read_entries(path: str) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    file = f"--api-keys-file {path!r}"
    try:
        tables = tomllib.loads(read_text(path, "--api-keys-file"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        _, is_placed, place = str(error).rpartition(" (at ")
        place = f" (at {place}" if is_placed else ""
        raise ValueError(f"{file} is not valid TOML{place}. Each key is {_ENTRY}.") from None
    if tables.keys() != {"keys"} or not isinstance(tables["keys"], list) or not tables["keys"]:
        raise ValueError(f"{file} must hold one or more keys and nothing else, each {_ENTRY}.")
    for number, entry in enumerate(tables["keys"], 1):
        where = f"Entry {number} of {file}"
        if not isinstance(entry, dict) or entry.keys() - {"name"} != {"key", "models"}:
            raise ValueError(f"{where} must be {_ENTRY}, and no other field but name.")
        models = entry["models"] if isinstance(entry["models"], list) else [entry["models"]]
        if not all(isinstance(model, str) and model.strip() for model in models):
            raise ValueError(f"{where} must list its models as non-empty strings.")
        yield where, entry["key"], tuple(model.strip() for model in models)
