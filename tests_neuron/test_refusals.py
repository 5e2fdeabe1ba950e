"""Which framework is used, and what is refused before the SDK or the model is looked for."""

import sys

import pytest

from tests.support import run_python
from tests_neuron.support import check_traffic, start
from vllm_lora import LLM
from vllm_lora.platforms.registry import survey

NXDI, TNX = "neuronx-distributed-inference", "transformers-neuronx"
DRAFT = {"model": "/no/such/draft", "num_speculative_tokens": 3}
TWO = [{"name": name, "path": "/no/such/adapter"} for name in "ab"]


def refused(cause, **settings):
    with pytest.raises(ValueError, match=cause):
        LLM("/no/such/model", **{"device": "neuron"} | settings)


@pytest.mark.parametrize(("named", "uses_nxdi"), [(None, True), (NXDI, True), (TNX, False)])
def test_the_variable_decides_and_then_nxdi(
    built, tnx, monkeypatch, model, oracle, named, uses_nxdi
):
    if named:
        monkeypatch.setenv("VLLM_NEURON_FRAMEWORK", named)
    check_traffic(start(model), oracle, [])
    assert bool(built) == uses_nxdi


def test_a_named_framework_is_never_replaced(nxdi, monkeypatch):
    monkeypatch.setenv("VLLM_NEURON_FRAMEWORK", TNX)
    refused(f"{TNX} is not installed. Install {TNX}")
    monkeypatch.setenv("VLLM_NEURON_FRAMEWORK", "nxd")
    refused(f"VLLM_NEURON_FRAMEWORK must be one of '{NXDI}'")
    assert "VLLM_NEURON_FRAMEWORK" in dict(survey())["neuron"]


@pytest.mark.parametrize("how", ["named", "installed"])
def test_transformers_neuronx_has_no_lora(request, monkeypatch, how):
    if how == "named":
        monkeypatch.setenv("VLLM_NEURON_FRAMEWORK", TNX)
    else:
        request.getfixturevalue("tnx")
    refused(r"^LoRA is not supported with Transformers-NeuronX\. .*NxDI", enable_lora=True)
    refused(r"^Speculative decoding is not supported.*NxDI", speculative_config=DRAFT)


@pytest.mark.parametrize("device", ["neuron", "cpu", "cuda"])
@pytest.mark.parametrize(
    "settings",
    [
        {"speculative_config": DRAFT},
        {"speculative_config": {"method": "ngram"}},
        {"spec_model": "draft", "spec_tokens": 3},
        {"spec_tokens": 3},
        {"override_neuron_config": {"speculation_length": 5}},
        {"override_neuron_config": {"enable_fused_speculation": True}},
        {"override_neuron_config": {"enable_eagle_speculation": True}},
        {"override_neuron_config": {"is_medusa": True}},
    ],
)
def test_speculation_with_lora(device, settings):
    refused(
        f"speculative.*enable_lora and {next(iter(settings))}",
        **settings,
        device=device,
        enable_lora=True,
    )


def test_those_refusals_import_no_sdk_and_no_model(tmp_path):
    for package in "neuronx_distributed_inference", "transformers_neuronx":
        (tmp_path / f"{package}.py").write_text("import os; os._exit(3)")
    program = f"""
import os, sys
sys.path.insert(0, {str(tmp_path)!r})
from vllm_lora import LLM
for framework, settings in ({TNX!r}, {{}}), ({NXDI!r}, {{"speculative_config": {DRAFT}}}):
    os.environ["VLLM_NEURON_FRAMEWORK"] = framework
    try:
        LLM("org/model", device="neuron", enable_lora=True, **settings)
    except ValueError as error:
        print(str(error).split(":")[0].split(".")[0])
"""
    assert run_python("-c", program, HF_HUB_OFFLINE="1").splitlines() == [
        "LoRA is not supported with Transformers-NeuronX",
        "LoRA is not supported with speculative decoding",
    ]


def test_a_missing_sdk_says_what_to_install():
    settings = {"override_neuron_config": {"speculation_length": 0, "lora_modules": TWO}}
    refused(rf"{NXDI} is not installed\. Install vllm-lora\[neuron\]", enable_lora=True, **settings)


