"""The HTTP response to a generation request: one JSON body, or a stream of events."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from starlette.responses import Response, StreamingResponse

from vllm_lora.engine.outputs.output_stream import OutputStream
from vllm_lora.entrypoints.server.protocol.errors import HttpError, JsonResponse, to_json
from vllm_lora.entrypoints.server.protocol.responses import Answer

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

RunInThread = Callable[..., Awaitable[Any]]


async def reply(answer: Answer, outputs: OutputStream, run: RunInThread) -> Response:
    """The response that carries `outputs`. `run(work, *arguments)` runs work on a thread."""
    if answer.body.stream:
        events = _events(answer, outputs)
        return StreamingResponse(events, 200, _STREAM_HEADERS, "text/event-stream")
    finished = [output async for output in outputs]
    return await run(lambda: JsonResponse(answer.whole(finished)))


async def _events(answer: Answer, outputs: OutputStream) -> AsyncIterator[str]:
    def lines(chunks: Iterable[dict[str, Any]]) -> str:
        return "".join(f"data: {to_json(chunk)}\n\n" for chunk in chunks)

    try:
        if opening := lines(answer.first_chunks()):
            yield opening
        async for output in outputs:
            yield lines(answer.chunks(output))
        ending = lines(answer.last_chunks())
    except Exception as error:  # The status has been sent.
        ending = lines([HttpError.of(error).body()])
    yield f"{ending}data: [DONE]\n\n"
