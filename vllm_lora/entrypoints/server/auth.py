"""API keys: who is calling, what they may use, and following the keys file as it changes."""

import fnmatch
import hashlib
import hmac
import itertools
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from vllm_lora.entrypoints.server.keys_file import KeyEntry, checked_key, parse_entries
from vllm_lora.entrypoints.server.rates import Rate
from vllm_lora.storage.text import read_text

logger = logging.getLogger(__name__)

_SHORTEST_SECRET = 8  # A shorter key may be part of a name by chance.


@dataclass(frozen=True, eq=False)
class Caller:
    """What one key allows. Its number and its rates outlast changes of the keys file."""

    number: int
    name: str
    patterns: tuple[str, ...] | None = None  # None for an administrator.
    max_concurrent_sequences: int | None = None
    global_priority: bool = False
    is_metrics_only: bool = False
    requests: Rate = field(default_factory=Rate)
    tokens: Rate = field(default_factory=Rate)
    refusals: Rate = field(default_factory=Rate)

    @property
    def is_administrator(self) -> bool:
        return self.patterns is None

    def may_use(self, model: str) -> bool:
        return self.patterns is None or any(fnmatch.fnmatchcase(model, p) for p in self.patterns)

    def cache_salt(self, own: str | None) -> str:
        """The prefix cache's salt for a request. None can choose one that another key's have."""
        return f"{self.number}:{own or ''}"


@dataclass(frozen=True)
class Tenant:
    """Whose share a request counts against: its key's or, on a server with none, its adapter's."""

    id: int | str
    caller: Caller = field(compare=False)


class Keys:
    """The callers of `--api-key` and `--api-keys-file`."""

    def __init__(self, administrators: Sequence[str], path: str | None) -> None:
        self._administrators = [
            KeyEntry("--api-key", checked_key("--api-key", key), f"admin-{number}", None)
            for number, key in enumerate(dict.fromkeys(administrators), 1)
        ]
        self.path, self._numbers = path, itertools.count()
        self._anyone = None if administrators or path is not None else Caller(0, "anonymous")
        self._callers: dict[bytes, Caller] = {}
        self.problem: str | None = None  # Why the file as it is now is not in force.
        # The file's text, or the error of reading it: as last applied, and as last seen.
        self._applied = self._seen = text = (
            "" if path is None else read_text(path, "--api-keys-file")
        )
        self._apply([] if path is None else list(parse_entries(text, path, may_be_empty=False)))
        self._can_read_again = path is not None and os.path.isfile(os.path.expanduser(path))

    def __bool__(self) -> bool:
        """Whether a key is needed. No change of the file ends that."""
        return self._anyone is None

    def identify(self, authorization: bytes) -> Caller | None:
        """The caller for an Authorization header, found in a time that no match changes."""
        scheme, _, key = authorization.strip().partition(b" ")
        digest = _digest(key.strip())
        found = [who for known, who in self._callers.items() if hmac.compare_digest(known, digest)]
        return found[0] if found and scheme.lower() == b"bearer" else self._anyone

    def refresh(self, at_once: bool = False) -> None:
        """Apply the file if it has changed. Unless `at_once`, it must read the same twice running,
        since half a file may be valid and yet lack keys or limits. Call it on one thread."""
        if not (self.path and self._can_read_again):
            if at_once:
                logger.warning("There is no --api-keys-file that can be read again.")
            return
        try:
            text, problem = read_text(self.path, "--api-keys-file"), None
        except ValueError as error:
            text = problem = str(error)
        is_still, self._seen = text == self._seen, text
        if not (at_once or (is_still and text != self._applied)):
            return
        self._applied = text
        try:
            if not problem:
                self._apply(list(parse_entries(text, self.path, may_be_empty=True)))
        except ValueError as error:
            problem = str(error)
        self.problem = problem
        if problem:
            logger.error("%s The last good keys stay in force.", problem)
        else:
            count = len(self._callers) - len(self._administrators)
            logger.info("--api-keys-file was read again, and has %d keys.", count)

    def _apply(self, from_file: list[KeyEntry]) -> None:
        entries: dict[bytes, KeyEntry] = {}
        for entry in *self._administrators, *from_file:
            if entries.setdefault(_digest(entry.key.encode()), entry) is not entry:
                raise ValueError(f"{entry.where} repeats an earlier key. Give each key once.")
        self._callers = {digest: self._caller(digest, entry) for digest, entry in entries.items()}

    def _caller(self, digest: bytes, entry: KeyEntry) -> Caller:
        old = self._callers.get(digest) or Caller(next(self._numbers), "")
        old.requests.set_limit(entry.requests_per_minute)
        old.tokens.set_limit(entry.tokens_per_minute)
        is_secret = entry.key == entry.name or (
            len(entry.key) >= _SHORTEST_SECRET and entry.key in entry.name
        )
        return replace(
            old,
            name=f"unnamed-{old.number}" if is_secret else entry.name,
            patterns=entry.patterns,
            max_concurrent_sequences=entry.max_concurrent_sequences,
            global_priority=entry.global_priority,
            is_metrics_only=entry.is_metrics_only,
        )


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
