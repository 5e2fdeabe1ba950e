"""The stored names: one JSON file for each, which changes whole or not at all."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from vllm_lora.storage.atomic import DRAFT_SUFFIX, replace_durably
from vllm_lora.storage.text import read_json_object

_HASH = re.compile(r"[0-9a-f]{64}")


class Record(NamedTuple):
    """What a name means. These fields are stored format 1."""

    name: str
    path: str  # Where it was loaded from.
    created: int
    copy: str | None  # The hash of its files. None for a --lora-modules name that was unloaded.
    # The name's --lora-modules entry when this was written: its path, and the hash of its files.
    flag_path: str | None = None
    flag_hash: str | None = None


class Records:
    """A folder of records. With None for the folder, nothing is recorded."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def read(self) -> tuple[list[Record], dict[str, str]]:
        """The records, oldest first, and the fault of each unreadable one, by its file's name."""
        records, faults = [], {}
        for path in self.folder.iterdir() if self.folder else ():
            if path.suffix == DRAFT_SUFFIX:  # What a killed process left.
                path.unlink()
            elif _HASH.fullmatch(path.stem):
                try:
                    records.append(_parse(path))
                except ValueError as error:
                    faults[path.name] = str(error)
        return sorted(records, key=lambda record: (record.created, record.name)), faults

    def write(self, name: str, record: Record | None) -> None:
        """Store a name's record durably, or delete it. After an `OSError`, the old one stands."""
        if self.folder:
            content = None if record is None else json.dumps(record._asdict()).encode() + b"\n"
            replace_durably(self.folder / file_name_of(name), content)


def file_name_of(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest() + ".json"


def _parse(path: Path) -> Record:
    fields, kinds = read_json_object(path), Record.__annotations__
    if fields.keys() == kinds.keys() and all(isinstance(fields[key], kinds[key]) for key in kinds):
        record = Record(**fields)
        is_whole = record.flag_path if record.copy is None else _HASH.fullmatch(record.copy)
        if is_whole and file_name_of(record.name) == path.name:
            return record
    raise ValueError(f"{os.fspath(path)!r} does not hold that name's record")
