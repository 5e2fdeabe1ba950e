"""Start engines on Neuron, and hold them to PEFT where the device gives tokens but no scores."""

import random

import torch

from tests.support import check_idle, greedy, random_prompts, tokens_of
from vllm_lora import LLM
from vllm_lora.lora.request import LoRARequest

DEVICE = {"output_logits": False}
HOST = {"on_device_sampling_config": None}


def start(model, adapters=(), overrides=None, **settings):
    modules = [{"name": adapter.name, "path": adapter.path} for adapter in adapters]
    defaults = {"device": "neuron", "max_num_seqs": 3, "max_model_len": 64}
    lora = {"enable_lora": True, "lora_modules": modules} if modules else {}
    return LLM(model, override_neuron_config=overrides, **defaults | lora | settings)


def by_name(adapters):
    return [adapter and LoRARequest(adapter.name, 0, " ") for adapter in adapters]


def unscored(max_tokens=8, **fields):
    return greedy(max_tokens, logprobs=None, **fields)


def check_tokens(oracle, outputs, adapters):
    for output, adapter in zip(outputs, adapters, strict=True):
        [sample] = output.outputs
        assert sample.token_ids == _likeliest(oracle, output, adapter), "not PEFT's tokens"
    changed = [
        output.outputs[0].token_ids != _likeliest(oracle, output, None)
        for output, adapter in zip(outputs, adapters, strict=True)
        if adapter
    ]
    assert not changed or any(changed), "the adapters have no effect"


def _likeliest(oracle, output, adapter):
    return oracle.output_logprobs(output, output.outputs[0], adapter).argmax(-1).tolist()


def check_frequencies(outputs, probabilities):
    """Several hundred one-token samples have these probabilities, and no other token."""
    drawn = torch.tensor(tokens_of(outputs))[:, 0]
    frequencies = drawn.bincount(minlength=len(probabilities)) / len(drawn)
    assert frequencies.nonzero().tolist() == probabilities.nonzero().tolist()
    torch.testing.assert_close(frequencies, probabilities, rtol=0, atol=0.06)


def check_traffic(llm, oracle, adapters, seed=0, scored=False):
    """Several times more requests than slots, ending at different times, with base rows."""
    rng = random.Random(seed)
    chosen = [*adapters, None] * (12 // (len(adapters) + 1))
    rng.shuffle(chosen)
    prompts = random_prompts([1, 2, *(rng.randint(3, 30) for _ in chosen[2:])], seed)
    params = [(greedy if scored else unscored)(rng.randint(2, 14)) for _ in chosen]
    outputs = llm.generate(prompts, params, use_tqdm=False, lora_request=by_name(chosen))
    assert [len(o.outputs[0].token_ids) for o in outputs] == [p.max_tokens for p in params]
    check_idle(llm.llm_engine)
    check_tokens(oracle, outputs, chosen)
    if scored:
        oracle.check(outputs, chosen)
