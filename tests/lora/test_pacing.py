"""Loads rest while tokens are streamed, and at no other time."""

import asyncio
from contextlib import aclosing

import pytest

from tests.support import greedy
from tests.support.brakes import wait_until
from tests.support.internals import core_of, store_of, worker_of
from vllm_lora import AsyncEngineArgs, AsyncLLMEngine
from vllm_lora.lora import pacing
from vllm_lora.sampling_params import RequestOutputKind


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
