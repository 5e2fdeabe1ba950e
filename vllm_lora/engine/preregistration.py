"""Adapters that are named when the engine starts, so that requests can choose them by name."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_lora import checks
from vllm_lora.config import LoraModule
from vllm_lora.exceptions import LoRAAdapterNotFoundError
from vllm_lora.lora.request import LoRARequest

logger = logging.getLogger(__name__)

_HOW = "lora_modules=[{'name': ..., 'path': ...}]"
_FIXED = (
    "This device compiles its adapters into the model, so all must be preregistered when the "
    f"engine starts, with {_HOW}"
)
_MAX_LISTED = 20


class Preregistered:
    """Their ids count from 1, in the order given. If `is_fixed`, no other adapter can be served."""

    def __init__(self, modules: Sequence[LoraModule], is_fixed: bool) -> None:
        self.is_fixed = is_fixed
        self.requests = {
            name: LoRARequest(name, lora_id, _anchored(path))
            for lora_id, (name, path) in enumerate(modules, 1)
        }
        self._warned: set[str] = set()

    def look_up(self, given: LoRARequest) -> LoRARequest:
        """The request with its registered id and path; itself, if its name is not registered."""
        known = self.requests.get(str(given.name))
        if known is None:
            if self.is_fixed or not given.path.strip():
                raise self._unknown(given.name)
            return given
        if given.load_inplace:
            self.refuse_if_fixed("load_inplace")
        is_elsewhere = given.path.strip() and given.path != known.path
        if is_elsewhere and known.name not in self._warned and _anchored(given.path) != known.path:
            self._warned.add(known.name)
            logger.warning(
                "Adapter %r is preregistered from %r, so a request's path %r is not used.",
                known.name,
                known.path,
                given.path,
            )
        return LoRARequest(known.name, known.adapter_id, known.path, None, given.load_inplace)

    def id_of(self, given: LoRARequest) -> int:
        return self.requests.get(str(given.name), given).lora_int_id

    def free_names(self) -> None:
        """For a server, which gives names their meaning itself."""
        if not self.is_fixed:
            self.requests = {}

    def refuse_if_fixed(self, action: str) -> None:
        if self.is_fixed:
            checks.unsupported(action, f"{_FIXED}. To change them, start a new engine.")

    def _unknown(self, name: Any) -> LoRAAdapterNotFoundError:
        listed = checks.listed(list(self.requests), _MAX_LISTED)
        advice = _FIXED if self.is_fixed else f"Give its path, or preregister it with {_HOW}"
        return LoRAAdapterNotFoundError(
            f"Adapter {name!r} is not preregistered. {advice}. Registered: {listed or 'none'}.",
            parameter="lora_request",
        )


def _anchored(path: str) -> str:
    """So that a later change of working directory does not change the adapter."""
    return str(Path(path).absolute()) if os.path.exists(path) else path