@pytest.mark.parametrize("source", ["raise ImportError('a placeholder')", "__version__ = '0.9.0'"])
def test_so_does_a_broken_one(monkeypatch, tmp_path, source):
    (tmp_path / "neuronx_distributed_inference.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "neuronx_distributed_inference")
    refused(r"cannot be imported \(.*Install vllm-lora\[neuron\]")


def test_auto_takes_neuron_only_where_there_is_a_device(built, monkeypatch, model):
    monkeypatch.setattr("vllm_lora_cuda.platform.CudaPlatform.why_unavailable", lambda _: "hidden")
    assert "no Neuron device" in dict(survey())["neuron"]
    monkeypatch.setattr("vllm_lora_neuron.platform.has_device", lambda: True)
    start(model, device="auto")
    assert built


@pytest.mark.parametrize(
    "key",
    [
        "fused_qkv",
        "qkv_kernel_enabled",
        "qkv_nki_kernel_enabled",
        "mlp_kernel_enabled",
        "mlp_tkg_nki_kernel_enabled",
        "out_proj_kernel_enabled",
        "attn_block_tkg_nki_kernel_enabled",
        "attn_block_cte_nki_kernel_enabled",
        "quantized",
        "kv_quant_config",
        "activation_quantization_type",
        "mlp_cp_degree",
    ],
)
def test_overrides_that_bypass_lora(key):
    on, off = (2, 1) if key.endswith("degree") else (True, False)
    refused(f"{key}'] with LoRA", enable_lora=True, override_neuron_config={key: on})
    refused("not installed", enable_lora=True, override_neuron_config={key: off})
    refused("not installed", override_neuron_config={key: on})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("ctx_batch_size", 4),
        ("is_continuous_batching", False),
        ("padding_side", "left"),
        ("batch_size", 2),
        ("tkg_batch_size", 2),
        ("tp_degree", 8),
        ("torch_dtype", "int8"),
        ("async_mode", True),
        ("on_cpu", True),
        ("is_prefix_caching", True),
        ("allow_input_truncation", True),
        ("speculation_length", 5),
        ("enable_eagle_speculation", True),
        ("lora_config", {"max_loras": 2}),
        ("lora_serving_config", {}),
        ("seq_len", "512"),
        ("context_encoding_buckets", 128),
        ("token_generation_buckets", [0]),
        ("on_device_sampling_config", "greedy"),
        ("on_device_sampling_config", []),
        ("output_logits", "false"),
        ("quantized_checkpoints_path", 5),
    ],
)
def test_overrides_that_the_engine_cannot_follow(key, value):
    overrides = {key: value}
    refused(key, max_num_seqs=4, tensor_parallel_size=2, override_neuron_config=overrides)


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("max_loras must be unset, or at least the 2", {"lora_modules": TWO, "max_loras": 1}),
        ("load_format", {"load_format": "dummy"}),
        ("kernels", {"kernels": "reference"}),
        ("method 'ngram'", {"spec_model": "[ngram]"}),
        ("method 'eagle'", {"speculative_config": DRAFT | {"method": "eagle"}}),
        ("both keys", {"spec_model": "draft"}),
        ("quantization", {"speculative_config": DRAFT | {"quantization": "awq"}}),
        ("given twice", {"speculative_config": DRAFT, "spec_tokens": 4}),
    ],
)
def test_arguments_that_cannot_work(cause, settings):
    refused(cause, enable_lora="lora_modules" in settings, **settings)


def test_what_needs_the_model_is_refused_before_the_compile(built, model, adapters):
    for cause, settings in {
        "kv_cache_dtype": {"kv_cache_dtype": "float16"},
        "lora_dtype": {"lora_dtype": "bfloat16"},
        "at most 32": {"overrides": {"token_generation_buckets": [16, 32]}},
        "global_topk": {"overrides": {"on_device_sampling_config": {"global_topk": 0}}},
        "refused override_neuron_config": {"overrides": {"context_encoding_buckets": [128]}},
    }.items():
        with pytest.raises(ValueError, match=cause):
            start(model, adapters, **settings)
    assert not built


def test_transformers_neuronx_takes_its_own_overrides(tnx, model, oracle):
    check_traffic(start(model, overrides={"fuse_qkv": False}), oracle, [])
    with pytest.raises(ValueError, match=r"refused override_neuron_config.*skip_warmup"):
        start(model, overrides={"skip_warmup": True})
