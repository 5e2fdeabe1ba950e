"""Every engine argument of vLLM is honoured, accepted and unused, or refused by name."""

import argparse
import dataclasses
import json

import numpy as np
import pytest
import yaml

from tests.support import greedy
from vllm_lora import LLM, AsyncEngineArgs, EngineArgs
from vllm_lora.engine.args.compat import RefusedArgs
from vllm_lora.engine.args.flags import add_flags, from_flags
from vllm_lora.entrypoints import cli
from vllm_lora.entrypoints.cli import serve
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.ray_data import plan, vLLMEngineProcessorConfig


def each(default, names):
    return dict.fromkeys(names.split(), default)


# vLLM 0.36.0: the fields of AsyncEngineArgs but model, and LLM's chat_template_config. A config
# object at its defaults is written as {}, and a default that is chosen at run time as None.
VLLM_DEFAULTS = dict(
    **each(None, """
        all2all_timeout_seconds allowed_media_domains async_scheduling attention_backend
        block_size chat_template_config code_revision collect_detailed_traces
        cp_kv_cache_interleave_size cpu_distributed_timeout_seconds cudagraph_capture_sizes
        custom_histogram_buckets data_parallel_address data_parallel_rank data_parallel_rpc_port
        data_parallel_size_local data_parallel_start_rank dbo_schedule dcp_comm_backend
        dcp_q_replicate default_mm_loras device_ids diffusion_config
        disable_hybrid_kv_cache_manager disable_nccl_for_dp_synchronization
        distributed_executor_backend distributed_timeout_seconds download_dir ec_events_config
        ec_transfer_config elastic_ep_max_dp_size enable_batch_sharded_sampling
        enable_chunked_prefill enable_extensible_kv_cache enable_flashinfer_autotune enable_lora
        enable_prefix_caching encoder_cache_size engram_config gdn_prefill_backend
        gpu_memory_utilization hf_config_path hf_token io_processor_plugin kda_decode_backend
        kda_prefill_backend kv_cache_memory_bytes kv_events_config kv_offloading_size
        kv_transfer_config log_level logging_config logits_processors lora_target_modules
        mamba_block_size mamba_ssu_algorithm masked_token_ids max_async_kv_loads_per_step
        max_cpu_loras max_cudagraph_capture_size max_expert_lora_rank max_lora_cls_labels
        max_model_len max_num_active_seqs max_num_batched_tokens max_num_inflight_kv_loads
        max_num_queued_reqs max_num_queued_tokens max_num_scheduled_tokens max_num_seqs
        max_parallel_loading_workers mm_encoder_attn_backend mm_encoder_attn_dtype
        mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path mm_processor_kwargs
        mm_shm_cache_buffer_name model_share_config num_gpu_blocks_override numa_bind
        numa_bind_cpus numa_bind_nodes otlp_traces_endpoint pooler_config prefix_match_unit
        quantization quantization_config reasoning_config reasoning_parser_plugin
        renderer_num_workers revision safetensors_load_strategy scheduler_cls served_model_name
        show_hidden_metrics_for_version spec_method spec_model spec_tokens speculative_config
        tokenizer tokenizer_revision video_pruning_rate watermark_config weight_transfer_config"""),
    **each(False, """
        aggregate_engine_logging allow_deprecated_quantization checkpoint_prepare_on_startup
        cudagraph_metrics data_parallel_external_lb data_parallel_hybrid_lb
        data_parallel_multi_port_external_lb disable_chunked_mm_input disable_custom_all_reduce
        disable_log_stats disable_sliding_window enable_cumem_allocator enable_dbo
        enable_elastic_ep enable_ep_weight_filter enable_eplb enable_expert_parallel
        enable_fault_tolerance enable_hc_sp enable_layerwise_nvtx_tracing enable_log_requests
        enable_logging_iteration_details enable_lora_embedding_modules
        enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint
        enable_mfu_metrics enable_mixed_moe_lora_format enable_mm_embeds
        enable_mm_processor_stats enable_moe_shared_loras enable_nccl_comm_suspend
        enable_prefill_hold enable_prompt_embeds enable_return_routed_experts
        enable_shm_tensor_arena enable_sleep_mode enable_tower_connector_lora
        enable_trace_replay enforce_eager fail_on_environ_validation fully_sharded_loras
        interleave_mm_strings jit_monitor_verbose kv_cache_metrics kv_sharing_fast_prefill
        language_model_only long_prefill_token_threshold_adaptive
        mm_encoder_fp8_scale_save_every_wrap mm_encoder_only monokernel ray_workers_use_nsight
        release_weight_page_cache return_sampling_mask shuffle_safetensors_files
        skip_mm_profiling skip_tokenizer_init sleep_mode_offload_cudagraph
        specialize_active_lora tokens_only trust_remote_code use_fp64_gumbel use_replayssm"""),
    **each("auto", """
        all2all_backend config_format convert dtype generation_config kv_cache_dtype
        linear_backend load_format lora_dtype mamba_cache_dtype mamba_ssm_cache_dtype
        mm_processor_device model_impl moe_backend offload_backend runner
        sparse_indexer_topk_backend tokenizer_mode worker_cls"""),
    **each({}, """
        additional_config attention_config aux_output_config compilation_config
        ec_manager_config eplb_config fault_tolerance_config hf_overrides ir_op_priority
        kernel_config limit_mm_per_prompt mamba_config media_io_kwargs model_class_overrides
        model_loader_extra_config override_generation_config profiler_config
        structured_outputs_config watchdog_config"""),
    **each(1, """
        _api_process_count data_parallel_size dcp_kv_cache_interleave_size
        decode_context_parallel_size max_loras nnodes offload_num_in_group offload_prefetch_step
        pipeline_parallel_size prefill_context_parallel_size prefill_schedule_interval
        stream_interval tensor_parallel_size"""),
    **each(0, """
        _api_process_rank cache_aware_admission_window cpu_offload_gb
        long_prefill_token_threshold mamba_cache_philox_rounds mm_ipc_gpu_memory_gb node_rank
        offload_group_size prefix_cache_retention_interval seed shutdown_timeout ubatch_size"""),
    **each("", """
        allowed_local_media_path model_weights reasoning_parser worker_extension_cls"""),
    **each(True, """
        mm_device_do_normalize scheduler_reserve_full_isl swa_bounded_replay use_tqdm_on_load"""),
    async_scheduling_depth=2, cache_aware_admission_threshold=0.5, cpu_offload_params=set(),
    data_parallel_backend="mp", data_parallel_coordinator_startup_timeout_seconds=120,
    dbo_decode_token_threshold=32, dbo_prefill_token_threshold=512, dp_sync_interval=16,
    expert_placement_strategy="linear", ignore_patterns=["original/**/*"], jit_monitor_mode="warn",
    kv_cache_dtype_skip_layers=[], kv_cache_metrics_sample=0.01, kv_offloading_backend="native",
    logprobs_mode="raw_logprobs", lora_split_k_reduction="atomic", mamba_backend="triton",
    mamba_prefill_backend="triton", master_addr="127.0.0.1", master_port=29501, max_logprobs=20,
    max_lora_rank=16, mm_encoder_fp8_scale_save_margin=1.5, mm_encoder_tp_mode="weights",
    mm_hasher_algorithm="blake3", mm_processor_cache_gb=4, mm_processor_cache_type="lru",
    mm_shm_cache_max_object_size_mb=128, mm_tensor_ipc="direct_rpc", offload_params=set(),
    optimization_level=2, per_request_spec_decode_metrics="none", performance_mode="balanced",
    pp_microbatch_min_tokens=4096, prefill_hold_max_wait=1.0, prefill_hold_ttft_weight=1.0,
    prefix_caching_hash_algo="sha256", pt_load_map_location="cpu", replayssm_buffer_len=16,
    safetensors_prefetch_block_size=16777216, safetensors_prefetch_num_threads=8,
    scheduling_policy="fcfs", sleep_mode_backend="cumem", sleep_preserve_parameter_names=[],
    video_pruning_method="evs", watermark=0.0,
)  # fmt: skip
OFFLINE_DEFAULTS = {k: v for k, v in VLLM_DEFAULTS.items() if k != "enable_log_requests"}
FLAG_DEFAULTS = {k: v for k, v in VLLM_DEFAULTS.items() if v is not None and k[0] != "_"}
PLAIN = EngineArgs("m").create_engine_config()


