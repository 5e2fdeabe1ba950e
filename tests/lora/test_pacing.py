"""Loads rest while tokens are streamed, and at no other time."""

import asyncio
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from tests.support import greedy
from tests.support.brakes import wait_until
from tests.support.internals import core_of, store_of, worker_of
from vllm_lora import AsyncEngineArgs, AsyncLLMEngine
from vllm_lora.lora import pacing
from vllm_lora.sampling_params import RequestOutputKind


def rested_seconds(monkeypatch, is_streaming, num_items, item_seconds, loads=1, pause=0):
    """On a clock that only work and rests advance."""
    pacer, work, rests = pacing.Pacer(), [0], []
    clock = SimpleNamespace(monotonic=lambda: work[0] + sum(rests), thread_time=lambda: work[0])
    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr(pacer._is_quiet, "wait", rests.append)
    pacer.set_streaming(is_streaming)
    for _ in range(loads):
        for _ in pacer.begin()(range(num_items)):
            work[0] += item_seconds
        work[0] += pause
    return sum(rests)


def test_rests_are_in_proportion_to_work_up_to_a_bound(monkeypatch):
    assert rested_seconds(monkeypatch, False, 100, 1e-4) == 0
    assert 0.05 < rested_seconds(monkeypatch, True, 100, 1e-4) < 0.2
    assert 0.2 < rested_seconds(monkeypatch, True, 10_000, 1e-4) < pacing._PATIENCE_SECONDS


def test_a_queue_of_loads_rests_no_longer_than_one(monkeypatch):
    assert rested_seconds(monkeypatch, True, 300, 1e-4, loads=32) < pacing._PATIENCE_SECONDS
    assert rested_seconds(monkeypatch, True, 300, 1e-4, loads=32, pause=0.1) > 5


@pytest.mark.parametrize("kind", [RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY])
def test_the_engine_tells_when_it_streams(model, adapters, monkeypatch, kind):
    monkeypatch.setattr(pacing, "_WORK_SECONDS", 0)
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model, enable_lora=True, device="cpu"))
    is_quiet, rests, loaded = store_of(engine)._pacer._is_quiet, [], []
    monkeypatch.setattr(is_quiet, "wait", rests.append)
    execute = worker_of(engine).execute

    def load_in_a_step(step):
        if step.sequences[0].start and not loaded:
            loaded.append(core_of(engine).lora_manager.resolve(adapters[0]))
        return execute(step)

    async def run():
        async with aclosing(engine.generate("a", greedy(50, output_kind=kind), "0")) as outputs:
            async for _ in outputs:
                if loaded:  # A stream is dropped half-way.
                    break

    monkeypatch.setattr(worker_of(engine), "execute", load_in_a_step)
    asyncio.run(run())
    wait_until(is_quiet.is_set)
    engine.shutdown()
    assert loaded and bool(rests) == (kind is RequestOutputKind.DELTA)
