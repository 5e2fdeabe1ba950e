"""The host samples. With `output_logits=False` the device does, and refuses what it cannot."""

import pytest
import torch
from transformers import TopPLogitsWarper

from tests.support import (
    VOCAB_SIZE,
    Oracle,
    greedy,
    random_prompts,
    save_adapter,
    save_model,
    tokens_of,
)
from tests.support.families import rewrite_weights
from tests_neuron.support import (
    DEVICE,
    HOST,
    by_name,
    check_frequencies,
    check_tokens,
    start,
    unscored,
)
from vllm_lora import LLM, SamplingParams

[PROMPT] = random_prompts([3])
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
    "top_p": 0.9,
    "min_p": 0.2,
    "seed": 3,
    "temperature": 1000,
}


def save_with_probabilities(folder, probabilities):
    """A model whose next token after `PROMPT` is i with probability `probabilities[i]`."""
    model = save_model(folder)
    with torch.no_grad():
        hidden = Oracle(model).model().model(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    logits = torch.full([VOCAB_SIZE], -40.0)
    logits[: len(probabilities)] = torch.tensor(probabilities).log()
    head = torch.outer(logits, hidden / hidden.dot(hidden))
    rewrite_weights(model, lambda weights: weights | {"lm_head.weight": head})
    return model


@pytest.fixture(scope="module")
def two_likely(tmp_path_factory):
    return save_with_probabilities(tmp_path_factory.mktemp("model"), [0.55, 0.40, 0.04, 0.01])


@pytest.mark.parametrize("framework", ["nxdi", "tnx"])
def test_top_p_keeps_the_token_that_crosses_it(request, two_likely, framework):
    request.getfixturevalue(framework)
    expected = TopPLogitsWarper(0.9)(None, Oracle(two_likely).logits(PROMPT)[-1:])[0].softmax(-1)
    assert expected[0] == pytest.approx(0.58, abs=0.005)
    params = SamplingParams(n=600, top_p=0.9, max_tokens=1)
    check_frequencies(start(two_likely).generate([PROMPT], params), expected)


def test_the_graphs_own_top_p_drops_that_token(built, two_likely):
    """Without this fault in the stand-in, the test above would pass whoever sampled."""

    def draw(top_p):
        output = built[0](
            input_ids=torch.tensor([PROMPT]),
            position_ids=torch.arange(len(PROMPT))[None],
            sampling_params=torch.tensor([[256, top_p, 1.0]]),
        )
        return output.tokens.item()

    start(two_likely)
    torch.manual_seed(0)
    assert {draw(0.9) for _ in range(40)} == {0}
    assert {draw(0.96) for _ in range(40)} == {0, 1}


def test_with_no_top_k_every_token_can_be_drawn(nxdi, tmp_path):
    """The graph's sampler looks at 256 of them."""
    model = save_with_probabilities(tmp_path, [1 / VOCAB_SIZE] * VOCAB_SIZE)
    outputs = start(model).generate([PROMPT], SamplingParams(n=900, max_tokens=1))
    assert len({token for [token] in tokens_of(outputs)}) > 256


@pytest.mark.parametrize("setting", [None, HOST, "variable"])
def test_the_host_samples_as_a_cpu_does(nxdi, monkeypatch, model, adapters, setting):
    if setting == "variable":
        monkeypatch.setenv("NEURON_ON_DEVICE_SAMPLING_DISABLED", "1")
    llm = start(model, adapters, None if setting == "variable" else setting, seed=5)
    params = [SamplingParams(**{"seed": 7, name: v}) for name, v in BEYOND_THE_DEVICE.items()]
    # The last has only the engine's seed, which would not reach the device.
    params += [unscored(), SamplingParams(n=5, top_p=0.6, seed=1), SamplingParams(top_k=20)]
    prompts, chosen = random_prompts([6] * len(params)), ([None, *adapters] * 4)[: len(params)]
    expected = LLM(model, device="cpu", enable_lora=True, seed=5).generate(
        prompts, params, lora_request=chosen
    )
    outputs = llm.generate(prompts, params, lora_request=by_name(chosen))
    assert tokens_of(outputs) == tokens_of(expected)


def test_logits_that_are_not_finite_fail_a_greedy_request(nxdi, tmp_path):
    model = save_model(tmp_path)
    rewrite_weights(model, lambda w: w | {"model.norm.weight": torch.full([72], 3e38)})
    engine = start(model).llm_engine
    engine.add_request("a", PROMPT, unscored())
    [output] = engine.step()
    assert "not finite" in output.outputs[0].stop_reason


@pytest.mark.parametrize("overrides", [None, DEVICE, HOST])
def test_prompt_logprobs_are_refused(nxdi, model, overrides):
    with pytest.raises(ValueError, match="prompt_logprobs is not supported on Neuron"):
        start(model, overrides=overrides).generate("a b", SamplingParams(prompt_logprobs=0))


def test_without_logits_every_inexact_request_is_refused_by_name(nxdi, model, oracle):
    llm = start(model, overrides=DEVICE)
    for name, value in [*BEYOND_THE_DEVICE.items(), ("top_k", 0), ("top_k", -1)]:
        params = SamplingParams(**{"top_k": 5, name: value})
        with pytest.raises(ValueError, match=rf"request's {name}\. .*output_logits") as caught:
            llm.generate(["a", "b"], [unscored(), params])
        assert caught.value.parameter == name
    with pytest.raises(ValueError, match=r"request's top_p, top_k\. .*top_k from 1 to 256"):
        llm.generate("a", SamplingParams(top_p=0.9))
    assert not llm.llm_engine.has_unfinished_requests()
    # None of these can change a greedy result.
    harmless = SamplingParams(top_k=1, top_p=0.5, min_p=0.3, seed=1, temperature=2)
    check_tokens(oracle, llm.generate("the fox", harmless), [None])


@pytest.mark.parametrize(
    ("fields", "global_topk", "expected"),
    [
        ({"temperature": 0}, 256, [1, 1, 1]),
        ({"top_k": 5, "temperature": 0.5}, 256, [5, 1, 0.5]),
        ({"top_k": 256}, 256, [256, 1, 1]),
        ({"top_k": -1}, VOCAB_SIZE, [VOCAB_SIZE, 1, 1]),
    ],
)
def test_what_the_device_is_asked(built, model, fields, global_topk, expected):
    overrides = DEVICE | {"on_device_sampling_config": {"global_topk": global_topk}}
    start(model, overrides=overrides).generate(["a", "b"], SamplingParams(**fields))
    assert {tuple(call["sampling_params"][0].tolist()) for call in built[0].calls} == {(*expected,)}


def test_the_device_draws_from_pefts_distribution(nxdi, model, adapters, oracle):
    llm, [named] = start(model, adapters, DEVICE), by_name(adapters[:1])
    params = SamplingParams(n=600, top_k=4, temperature=0.7, max_tokens=1)
    torch.manual_seed(0)
    outputs = llm.generate([PROMPT], params, lora_request=named)
    values, tokens = oracle.logits(PROMPT, adapters[0])[-1].topk(4)
    check_frequencies(
        outputs, torch.zeros(VOCAB_SIZE).scatter(0, tokens, (values / 0.7).softmax(0))
    )


@pytest.mark.parametrize("fields", [{}, {"dynamic": True, "deterministic": True}])
def test_a_sampler_that_does_not_draw_serves_greedy_requests_only(nxdi, model, oracle, fields):
    from neuronx_distributed_inference.models.config import OnDeviceSamplingConfig

    sampler = OnDeviceSamplingConfig(**fields)
    llm = start(model, overrides=DEVICE | {"on_device_sampling_config": sampler})
    check_tokens(oracle, llm.generate("the fox", unscored()), [None])
    with pytest.raises(ValueError, match=r"request's temperature\. .*only greedy"):
        llm.generate("the fox", SamplingParams(top_k=5))


@pytest.mark.parametrize(("added", "overrides"), [(0, None), (0, HOST), (1, HOST), (4, HOST)])
@pytest.mark.parametrize("num_cores", [2, 6])
def test_the_last_tokens_survive_a_vocabulary_that_the_cores_do_not_divide(
    nxdi, model, oracle, tmp_path, added, overrides, num_cores
):
    settings = {"vocab_size": VOCAB_SIZE + added, "target_modules": ["embed_tokens", "lm_head"]}
    adapters = [save_adapter(model, tmp_path / "adapter", **settings)] if added else []
    llm = start(model, adapters, overrides, tensor_parallel_size=num_cores)
    chosen, params = adapters or [None], greedy(2, logit_bias={VOCAB_SIZE + added - 1: 100})
    outputs = llm.generate("a", params, lora_request=by_name(chosen))
    assert tokens_of(outputs) == [[VOCAB_SIZE + added - 1] * 2]
    oracle.check(outputs, chosen, is_greedy=False)
