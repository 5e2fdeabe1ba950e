"""What every HTTP request passes through: its key, its errors, its log line, its client leaving."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_lora.entrypoints.server.auth import Caller, Keys
from vllm_lora.entrypoints.server.protocol.errors import HttpError, TooManyRequests
from vllm_lora.entrypoints.server.protocol.requests import MAX_ID_CHARACTERS
from vllm_lora.entrypoints.server.rates import Rate
from vllm_lora.entrypoints.server.settings import ServerArgs
from vllm_lora.entrypoints.server.uploads import Uploads
from vllm_lora.utils import random_uuid

access_logger = logging.getLogger("vllm_lora.access")

# A client that reads nothing for this long has hung up. Until then, it holds its queue places.
_STALL_SECONDS = 300.0
_PROBES = "/health", "/ready"  # They need no key.
# The CPU time that a key's refusals may take, and the least that one takes.
_REFUSAL_MS_PER_MINUTE, _REFUSAL_MS = 1200, 0.5
_MAX_PAUSE_SECONDS = 5
_HUNG_UP = 499  # nginx's status for a client that left before its answer began.


@dataclass
class Call:
    """One authenticated HTTP request. Routes find it in `scope["call"]`."""

    caller: Caller
    body: bytes  # Empty once it is parsed.
    body_size: int
    request_id: str | None  # From the X-Request-Id header.
    # Left when the answer is complete, has failed or has lost its client.
    held: AsyncExitStack
    num_bytes: int = 0  # The memory that the queue has counted for it.
    has_ended: bool = False  # Work on a thread may stop.
    cpu_seconds: float = 0

    def timed[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Do work on this thread, and count its time, which a refusal will have wasted."""
        began = time.thread_time()
        try:
            return work(*arguments)
        finally:
            self.cpu_seconds += time.thread_time() - began


class RequestMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        keys: Keys,
        settings: ServerArgs,
        on_refusal: Callable[[Caller, str], None],
    ) -> None:
        """Wrap the routes. `on_refusal` is given the caller and the reason of each 429."""
        self._app, self._keys, self._settings, self._on_refusal = app, keys, settings, on_refusal
        self._uploads, self._keyless_refusals = Uploads(settings.max_body_bytes), Rate()
        self._quiet_paths = settings.disable_access_log_for_endpoints.replace(" ", "").split(",")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["root_path"] = self._settings.root_path  # Routes match with it or without.
        headers, route = Headers(scope=scope), scope["path"].removeprefix(self._settings.root_path)
        given_id = headers.get("x-request-id", "")[:MAX_ID_CHARACTERS].strip()
        request_id = given_id if given_id.isascii() and given_id.isprintable() else ""
        if self._settings.enable_request_id_headers:
            request_id = request_id or random_uuid()
        caller = self._keys.identify(headers.get("authorization", "").encode("latin-1"))
        has_started, refusal = False, None

        async def send_with_id(message: Message) -> None:
            nonlocal has_started
            if not has_started:
                self._log(scope, route, message["status"], caller, request_id or given_id)
                if self._settings.enable_request_id_headers:
                    MutableHeaders(scope=message)["X-Request-Id"] = request_id
            has_started = True
            await send(message)

        try:
            if route in _PROBES:
                return await self._app(scope, receive, send_with_id)
            if caller is None:
                advice = "Send it in the header 'Authorization: Bearer KEY'."
                raise HttpError(401, f"The API key is missing or wrong. {advice}")
            if caller.is_metrics_only and route != "/metrics":
                raise HttpError(403, "This key may only read /metrics.")
            declared = int(headers.get("content-length", 0))  # The HTTP parser has checked it.
            if (body := await self._uploads.read(caller.number, declared, receive)) is not None:
                async with AsyncExitStack() as held:
                    scope["call"] = call = Call(caller, body, len(body), request_id or None, held)
                    del body
                    held.callback(setattr, call, "has_ended", True)
                    await self._until_hang_up(scope, receive, send_with_id)
        except Exception as error:
            if has_started:
                raise
            if caller and isinstance(error, TooManyRequests):
                self._on_refusal(caller, error.reason)
            refusal = HttpError.of(error).response()
        if refusal:  # Outside the handler, whose traceback holds the parsed body.
            if refusal.status_code < 500:
                await asyncio.sleep(self._pause_for(caller, scope.get("call")))
            await refusal(scope, receive, send_with_id)
        if not has_started:
            self._log(scope, route, _HUNG_UP, caller, request_id or given_id)

    def _pause_for(self, caller: Caller | None, call: Call | None) -> float:
        """How long to keep a refusal back. Nothing else paces a client that retries at once."""
        rate = caller.refusals if caller else self._keyless_refusals
        rate.set_limit(_REFUSAL_MS_PER_MINUTE)
        if rate.seconds_until(0) < _MAX_PAUSE_SECONDS:
            rate.use(_REFUSAL_MS + 1000 * (call.cpu_seconds if call else 0))
        return min(rate.seconds_until(0), _MAX_PAUSE_SECONDS)

    def _log(
        self, scope: Scope, route: str, status: int, caller: Caller | None, request_id: str
    ) -> None:
        """Write the access log's line, without the query string, which may hold a key."""
        if route not in self._quiet_paths and scope["path"] not in self._quiet_paths:
            access_logger.info(
                '%s - "%s %s HTTP/%s" %d key=%a request_id=%a',
                ":".join(map(str, scope.get("client") or ())),
                scope["method"],
                quote(scope["path"]),
                scope["http_version"],
                status,
                caller.name if caller else "",
                request_id,
            )

    async def _until_hang_up(self, scope: Scope, receive: Receive, send: Send) -> None:
        def cancel() -> None:
            if not deadline.expired():
                deadline.reschedule(0)

        async def cancel_on_hang_up() -> None:
            await receive()  # After the body, there is no other message.
            cancel()

        async def timed_send(message: Message) -> None:
            timer = asyncio.get_running_loop().call_later(_STALL_SECONDS, cancel)
            try:
                await send(message)
            finally:
                timer.cancel()

        try:
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(cancel_on_hang_up())
                try:
                    await self._app(scope, asyncio.Future, timed_send)  # Its receive never returns.
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not deadline.expired():
                raise
