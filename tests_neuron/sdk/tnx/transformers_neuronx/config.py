_KEYWORDS = """
    all_reduce_dtype attention_layout attn_output_transposed bf16_rms_norm cache_layout
    cast_logits_dtype collectives_layout compilation_worker_count continuous_batching
    duplicate_q_weight_sos fuse_mlp fuse_qkv fused_rmsnorm_mlp fused_rmsnorm_qkv
    group_query_attention has_pre_attention_norm is_eagle_draft is_eagle_target kv_cache_quant
    log_softmax_scores mlp_in_weight_tiling_permute_order mlp_out_weight_tiling_permute_order
    mlp_out_weight_transpose on_device_embedding on_device_generation output_all_logits
    padding_side qkv_tiling quant sequence_parallel_norm sequence_parallel_norm_threshold
    shard_over_sequence sparse_attn weight_tiling
"""


class ContinuousBatchingConfig:
    def __init__(self, **keywords):
        size = keywords.pop("max_num_seqs", None) or keywords.pop("batch_size_for_shared_caches")
        self.max_num_seqs = self.batch_size_for_shared_caches = size
        self.max_model_len = keywords.pop("max_model_len", None)
        assert not keywords, f"unknown keywords: {sorted(keywords)}"


class NeuronConfig:
    def __init__(self, **keywords):
        unknown = sorted(keywords.keys() - _KEYWORDS.split())
        assert not unknown, f"unknown keywords: {unknown}"
        vars(self).update(dict.fromkeys(_KEYWORDS.split()), **keywords, given=keywords)
