"""Sampling, with transformers' logits processors as the reference."""

import random
from collections import Counter

import pytest
import torch
import transformers

from tests.support import EOS, VOCAB_SIZE, greedy, random_prompts, tokens_of
from vllm_lora import SamplingParams
from vllm_lora.engine.inputs import processor
from vllm_lora.exceptions import GenerationError
from vllm_lora.request import BadWords
from vllm_lora.runtime.sampling.top_k_top_p import truncate
from vllm_lora_kernels.transfers import Transfers

[PROMPT] = random_prompts([12])
MANY = list(range(5, VOCAB_SIZE, 3))


def warped(logits, params):
    warpers = [
        transformers.TemperatureLogitsWarper(params.temperature),
        transformers.MinPLogitsWarper(params.min_p),
        transformers.TopKLogitsWarper(params.top_k if params.top_k > 0 else len(logits)),
        transformers.TopPLogitsWarper(params.top_p),
    ]
    return transformers.LogitsProcessorList(warpers)(None, logits[None].double())[0].softmax(-1)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_truncation_matches_transformers(seed, is_remote):
    rng = random.Random(seed)
    logits = torch.randn(rng.choice([1, 2, 9]), 3000, generator=torch.manual_seed(seed)) * 2
    params = [
        SamplingParams(
            temperature=rng.choice([0.3, 1.0, 2.5]),
            top_k=rng.choice([0, -1, 1, 40, 700, 10**6]),
            top_p=rng.choice([1.0, 0.95, 0.5, 1e-6]),
            min_p=rng.choice([0.0, 0.0, 0.02, 1.0]),
        )
        for _ in logits
    ]
    weights = truncate(logits, params, Transfers(logits.device, is_remote)).double().exp()
    expected = torch.stack(list(map(warped, logits, params)))
    torch.testing.assert_close(weights / weights.sum(1, True), expected, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("top_k", [0, 1, 40, 900])
@pytest.mark.parametrize("top_p", [1e-300, 0.5, 0.97, 1 - 1e-9, 1])
def test_the_host_keeps_the_tokens_that_a_sort_keeps(top_k, top_p):
    noise = torch.randn(3000, generator=torch.manual_seed(0))
    flat_to_peaked = [noise * scale for scale in (0, 1e-4, 1, 8, 1e30)]
    tied, masked = noise.round(), noise.where(noise > 2, -torch.inf)
    failed = [noise.where(noise < 3, value) for value in (torch.nan, torch.inf)]
    logits = torch.stack([*flat_to_peaked, tied, masked, *failed, noise - torch.inf])
    params = [SamplingParams(top_k=top_k, top_p=top_p)] * len(logits)
    host, by_sort = (truncate(logits, params, Transfers(logits.device, r)) for r in (False, True))
    torch.testing.assert_close(host, by_sort, rtol=0, atol=0, equal_nan=True)


def test_the_likeliest_token_survives_where_denormals_are_flushed():
    logits, params = torch.tensor([[0.0, 2, 1]]), [SamplingParams(top_k=1)]
    torch.set_flush_denormal(True)
    try:
        assert truncate(logits, params, Transfers(logits.device)).exp().tolist() == [[0, 1, 0]]
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("fields", [{}, {"temperature": 1.5, "top_k": 30, "top_p": 0.9}], ids=str)
def test_draws_follow_the_distribution(llm, oracle, adapters, fields):
    params = SamplingParams(n=4000, max_tokens=1, seed=0, detokenize=False, **fields)
    counts = Counter(t for [t] in tokens_of(llm.generate(PROMPT, params, lora_request=adapters[0])))
    expected = warped(oracle.logits(PROMPT, adapters[0])[-1], params) * params.n
    observed = torch.tensor([counts[token] for token in range(VOCAB_SIZE)])
    assert observed[expected == 0].sum() == 0
    common = expected >= 5
    chi_square, cells = ((observed - expected) ** 2 / expected)[common].sum(), common.sum()
    assert chi_square < cells + 4 * (2 * cells) ** 0.5


def test_each_position_draws_afresh(llm):
    params = SamplingParams(temperature=1e6, max_tokens=200, seed=0, ignore_eos=True)
    assert len(set(tokens_of(llm.generate(PROMPT, params))[0])) > 120


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_seeded_draw_does_not_depend_on_the_batch(make_llm, adapters, kernels):
    def params(seed, n=1):
        return SamplingParams(n=n, seed=seed, max_tokens=25, top_p=0.95, ignore_eos=True)

    alone = [
        tokens_of(make_llm(kernels=kernels).generate(PROMPT, params(s), lora_request=adapters[1]))[
            0
        ]
        for s in (7, 8, 9)
    ]
    crowded = make_llm(kernels=kernels, seed=5, num_gpu_blocks_override=6, max_num_batched_tokens=9)
    outputs = crowded.generate(
        [*random_prompts([30, 8], seed=3), PROMPT],
        [params(None), params(1), params(7, n=3)],
        lora_request=[adapters[0], None, adapters[1]],
    )
    assert crowded.llm_engine.stats().num_preemptions > 0
    assert tokens_of(outputs[2:]) == alone
    assert len(set(map(tuple, alone))) == 3


def test_the_engine_seed_governs_unseeded_requests(make_llm):
    first, again, other = (tokens_of(make_llm(seed=s).generate([PROMPT] * 2)) for s in (1, 1, 2))
    assert first == again != other
    assert first[0] != first[1]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"repetition_penalty": 1.8}, {"repetition_penalty": 1.8}),
        ({"logit_bias": {5: 4.0, "9": 4.5}}, {"sequence_bias": [[[5], 4.0], [[9], 4.5]]}),
        (
            {"logit_bias": {EOS: 50}, "min_tokens": 7},
            {"sequence_bias": [[[EOS], 50.0]], "min_new_tokens": 7},
        ),
        ({"allowed_token_ids": [7, 8, 200]}, {"prefix_allowed_tokens_fn": lambda *_: [7, 8, 200]}),
        (
            {"logit_bias": {t: t % 7 / 2 for t in MANY}},
            {"sequence_bias": [[[t], t % 7 / 2] for t in MANY]},
        ),
        (
            {"allowed_token_ids": MANY, "logit_bias": {4: 50, 5: 2.0}},
            {"prefix_allowed_tokens_fn": lambda *_: MANY, "sequence_bias": [[[5], 2.0]]},
        ),
    ],
    ids=["repetition", "bias", "min_tokens", "allowed", "long bias", "long allowed"],
)
def test_logit_rules_match_transformers(llm, oracle, ours, theirs):
    params = [greedy(60, ignore_eos=False, logprobs=None, **fields) for fields in (ours, {})]
    ruled, plain = tokens_of(llm.generate([PROMPT] * 2, params))
    expected = oracle.model().generate(
        torch.tensor([PROMPT]), do_sample=False, max_new_tokens=60, **theirs
    )
    assert ruled == expected[0, len(PROMPT) :].tolist() != plain


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-2, 0.4)])
def test_presence_and_frequency_count_generated_tokens_only(llm, oracle, presence, frequency):
    params = greedy(80, presence_penalty=presence, frequency_penalty=frequency)
    penalised, plain = tokens_of(llm.generate([PROMPT] * 2, [params, greedy(80)]))
    logits = oracle.logits(PROMPT + penalised[:-1])[len(PROMPT) - 1 :]
    chosen = torch.nn.functional.one_hot(torch.tensor(penalised), VOCAB_SIZE)
    counts = chosen.cumsum(0) - chosen
    expected = (logits - frequency * counts - presence * (counts > 0)).argmax(-1).tolist()
    assert penalised == expected != plain


