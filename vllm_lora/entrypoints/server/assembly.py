"""Put a server together: its engine, its names, its metrics and its routes."""

import asyncio
from typing import NamedTuple

from fastapi import FastAPI

from vllm_lora.engine.arg_utils import AsyncEngineArgs
from vllm_lora.engine.async_llm_engine import AsyncLLMEngine
from vllm_lora.engine.preregistration import parse_lora_module
from vllm_lora.entrypoints.server.app import build_app
from vllm_lora.entrypoints.server.keys import Keys
from vllm_lora.entrypoints.server.metrics import Metrics
from vllm_lora.entrypoints.server.models import BaseModel, Models
from vllm_lora.entrypoints.server.sampling import Sampling
from vllm_lora.entrypoints.server.settings import ServerArgs, allows_updating
from vllm_lora.sampling_params import SamplingParams


class Service(NamedTuple):
    engine: AsyncLLMEngine
    app: FastAPI


def assemble(engine_args: AsyncEngineArgs, settings: ServerArgs, keys: Keys) -> Service:
    config, is_updating = engine_args.create_engine_config(), allows_updating()
    names = list(dict.fromkeys(settings.served_model_name or [config.model.model]))
    for name, _ in config.lora.modules if config.lora else ():
        if name in names:
            raise ValueError(f"The adapter {name!r} has the base model's name. Rename one of them.")
    modules = map(parse_lora_module, engine_args.lora_modules or ())
    parents = {name: parent for name, _, parent in modules}

    engine = AsyncLLMEngine(config, engine_args.logs_requests)
    try:
        asyncio.run(_warm_up(engine))
        inner = engine.llm_engine
        metrics = Metrics(inner, names[0], config.cache.prefix_caching)
        base = BaseModel(names, config.model.model)
        models = Models(engine, metrics, base, parents, settings.lora_dir)
    except BaseException:
        engine.shutdown()
        raise
    inner.observer = metrics
    sampling = Sampling(config.sampling, inner.default_sampling, engine.admission.max_model_len)
    return Service(
        engine, build_app(engine, models, metrics, sampling, keys, settings, is_updating)
    )


async def _warm_up(engine: AsyncLLMEngine) -> None:
    """Kernels compile at their first use, which should not be a client's."""
    first = list(engine.admission.preregistered.requests.values())[:1]
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
    for lora_request in None, *first:
        async for _ in engine.generate([0], params, "warm-up", lora_request):
            pass
