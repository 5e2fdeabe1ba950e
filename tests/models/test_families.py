"""Every architecture on the CPU, against PEFT."""

import shutil

import pytest
import torch
from huggingface_hub import hf_hub_download
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as PEFT_TARGETS

from tests.support import Oracle, edit_json, greedy, random_prompts, save_adapter
from tests.support.families import (
    FAMILIES,
    check_phi_with_huge_scores,
    rewrite_weights,
    save_case,
    save_family,
)
from vllm_lora import LLM
from vllm_lora.models import registry

PROMPTS = random_prompts([45, 30, 19])


def longrope(pairs, **others):
    factors = {"short_factor": [1.0 + i for i in range(pairs)], "long_factor": [9.0] * pairs}
    return {
        "original_max_position_embeddings": 64,
        "rope_scaling": {"type": "longrope"} | factors | others,
    }


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    cases = {}

    def get(name):
        if name not in cases:
            cases[name] = save_case(name, tmp_path_factory.mktemp(name))
        return cases[name]

    return get


def check(case, **settings):
    llm = LLM(case.model, enable_lora=True, **settings)
    case.oracle.check(llm.generate(PROMPTS, greedy(), lora_request=case.mixed), case.mixed)
    return llm


def build(name, case):
    return registry.find([], name)(case.oracle.model().config)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_mixed_batch_in_chunks_and_over_cached_prefixes(case_of, name, kernels, steps):
    case = case_of(name)
    llm = check(case, kernels=kernels, max_num_batched_tokens=13, block_size=4)
    assert any(len({adapter for adapter, _ in step}) == 3 for step in steps)
    longer = [prompt + ending for prompt, ending in zip(PROMPTS, PROMPTS[::-1], strict=True)]
    outputs = llm.generate(longer, greedy(), lora_request=case.mixed)
    assert [output.num_cached_tokens for output in outputs] == [44, 28, 16]
    case.oracle.check(outputs, case.mixed)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_16_bit_checkpoint(tmp_path, name, dtype):
    """With the cache in float32 the CPU rounds nothing."""
    check(save_case(name, tmp_path, dtype), kv_cache_dtype="float32")


@pytest.mark.parametrize("name", FAMILIES)
def test_modules_have_transformers_names_and_pefts_default_targets(case_of, name):
    case = case_of(name)
    ours, modules = build(name, case), case.oracle.model().named_modules()
    assert {path: (p.weight_shape, p.has_bias) for path, p in ours.module_specs().items()} == {
        path: (module.weight.shape, getattr(module, "bias", None) is not None)
        for path, module in modules
        if hasattr(module, "weight")
    }
    assert list(ours.default_lora_targets) == PEFT_TARGETS.get(name, [])


