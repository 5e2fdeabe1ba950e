"""The device samples what it can. The rest goes to the host, or is refused with the remedy."""

from collections import Counter

import pytest
import torch

from tests.support import VOCAB_SIZE, greedy, random_prompts, save_adapter, tokens_of
from tests_neuron.support import BOTH, HOST, by_name, check_tokens, start, unscored
from vllm_lora import LLM, SamplingParams

BEYOND_THE_DEVICE = {
    "logprobs": 2,
    "presence_penalty": 2,
    "frequency_penalty": 2,
    "repetition_penalty": 5,
    "min_tokens": 3,
    "logit_bias": {5: 4.0},
    "allowed_token_ids": [4, 5, 6],
    "bad_words": ["the"],
    "top_k": 257,
    "min_p": 0.2,
    "seed": 3,
    "temperature": 1000,
}


def test_what_the_device_lacks_is_refused_with_the_setting_that_enables_it(nxdi, model, oracle):
    llm = start(model)
    for name, value in BEYOND_THE_DEVICE.items():
        with pytest.raises(ValueError, match=rf"{name} is beyond.*'output_logits': True") as caught:
            llm.generate(["a", "b"], [unscored(), SamplingParams(**{name: value})])
        assert caught.value.parameter == name
    assert not llm.llm_engine.has_unfinished_requests()
    # None of these can change a greedy result.
    harmless = SamplingParams(top_k=1, top_p=0.5, min_p=0.3, seed=1, temperature=2)
    check_tokens(oracle, llm.generate("the fox", harmless), [None])


@pytest.mark.parametrize("setting", [BOTH, HOST, "variable"])
def test_the_host_samples_as_a_cpu_does(nxdi, monkeypatch, model, adapters, setting):
    if setting == "variable":
        monkeypatch.setenv("NEURON_ON_DEVICE_SAMPLING_DISABLED", "1")
    llm = start(model, adapters, None if setting == "variable" else setting)
    params = [SamplingParams(**{"seed": 7, name: v}) for name, v in BEYOND_THE_DEVICE.items()]
    params += [unscored(), SamplingParams(n=5, top_p=0.6, seed=1)]
    prompts, chosen = random_prompts([6] * len(params)), ([None, *adapters] * 4)[: len(params)]
    expected = LLM(model, device="cpu", enable_lora=True).generate(
        prompts, params, lora_request=chosen
    )
    outputs = llm.generate(prompts, params, lora_request=by_name(chosen))
    assert tokens_of(outputs) == tokens_of(expected)


@pytest.mark.parametrize("overrides", [None, BOTH, HOST])
def test_prompt_logprobs_are_refused(nxdi, model, overrides):
    with pytest.raises(ValueError, match="prompt_logprobs is not supported on Neuron"):
        start(model, overrides=overrides).generate("a b", SamplingParams(prompt_logprobs=0))


@pytest.mark.parametrize(
    ("fields", "alone", "beside_the_host"),
    [
        ({"temperature": 0}, [1, 1, 1], [1, 1, 1]),
        ({"top_k": 5, "temperature": 0.5}, [5, 1, 0.5], [5, 1, 0.5]),
        ({"top_k": 256}, [256, 1, 1], [256, 1, 1]),
        # The device is inexact for these, so the host takes them if it can.
        ({"top_k": 5, "top_p": 0.5}, [5, 0.5, 1], [1, 1, 1]),
        ({"top_k": 5, "top_p": 1e-50}, [5, pytest.approx(1e-30, abs=1e-35), 1], [1, 1, 1]),
        ({"top_k": -1}, [256, 1, 1], [1, 1, 1]),
        ({}, [256, 1, 1], [1, 1, 1]),
    ],
)
def test_what_the_device_is_asked(built, model, caplog, fields, alone, beside_the_host):
    for overrides, expected in (BOTH, beside_the_host), (None, alone):
        assert "likeliest tokens" not in caplog.text
        start(model, overrides=overrides).generate(["a", "b"], SamplingParams(**fields))
        assert all(call["sampling_params"][0].tolist() == expected for call in built[-1].calls)
    assert caplog.text.count("likeliest tokens") == (alone != beside_the_host)


def test_the_device_draws_from_pefts_distribution(nxdi, model, adapters, oracle):
    [prompt], [named] = random_prompts([3]), by_name(adapters[:1])
    params = SamplingParams(n=600, top_k=4, temperature=0.7, max_tokens=1)
    torch.manual_seed(0)
    outputs = start(model, adapters).generate([prompt], params, lora_request=named)
    counts = Counter(token for [token] in tokens_of(outputs))
    values, tokens = oracle.logits(prompt, adapters[0])[-1].topk(4)
    assert counts.keys() == set(tokens.tolist())
    shares = torch.tensor([counts[token] / 600 for token in tokens.tolist()])
    torch.testing.assert_close(shares, (values / 0.7).softmax(0), rtol=0, atol=0.06)


def test_a_sampler_that_is_not_dynamic_serves_greedy_requests_only(nxdi, model, oracle):
    from neuronx_distributed_inference.models.config import OnDeviceSamplingConfig

    llm = start(model, overrides={"on_device_sampling_config": OnDeviceSamplingConfig()})
    check_tokens(oracle, llm.generate("the fox", unscored()), [None])
    with pytest.raises(ValueError, match="temperature is beyond"):
        llm.generate("the fox", SamplingParams(top_k=5))


@pytest.mark.parametrize("added", [0, 1, 4])
@pytest.mark.parametrize("num_cores", [2, 6])
def test_the_last_tokens_survive_a_vocabulary_that_the_cores_do_not_divide(
    nxdi, model, oracle, tmp_path, added, num_cores
):
    settings = {"vocab_size": VOCAB_SIZE + added, "target_modules": ["embed_tokens", "lm_head"]}
    adapters = [save_adapter(model, tmp_path / "adapter", **settings)] if added else []
    llm = start(model, adapters, HOST, tensor_parallel_size=num_cores)
    chosen, params = adapters or [None], greedy(2, logit_bias={VOCAB_SIZE + added - 1: 100})
    outputs = llm.generate("a", params, lora_request=by_name(chosen))
    assert tokens_of(outputs) == [[VOCAB_SIZE + added - 1] * 2]
    oracle.check(outputs, chosen, is_greedy=False)
