"""What every HTTP request passes through: its key, its size, its errors, and its client leaving."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_lora.entrypoints.server.auth import Caller, Keys
from vllm_lora.entrypoints.server.protocol.errors import HttpError
from vllm_lora.entrypoints.server.protocol.requests import MAX_ID_CHARACTERS
from vllm_lora.entrypoints.server.settings import ServerArgs
from vllm_lora.utils import random_uuid

# A client that reads nothing for this long has hung up. Until then, it holds its queue places.
_STALL_SECONDS = 300.0


@dataclass
class Call:
    """One authenticated HTTP request. Routes find it in `scope["call"]`."""

    caller: Caller
    body: bytes
    request_id: str | None  # From the X-Request-Id header.
    # Left when the answer is complete, has failed or has lost its client.
    held: AsyncExitStack


class RequestMiddleware:
    def __init__(self, app: ASGIApp, keys: Keys, settings: ServerArgs) -> None:
        self._app, self._keys, self._settings = app, keys, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["root_path"] = self._settings.root_path  # Routes match with it or without.
        if scope["path"].removeprefix(self._settings.root_path) == "/health":
            return await self._app(scope, receive, send)
        headers, has_started = Headers(scope=scope), False
        request_id = headers.get("x-request-id", "")[:MAX_ID_CHARACTERS].strip()
        request_id = request_id if request_id.isascii() and request_id.isprintable() else ""
        if self._settings.enable_request_id_headers:
            request_id = request_id or random_uuid()

        async def send_with_id(message: Message) -> None:
            nonlocal has_started
            if not has_started and self._settings.enable_request_id_headers:
                MutableHeaders(scope=message)["X-Request-Id"] = request_id
            has_started = True
            await send(message)

        try:
            caller = self._keys.identify(headers.get("authorization", "").encode("latin-1"))
            if caller is None:
                advice = "Send it in the header 'Authorization: Bearer KEY'."
                raise HttpError(401, f"The API key is missing or wrong. {advice}")
            if (body := await self._read_body(headers, receive)) is not None:
                async with AsyncExitStack() as held:
                    scope["call"] = Call(caller, body, request_id or None, held)
                    await self._until_hang_up(scope, receive, send_with_id)
        except Exception as error:
            if has_started:
                raise
            await HttpError.of(error).response()(scope, receive, send_with_id)

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """The body, within its size limit, or None if the client has left."""
        limit, body = self._settings.max_body_bytes, bytearray()
        declared = int(headers.get("content-length", 0))  # The HTTP parser has checked it.
        while max(declared, len(body)) <= limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= limit:
                return bytes(body)
        advice = "Send less, or raise the server's --max-body-bytes."
        raise HttpError(413, f"The request's body is larger than {limit} bytes. {advice}")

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
