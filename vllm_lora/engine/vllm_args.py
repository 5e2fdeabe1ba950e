"""vLLM's engine arguments that have no counterpart here: harmless ones, and refused ones."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm_lora import checks

UNSET: tuple[Any, ...] = None, {}, [], "auto"


@dataclass(kw_only=True, repr=False)
class InertArgs:
    """Accepted and unused: none of these can change a result."""

    async_scheduling: bool | None = None
    attention_backend: str | None = None
    compilation_config: Mapping[str, Any] | int | None = None
    cuda_graph_sizes: list[int] | None = None
    cudagraph_capture_sizes: list[int] | None = None
    disable_async_output_proc: bool = False
    disable_custom_all_reduce: bool = False
    disable_log_stats: bool = False
    distributed_executor_backend: str | None = None
    enable_chunked_prefill: bool | None = None
    fully_sharded_loras: bool = False
    max_parallel_loading_workers: int | None = None
    max_seq_len_to_capture: int | None = None
    num_lookahead_slots: int = 0
    num_scheduler_steps: int = 1
    optimization_level: int | None = None
    preemption_mode: str | None = None
    scheduler_delay_factor: float = 0.0
    served_model_name: list[str] | str | None = None
    specialize_active_lora: bool = False
    stream_interval: int = 1
    swap_space: float = 4
    tokenizer_pool_size: int = 0
    use_tqdm_on_load: bool = True
    use_v2_block_manager: bool = True
    # Adapters get what these would allow them, with or without.
    enable_lora_bias: bool = False
    enable_lora_embedding_modules: bool = False
    lora_extra_vocab_size: int = 256
    # These only prepare for requests that are refused by name when they come.
    guided_decoding_backend: str | None = None
    structured_outputs_config: Mapping[str, Any] | None = None


@dataclass(kw_only=True, repr=False)
class RefusedArgs:
    """Accepted only at their defaults, or unset."""

    task: str = "generate"
    runner: str = "generate"
    quantization: str | None = None
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    cpu_offload_gb: float = 0
    enable_prompt_adapter: bool = False
    long_lora_scaling_factors: list[float] | None = None
    lora_target_modules: list[str] | None = None

    def _refuse_unsupported(self) -> None:
        for field in dataclasses.fields(RefusedArgs):
            value = getattr(self, field.name)
            if value not in (field.default, *UNSET):
                checks.refuse(field.name, f"It was set to {value!r}; leave it unset.")