def as_flags(settings):
    for name, value in settings.items():
        if isinstance(value, bool):
            yield f"--{'' if value else 'no-'}{name}"
        elif isinstance(value, list | set):
            yield from [f"--{name}", *map(str, value)] if value else []
        else:
            yield f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


def serve_args(*words):
    return serve.read_arguments(cli._parse(["serve", "m", *words]))


def from_keywords(settings, _):
    return AsyncEngineArgs("m", **settings)


def from_serve(settings, _):
    return serve_args(*as_flags(settings))[0]


def from_generate(settings, _):
    flags = as_flags({k: v for k, v in settings.items() if k != "enable_log_requests"})
    return from_flags(EngineArgs, vars(cli._parse(["generate", "m", "--prompt=a", *flags])))


def from_yaml(settings, folder):
    plain = {k: list(v) if isinstance(v, set) else v for k, v in settings.items()}
    (folder / "serve.yaml").write_text(yaml.safe_dump(plain))
    return serve_args("--config", str(folder / "serve.yaml"))[0]


def from_ray(settings, _):
    config = vLLMEngineProcessorConfig(model_source="m", engine_kwargs=settings)
    return plan._engine_args(config, [])


every_way = pytest.mark.parametrize(
    "read", [from_keywords, from_serve, from_generate, from_yaml, from_ray]
)


