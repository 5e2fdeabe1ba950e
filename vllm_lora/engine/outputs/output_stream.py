"""Outputs on their way to a coroutine. Whatever it has not yet read is merged into one."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import takewhile

from vllm_lora.exceptions import GenerationError
from vllm_lora.outputs import CompletionOutput, RequestOutput
from vllm_lora.request import Request
from vllm_lora.sampling_params import RequestOutputKind


class OutputStream:
    """An async iterator over the outputs of some requests. Use it on its event loop only."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests, self.loop = requests, asyncio.get_running_loop()
        self.unfinished = {request.request_id: request for request in requests}
        self.reword: Callable[[str], str] = str  # Applied to the cause of a `GenerationError`.
        self._unread: dict[str, RequestOutput] = {}
        self._error: Exception | None = None
        self._has_news = asyncio.Event()

    def put(self, news: RequestOutput | Exception) -> None:
        if isinstance(news, Exception):
            self._error = news
        else:
            kind = self.unfinished[news.request_id].rules.params.output_kind
            older = self._unread.get(news.request_id)
            if older is not None and kind is RequestOutputKind.DELTA:
                _prepend(older, news)
            self._unread[news.request_id] = news
        self._has_news.set()

    def __aiter__(self) -> "OutputStream":
        return self

    async def __anext__(self) -> RequestOutput:
        """The next output, or `GenerationError` for a failed request, or `EngineDeadError`."""
        while not self._unread:
            if not self.unfinished:
                raise StopAsyncIteration
            if self._error:
                raise self._error
            self._has_news.clear()
            await self._has_news.wait()
        output = self._take(next(iter(self._unread)))
        if failed := _failed_sample(output):
            raise GenerationError(self.reword(str(failed.stop_reason)), [output])
        return output

    def take_ready(self) -> list[RequestOutput]:
        """The outputs that are there to be read now, up to that of a failed request."""
        ready = list(takewhile(lambda output: not _failed_sample(output), self._unread.values()))
        return [self._take(output.request_id) for output in ready]

    def _take(self, request_id: str) -> RequestOutput:
        output = self._unread.pop(request_id)
        if output.finished:
            del self.unfinished[request_id]
        return output


def _failed_sample(output: RequestOutput) -> CompletionOutput | None:
    for sample in output.outputs:
        if sample.finish_reason == "error":
            return sample
    return None


def _prepend(older: RequestOutput, newer: RequestOutput) -> None:
    samples = {sample.index: sample for sample in older.outputs}
    for sample in newer.outputs:
        if before := samples.get(sample.index):
            # In place, so that a reader who is far behind costs no more than one who is not.
            before.text += sample.text
            before.token_ids += sample.token_ids
            if before.logprobs is not None:
                before.logprobs += sample.logprobs or []
            sample.text, sample.token_ids = before.text, before.token_ids
            sample.logprobs = before.logprobs
        samples[sample.index] = sample
    newer.outputs = [samples[index] for index in sorted(samples)]
    newer.prompt_logprobs = newer.prompt_logprobs or older.prompt_logprobs
