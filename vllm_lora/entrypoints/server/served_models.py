"""The names that requests choose between: the base model's, loaded adapters and `--lora-dir`."""

import dataclasses
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vllm_lora import checks
from vllm_lora.engine.async_llm_engine import AsyncLLMEngine
from vllm_lora.engine.thread_pools import SharedWork
from vllm_lora.entrypoints.server.auth import Caller
from vllm_lora.entrypoints.server.lora_dir import LoraDir
from vllm_lora.entrypoints.server.metrics import Metrics
from vllm_lora.entrypoints.server.protocol.errors import HttpError
from vllm_lora.entrypoints.server.protocol.responses import card_of
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.lora.request import LoRARequest
from vllm_lora.request import Adapter

logger = logging.getLogger(__name__)

_FIRST_SWEEP = 32  # Names of --lora-dir.


class ServedModel(NamedTuple):
    name: str
    lora_request: LoRARequest | None = None
    adapter: Adapter | None = None
    was_in_memory: bool = True


class ServedBase(NamedTuple):
    names: list[str]
    path: str


@dataclass
class _Version:
    """What a name was loaded as. It keeps that content, whatever becomes of the files."""

    lora_request: LoRARequest
    adapter: Adapter
    parent: str
    created: int = field(default_factory=lambda: int(time.time()))
    num_holders: int = 1  # Its name, and the requests that use it.

    def __post_init__(self) -> None:
        # A copy, because the store takes the original as a sign that a request is waiting.
        self.adapter = dataclasses.replace(self.adapter)