FULL, SLIDING = "full_attention", "sliding_attention"
VARIANTS = [
    ("llama", {"hidden_act": "gelu"}),
    ("mistral", {"sliding_window": None, "head_dim": 16}),
    ("mistral", {"layer_types": [FULL, SLIDING], "head_dim": 12}),
    ("qwen2", {"use_sliding_window": False, "tie_word_embeddings": True}),
    ("qwen2", {"layer_types": [SLIDING, FULL]}),
    ("qwen3", {"attention_bias": True, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    ("phi", {"qk_layernorm": True, "num_key_value_heads": 1, "hidden_act": "gelu_fast"}),
    ("phi", {"tie_word_embeddings": True, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("phi3", {"partial_rotary_factor": 1.0, "sliding_window": None} | longrope(6)),
    ("phi3", {"tie_word_embeddings": True} | longrope(3)),
    ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    ("gemma2", {"layer_types": [FULL, SLIDING], "attention_bias": True, "head_dim": 256}),
    ("gpt2", {"scale_attn_weights": False, "n_inner": None, "activation_function": "gelu"}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
    ("gpt2", {"tie_word_embeddings": False, "num_key_value_heads": 1, "head_dim": 8}),
]


@pytest.mark.parametrize(
    ("name", "settings"), VARIANTS, ids=[f"{n}-{'-'.join(s)}" for n, s in VARIANTS]
)
def test_variant(tmp_path, name, settings):
    check(save_case(name, tmp_path, **settings))


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("mistral", {"sliding_window": 12}),
        ("qwen2", {"layer_types": [FULL, FULL]}),
        ("qwen3", {"sliding_window": 10}),
        ("phi", {"partial_rotary_factor": 0.5}),
        ("phi", {"hidden_act": "silu"}),
        ("phi3", {"sliding_window": None}),
        ("phi3", {"partial_rotary_factor": 1.0}),
        ("gemma2", {"layer_types": [FULL, SLIDING]}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"query_pre_attn_scalar": 20}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ],
    ids=str,
)
def test_the_comparison_notices_a_wrong_setting(case_of, name, fault):
    with pytest.raises(AssertionError, match="not close"):
        check(case_of(name), hf_overrides=fault)


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("llama", "is_causal", False),
        ("llama", "per_layer_config", {"0": {"intermediate_size": 8}}),
        ("llama", "partial_rotary_factor", 0.5),
        ("mistral", "sliding_window", 0),
        ("mistral", "num_key_value_heads", 4),
        ("qwen2", "layer_types", [FULL, "linear_attention"]),
        ("qwen2", "sliding_window", None),
        ("phi", "partial_rotary_factor", 0.0375),
        ("phi", "hidden_act", "relu"),
        ("gemma2", "hidden_activation", "quick_gelu"),
        ("gemma2", "use_bidirectional_attention", True),
        ("gpt2", "activation_function", "relu"),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "n_head", 5),
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(case_of, name, setting, value):
    with pytest.raises(ValueError, match=setting):
        LLM(case_of(name).model, hf_overrides={setting: value})


@pytest.mark.parametrize(
    ("name", "settings", "length"), [("phi3", longrope(3), 64), ("gpt2", {}, 256)]
)
def test_the_context_ends_where_positions_do(tmp_path, name, settings, length):
    model = save_family(name, tmp_path, **settings)
    outputs = LLM(model).generate(random_prompts([length - 4]), greedy())
    assert len(outputs[0].outputs[0].token_ids) == 4
    Oracle(model).check(outputs, [None])
    with pytest.raises(ValueError, match=f"at most the model's {length}"):
        LLM(model, max_model_len=length + 1)


def test_gpt2_saved_without_its_head_and_prefix(case_of, tmp_path):
    case = case_of("gpt2")
    model = shutil.copytree(case.model, tmp_path / "bare")
    case.oracle.model().transformer.save_pretrained(model)
    check(case._replace(model=model))


def test_phis_attention_scores_may_pass_float16s_range(tmp_path):
    check_phi_with_huge_scores(tmp_path, lambda model: LLM(model, kv_cache_dtype="float16"))


def test_phis_older_names_cover_every_module_once(case_of):
    model = build("phi", case_of("phi"))
    for older, block in zip(model.older_names(), ["transformer.h.1", "layers.2"], strict=True):
        assert sorted(name for names in older.values() for name in names) == sorted(
            model.module_specs()
        )
        fused = older[f"{block}.mixer.Wqkv"]
        assert fused == tuple(f"model.layers.1.self_attn.{letter}_proj" for letter in "qkv")


OLDER_PHI = {
    "phi-msft": lambda m: edit_json(m / "config.json", model_type="phi-msft"),
    "mixformer-sequential": lambda m: edit_json(
        m / "config.json",
        model_type="mixformer-sequential",
        architectures=["MixFormerSequentialForCausalLM"],
    ),
    "tensors named Wqkv": lambda m: rewrite_weights(
        m, lambda _: {"transformer.h.0.mixer.Wqkv.weight": torch.zeros(480, 160)}
    ),
}


@pytest.mark.parametrize("evidence", OLDER_PHI)
def test_a_checkpoint_from_phis_older_release_is_refused(case_of, tmp_path, evidence):
    model = shutil.copytree(case_of("phi").model, tmp_path / "older")
    OLDER_PHI[evidence](model)
    with pytest.raises(ValueError, match=f"older release.*{evidence}.*current revision"):
        LLM(model)


@pytest.mark.slow
@pytest.mark.network
def test_distilgpt2(tmp_path):
    model = "distilbert/distilgpt2"
    try:
        hf_hub_download(model, "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download {model}: {error}")
    chosen = [save_adapter(model, tmp_path, r=8, lora_alpha=4, fan_in_fan_out=True), None]
    llm = LLM(model, enable_lora=True, kv_cache_dtype="float32")
    outputs = llm.generate(["The capital of France is"] * 2, greedy(), lora_request=chosen)
    Oracle(model).check(outputs, chosen)
