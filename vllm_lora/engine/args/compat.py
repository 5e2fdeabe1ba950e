"""vLLM's engine arguments that have no counterpart here: harmless ones, and refused ones.

Those in common use are declared as fields, for type checkers. The rest are only listed by name.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from vllm_lora import checks

UNSET: tuple[Any, ...] = None, {}, [], "auto"


def _listed(*, switches: str = "", lists: str = "", values: str = "") -> Callable[[type], Any]:
    """A class decorator that adds a field for each name, unset by default. Names are grouped by
    what their flags take: nothing, several words, or one."""

    def add_fields(cls: type) -> type:
        for names, kind in (switches, bool), (lists, list), (values, object):
            for name in names.split():
                cls.__annotations__[name] = kind | None
                setattr(cls, name, dataclasses.field(default=None, repr=False))
        return cls

    return add_fields


@dataclass(kw_only=True, init=False, repr=False, eq=False)
@_listed(  # How weights are loaded, which kernels run, and how steps and memory are arranged.
    switches="""
        disable_hybrid_kv_cache_manager enable_batch_sharded_sampling enable_cumem_allocator
        enable_dbo enable_extensible_kv_cache enable_flashinfer_autotune enable_hc_sp
        enable_shm_tensor_arena kv_sharing_fast_prefill long_prefill_token_threshold_adaptive
        monokernel release_weight_page_cache scheduler_reserve_full_isl shuffle_safetensors_files
        swa_bounded_replay""",
    values="""
        async_scheduling_depth cache_aware_admission_threshold cache_aware_admission_window
        dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule ir_op_priority
        kernel_config linear_backend long_prefill_token_threshold lora_split_k_reduction
        max_cudagraph_capture_size performance_mode prefill_schedule_interval
        prefix_cache_retention_interval prefix_caching_hash_algo prefix_match_unit
        pt_load_map_location renderer_num_workers safetensors_load_strategy
        safetensors_prefetch_block_size safetensors_prefetch_num_threads
        sparse_indexer_topk_backend ubatch_size watermark""",
)
@_listed(  # The same, for layers of experts and recurrent layers.
    switches="""
        enable_ep_weight_filter enable_eplb enable_expert_parallel
        enable_mamba_shared_prefix_checkpoint use_replayssm""",
    values="""
        all2all_backend all2all_timeout_seconds eplb_config expert_placement_strategy
        gdn_prefill_backend kda_decode_backend kda_prefill_backend mamba_backend mamba_block_size
        mamba_prefill_backend mamba_ssu_algorithm moe_backend replayssm_buffer_len""",
)
@_listed(  # For images, sound and video, which no request can bring.
    switches="""
        disable_chunked_mm_input enable_mm_processor_stats interleave_mm_strings
        language_model_only mm_device_do_normalize mm_encoder_fp8_scale_save_every_wrap
        skip_mm_profiling""",
    lists="allowed_media_domains",
    values="""
        allowed_local_media_path encoder_cache_size limit_mm_per_prompt media_io_kwargs
        mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
        mm_encoder_fp8_scale_save_margin mm_encoder_tp_mode mm_hasher_algorithm
        mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type mm_processor_device
        mm_processor_kwargs mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc
        video_pruning_method video_pruning_rate""",
)
@_listed(  # Details of features that only a refused argument can turn on.
    switches="""
        aggregate_engine_logging allow_deprecated_quantization dcp_q_replicate
        disable_nccl_for_dp_synchronization enable_nccl_comm_suspend enable_prefill_hold
        sleep_mode_offload_cudagraph""",
    lists="cpu_offload_params offload_params sleep_preserve_parameter_names",
    values="""
        cp_kv_cache_interleave_size data_parallel_address data_parallel_backend
        data_parallel_coordinator_startup_timeout_seconds data_parallel_rpc_port dcp_comm_backend
        dcp_kv_cache_interleave_size dp_sync_interval elastic_ep_max_dp_size
        kv_cache_metrics_sample kv_offloading_backend mamba_cache_philox_rounds master_addr
        master_port max_async_kv_loads_per_step max_num_inflight_kv_loads offload_backend
        offload_num_in_group offload_prefetch_step pp_microbatch_min_tokens prefill_hold_max_wait
        prefill_hold_ttft_weight sleep_mode_backend""",
)
class InertArgs:
    """Arguments that are accepted and unused, since none can change a result."""

    async_scheduling: bool | None = None
    attention_backend: str | None = None
    compilation_config: Mapping[str, Any] | int | None = None
    cudagraph_capture_sizes: list[int] | None = None
    disable_custom_all_reduce: bool = False
    disable_log_stats: bool = False
    distributed_executor_backend: str | None = None
    enable_chunked_prefill: bool | None = None
    fully_sharded_loras: bool = False
    max_parallel_loading_workers: int | None = None
    optimization_level: int | None = None
    served_model_name: list[str] | str | None = None
    specialize_active_lora: bool = False
    stream_interval: int = 1
    swap_space: float = 4
    use_tqdm_on_load: bool = True
    use_v2_block_manager: bool = True
    # Adapters get what this would allow them, with or without.
    enable_lora_embedding_modules: bool = False
    # This only prepares for requests that are refused by name when they come.
    structured_outputs_config: Mapping[str, Any] | None = None


@dataclass(kw_only=True, init=False, repr=False, eq=False)
@_listed(  # These change the model, what it is given or what it returns.
    switches="""
        disable_sliding_window enable_mamba_cache_stochastic_rounding enable_mixed_moe_lora_format
        enable_mm_embeds enable_moe_shared_loras enable_prompt_embeds enable_return_routed_experts
        enable_tower_connector_lora enable_trace_replay mm_encoder_only return_sampling_mask
        tokens_only use_fp64_gumbel""",
    lists="ignore_patterns kv_cache_dtype_skip_layers logits_processors masked_token_ids",
    values="""
        additional_config attention_config aux_output_config chat_template_config code_revision
        config_format convert default_mm_loras diffusion_config engram_config hf_config_path
        io_processor_plugin mamba_cache_dtype mamba_config mamba_ssm_cache_dtype
        model_class_overrides model_impl model_loader_extra_config model_weights pooler_config
        quantization_config reasoning_config reasoning_parser reasoning_parser_plugin
        scheduler_cls watermark_config worker_cls worker_extension_cls""",
)
@_listed(  # Where the engine runs, and what it exchanges with other processes.
    switches="""
        checkpoint_prepare_on_startup data_parallel_external_lb data_parallel_hybrid_lb
        data_parallel_multi_port_external_lb enable_elastic_ep enable_fault_tolerance
        enable_sleep_mode numa_bind""",
    lists="device_ids numa_bind_cpus numa_bind_nodes",
    values="""
        _api_process_count _api_process_rank data_parallel_rank data_parallel_size_local
        data_parallel_start_rank decode_context_parallel_size ec_events_config ec_manager_config
        ec_transfer_config fault_tolerance_config kv_events_config kv_offloading_size
        kv_transfer_config model_share_config nnodes node_rank offload_group_size
        prefill_context_parallel_size weight_transfer_config""",
)
@_listed(  # Limits, checks and reports that someone would be relying on.
    switches="""
        cudagraph_metrics enable_layerwise_nvtx_tracing enable_logging_iteration_details
        enable_mfu_metrics fail_on_environ_validation jit_monitor_verbose kv_cache_metrics
        ray_workers_use_nsight""",
    lists="collect_detailed_traces",
    values="""
        cpu_distributed_timeout_seconds custom_histogram_buckets distributed_timeout_seconds
        jit_monitor_mode log_level logging_config max_expert_lora_rank max_lora_cls_labels
        max_num_active_seqs max_num_queued_reqs max_num_queued_tokens max_num_scheduled_tokens
        mm_encoder_fp8_scale_save_path otlp_traces_endpoint per_request_spec_decode_metrics
        profiler_config show_hidden_metrics_for_version shutdown_timeout watchdog_config""",
)
class RefusedArgs:
    """Arguments that are accepted only at vLLM's defaults, or at values that ask for nothing."""

    task: str = "generate"
    runner: str = "generate"
    quantization: str | None = None
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    cpu_offload_gb: float = 0
    lora_target_modules: list[str] | None = None

    def _refuse_unsupported(self) -> None:
        for field in dataclasses.fields(RefusedArgs):
            if not _asks_for_nothing(field, getattr(self, field.name)):
                # The value is not shown: a connector's settings or a URL may hold a password.
                checks.unsupported(field.name, _ADVICE.get(field.name, "Leave it unset."))


