"""Serve from the memory of NVIDIA GPUs."""

import logging
import math
import os
from dataclasses import replace
from importlib.util import find_spec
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
    from vllm_lora_kernels.cuda.gpu import Gpu

logger = logging.getLogger(__name__)

_INSTALL = "install vllm-lora[cuda] (in a clone: pip install '.[cuda]')"


class CudaPlatform:
    accepts: tuple[str, ...] = "speculative", "tensor_parallel_size"
    _is_named = False  # By the user, rather than chosen by device="auto".
    _needs_triton = True
    _num_ranks: int | None = None

    def resources(self, config: EngineConfig) -> dict[str, float]:
        return {"GPU": config.tensor_parallel_size}

    def check_config(self, config: EngineConfig) -> None:
        if config.gpu.memory_utilization is not None:
            checks.positive("gpu_memory_utilization", config.gpu.memory_utilization, 1)
        read_prompt_lookup(config.speculative)
        self._is_named, self._needs_triton = config.device == "cuda", config.kernels == "auto"

    def why_unavailable(self) -> str | None:
        import torch

        if torch.version.cuda is None and not (_is_interpreted() and self._is_named):
            return (
                f"torch {torch.__version__} was built without CUDA. On a machine with an NVIDIA "
                f"GPU, replace it with a CUDA build and {_INSTALL}"
            )
        if self._needs_triton and find_spec("triton") is None:
            return f"Triton is missing. On Linux, {_INSTALL}"
        if _is_interpreted():
            return None if self._is_named else "TRITON_INTERPRET is set, which is for tests only"
        if not torch.cuda.is_available():
            return (
                "no NVIDIA GPU is visible. Check the driver with nvidia-smi, and check "
                "CUDA_VISIBLE_DEVICES; vllm-lora[cuda] does not install a driver"
            )
        return _why_triton_cannot_start() if self._needs_triton else None

    def build_resolver(self, config: EngineConfig, model: "ModelInfo") -> "AdapterStore":
        from vllm_lora.runtime.adapters import build_store
        from vllm_lora_cuda.worker import adapter_type

        assert config.lora is not None
        self._count_ranks(config, model)  # It may refuse, and the next line fetches the weights.
        name = str(adapter_type(config, model)).removeprefix("torch.")
        return build_store(model, replace(config, lora=replace(config.lora, dtype=name)))

    def build_worker(
        self, config: EngineConfig, model: "ModelInfo", resolver: "AdapterStore | None"
    ) -> Worker:
        from vllm_lora.parallel.worker import ParallelWorker
        from vllm_lora_cuda.worker import CudaWorker

        if self._count_ranks(config, model) > 1:
            return ParallelWorker(config, model, resolver, _build_rank)
        return CudaWorker(config, model, resolver, open_gpu())

    def _count_ranks(self, config: EngineConfig, model: "ModelInfo") -> int:
        from vllm_lora.parallel.worker import count_ranks

        if self._num_ranks is None:
            wanted = config.tensor_parallel_size
            if wanted > 1 and (num := count_gpus()) < wanted:
                message = "tensor_parallel_size is %d, and the GPUs visible are %d: using one rank."
                logger.warning(message, wanted, num)
                self._num_ranks = 1
            else:
                self._num_ranks = count_ranks(config, model)
        return self._num_ranks


def _build_rank(
    config: EngineConfig, model: "ModelInfo", shards: "AdapterSource | None", rank_info: "RankInfo"
) -> Worker:
    import torch

    from vllm_lora.parallel import collectives
    from vllm_lora_cuda.worker import CudaWorker

    if not _is_interpreted():
        torch.cuda.set_device(rank_info.rank)
    group = collectives.join(rank_info, has_gpu=not _is_interpreted())
    return CudaWorker(config, model, shards, open_gpu(), group)


def count_gpus() -> float:
    import torch

    return math.inf if _is_interpreted() else torch.cuda.device_count()


def open_gpu() -> "Gpu":
    """The `Gpu` of torch's current device, or the interpreter's stand-in."""
    import torch

    from vllm_lora_kernels.cuda.gpu import Gpu
    from vllm_lora_kernels.cuda.interpreter import InterpretedGpu

    if _is_interpreted():
        return InterpretedGpu()
    return Gpu(torch.device("cuda", torch.cuda.current_device()))


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _why_triton_cannot_start() -> str | None:
    try:
        from triton.runtime import driver

        from vllm_lora_kernels.cuda.cache import use_checked_cache

        use_checked_cache()
        driver.active.get_current_target()
    except Exception as error:  # It builds a small C module here, which can fail in many ways.
        return (
            f"Triton cannot start ({error}). It needs a C compiler and Python's headers, such as "
            "Debian's gcc and python3-dev"
        )
    return None
