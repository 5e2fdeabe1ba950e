"""The thread that owns an `LLMEngine`: it runs steps, and between them what other threads ask."""

import asyncio
import logging
import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from vllm_lora.engine.llm_engine import LLMEngine
from vllm_lora.engine.outputs.output_stream import OutputStream
from vllm_lora.exceptions import EngineDeadError
from vllm_lora.outputs import RequestOutput
from vllm_lora.platforms.interface import LoadPacer

logger = logging.getLogger(__name__)

_Delivery = tuple[OutputStream, RequestOutput | Exception]
_FORKED = (
    "This engine was started before a fork, which its threads do not survive. Build it in the "
    "process that uses it, and start child processes with spawn."
)


class StepLoop:
    """Runs an engine's steps on a thread. Any thread may call its methods, and none of them waits.
    An exception in a call goes to its caller, and one in a step ends the loop."""

    def __init__(
        self, engine: LLMEngine, on_end: Callable[[Callable[[], Exception]], None]
    ) -> None:
        """Start the thread. When it ends, `on_end` is given `dead_error`, perhaps more than
        once."""
        self._engine, self._on_end = engine, on_end
        cache = engine.lora_manager.cache
        self._pacer = cache if isinstance(cache, LoadPacer) else None
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._calls = queue.SimpleQueue()
        self._streams: dict[str, OutputStream] = {}  # By the id of an unfinished request.
        self.cause_of_end: str | None = None
        self.fault: BaseException | None = None  # None if it was asked to stop.
        self.busy_since: float | None = None  # When the current step or call began.
        self.thread = threading.Thread(target=self._run, name="step-loop", daemon=True)
        self.thread.start()
        self._process_id = os.getpid()

    @property
    def is_forked(self) -> bool:
        """Whether this is a child's copy, which has no thread and may have locks held for good."""
        return os.getpid() != self._process_id

    @property
    def is_running(self) -> bool:
        return self.cause_of_end is None and not self.is_forked

    def call[T](self, function: Callable[[], T]) -> "Future[T]":
        """Run a function before the next step, after those that were queued earlier."""
        future: Future[T] = Future()
        if self.is_forked:
            future.set_exception(self.dead_error())
            return future
        self._calls.put((function, future))
        if self.cause_of_end:  # The thread may have emptied the queue for the last time.
            self._refuse_calls()
        return future

    def tell(self, function: Callable[[], object]) -> None:
        """Queue a call that nobody waits for, and log any exception."""

        def logged() -> None:
            try:
                function()
            except Exception:
                logger.exception("A call between two steps failed.")

        self.call(logged)

    def submit(self, stream: OutputStream) -> "Future[None]":
        """Queue the stream's requests. If that fails, `drop` it."""

        def submit_all() -> None:
            for request in stream.requests:
                self._engine.submit(request)
                self._streams[request.request_id] = stream

        return self.call(submit_all)

    def drop(self, stream: OutputStream) -> None:
        """Abort the requests of a stream whose reader has gone."""

        def drop_own() -> None:
            ids = (request.request_id for request in stream.requests)
            own = [request_id for request_id in ids if self._streams.get(request_id) is stream]
            self._engine.abort_request(own)
            for request_id in own:
                del self._streams[request_id]

        self.tell(drop_own)

    def abort(self, request_ids: Iterable[str]) -> "Future[None]":
        """Abort requests, and give their readers one last output."""
        return self.call(lambda: self._route(self._engine.cut_short(request_ids)))

    def stop(self) -> None:
        """End the loop. Those who wait are told at once, however long the current step takes."""
        self.cause_of_end = self.cause_of_end or "The engine was shut down."
        self._announce_end()
        self._calls.put(None)

    def dead_error(self) -> EngineDeadError:
        error = EngineDeadError(_FORKED if self.is_forked else self.cause_of_end)
        error.__cause__ = self.fault
        return error

    def _run(self) -> None:
        try:
            while self._run_calls():
                self.busy_since = time.monotonic()
                outputs = self._engine.step()
                self._set_streaming(not all(output.finished for output in outputs))
                self._route(outputs)
        except BaseException as error:
            logger.exception("The engine has died.")
            self.fault = error
            # The exception's text stays in the log: it may hold another request's data.
            self.cause_of_end = f"The engine has died of {type(error).__name__}; see its log."
        self._set_streaming(False)
        self._announce_end()
        self._streams.clear()
        self._engine.close()

    def _set_streaming(self, is_streaming: bool) -> None:
        if self._pacer is not None:
            self._pacer.set_streaming(is_streaming)

    def _announce_end(self) -> None:
        self._refuse_calls()
        _deliver((stream, self.dead_error()) for stream in set(self._streams.copy().values()))
        self._on_end(self.dead_error)

    def _run_calls(self) -> bool:
        """Run the calls that are queued now, and no later ones, so that a flood cannot hold up the
        steps. Sleeps while there is nothing to do. Returns whether to go on."""
        count = self._calls.qsize()
        while not self.cause_of_end and (count > 0 or not self._engine.has_unfinished_requests()):
            count -= 1
            if count < 0:  # The last streams may have been dropped since the step.
                self._set_streaming(False)
            # With a time-out, because once the loop is to end, `call` empties the queue too.
            call = self.busy_since = None
            with suppress(queue.Empty):
                call = self._calls.get(timeout=1)
            self.busy_since = time.monotonic()
            if call:
                _fulfil(*call)
            if count < 0:  # It was idle. Otherwise the next step finds out.
                self._engine.check_health()
        return not self.cause_of_end

    def _refuse_calls(self) -> None:
        with suppress(queue.Empty):
            while True:
                call = self._calls.get_nowait()
                if call and call[1].set_running_or_notify_cancel():
                    call[1].set_exception(self.dead_error())

    def _route(self, outputs: list[RequestOutput]) -> None:
        take, look = self._streams.pop, self._streams.__getitem__
        _deliver(((take if out.finished else look)(out.request_id), out) for out in outputs)


def _fulfil[T](function: Callable[[], T], future: "Future[T]") -> None:
    """Give the future the function's result or exception, unless it was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)


def _deliver(deliveries: Iterable[_Delivery]) -> None:
    """Hand outputs to their streams, with one wake-up for each event loop."""
    by_loop: dict[asyncio.AbstractEventLoop, list[_Delivery]] = defaultdict(list)
    for delivery in deliveries:
        by_loop[delivery[0].loop].append(delivery)
    for loop, own in by_loop.items():
        with suppress(RuntimeError):  # It was closed, and nobody reads.
            loop.call_soon_threadsafe(_put_all, own)


def _put_all(deliveries: list[_Delivery]) -> None:
    for stream, news in deliveries:
        stream.put(news)