def test_an_llm_with_all_of_vllms_defaults_generates(model, oracle):
    llm = LLM(model, **OFFLINE_DEFAULTS, kernels="reference")
    oracle.check(llm.generate("hello", greedy()), [None])


@every_way
def test_vllms_defaults_change_nothing(read, tmp_path):
    settings = VLLM_DEFAULTS if read in (from_keywords, from_ray) else FLAG_DEFAULTS
    assert read(settings, tmp_path).create_engine_config() == PLAIN


def test_every_public_argument_is_a_flag_and_the_unused_stay_out_of_help():
    add_flags(parser := argparse.ArgumentParser(), AsyncEngineArgs)
    assert {k for k in VLLM_DEFAULTS if k[0] != "_"} <= vars(parser.parse_args([])).keys()
    shown = parser.format_help()
    assert "--max-loras" in shown and "--mm-" not in shown and "--kv-transfer" not in shown


@every_way
def test_harmless_values_change_nothing(read, tmp_path):
    settings = {
        "allowed_media_domains": ["a.example", "b.example"],
        "attention_config": {"backend": "FLASH_ATTN"},
        "enable_expert_parallel": True,
        "limit_mm_per_prompt": {"image": 0},
        "long_prefill_token_threshold": 2048,
        "max_cudagraph_capture_size": 64,
        "mm_processor_cache_gb": 0.5,
        "safetensors_load_strategy": "eager",
        "config_format": "hf",
        "model_impl": "vllm",
        "numa_bind": False,
        "reasoning_parser": "none",
    }
    args = read(settings, tmp_path)
    assert {name: getattr(args, name) for name in settings} == settings
    assert args.create_engine_config() == PLAIN


@every_way
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("attention_config", {"backend": "FLASH_ATTN", "use_non_causal": True}),
        ("code_revision", "v1"),
        ("device_ids", [0]),
        ("disable_sliding_window", True),
        ("kv_transfer_config", {"kv_connector_extra_config": {"password": "secret"}}),
        ("logits_processors", ["a:B"]),
        ("masked_token_ids", [0]),
        ("max_num_queued_tokens", 0),
        ("model_impl", "transformers"),
        ("nnodes", 2),
        ("otlp_traces_endpoint", "https://user:secret@traces.invalid"),
        ("reasoning_parser", "qwen3"),
    ],
)
def test_what_cannot_be_ignored_is_refused_by_name(read, tmp_path, name, value):
    args = read({name: value}, tmp_path)
    with pytest.raises(VLLMValidationError, match=name) as caught:
        args.create_engine_config()
    assert caught.value.parameter == name
    assert "secret" not in str(caught.value) + repr(args)


@pytest.mark.parametrize("value", [7, object(), np.arange(2)], ids=["number", "object", "array"])
def test_llm_names_each_refused_argument_before_it_looks_for_the_model(value):
    for field in dataclasses.fields(RefusedArgs):
        with pytest.raises(VLLMValidationError) as caught:
            LLM("/no/such/model", **{field.name: value})
        assert caught.value.parameter == field.name


def test_limits_that_only_the_server_keeps_are_refused_elsewhere():
    limits = {"max_num_queued_reqs": 5, "shutdown_timeout": 9}
    engine, server = serve_args(*as_flags(limits))
    assert engine.create_engine_config() == PLAIN
    for name, value in limits.items():
        assert getattr(server, name) == value
        with pytest.raises(VLLMValidationError, match=f"{name}.*serve"):
            AsyncEngineArgs("m", **{name: value}).create_engine_config()


def test_vllms_other_spellings_of_flags():
    words = "-ep -n 1 -dcp=1 -ac.backend FLASH_ATTN --device-memory-utilization 0.5"
    assert serve_args(*words.split())[0] == AsyncEngineArgs(
        "m",
        enable_expert_parallel=True,
        nnodes=1,
        decode_context_parallel_size=1,
        attention_config={"backend": "FLASH_ATTN"},
        gpu_memory_utilization=0.5,
    )


def test_a_script_keeps_its_own_flags_of_everyday_names():
    parser = argparse.ArgumentParser()
    parser.add_argument("--node-rank", default=1)
    EngineArgs.add_cli_args(parser).add_argument("--log-level", default="info")
    args = EngineArgs.from_cli_args(parser.parse_args(["--model", "a"]))
    assert args.create_engine_config().model.model == "a"