def test_bad_words_are_never_completed(llm):
    letters = llm.get_tokenizer().convert_tokens_to_ids(["x", "z"])
    params = SamplingParams(allowed_token_ids=letters, temperature=50, max_tokens=80, seed=0)
    assert "xzx" in llm.generate(PROMPT, params)[0].outputs[0].text
    params.bad_words = ["xzx"]
    text = llm.generate(PROMPT, params)[0].outputs[0].text
    assert "xzx" not in text
    assert "xzz" in text


def test_bad_words_ban_what_transformers_bans():
    rng, tokens = random.Random(0), [2, 3, 256, 258]
    for _ in range(300):
        words = [rng.choices(tokens, k=rng.randint(1, 4)) for _ in range(6)]
        generated = rng.choices(tokens, k=rng.randrange(6))
        theirs = transformers.NoBadWordsLogitsProcessor(words)
        scores = theirs(torch.tensor([[9, *generated]]), torch.zeros(1, VOCAB_SIZE))[0]
        expected = set(scores.isneginf().nonzero()[:, 0].tolist())
        assert set(BadWords(words).banned_after(generated)) == expected


def test_a_calls_bad_words_are_tokenised_once_for_all_its_prompts(llm, monkeypatch):
    calls, original = [], processor._bad_words
    monkeypatch.setattr(processor, "_bad_words", lambda *a: calls.append(a[0]) or original(*a))
    letters = llm.get_tokenizer().convert_tokens_to_ids(["x", "z"])
    no_x, no_z = (greedy(2, allowed_token_ids=letters, bad_words=[word]) for word in "xz")
    outputs = llm.generate([PROMPT] * 4, [no_x, no_z] * 2)
    assert [output.outputs[0].text for output in outputs] == ["zz", "xx"] * 2
    assert calls == [["x"], ["z"]]


