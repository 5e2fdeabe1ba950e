"""The HTTP response to a generation request: one JSON body, or a stream of events.

Little output is encoded at once on the event loop. More is encoded on a thread, a piece at a time
as the client takes it, so it is never all in memory and it stops when the client leaves.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any

from starlette.responses import Response, StreamingResponse

from vllm_lora.engine.outputs.output_stream import OutputStream
from vllm_lora.entrypoints.server.protocol.errors import HttpError, JsonResponse
from vllm_lora.entrypoints.server.protocol.json_parts import json_parts, to_json
from vllm_lora.entrypoints.server.protocol.responses import Answer, Json
from vllm_lora.outputs import RequestOutput

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_MAX_INLINE_COST = 2000  # Of `Answer.costs`.
_PIECE_SECONDS = 0.002
# A step gives up Python's lock at every kernel, and a busy thread would keep it each time. So a
# piece is followed by a rest as long as it took, which grows with the replies that compete.
_REST_FACTOR = 1.0
_MAX_REST_SECONDS = 0.1
_MAX_BUFFERED_BYTES = 2**20  # A longer body is sent as it is made, with no Content-Length.

RunInThread = Callable[..., Awaitable[Any]]


async def reply(
    answer: Answer,
    outputs: OutputStream,
    run: RunInThread,
    is_busy: Callable[[], object] = lambda: True,
) -> Response:
    """The response that carries `outputs`. `run(work, *arguments)` runs work on a thread, and
    `is_busy` says whether the engine has steps to make room for."""
    encoder = _Encoder(run, is_busy)
    if answer.body.stream:
        events = _events(answer, outputs, encoder)
        return StreamingResponse(events, 200, _STREAM_HEADERS, "text/event-stream")
    finished = [output async for output in outputs]
    if sum(answer.costs(finished)) <= _MAX_INLINE_COST:
        return JsonResponse(answer.whole(finished))
    pieces, start = encoder.pieces(_body_parts(answer, finished)), b""
    async for piece in pieces:
        if len(start := start + piece) > _MAX_BUFFERED_BYTES:
            return StreamingResponse(_chain(start, pieces), media_type=JsonResponse.media_type)
    return Response(start, media_type=JsonResponse.media_type)


class _Encoder:
    """Runs a generator of text on a thread, in pieces that leave the steps their time."""

    def __init__(self, run: RunInThread, is_busy: Callable[[], object]) -> None:
        self._run, self._is_busy = run, is_busy

    async def pieces(self, parts: Iterator[str]) -> AsyncIterator[bytes]:
        has_more = True
        while has_more:
            began = time.monotonic()
            piece, has_more = await self._run(_next_piece, parts)
            seconds = time.monotonic() - began
            if piece:
                yield piece
            if has_more and self._is_busy():
                await asyncio.sleep(min(seconds * _REST_FACTOR, _MAX_REST_SECONDS))


def _next_piece(parts: Iterator[str]) -> tuple[bytes, bool]:
    """The parts that one turn has time for, and whether there may be more."""
    taken, deadline = [], time.monotonic() + _PIECE_SECONDS
    for part in parts:
        taken.append(part)
        if time.monotonic() >= deadline:
            return "".join(taken).encode(), True
    return "".join(taken).encode(), False


async def _events(
    answer: Answer, outputs: OutputStream, encoder: _Encoder
) -> AsyncIterator[str | bytes]:
    is_in_event = False
    try:
        async for batch in _batches(outputs):
            if sum(answer.costs(batch)) > _MAX_INLINE_COST:
                async for piece in encoder.pieces(_event_parts(answer, batch)):
                    is_in_event = not piece.endswith(b"\n\n")
                    yield piece
            elif lines := _lines(answer.chunks(batch)):
                yield lines
        ending = _lines(answer.last_chunks())
    except Exception as error:  # The status has been sent.
        ending = "\n\n" * is_in_event + _lines([HttpError.of(error).body()])
    yield f"{ending}data: [DONE]\n\n"


async def _batches(outputs: OutputStream) -> AsyncIterator[list[RequestOutput]]:
    """No outputs, for the chunks that open a stream, and then all that are ready each time. Taken
    one by one, a backlog of small outputs would never let go of the event loop."""
    yield []
    async for output in outputs:
        yield [output, *outputs.take_ready()]


def _lines(chunks: Iterable[Json]) -> str:
    return "".join(f"data: {to_json(chunk)}\n\n" for chunk in chunks)


def _event_parts(answer: Answer, outputs: Sequence[RequestOutput]) -> Iterator[str]:
    are_small = max(answer.costs(outputs)) <= _MAX_INLINE_COST  # Then there are only many.
    yield from answer.spell_out_beams(outputs)
    for chunk in answer.chunks(outputs):
        yield "data: "
        yield from [to_json(chunk)] if are_small else json_parts(chunk)
        yield "\n\n"


def _body_parts(answer: Answer, outputs: Sequence[RequestOutput]) -> Iterator[str]:
    yield from answer.spell_out_beams(outputs)
    yield from json_parts(answer.whole(outputs))


async def _chain(start: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield start
    async for piece in rest:
        yield piece
