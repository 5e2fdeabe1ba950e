"""The `lora_modules` argument: adapters that are named when the engine starts."""

import json
import os
from collections.abc import Mapping
from typing import Any

from vllm_lora import checks
from vllm_lora.config import LoraModule
from vllm_lora.exceptions import VLLMValidationError

_ENTRY = "{'name': NAME, 'path': PATH} or 'NAME=PATH'"


def parse_lora_modules(*lists: Any) -> tuple[LoraModule, ...]:
    paths: dict[str, str] = {}
    for entries in lists:
        for entry in checks.items("lora_modules", entries) if entries is not None else ():
            name, path, _ = parse_lora_module(entry)
            if paths.setdefault(name, path) != path:
                checks.invalid("lora_modules", name, "a list in which each name has one path")
    return tuple(map(LoraModule._make, paths.items()))


def parse_lora_module(entry: Any) -> tuple[str, str, Any]:
    """One entry's name, path and `base_model_name`, if it has one."""
    fields = entry
    if isinstance(entry, str) and entry.lstrip().startswith("{"):
        try:
            fields = json.loads(entry)
        except (ValueError, RecursionError) as error:
            checks.invalid("lora_modules", entry, f"a list of {_ENTRY} (as JSON: {error})")
    elif isinstance(entry, str):
        fields = dict(zip(("name", "path"), entry.split("=", 1), strict=False))
    elif not isinstance(entry, Mapping):
        fields = {key: getattr(entry, key, None) for key in ("name", "path")}
    for key in fields.keys() - {"name", "path", "base_model_name"}:
        if fields[key] is not None and fields[key] is not False:
            message = f"The key {key!r} in lora_modules is not supported. Give {_ENTRY}."
            raise VLLMValidationError(message, parameter="lora_modules")
    name, path = fields.get("name"), fields.get("path")
    path = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not all(isinstance(text, str) and text.strip() for text in (name, path)):
        checks.invalid("lora_modules", entry, f"a list of {_ENTRY}")
    return str(name), str(path), fields.get("base_model_name")
