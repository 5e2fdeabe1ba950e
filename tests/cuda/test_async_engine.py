"""`AsyncLLMEngine` on `device="cuda"`: built on one thread, and stepped on another."""

import asyncio

import pytest

from tests.cuda.interpreter import CUDA
from tests.support import greedy, random_prompts
from vllm_lora import AsyncEngineArgs, AsyncLLMEngine

pytestmark = [*CUDA, pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def test_graphs_replay_on_the_step_loop(real_graphs, model, oracle, adapters, replays):
    small = {"kv_cache_memory_bytes": 2**22, "max_gpu_lora_bytes": 2**23, "max_num_seqs": 2}
    args = AsyncEngineArgs(model, device="cuda", enable_lora=True, **small)
    engine, chosen = AsyncLLMEngine.from_engine_args(args), [adapters[0], None]

    async def answer(prompt, adapter):
        return [out async for out in engine.generate(prompt, greedy(3), str(prompt), adapter)][-1]

    async def run():
        return await asyncio.gather(*map(answer, random_prompts([5, 3]), chosen))

    outputs = asyncio.run(run())
    engine.shutdown()
    oracle.check(outputs, chosen)
    assert replays
