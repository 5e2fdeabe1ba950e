"""Serve from host memory on the processor's cores."""

import os
from typing import TYPE_CHECKING

from vllm_lora import checks
from vllm_lora.config import EngineConfig
from vllm_lora.platforms import Worker
from vllm_lora.prompt_lookup import read_prompt_lookup

if TYPE_CHECKING:
    from vllm_lora.lora.store import AdapterStore
    from vllm_lora.model_loader.info import ModelInfo
    from vllm_lora.parallel.messages import RankInfo
    from vllm_lora.runtime.adapters import AdapterSource


class CpuPlatform:
    accepts: tuple[str, ...] = "speculative", "tensor_parallel_size"

    def check_config(self, config: EngineConfig) -> None:
        _kv_bytes(config)
        read_prompt_lookup(config.speculative)

    def why_unavailable(self) -> str | None:
        return None

    def build_resolver(self, config: EngineConfig, model: "ModelInfo") -> "AdapterStore":
        from vllm_lora.runtime.adapters import build_store

        return build_store(model, config, shares_cores=True)

    def build_worker(
        self, config: EngineConfig, model: "ModelInfo", resolver: "AdapterStore | None"
    ) -> Worker:
        from vllm_lora.parallel.worker import ParallelWorker, count_ranks
        from vllm_lora_cpu.worker import CpuWorker

        if count_ranks(config, model) > 1:
            return ParallelWorker(config, model, resolver, _build_rank)
        return CpuWorker(config, model, resolver, _kv_bytes(config))


def _build_rank(
    config: EngineConfig, model: "ModelInfo", shards: "AdapterSource | None", rank_info: "RankInfo"
) -> Worker:
    from vllm_lora.parallel import collectives
    from vllm_lora_cpu.worker import CpuWorker

    return CpuWorker(config, model, shards, _kv_bytes(config), collectives.join(rank_info))


def _kv_bytes(config: EngineConfig) -> int | None:
    """The KV memory that the user asked for, if any."""
    name = "VLLM_CPU_KVCACHE_SPACE"
    setting = os.environ.get(name, "").strip()
    if config.cache.memory_bytes or not setting:
        return config.cache.memory_bytes
    try:
        gibibytes = checks.number(name, float(setting), 0)
    except ValueError:
        checks.invalid(name, setting, "a number of GiB, such as 4 or 0.5")
    return int(gibibytes * 2**30) if gibibytes else None
