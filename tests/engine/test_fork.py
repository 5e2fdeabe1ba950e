"""An engine in a forked child works or says why not, and never hangs."""

import json

import pytest

from tests.support import run_python

PROGRAM = """
import asyncio, json, os, signal, sys
from vllm_lora import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from vllm_lora.lora.request import LoRARequest

model, *paths = sys.argv[1:]
adapters = [LoRARequest(path, index, path) for index, path in enumerate(paths, 1)]
params, found = SamplingParams(temperature=0, max_tokens=3), {}
settings = {"enable_lora": True, "max_cpu_loras": 1, "device": "cpu"}

def in_both(name, work):
    reader, writer = os.pipe()
    if not os.fork():
        signal.alarm(60)
        try:
            result = work()
        except Exception as error:
            result = repr(error)
        os.write(writer, json.dumps(result).encode())
        sys.exit()  # With the finalisers, which must leave the parent's engine alone.
    os.close(writer)
    found[name] = os.read(reader, 2**16).decode(), os.wait()[1], json.dumps(work())

def offline():
    outputs = llm.generate(["a b"] * len(adapters), params, use_tqdm=False, lora_request=adapters)
    return [output.outputs[0].token_ids for output in outputs]

async def generate():
    return [output.outputs[0].token_ids async for output in engine.generate("a", params, "id")][-1]

llm = LLM(model, **settings)
offline()
llm.llm_engine.add_request("holds the threads", "a b", params)
llm.llm_engine.step()
in_both("offline", offline)
engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model, **settings))
in_both("generate", lambda: asyncio.run(generate()))
in_both("check_health", lambda: asyncio.run(engine.check_health()))
in_both("add_lora", lambda: asyncio.run(engine.add_lora(adapters[0])))
in_both("list_loras", lambda: sorted(asyncio.run(engine.list_loras())))
print(json.dumps(found))
"""


@pytest.mark.slow
def test_after_a_fork(model, adapters):
    paths = [adapter.path for adapter in adapters]
    found = json.loads(run_python("-c", PROGRAM, model, *paths, OMP_NUM_THREADS="2"))
    child, status, parent = found.pop("offline")
    assert (child, status) == (parent, 0)
    for child, status, _ in found.values():
        assert "EngineDeadError" in child and "spawn" in child and status == 0
    assert len(json.loads(found["generate"][2])) == 3
