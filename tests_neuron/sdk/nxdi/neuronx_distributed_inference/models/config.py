import json
import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from neuronx_distributed_inference.modules.lora_serving import LoraServingConfig

from tests_neuron.sdk.decoder import require

_FLAGS = """
    allow_input_truncation apply_seq_ids_mask async_mode attn_block_cte_nki_kernel_enabled
    attn_block_tkg_nki_kernel_cache_update attn_block_tkg_nki_kernel_cascaded_attention
    attn_block_tkg_nki_kernel_enabled attn_tkg_builtin_kernel_enabled attn_tkg_nki_kernel_enabled
    disable_argmax_kernel disable_kv_cache_tiling enable_bucketing enable_cte_modular_flow
    enable_eagle_speculation enable_fused_speculation flash_decoding_enabled fused_qkv
    fused_rmsnorm_skip_gamma is_block_kv_layout is_continuous_batching is_eagle_draft is_medusa
    is_prefix_caching k_cache_transposed kv_cache_quant lm_head_pad mlp_kernel_enabled
    mlp_kernel_fuse_residual_add mlp_tkg_nki_kernel_enabled on_cpu out_proj_kernel_enabled
    output_logits qk_layernorm qkv_cte_nki_kernel_fuse_rope qkv_kernel_enabled
    qkv_kernel_fuse_residual_add qkv_kernel_nbsd_layout qkv_nki_kernel_enabled quantized
    quantized_mlp_kernel_enabled rmsnorm_quantize_kernel_enabled save_sharded_checkpoint
    sequence_parallel_enabled skip_sharding skip_warmup vocab_parallel
"""
_OPTIONAL = """
    activation_quantization_type attention_dtype attn_kernel_enabled chunked_prefill_config
    context_encoding_buckets kv_quant_config local_ranks_size lora_config max_new_tokens
    modules_to_not_convert on_device_sampling_config pa_block_size pa_num_blocks
    quantized_checkpoints_path rpl_reduce_dtype scratchpad_page_size target
    token_generation_batches token_generation_buckets world_size
"""
_ONES = "attention_dp_degree batch_size cp_degree ep_degree logical_nc_config pp_degree tp_degree"
_LENGTHS = "max_context_length max_length n_active_tokens n_positions"
_BATCH_SIZES = "ctx_batch_size kv_cache_batch_size max_batch_size spec_batch_size tkg_batch_size"


def to_torch_dtype(dtype):
    if isinstance(dtype, torch.dtype):
        return dtype
    assert dtype in ("float32", "float16", "bfloat16"), f"{dtype} is no dtype"
    return getattr(torch, dtype)


def _to_json(value):
    def plain(item):
        if isinstance(item, torch.dtype):
            return str(item).removeprefix("torch.")
        if isinstance(item, type):
            return item.__name__
        return {name: field for name, field in vars(item).items() if name != "given"}

    return json.dumps(value, default=plain, indent=2, sort_keys=True)


class OnDeviceSamplingConfig:
    def __init__(self, **keywords):
        defaults = {"do_sample": False, "dynamic": False, "deterministic": False}
        defaults |= {"global_topk": 256, "top_k": 1, "top_p": 1.0, "temperature": 1.0}
        vars(self).update({name: keywords.get(name, value) for name, value in defaults.items()})


class NeuronConfig:
    def __init__(self, **keywords):
        self.given = keywords
        defaults = {
            **dict.fromkeys(_FLAGS.split(), False),
            **dict.fromkeys(_OPTIONAL.split()),
            **dict.fromkeys(_ONES.split(), 1),
            **dict.fromkeys(_LENGTHS.split(), keywords.get("seq_len", 128)),
            **dict.fromkeys(_BATCH_SIZES.split(), keywords.get("batch_size", 1)),
            "seq_len": 128,
            "padding_side": "right",
            "torch_dtype": torch.bfloat16,
            "overrides_torch_dtype": "torch_dtype" in keywords,
            "cast_type": "config",
            "speculation_length": 0,
            "start_rank_id": 0,
            "cc_pipeline_tiling_factor": 2,
            "quantization_type": "per_tensor_symmetric",
            "quantization_dtype": "int8",
        }
        vars(self).update({name: keywords.get(name, value) for name, value in defaults.items()})
        if unknown := sorted(keywords.keys() - defaults.keys()):
            logging.warning("NeuronConfig ignores %s", unknown)
        self.torch_dtype = to_torch_dtype(self.torch_dtype)
        if isinstance(sampling := self.on_device_sampling_config, dict):
            self.on_device_sampling_config = OnDeviceSamplingConfig(**sampling)
        if isinstance(self.lora_config, dict):
            self.lora_config = LoraServingConfig(**self.lora_config)
        assert self.max_context_length <= self.max_length, "max_context_length is too large"
        assert self.quantized_checkpoints_path or not self.quantized, "no quantized checkpoint"
        for buckets, limit in [
            (self.context_encoding_buckets, self.max_context_length),
            (self.token_generation_buckets, self.max_length),
        ]:
            if buckets is not None:
                buckets.sort()
                assert buckets[-1] <= limit, f"a bucket is above {limit}"


@dataclass
class FusedSpecNeuronConfig:
    worker_cls: type
    draft_config: object = None
    draft_model_path: str | None = None
    draft_model_cls: type | None = None


class InferenceConfig:
    _neuron_config_cls = NeuronConfig

    def __init__(self, neuron_config, fused_spec_config=None, load_config=None, **fields):
        self.neuron_config, self.fused_spec_config = neuron_config, fused_spec_config
        if load_config:
            load_config(self)
        vars(self).update(fields)

    @classmethod
    def get_neuron_config_cls(cls):
        return cls._neuron_config_cls

    def to_json_string(self):
        return _to_json(self)

    def save(self, model_path):
        Path(model_path).mkdir(parents=True, exist_ok=True)
        Path(model_path, "neuron_config.json").write_text(self.to_json_string())

    @classmethod
    def load(cls, model_path):
        fields = json.loads(Path(model_path, "neuron_config.json").read_text())
        require(not fields["fused_spec_config"], "a draft is not reloaded", NotImplementedError)
        return cls(cls.get_neuron_config_cls()(**fields.pop("neuron_config")), **fields)
