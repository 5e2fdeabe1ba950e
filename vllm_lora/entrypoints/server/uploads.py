"""Reading request bodies, within limits on each one's size and time, and on their sum."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from starlette.types import Receive

from vllm_lora.entrypoints.server.protocol.errors import HttpError, TooManyRequests

_IDLE_SECONDS = 30.0
_LARGEST_BODIES = 8  # Unfinished ones may hold as many bytes as this many of the largest.


@dataclass(eq=False)
class _Upload:
    key_number: int
    deadline: asyncio.Timeout
    content: bytearray = field(default_factory=bytearray)
    is_dropped: bool = False


class Uploads:
    """The bodies that are still arriving. When they hold too much, the key that holds the most
    loses its largest, so bodies that never finish keep no smaller one out."""

    def __init__(self, max_body_bytes: int) -> None:
        self._limit, self._num_bytes = max_body_bytes, 0
        self._uploads: dict[_Upload, None] = {}  # Oldest first.

    async def read(self, key_number: int, declared: int, receive: Receive) -> bytes | None:
        """The body, or None if the client has left. `declared` is its Content-Length."""
        upload = _Upload(key_number, asyncio.timeout(None))
        self._uploads[upload] = None
        try:
            async with upload.deadline:
                return await self._read(upload, declared, receive)
        except TimeoutError:
            if upload.is_dropped:
                raise _too_many() from None
            message = f"Nothing of the request's body came for {_IDLE_SECONDS:g} seconds."
            raise HttpError(
                408, f"{message} Check its Content-Length, and send it again."
            ) from None
        finally:
            self._forget(upload)

    async def _read(self, upload: _Upload, declared: int, receive: Receive) -> bytes | None:
        while max(declared, len(upload.content)) <= self._limit:
            upload.deadline.reschedule(asyncio.get_running_loop().time() + _IDLE_SECONDS)
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            if not upload.is_dropped:
                upload.content += (piece := message.get("body", b""))
                self._num_bytes += len(piece)
            while message.get("more_body") and self._num_bytes > _LARGEST_BODIES * self._limit:
                self._drop_one()
            if upload.is_dropped:
                raise _too_many()
            if not message.get("more_body") and len(upload.content) <= self._limit:
                return bytes(upload.content)
        advice = "Send less, or raise the server's --max-body-bytes."
        raise HttpError(413, f"The request's body is larger than {self._limit} bytes. {advice}")

    def _drop_one(self) -> None:
        by_key: Counter[int] = Counter()
        for upload in self._uploads:
            by_key[upload.key_number] += len(upload.content)
        victim = max(self._uploads, key=lambda one: (by_key[one.key_number], len(one.content)))
        victim.is_dropped = True
        self._forget(victim)
        if not victim.deadline.expired():
            victim.deadline.reschedule(0)

    def _forget(self, upload: _Upload) -> None:
        self._uploads.pop(upload, None)
        self._num_bytes -= len(upload.content)
        upload.content.clear()


def _too_many() -> HttpError:
    return TooManyRequests("uploads", "Too many large request bodies are arriving at once.")