def test_rules_that_leave_no_token_are_an_error(llm):
    params = SamplingParams(allowed_token_ids=[5], logit_bias={5: -float("inf")}, n=2)
    with pytest.raises(GenerationError, match="no token to choose"):
        llm.generate(PROMPT, params)
    assert not llm.llm_engine.has_unfinished_requests()


@pytest.mark.parametrize(
    "mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
)
def test_logprobs(make_llm, oracle, mode):
    params = SamplingParams(temperature=0.5, top_k=5, logit_bias={9: 60}, logprobs=3, max_tokens=1)
    llm = make_llm(logprobs_mode=mode)
    sample = llm.generate(PROMPT, params)[0].outputs[0]
    expected = oracle.logits(PROMPT)[-1]
    if mode.startswith("processed"):
        expected[9] += 60
        expected = transformers.TopKLogitsWarper(5)(None, expected[None] / 0.5)[0]
    if mode.endswith("logprobs"):
        expected = expected.log_softmax(-1)
    order, [entry] = expected.argsort(descending=True).tolist(), sample.logprobs
    assert list(entry) == list(dict.fromkeys([9, *order[:3]]))
    for token, found in entry.items():
        assert found.logprob == pytest.approx(expected[token].item(), abs=1e-3)
        assert found.rank == order.index(token) + 1
        assert found.decoded_token == llm.get_tokenizer().decode([token]).rstrip("\ufffd")
    assert sample.cumulative_logprob == entry[9].logprob


def test_logprobs_for_the_whole_vocabulary(make_llm):
    [output] = make_llm(max_logprobs=-1).generate(PROMPT, greedy(1, logprobs=-1))
    assert len(output.outputs[0].logprobs[0]) == VOCAB_SIZE


def test_all_logprobs_need_a_limit_of_the_vocabulary_and_no_more(make_llm):
    params = greedy(1, logprobs=-1, prompt_logprobs=-1)
    [output] = make_llm(max_logprobs=VOCAB_SIZE).generate(PROMPT, params)
    assert len(output.outputs[0].logprobs[0]) == len(output.prompt_logprobs[1]) == VOCAB_SIZE
    with pytest.raises(ValueError, match="max_logprobs"):
        make_llm(max_logprobs=VOCAB_SIZE - 1).generate(PROMPT, params)
