"""Checked settings, in the groups that the parts of the engine receive.

`EngineArgs` makes these without reading a file or touching the network.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class ModelConfig:
    model: str
    revision: str | None
    download_dir: str | None
    max_download_bytes: int | None  # For adapters from stores. None goes by the free disk.
    hf_token: str | bool | None = field(repr=False)
    hf_overrides: Mapping[str, Any] | Callable[[Any], Any]
    tokenizer: str | None  # None: run without one.
    tokenizer_revision: str | None
    slow_tokenizer: bool
    trust_remote_code: bool
    dtype: str  # "auto", "float32", "float16" or "bfloat16"
    dummy_weights: bool
    max_model_len: int | None
    seed: int


@dataclass(frozen=True)
class CacheConfig:
    """The KV cache's settings. None leaves a size to the platform."""

    block_size: int | None
    num_blocks: int | None
    memory_bytes: int | None
    dtype: str
    prefix_caching: bool


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    use_priority: bool


class LoraModule(NamedTuple):
    name: str
    path: str


@dataclass(frozen=True)
class LoraConfig:
    """The adapters' settings. None is no limit, or for `max_cpu_bytes` the platform's default."""

    max_loras: int | None
    max_rank: int | None
    max_cpu_loras: int | None
    max_cpu_bytes: int | None
    dtype: str
    modules: tuple[LoraModule, ...] = ()  # Preregistered.


@dataclass(frozen=True)
class SamplingConfig:
    max_logprobs: int  # -1 is no limit.
    logprobs_mode: str
    generation_config: str
    override_generation_config: Mapping[str, Any]


@dataclass(frozen=True)
class GpuConfig:
    """Settings that only a GPU's platform reads, and so checks."""

    memory_utilization: float | None = None
    adapter_bytes: int | None = None
    enforce_eager: bool = False


@dataclass(frozen=True)
class SpeculativeConfig:
    """Speculative decoding's settings. The platform checks them against the methods that it has."""

    argument: str  # The spelling that the user gave, for errors.
    method: str
    model: str | None
    num_tokens: int | None
    other_settings: Mapping[str, Any]


@dataclass(frozen=True)
class EngineConfig:
    device: str
    kernels: str
    model: ModelConfig
    cache: CacheConfig
    scheduler: SchedulerConfig
    sampling: SamplingConfig
    lora: LoraConfig | None  # None without enable_lora.
    gpu: GpuConfig = GpuConfig()
    # A platform is given these only if it lists them in its `accepts`.
    tensor_parallel_size: int = 1
    speculative: SpeculativeConfig | None = None
    neuron_overrides: Mapping[str, Any] = field(default_factory=dict)
