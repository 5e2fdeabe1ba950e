"""The names that requests choose between: the base model's, loaded adapters and `--lora-dir`."""

import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

from vllm_lora import checks
from vllm_lora.engine.async_llm_engine import AsyncLLMEngine
from vllm_lora.engine.lora_manager import Lease, NamedAdapter
from vllm_lora.engine.thread_pools import SharedWork
from vllm_lora.entrypoints.server.auth import Caller
from vllm_lora.entrypoints.server.lora_dir import LoraDir
from vllm_lora.entrypoints.server.protocol.errors import HttpError
from vllm_lora.entrypoints.server.protocol.responses import card_of
from vllm_lora.exceptions import VLLMValidationError

logger = logging.getLogger(__name__)

_FIRST_SWEEP = 32  # Names.


class ServedModel(NamedTuple):
    name: str
    lease: Lease


class ServedBase(NamedTuple):
    names: list[str]
    path: str


class ServedModels:
    """The server's view of the engine's names: who may use each, its card, and `--lora-dir`.

    Use it on the event loop only. A name then changes its meaning between two awaits, so at once.
    """

    def __init__(
        self,
        engine: AsyncLLMEngine,
        base: ServedBase,
        parents: Mapping[str, Any],
        lora_dir: str | None,
    ) -> None:
        """Set up the names. `parents` has the `base_model_name` of preregistered adapters."""
        if lora_dir:
            engine.refuse_if_fixed("--lora-dir")
        self._engine, self._base, self._started = engine, base, int(time.time())
        self._parents = {name: parent for name, parent in parents.items() if parent in base.names}
        self._folder = LoraDir(lora_dir) if lora_dir else None
        self._scans = SharedWork(1, "lora-dir")  # One of thousands of folders takes seconds.
        self._next_sweep = _FIRST_SWEEP

    @asynccontextmanager
    async def use(self, name: str, caller: Caller) -> AsyncIterator[ServedModel]:
        """Lease a model. An empty name is the base; one that the caller may not use is a 404."""
        name = name or next(filter(caller.may_use, self._base.names), "")
        if not (name and caller.may_use(name)):
            raise unknown_model(name)
        if name in self._base.names:
            yield ServedModel(name, Lease())
            return
        if loaded := self._loaded(name):
            path: str | Path | None = loaded.lora_request.path
        elif path := await self._find(name):
            await self._sweep()
        else:
            raise unknown_model(name)
        async with self._engine.lease_name(name, str(path)) as lease:
            yield ServedModel(name, lease)

    async def load(self, name: str, path: str, replaces: bool) -> None:
        if name != name.strip() or not name.isprintable():
            checks.invalid("lora_name", name, "printable text with no space at either end")
        if name in self._base.names:
            checks.invalid("lora_name", name, "a name that the base model does not have")
        if not path.strip():
            checks.invalid("lora_path", path, "the adapter's folder, Hub id or address")
        try:
            await self._engine.load_name(name, path, replaces)
        except VLLMValidationError as error:
            error.parameter = "lora_path" if error.parameter == "lora_request" else error.parameter
            raise
        self._parents.pop(name, None)
        logger.info("Adapter %r is loaded from %r.", name, path)

    async def unload(self, name: str) -> None:
        if name in self._base.names:
            checks.invalid("lora_name", name, "an adapter's name, not the base model's")
        if not (self._engine.unload_name(name) or await self._find(name)):
            raise HttpError(404, f"The adapter {name!r} is not loaded.", "lora_name")
        logger.info("Adapter %r is unloaded.", name)

    async def cards(self, caller: Caller, only: str | None = None) -> list[dict[str, Any]]:
        def is_wanted(name: str) -> bool:
            return only in (None, name) and caller.may_use(name)

        in_folder = {}
        if self._folder and only is None:
            in_folder = await self._scans.run(None, self._folder.list)
        elif only and is_wanted(only) and (found := await self._find(only)):
            in_folder = {only: found}
        base, length = self._base, self._engine.max_model_len
        cards = {name: card_of(name, base.path, None, self._started, length) for name in base.names}
        for name, named in self._engine.adapter_names.items():
            if named.adapter:
                parent = self._parents.get(name, base.names[0])
                cards[name] = card_of(name, named.lora_request.path, parent, named.created)
        for name in filter(is_wanted, in_folder):
            cards.setdefault(
                name, card_of(name, str(in_folder[name]), base.names[0], self._started)
            )
        return [card for name, card in cards.items() if is_wanted(name)]

    def _loaded(self, name: str) -> NamedAdapter | None:
        named = self._engine.adapter_names.get(name)
        return named if named and named.adapter else None

    async def _find(self, name: str) -> Path | None:
        return await self._engine.run_in_thread(self._folder.find, name) if self._folder else None

    async def _sweep(self) -> None:
        """Forget the names of deleted folders. Nothing announces those, so look whenever the number
        of names has doubled."""
        if self._folder and len(names := self._engine.adapter_names) >= self._next_sweep:
            self._next_sweep = 2 * len(names)
            in_folder = [name for name in names if not self._loaded(name)]
            for name in await self._engine.run_in_thread(self._folder.missing, in_folder):
                if not self._loaded(name):  # It may have been loaded meanwhile.
                    self._engine.unload_name(name)
            self._next_sweep = max(_FIRST_SWEEP, 2 * len(names))


def unknown_model(name: str) -> HttpError:
    shown = f"The model `{name}` does not exist." if name else "No model was named."
    return HttpError(404, f"{shown} GET /v1/models lists those that you can use.", "model")
