"""The CPU worker."""

import logging
from contextlib import nullcontext
from typing import Any

import psutil
import torch

from vllm_lora.config import EngineConfig
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.host.cores import ThreadCount, usable_cores
from vllm_lora.host.imports import quick_imports
from vllm_lora.host.memory import available_host_bytes
from vllm_lora.host.openmp import at_most
from vllm_lora.layers.shard import SINGLE_RANK, TPGroup
from vllm_lora.model_loader.info import ModelInfo
from vllm_lora.model_loader.weights import load_model, serving_type
from vllm_lora.prompt_lookup import read_prompt_lookup
from vllm_lora.runtime.adapters import AdapterSource, HostAdapters
from vllm_lora.runtime.kv_cache import KVSpec
from vllm_lora.runtime.runner import ModelRunner
from vllm_lora.runtime.worker import TorchWorker
from vllm_lora.step import Capacity, Step, StepResult
from vllm_lora_cpu.replay import Replayer
from vllm_lora_kernels.reference import ReferenceOps
from vllm_lora_kernels.transfers import Transfers

logger = logging.getLogger(__name__)

_MAX_NUM_SEQS = 256
# Larger steps are no faster here: they only take more memory and delay running requests.
_MAX_NUM_BATCHED_TOKENS = 512
# On two Zen 5 cores, 8 rows take 1.4 times as long as one, and give 57% of a full batch's rate.
_CHEAP_TOKENS = 6
_STREAM_STEP_SECONDS = 0.025
# By default the KV cache takes this part of the memory left after the weights, up to a cap.
_KV_FRACTION, _KV_CAP_BYTES = 0.25, 4 * 2**30


class CpuWorker(TorchWorker):
    """Sizes the KV cache, holds adapters and runs steps on the host's cores."""

    def __init__(
        self,
        config: EngineConfig,
        info: ModelInfo,
        store: AdapterSource | None,
        kv_bytes: int | None,
        group: TPGroup = SINGLE_RANK,
    ) -> None:
        self._config, self._info, self._kv_bytes, self._group = config, info, kv_bytes, group
        if store and config.lora:
            self._adapters = HostAdapters(store, config.lora.max_loras)

    def load(self) -> Capacity:
        num_threads = min(torch.get_num_threads(), usable_cores())
        with at_most(num_threads), quick_imports():
            capacity = self._load(num_threads)
        self._threads, self._has_run = ThreadCount(num_threads), False
        return capacity

    def execute(self, step: Step) -> StepResult:
        self._ops.num_threads = num_threads = self._threads.now()
        # The first step loads or compiles most of the kernels.
        with at_most(num_threads), nullcontext() if self._has_run else quick_imports():
            self._has_run |= bool(step.sequences)
            return super().execute(step)

    def _load(self, num_threads: int) -> Capacity:
        config, device = self._config, torch.device("cpu")
        dtype = serving_type(self._info, config.model)
        # Whoever pays for a float32 cache wants no rounding at all.
        may_round = config.cache.dtype != "float32"
        self._ops = ops = _choose_ops(config.kernels, num_threads, may_round)
        model = load_model(self._info, config.model, dtype, ops, device, self._group)
        is_tuned = not isinstance(ops, ReferenceOps)
        # Not float16, which alone moves SmolLM2's log-probabilities by up to 0.025.
        auto_type = torch.int16 if is_tuned and dtype != torch.float32 else torch.float32
        kv = KVSpec(model, config.cache, auto_type)
        max_num_seqs = config.scheduler.max_num_seqs or _MAX_NUM_SEQS
        num_blocks = self._num_blocks(kv, max_num_seqs)
        cache = kv.allocate(ops, num_blocks)
        replayer = Replayer() if is_tuned else None
        self._runner = ModelRunner(model, ops, cache, Transfers(device), config.sampling, replayer)
        return Capacity(
            block_size=kv.block_size,
            num_blocks=num_blocks,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=config.scheduler.max_num_batched_tokens
            or _MAX_NUM_BATCHED_TOKENS,
            cheap_tokens=_CHEAP_TOKENS,
            stream_step_seconds=_STREAM_STEP_SECONDS,
            searches_beams=True,
            prompt_lookup=read_prompt_lookup(config.speculative),
            **self._adapters.limits if self._adapters else {},
        )

    def _num_blocks(self, kv: KVSpec, max_num_seqs: int) -> int:
        block_bytes = kv.block_bytes * self._group.world_size  # The ranks share one machine.
        if self._config.cache.num_blocks:
            num_blocks = self._config.cache.num_blocks
        elif self._kv_bytes is not None:
            num_blocks = self._kv_bytes // block_bytes
        else:
            self._group.all_reduce_min(0)  # Waits until all have loaded their weights.
            free_bytes = self._group.all_reduce_min(available_host_bytes())
            budget = min(int(free_bytes * _KV_FRACTION), _KV_CAP_BYTES)
            max_useful = kv.max_useful_blocks(max_num_seqs, self._info.max_model_len)
            num_blocks = min(budget // block_bytes, max_useful)
        total_bytes = psutil.virtual_memory().total
        if not 1 <= num_blocks <= total_bytes // block_bytes:
            raise VLLMValidationError(
                f"The KV cache would have {num_blocks} blocks of {block_bytes} bytes. It needs at "
                f"least one, and must fit this machine's {total_bytes} bytes. Change "
                "kv_cache_memory_bytes, VLLM_CPU_KVCACHE_SPACE (GiB) or num_gpu_blocks_override.",
                parameter="kv_cache_memory_bytes",
            )
        return num_blocks


def _choose_ops(kernels: str, num_threads: int, may_round: bool) -> Any:
    if kernels == "auto":
        try:
            from vllm_lora_kernels.cpu import CpuOps
        except ImportError as error:
            logger.warning("Using the slow reference kernels: %s.", error)
        else:
            return CpuOps(num_threads, may_round)
    return ReferenceOps()
