"""Llama's variants, against transformers."""

import pytest

from tests.support import (
    Oracle,
    greedy,
    random_prompts,
    save_adapter,
    save_model,
)
from vllm_lora import LLM

ORIGINAL = {"original_max_position_embeddings": 64}
VARIANTS = {
    "tied": {"tie_word_embeddings": True},
    "multi-head": {"num_key_value_heads": 6},
    "multi-query": {"num_key_value_heads": 1, "head_dim": 32},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "sharded": {"max_shard_size": "60KB"},
    "theta": {"rope_theta": 50.0},
    "linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    "llama3": {
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        }
        | ORIGINAL
    },
    "yarn": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL},
    "yarn tuned": {
        "rope_scaling": ORIGINAL
        | {
            "rope_type": "yarn",
            "factor": 4.0,
            "beta_fast": 4.0,
            "truncate": False,
            "mscale": 2.0,
            "mscale_all_dim": 0.5,
        }
    },
}
PROMPTS = random_prompts([150, 7])


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(tmp_path, variant):
    model = save_model(tmp_path / "model", **VARIANTS[variant])
    chosen = [save_adapter(model, tmp_path / "adapter"), None]
    Oracle(model).check(
        LLM(model, enable_lora=True).generate(PROMPTS, greedy(), lora_request=chosen), chosen
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {"hf_overrides": {"rope_scaling": {"type": "linear", "factor": 2.0}}},
        {"hf_overrides": {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}},
    ],
    ids=["older", "newer"],
)
def test_a_rope_override_keeps_the_checkpoints_theta(tmp_path, arguments):
    plain = save_model(tmp_path / "plain", rope_theta=50.0)
    scaled = save_model(
        tmp_path / "scaled", rope_theta=50.0, rope_scaling={"rope_type": "linear", "factor": 2.0}
    )
    outputs = LLM(plain, max_model_len=512, **arguments).generate(random_prompts([300]), greedy())
    Oracle(scaled).check(outputs, [None])
