"""The CUDA worker."""

import logging
from typing import Any

import torch

from vllm_lora import checks
from vllm_lora.config import EngineConfig
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.layers.attention import Attention
from vllm_lora.layers.shard import SINGLE_RANK, TPGroup
from vllm_lora.model_loader.info import ModelInfo
from vllm_lora.model_loader.weights import load_model, serving_type
from vllm_lora.prompt_lookup import read_prompt_lookup
from vllm_lora.runtime.adapters import AdapterSource, HostAdapters
from vllm_lora.runtime.kv_cache import KVSpec
from vllm_lora.runtime.runner import ModelRunner
from vllm_lora.runtime.worker import TorchWorker
from vllm_lora.step import Capacity, Step, StepResult
from vllm_lora_cuda import dummy_run
from vllm_lora_cuda.adapters import DeviceAdapters
from vllm_lora_cuda.budget import Budget
from vllm_lora_kernels.cuda.gpu import Gpu, Memory
from vllm_lora_kernels.cuda.interpreter import InterpretedGpu
from vllm_lora_kernels.cuda.lora_plan import FEW_ROWS, LOW_RANK, MAX_FIXED_RANK
from vllm_lora_kernels.cuda.pool import AdapterPool, PooledAdapter, PoolShape
from vllm_lora_kernels.reference import ATTENDING_ROWS, ReferenceOps

logger = logging.getLogger(__name__)

_MAX_NUM_SEQS = 256
# On the slow reference kernels, longer steps would only delay running requests.
_MAX_NUM_BATCHED_TOKENS, _MAX_REFERENCE_TOKENS = 4096, 256
# What the Triton kernels' tiles are made for.
_MIN_CAPABILITY, _MAX_HEAD_SIZE = (8, 0), 256


def adapter_type(config: EngineConfig, info: ModelInfo) -> torch.dtype:
    """The type of the adapter pool: by default the model's, as tensor cores need."""
    assert config.lora is not None
    if config.lora.dtype == "auto":
        return serving_type(info, config.model)
    return getattr(torch, config.lora.dtype)


