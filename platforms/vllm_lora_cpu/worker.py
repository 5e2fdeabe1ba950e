"""The CPU worker: sizes memory, holds adapters and runs steps."""

import logging
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import psutil
import torch

from vllm_lora.config import EngineConfig
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.lora.store import AdapterStore
from vllm_lora.models.info import ModelInfo
from vllm_lora.models.layers import Attention, CausalLM
from vllm_lora.request import Adapter
from vllm_lora.runtime.memory import available_host_bytes
from vllm_lora.runtime.sampler import Sampler
from vllm_lora.runtime.weights import load_model
from vllm_lora.step import Capacity, Step, StepResult
from vllm_lora_cpu.runner import CpuModelRunner
from vllm_lora_kernels.ops import LoraWeights, Ops
from vllm_lora_kernels.reference import ReferenceOps

logger = logging.getLogger(__name__)

_BLOCK_SIZE = 16
_MAX_NUM_SEQS = 256
# Larger steps are no faster here: they only take more memory and delay running requests.
_MAX_NUM_BATCHED_TOKENS = 512
# By default the KV cache takes this part of the memory left after the weights, up to a cap.
_KV_SHARE, _KV_CAP_BYTES = 0.25, 4 * 2**30
# Where few blocks can be in use at once, this many still leave the prefix cache some room.
_PREFIX_CACHE_BLOCKS = 256
_IDLE_WAIT_SECONDS = 0.05


class CpuWorker:
    def __init__(
        self,
        config: EngineConfig,
        info: ModelInfo,
        store: AdapterStore | None,
        kv_bytes: int | None,
    ) -> None:
        self._config, self._info, self._store, self._kv_bytes = config, info, store, kv_bytes
        # Kernels read the store's own buffers, so a resident adapter is just a pinned one.
        self._resident: dict[str, LoraWeights] = {}
        self._loading: dict[Adapter, Future[LoraWeights]] = {}
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="adapter-loader")

    def load(self) -> Capacity:
        config, ops = self._config, _choose_ops(self._config.kernels)
        model, dtype = load_model(self._info, config.model, ops, torch.device("cpu"))
        # fp16, not bf16: its three extra bits cut the error in log-probabilities fivefold.
        kv_dtype = torch.float32 if dtype == torch.float32 else torch.float16
        if config.cache.dtype != "auto":
            kv_dtype = getattr(torch, config.cache.dtype)
        block_size = config.cache.block_size or _BLOCK_SIZE
        max_num_seqs = config.scheduler.max_num_seqs or _MAX_NUM_SEQS
        num_blocks = self._num_blocks(model, block_size, kv_dtype, max_num_seqs)
        caches = [
            ops.allocate_kv(num_blocks, block_size, layer.num_kv_heads, layer.head_size, kv_dtype)
            for layer in model.layers_of(Attention).values()
        ]
        sampler = Sampler(config.sampling.logprobs_mode)
        self._runner = CpuModelRunner(model, ops, caches, block_size, sampler)
        return Capacity(
            block_size=block_size,
            num_blocks=num_blocks,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=config.scheduler.max_num_batched_tokens
            or _MAX_NUM_BATCHED_TOKENS,
            max_adapters=config.lora.max_loras if config.lora else None,
            adapter_bytes=self._store.max_bytes if self._store else None,
            keeps_idle_adapters=False,  # The store keeps them, and knows better what to drop.
        )

    def prepare(self, adapter: Adapter) -> bool:
        assert self._store is not None
        weights = self._store.pin(adapter.digest)
        if weights is None:
            self._loading[adapter] = self._loader.submit(self._store.reload, adapter)
            return False
        self._resident[adapter.digest] = weights
        return True

    def evict(self, digest: str) -> None:
        assert self._store is not None
        self._resident.pop(digest, None)
        for adapter in [adapter for adapter in self._loading if adapter.digest == digest]:
            self._loading.pop(adapter).cancel()
        self._store.unpin(digest)

    def execute(self, step: Step) -> StepResult:
        result = StepResult()
        if step.sequences:
            result.sequences = self._runner.run(step, self._resident)
        else:
            wait(self._loading.values(), _IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        for adapter in [adapter for adapter, load in self._loading.items() if load.done()]:
            try:
                self._resident[adapter.digest] = self._loading.pop(adapter).result()
                result.ready_adapters.append(adapter.digest)
            except Exception as error:  # Whatever went wrong, it concerns this adapter only.
                result.failed_adapters[adapter] = str(error) or type(error).__name__
        return result

    def close(self) -> None:
        self._loader.shutdown(wait=False, cancel_futures=True)

    def _num_blocks(
        self, model: CausalLM, block_size: int, kv_dtype: torch.dtype, max_num_seqs: int
    ) -> int:
        layers = model.layers_of(Attention).values()
        values_per_token = sum(2 * layer.num_kv_heads * layer.head_size for layer in layers)
        block_bytes = block_size * values_per_token * kv_dtype.itemsize
        if self._config.cache.num_blocks:
            num_blocks = self._config.cache.num_blocks
        elif self._kv_bytes is not None:
            num_blocks = self._kv_bytes // block_bytes
        else:
            budget = min(int(available_host_bytes() * _KV_SHARE), _KV_CAP_BYTES)
            most_useful = max_num_seqs * -(-self._info.max_model_len // block_size)
            num_blocks = min(budget // block_bytes, max(most_useful, _PREFIX_CACHE_BLOCKS))
        total_bytes = psutil.virtual_memory().total
        if not 1 <= num_blocks <= total_bytes // block_bytes:
            raise VLLMValidationError(
                f"The KV cache would have {num_blocks} blocks of {block_bytes} bytes. It needs at "
                f"least one, and must fit this machine's {total_bytes} bytes. Change "
                "kv_cache_memory_bytes, VLLM_CPU_KVCACHE_SPACE (GiB) or num_gpu_blocks_override.",
                parameter="kv_cache_memory_bytes",
            )
        return num_blocks


def _choose_ops(kernels: str) -> Ops:
    if kernels == "auto":
        try:
            from vllm_lora_kernels.cpu import CpuOps
        except ImportError as error:
            logger.warning("Using the slow reference kernels: %s.", error)
        else:
            return CpuOps(torch.get_num_threads())
    return ReferenceOps()