# Values that ask for what happens anyway.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "_api_process_count": (1,),
    "_api_process_rank": (0,),
    "config_format": ("hf",),
    "convert": ("none",),
    "data_parallel_rank": (0,),
    "data_parallel_size_local": (1,),
    "data_parallel_start_rank": (0,),
    "decode_context_parallel_size": (1,),
    "ignore_patterns": ("original/**/*", ["original/**/*"]),
    "jit_monitor_mode": ("warn",),
    "kv_offloading_size": (0,),
    "model_impl": ("vllm",),
    "nnodes": (1,),
    "node_rank": (0,),
    "offload_group_size": (0,),
    "per_request_spec_decode_metrics": ("none",),
    "prefill_context_parallel_size": (1,),
    "reasoning_parser": ("none",),
    "shutdown_timeout": (0,),
}
# These keys only choose a kernel. Others, such as use_non_causal, change results.
_HARMLESS_KEYS = {"attention_config": {"backend", "flash_attn_version"}}
_ADVICE = {
    "attention_config": "Give it no keys but backend and flash_attn_version.",
    "chat_template_config": "Pass chat_template to LLM, and other settings to LLM.chat.",
    "device_ids": "Choose GPUs with CUDA_VISIBLE_DEVICES.",
    "max_num_active_seqs": "Use max_num_seqs.",
    "max_num_queued_reqs": "Only `vllm-lora serve` takes it.",
    "max_num_scheduled_tokens": "Use max_num_batched_tokens.",
    "shutdown_timeout": "Only `vllm-lora serve` takes it.",
}


def _asks_for_nothing(field: dataclasses.Field[Any], value: Any) -> bool:
    if hasattr(value, "tolist"):  # Comparing an array gives no single answer.
        value = value.tolist()
    if isinstance(value, Mapping):
        return set(value) <= _HARMLESS_KEYS.get(field.name, set())
    is_empty = value is False or (isinstance(value, Sized) and len(value) == 0)
    return is_empty or value in (field.default, *UNSET, *_HARMLESS.get(field.name, ()))