class CudaWorker(TorchWorker):
    """Loads the model, measures a step, sizes the pools and captures graphs on one GPU."""

    def __init__(
        self,
        config: EngineConfig,
        info: ModelInfo,
        store: AdapterSource | None,
        gpu: Gpu,
        group: TPGroup = SINGLE_RANK,
    ) -> None:
        self._config, self._info, self._store, self._gpu = config, info, store, gpu
        self._group = group
        self._dtype = serving_type(info, config.model)
        self._is_tuned = config.kernels == "auto" and self._can_use_triton()
        self._max_num_seqs = config.scheduler.max_num_seqs or _MAX_NUM_SEQS
        self._max_num_tokens = config.scheduler.max_num_batched_tokens or (
            _MAX_NUM_BATCHED_TOKENS if self._is_tuned else _MAX_REFERENCE_TOKENS
        )
        self._lookup = read_prompt_lookup(config.speculative)
        # The rows of a decoding sequence, drafts included, and of a whole decode step.
        self._rows_each = 1 + (self._lookup.num_tokens if self._lookup else 0)
        self._max_rows = min(self._max_num_seqs * self._rows_each, self._max_num_tokens)

    def load(self) -> Capacity:
        try:
            with self._gpu.selected():
                return self._load()
        except torch.OutOfMemoryError as error:
            raise VLLMValidationError(
                f"The model does not fit in the free memory of {self._gpu.name}. Free the GPU, use "
                "a 16-bit dtype, or lower max_num_batched_tokens, max_num_seqs, max_model_len or "
                f"gpu_memory_utilization. torch says: {error}",
                parameter="gpu_memory_utilization",
            ) from error

    def execute(self, step: Step) -> StepResult:
        with self._gpu.selected():
            return super().execute(step)

    def _load(self) -> Capacity:
        config, gpu, store = self._config, self._gpu, self._store
        held, reduce_min = gpu.memory().held, self._group.all_reduce_min
        self._model = load_model(
            self._info, config.model, self._dtype, self._ops(), gpu.device, self._group
        )
        self._kv = KVSpec(self._model, config.cache, self._dtype)
        modules = self._model.linear_modules().values()
        pool_type = adapter_type(config, self._info) if store and self._is_tuned else None
        for name, dtype in ("kv_cache_dtype", self._kv.dtype), ("lora_dtype", pool_type):
            if self._is_tuned and dtype not in (None, self._dtype):
                logger.warning("%s differs from dtype, so its kernels use no tensor cores.", name)

        min_pool = PoolShape.within(0, pool_type, modules, 1) if pool_type else None
        step_bytes = gpu.peak_bytes(lambda: self._dummy_run(min_pool))
        now = gpu.memory()
        # Ranks need equal pools, so each plans for the worst that any has found.
        weight_bytes, step_bytes = -reduce_min(held - now.held), -reduce_min(-step_bytes)
        budget = Budget(config, self._kv, Memory(*map(reduce_min, now)), weight_bytes, step_bytes)
        shape = pool_type and budget.take_adapters(pool_type, self._model, self._max_num_seqs)
        max_useful = self._kv.max_useful_blocks(self._max_num_seqs, self._info.max_model_len)
        num_blocks = budget.take_blocks(max_useful)

        pool = AdapterPool(shape, gpu) if shape else None
        self._runner = self._build_runner(num_blocks, pool, captures=True)
        if store and pool:
            self._adapters = DeviceAdapters(store, pool, gpu)
        elif store and config.lora:  # The reference kernels copy from the host at each use.
            self._adapters = HostAdapters(store, config.lora.max_loras)
        gpu.wait()  # Uploads, on their own stream, must not overtake the pool's set-up.
        logger.info("%s holds %d KV blocks; the adapter pool is %s.", gpu.name, num_blocks, shape)
        return Capacity(
            block_size=self._kv.block_size,
            num_blocks=num_blocks,
            max_num_seqs=self._max_num_seqs,
            max_num_batched_tokens=self._max_num_tokens,
            searches_beams=True,
            prompt_lookup=self._lookup,
            **self._adapters.limits if self._adapters else {},
        )

    def _dummy_run(self, shape: PoolShape | None) -> None:
        """Run the largest step, and a step for each other size of LoRA tile, on empty pools."""
        pool = AdapterPool(shape, self._gpu) if shape else None
        runner = self._build_runner(1, pool, captures=False)  # Its buffers count in the peak.
        longest, max_tokens = self._info.max_model_len, self._max_num_tokens
        steps = [(self._max_rows, max_tokens, MAX_FIXED_RANK)]
        many = max(FEW_ROWS, 2 * ATTENDING_ROWS) + 1
        steps += [(2, min(tokens, max_tokens), LOW_RANK) for tokens in (many, 3)]
        for num_seqs, num_tokens, rank in steps:
            # Only the reference kernels take more memory for a longer context.
            context = 0 if self._is_tuned else longest
            step = dummy_run.largest_step(
                self._kv, num_seqs, num_tokens, longest, context, shape is not None
            )
            runner.run(step, {dummy_run.ADAPTER: PooledAdapter(0, rank, adapted=-1)})

    def _build_runner(
        self, num_blocks: int, pool: AdapterPool | None, captures: bool
    ) -> ModelRunner:
        model, ops, gpu, sampling = self._model, self._ops(pool), self._gpu, self._config.sampling
        cache = self._kv.allocate(ops, num_blocks)
        if self._config.gpu.enforce_eager or not self._is_tuned:
            return ModelRunner(model, ops, cache, gpu, sampling)
        from vllm_lora_cuda.runner import GraphRunner

        max_rows, rows_each = self._max_rows, self._rows_each
        max_blocks = self._kv.blocks_for(self._info.max_model_len)
        runner = GraphRunner(model, ops, cache, gpu, sampling, max_rows, rows_each, max_blocks)
        if captures:
            runner.capture(has_lora=pool is not None)
        return runner

    def _ops(self, pool: AdapterPool | None = None) -> Any:
        if not self._is_tuned:
            return ReferenceOps(self._gpu.device)
        from vllm_lora_kernels.cuda.ops import CudaOps

        return CudaOps(self._gpu, self._dtype, pool)

    def _can_use_triton(self) -> bool:
        if isinstance(self._gpu, InterpretedGpu) and self._dtype == torch.bfloat16:
            advice = "Its bfloat16 products are wrong: pass dtype='float16' or 'float32'."
            checks.unsupported("bfloat16 under TRITON_INTERPRET", advice)
        layers = self._info.build().layers_of(Attention).values()
        if not self._group.all_reduce_min(self._gpu.capability >= _MIN_CAPABILITY):
            name = self._gpu.name if self._group.world_size == 1 else "one of the GPUs"
            cause = f"{name} is older than compute capability 8.0"
        elif max(layer.head_size for layer in layers) > _MAX_HEAD_SIZE:
            cause = f"the model's heads are larger than {_MAX_HEAD_SIZE}"
        else:
            return True
        logger.warning("Using the slow reference kernels: %s.", cause)
        return False
