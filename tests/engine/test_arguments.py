"""Engine arguments and sampling parameters: accepted, translated, or refused by name."""

import argparse
import pickle

import numpy as np
import pytest
import torch

from tests.support import greedy
from vllm_lora import LLM, EngineArgs, SamplingParams
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.lora.request import LoRARequest
from vllm_lora.utils import FlexibleArgumentParser


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("quantization", "awq"),
        ("tensor_parallel_size", 0),
        ("pipeline_parallel_size", 2),
        ("cpu_offload_gb", 1),
        ("kv_cache_dtype", "fp8"),
        ("speculative_config", {"method": "ngram"}),
        ("spec_model", "ngram"),
        ("lora_target_modules", ["q_proj"]),
        ("override_neuron_config", "x"),
        ("task", "embed"),
        ("dtype", "int8"),
        ("load_format", "gguf"),
        ("tokenizer_mode", "mistral"),
        ("kernels", "fast"),
        ("max_num_seqs", 0),
        ("block_size", "16"),
        ("max_cpu_loras", 1),
        ("hf_overrides", "x"),
    ],
)
def test_a_bad_argument_is_named_before_the_model_is_looked_for(name, value):
    with pytest.raises(VLLMValidationError, match=name) as caught:
        LLM("/no/such/model", enable_lora=True, max_loras=2, **{name: value})
    assert caught.value.parameter == name


def test_an_unknown_argument_is_a_type_error():
    with pytest.raises(TypeError, match="max_lorass"):
        LLM("/no/such/model", max_lorass=2)


def test_harmless_vllm_arguments_change_nothing():
    harmless = {"cudagraph_capture_sizes": [8], "swap_space": 0, "task": "auto"}
    assert (
        EngineArgs("m", **harmless).create_engine_config() == EngineArgs("m").create_engine_config()
    )


def test_a_cpu_ignores_the_gpu_arguments(make_llm, oracle):
    llm = make_llm(gpu_memory_utilization=0, enforce_eager=True, max_gpu_lora_bytes=1)
    oracle.check(llm.generate("hello", greedy()), [None])


@pytest.mark.parametrize(
    ("given", "meant"), [("half", "float16"), ("float", "float32"), (torch.bfloat16, "bfloat16")]
)
def test_dtype_spellings(given, meant):
    assert EngineArgs("m", dtype=given).create_engine_config().model.dtype == meant


@pytest.mark.parametrize("parser", [argparse.ArgumentParser, FlexibleArgumentParser])
def test_every_argument_is_a_flag(parser):
    words = "--model m --enable-lora --max-loras=3 --no-enable-prefix-caching --swap-space .5"
    if parser is FlexibleArgumentParser:
        words = words.replace("max-loras", "max_loras")
    args = EngineArgs.add_cli_args(parser()).parse_args(
        [*words.split(), "--hf-overrides", '{"a_b": 1}']
    )
    assert EngineArgs.from_cli_args(args) == EngineArgs(
        "m",
        enable_lora=True,
        max_loras=3,
        enable_prefix_caching=False,
        swap_space=0.5,
        hf_overrides={"a_b": 1},
    )


def test_the_hub_token_is_never_shown():
    args = EngineArgs("m", hf_token="hf_secret")
    assert "hf_secret" not in repr(args) + repr(args.create_engine_config())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("n", 10**9),
        ("n", 1.5),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "0"),
        ("top_p", 0),
        ("top_p", 1.1),
        ("top_k", -2),
        ("min_p", 2),
        ("presence_penalty", 3),
        ("repetition_penalty", 0),
        ("max_tokens", 0),
        ("min_tokens", 17),
        ("stop", [""]),
        ("stop", 5),
        ("stop_token_ids", ["a"]),
        ("allowed_token_ids", []),
        ("logit_bias", {1: float("inf")}),
        ("logit_bias", [1]),
        ("logprobs", -2),
        ("seed", "x"),
        ("best_of", 3),
        ("logits_processors", [abs]),
        ("structured_outputs", {"regex": "a"}),
    ],
)
def test_a_bad_sampling_parameter_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        SamplingParams(**{name: value})


def test_sampling_parameters_are_normalised_as_in_vllm():
    params = SamplingParams(temperature=0, top_k=np.int64(5), seed=-1, stop="x", logprobs=True)
    assert (params.top_k, params.seed, params.stop, params.logprobs) == (0, None, ["x"], 1)
    assert SamplingParams(temperature=1e-6).temperature == 0.01
    optional = SamplingParams.from_optional(top_p=None, logit_bias={"3": 500})
    assert (optional.top_p, optional.logit_bias) == (1.0, {3: 100.0})
    assert pickle.loads(pickle.dumps(params)) == params.clone() == params
    with pytest.raises(ValueError, match="greedy"):
        SamplingParams(n=2, temperature=0)


def test_lora_request_spellings(tmp_path):
    text, path = LoRARequest("a", 0, str(tmp_path)), LoRARequest("a", 0, tmp_path)
    assert text.path == path.lora_path == str(tmp_path)
    assert len({text, path, LoRARequest("a", 1, "x")}) == 2
    with pytest.raises(ValueError, match="lora_path"):
        LoRARequest("a", 1)
    with pytest.raises(ValueError, match="load_inplace"):
        LoRARequest("a", 1, "x", None, 4096)


def test_deleted_spellings_are_errors_and_never_ignored(llm):
    for name in "speculative_model", "num_speculative_tokens", "rope_scaling", "rope_theta":
        with pytest.raises(TypeError, match=name):
            EngineArgs("m", **{name: 1})
    with pytest.raises(TypeError, match="lora_local_path"):
        LoRARequest("a", 1, "x", lora_local_path="y")
    with pytest.raises(TypeError, match="positional"):  # Or the adapter would become another flag.
        llm.generate("a", None, None, False, LoRARequest("a", 1, "x"))