class ServedModels:
    """Use it on the event loop only. A name changes its meaning between two awaits, so at once."""

    def __init__(
        self,
        engine: AsyncLLMEngine,
        metrics: Metrics,
        base: ServedBase,
        parents: Mapping[str, Any],
        lora_dir: str | None,
    ) -> None:
        """`parents` has the `base_model_name` of preregistered adapters."""
        self._engine, self._metrics, self._base = engine, metrics, base
        self._started, input_processor = int(time.time()), engine.input_processor
        self._loaded = {
            name: _Version(request, adapter, self._parent(parents.get(name)))
            for name, request in input_processor.preregistered.requests.items()
            if (adapter := input_processor.resolve(request))
        }
        engine.steps.tell(engine.llm_engine.catalog.keep_all_ids)
        for version in self._loaded.values():  # Start-up may have let some of these ids go.
            name_it = engine.llm_engine.name_adapter
            engine.steps.tell(partial(name_it, version.lora_request, version.adapter))
        input_processor.preregistered.free_names()
        if lora_dir:
            input_processor.preregistered.refuse_if_fixed("--lora-dir")
        self._folder = LoraDir(lora_dir) if lora_dir else None
        self._scans = SharedWork(1, "lora-dir")  # One of thousands of folders takes seconds.
        self._ids = itertools.count(len(self._loaded) + 1)
        self._folder_ids: dict[str, int] = defaultdict(self._ids.__next__)
        self._next_sweep = _FIRST_SWEEP

    @asynccontextmanager
    async def use(self, name: str, caller: Caller) -> AsyncIterator[ServedModel]:
        """An empty name is the base model. A name that the caller may not use does not exist."""
        name = name or next(filter(caller.may_use, self._base.names), "")
        if not (name and caller.may_use(name)):
            raise unknown_model(name)
        if name in self._base.names:
            yield ServedModel(name)
        elif version := self._loaded.get(name):
            version.num_holders += 1
            try:
                adapter = self._engine.input_processor.want(version.adapter)
                yield self._model(version.lora_request, adapter, was_read=False)
            finally:
                self._release(version)
        elif path := await self._find(name):
            await self._sweep()
            lora_request = LoRARequest(name, self._folder_ids[name], str(path))
            yield self._model(lora_request, *await self._resolve(lora_request))
        else:
            raise unknown_model(name)

    async def load(self, name: str, path: str, replaces: bool) -> None:
        self._engine.input_processor.preregistered.refuse_if_fixed("Loading an adapter")
        if name != name.strip() or not name.isprintable():
            checks.invalid("lora_name", name, "printable text with no space at either end")
        if not path.strip():
            checks.invalid("lora_path", path, "the adapter's folder, Hub id or address")
        self._require_free(name, replaces)
        lora_request = LoRARequest(name, next(self._ids), path, load_inplace=True)
        if (old := self._loaded.get(name)) and old.lora_request.path == path:
            # Its files may be gone. Should this load fail, memory has the name's only copy.
            old.adapter = self._engine.input_processor.want(old.adapter)
        try:
            adapter, _ = await self._resolve(lora_request)
        except VLLMValidationError as error:
            error.parameter = "lora_path"
            raise
        version = _Version(lora_request, adapter, self._base.names[0])
        try:
            await self._engine.add_checked_lora(lora_request, adapter)
            self._require_free(name, replaces)  # Another load may have taken it meanwhile.
        except BaseException:
            self._release(version)
            raise
        replaced, self._loaded[name] = self._loaded.get(name), version
        if replaced:
            self._release(replaced)
        logger.info("Adapter %r is loaded from %r.", name, path)

    async def unload(self, name: str) -> None:
        self._engine.input_processor.preregistered.refuse_if_fixed("Unloading an adapter")
        if name in self._base.names:
            checks.invalid("lora_name", name, "an adapter's name, not the base model's")
        if name in self._loaded:
            self._release(self._loaded.pop(name))
        elif name in self._folder_ids:
            self._forget(self._folder_ids.pop(name))
        elif not await self._find(name):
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
        base, length = self._base, self._engine.input_processor.max_model_len
        cards = {name: card_of(name, base.path, None, self._started, length) for name in base.names}
        for name, version in self._loaded.items():
            cards[name] = card_of(name, version.lora_request.path, version.parent, version.created)
        for name in filter(is_wanted, in_folder):
            cards.setdefault(
                name, card_of(name, str(in_folder[name]), base.names[0], self._started)
            )
        return [card for name, card in cards.items() if is_wanted(name)]

    def _model(self, lora_request: LoRARequest, adapter: Adapter, was_read: bool) -> ServedModel:
        was_in_memory = not was_read and self._engine.llm_engine.catalog.holds(adapter.digest)
        return ServedModel(lora_request.name, lora_request, adapter, was_in_memory)

    async def _find(self, name: str) -> Path | None:
        return await self._engine.helpers.run(self._folder.find, name) if self._folder else None

    async def _sweep(self) -> None:
        """Nothing tells us that a folder has gone, so look whenever the names have doubled."""
        if self._folder and len(names := self._folder_ids) >= self._next_sweep:
            self._next_sweep = 2 * len(names)
            for name in await self._engine.helpers.run(self._folder.missing, list(names)):
                if name in names:  # It may have been unloaded meanwhile.
                    self._forget(names.pop(name))
            self._next_sweep = max(_FIRST_SWEEP, 2 * len(names))

    async def _resolve(self, lora_request: LoRARequest) -> tuple[Adapter, bool]:
        adapter, seconds = await self._engine.helpers.resolve(lora_request)
        if seconds is not None:
            self._metrics.adapter_read(seconds)
        return adapter, seconds is not None

    def _require_free(self, name: str, replaces: bool) -> None:
        if name in self._base.names:
            checks.invalid("lora_name", name, "a name that the base model does not have")
        if name in self._loaded and not replaces:
            message = f"The adapter {name!r} is already loaded. Set load_inplace to replace it."
            raise HttpError(400, message, "lora_name")

    def _release(self, version: _Version) -> None:
        version.num_holders -= 1
        if not version.num_holders:
            self._forget(version.lora_request.lora_int_id)

    def _forget(self, lora_id: int) -> None:
        self._engine.steps.tell(partial(self._engine.llm_engine.remove_lora, lora_id))

    def _parent(self, named: Any) -> str:
        return named if named in self._base.names else self._base.names[0]


def unknown_model(name: str) -> HttpError:
    shown = f"The model `{name}` does not exist." if name else "No model was named."
    return HttpError(404, f"{shown} GET /v1/models lists those that you can use.", "model")
