"""The names that requests choose between: the base model's, loaded adapters and `--lora-dir`."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

from vllm_lora import checks
from vllm_lora.engine.async_llm_engine import AsyncLLMEngine
from vllm_lora.engine.lora_manager import Lease
from vllm_lora.entrypoints.server.auth import Caller
from vllm_lora.entrypoints.server.fingerprint import fingerprint_of
from vllm_lora.entrypoints.server.names.folders import FolderNames
from vllm_lora.entrypoints.server.names.loaded import LoadedNames, Stored
from vllm_lora.entrypoints.server.names.versions import Versions
from vllm_lora.entrypoints.server.protocol.errors import HttpError
from vllm_lora.entrypoints.server.protocol.responses import card_of
from vllm_lora.entrypoints.server.state.folder import StateFolder
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.storage.remote import redacted

logger = logging.getLogger(__name__)

_SWEEP_SECONDS = 0.5
_SWEEP_SECONDS_A_FOLDER = 0.01  # A look at one takes about a fiftieth of that.
# How the loader and the store say where an adapter is.
_PLACE = re.compile(r""" (from|in) ('[^']*/[^']*'|"[^"]*/[^"]*")(?=:| has left memory)""")


class ServedModel(NamedTuple):
    name: str
    lease: Lease
    fingerprint: str
    reword: Callable[[str], str]  # Makes the error of a step fit for the caller to see.


class ServedBase(NamedTuple):
    names: list[str]
    path: str
    fingerprint: str


class ServedModels:
    """The server's names: what each means, who may use it, and its card.

    Use it on the event loop only. A name then changes its meaning between two awaits, so at once.
    """

    def __init__(
        self,
        engine: AsyncLLMEngine,
        base: ServedBase,
        parents: Mapping[str, Any],
        lora_dir: str | None,
        state: StateFolder,
        stored: Stored,
    ) -> None:
        """Set up the names. `parents` has the `base_model_name` of `--lora-modules` entries."""
        self._engine, self._base, self._started = engine, base, int(time.time())
        self._parents = {
            name: parent
            for name, parent in parents.items()
            if parent in base.names and name not in stored.standing
        }
        self._state, self._versions = state, Versions(engine, state.copies)
        self._loaded = LoadedNames(self._versions, stored)
        if lora_dir:
            engine.refuse_if_fixed("--lora-dir")
        folders = FolderNames(lora_dir, self._versions, state.folders)
        self._folders = folders if lora_dir else None

    async def start(self, stored: Stored) -> None:
        """Take over the preregistered names, restore the recorded ones, and delete spare copies."""
        await self._loaded.start(stored, await self._engine.hand_over_preregistered())
        for name in self._loaded.by_name.keys() & self._base.names:
            logger.warning("The restored adapter %r is hidden by the base model's name.", name)
        await self._versions.tidy()

    def close(self) -> None:
        self._versions.close()
        self._state.close()

    async def follow_folders(self) -> None:
        """Sweep `--lora-dir` for as long as the server runs."""
        while self._folders:
            num_known = self._folders.num_known
            await asyncio.sleep(max(_SWEEP_SECONDS, num_known * _SWEEP_SECONDS_A_FOLDER))
            try:
                await self._folders.sweep()
            except Exception:
                logger.exception("A sweep of --lora-dir failed.")

    def is_base(self, name: str) -> bool:
        return not name or name in self._base.names

    @asynccontextmanager
    async def use(self, name: str, caller: Caller) -> AsyncIterator[ServedModel]:
        """Lease a model. An empty name is the base; one that the caller may not use is a 404."""
        name = name or next(filter(caller.may_use, self._base.names), "")
        if not (name and caller.may_use(name)):
            raise unknown_model(name)
        reword = partial(self._reword, name, caller)
        async with AsyncExitStack() as held:
            try:
                lease = await self._lease(name, held)
            except (VLLMValidationError, HttpError) as error:
                error.args = (reword(str(error)),)  # It was logged in full where it arose.
                raise
            fingerprint = fingerprint_of(self._base.fingerprint, lease.adapter)
            yield ServedModel(name, lease, fingerprint, reword)

    async def load(self, name: str, path: str, replaces: bool) -> None:
        if name != name.strip() or not name.isprintable():
            checks.invalid("lora_name", name, "printable text with no space at either end")
        if name in self._base.names:
            checks.invalid("lora_name", name, "a name that the base model does not have")
        if not path.strip():
            checks.invalid("lora_path", path, "the adapter's folder, Hub id or address")
        try:
            await self._loaded.load(name, path, replaces)
        except VLLMValidationError as error:
            error.parameter = "lora_path" if error.parameter == "lora_request" else error.parameter
            raise
        self._parents.pop(name, None)
        logger.info("Adapter %r is loaded from %r.", name, redacted(path))

    async def unload(self, name: str) -> None:
        if name in self._base.names and name not in self._loaded.by_name:
            checks.invalid("lora_name", name, "an adapter's name, not the base model's")
        folders = self._folders
        if not (await self._loaded.unload(name) or (folders and await folders.free(name))):
            raise HttpError(404, f"The adapter {name!r} is not loaded.", "lora_name")
        logger.info("Adapter %r is unloaded.", name)

    async def cards(self, caller: Caller, only: str | None = None) -> list[dict[str, Any]]:
        def add(name: str, root: object, parent: str | None, *rest: Any) -> None:
            if name not in cards and only in (None, name) and caller.may_use(name):
                parent = parent if parent and caller.may_use(parent) else None
                cards[name] = card_of(
                    name, str(root) if caller.is_administrator else name, parent, *rest
                )

        base, in_folder = self._base, {}
        cards: dict[str, dict[str, Any]] = {}
        if self._folders and (only is None or caller.may_use(only)):
            in_folder = await self._folders.paths(only)
        for name in base.names:
            add(name, base.path, None, self._started, self._engine.max_model_len)
        for name, version in self._loaded.by_name.items():
            add(name, version.path, self._parents.get(name, base.names[0]), version.created)
        for name, folder in in_folder.items():
            add(name, folder, base.names[0], self._started)
        return list(cards.values())

    async def _lease(self, name: str, held: AsyncExitStack) -> Lease:
        if name in self._base.names:
            return Lease()
        if version := self._loaded.find(name):
            return await held.enter_async_context(self._versions.lease(version))
        if self._folders and (lease := await held.enter_async_context(self._folders.lease(name))):
            return lease
        raise unknown_model(name)

    def _reword(self, name: str, caller: Caller, message: str) -> str:
        """An adapter's error with no path in it, unless the caller is an administrator."""
        if caller.is_administrator:
            return message
        shown = _PLACE.sub("", message, count=1)
        rest = shown.replace(repr(name), "").replace(f"`{name}`", "").replace("/v1/", "")
        if "/" in rest or repr(self._base.path) in rest:
            return f"The adapter {name!r} cannot be read from its files. The server's log says why."
        return shown


def unknown_model(name: str) -> HttpError:
    shown = f"The model `{name}` does not exist." if name else "No model was named."
    return HttpError(404, f"{shown} GET /v1/models lists those that you can use.", "model")
