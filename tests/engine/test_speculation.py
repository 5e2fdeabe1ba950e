"""N-gram speculation, against transformers and against the engine without it."""

import itertools
import random
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import (
    EOS,
    byte_level_tokenizer,
    check_idle,
    drain,
    greedy,
    random_prompts,
    save_model,
    tokens_of,
)
from tests.support.beams import check_beams
from vllm_lora import LLM, SamplingParams
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.prompt_lookup import PromptLookup, as_search_text
from vllm_lora.runtime.sampling import verify
from vllm_lora.sampling_params import BeamSearchParams, RequestOutputKind

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
EAGER = NGRAM | {"prompt_lookup_min": 1}
FEW = [40, 41, 42]  # With so few to choose from, a random model repeats itself.
LOOP = {"allowed_token_ids": FEW[:1]}
CYCLE, POISON = [40, 41, 42, 43, 44, 45, EOS], 50


@pytest.fixture
def drafting(make_llm):
    return lambda config=EAGER, **settings: make_llm(
        enable_lora=False, speculative_config=config, **settings
    )


@pytest.mark.parametrize("seed", range(200))
def test_a_draft_follows_the_latest_longest_match(seed):
    rng = random.Random(seed)
    tokens = rng.choices([0, 1, 0xD800, 200_000], k=rng.randint(1, 30))
    shortest, limit = rng.randint(1, 3), rng.randint(0, 9)
    lookup = PromptLookup(6, shortest, shortest + rng.randint(0, 3))
    ends = [
        end
        for size in range(shortest, lookup.longest + 1)
        for end in range(size, len(tokens))
        if tokens[end - size : end] == tokens[-size:]
    ]
    extended = list(tokens)
    for offset in range(min(limit, 6) if ends else 0):
        extended.append(extended[ends[-1] + offset])
    assert lookup.propose(tokens, as_search_text(tokens), limit) == extended[len(tokens) :]


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_greedy_output_is_that_of_transformers(drafting, oracle, steps, kernels):
    prompts = random_prompts([1, 7, 30, 64])
    outputs = drafting(kernels=kernels).generate(prompts, greedy(120))
    oracle.check(outputs, [None] * 4)
    assert sum(map(len, steps)) < 4 * 120, "no draft was right"
    assert sum(count for step in steps[1:] for _, count in step) > 4 * 119, "no draft was wrong"


@pytest.mark.parametrize("seed", range(15))
def test_no_setting_gives_other_output_than_without_drafts(drafting, make_llm, monkeypatch, seed):
    rng, runs, accept_drafts = random.Random(seed), [], verify.accept_drafts
    monkeypatch.setattr(verify, "accept_drafts", lambda *a: (accept_drafts(*a), runs.append(a[-1])))
    options = [
        {"temperature": 0},
        {"n": 3, "top_p": 0.9},
        {"frequency_penalty": 0.1, "presence_penalty": 1, "repetition_penalty": 1.2},
        {"temperature": 0, "min_tokens": 9, "stop_token_ids": FEW[1:], "prompt_logprobs": 1},
        {"bad_words": ["GGG", "HI"], "logit_bias": {FEW[0]: 2}, "stop": "HGH"},
    ]
    params = [
        SamplingParams(seed=seed, max_tokens=30, logprobs=2, allowed_token_ids=FEW, **fields)
        for fields in rng.sample(options, k=len(options))
    ]
    prompts = [rng.choices(FEW, k=rng.randint(1, 12)) for _ in params]
    llm = drafting(
        EAGER | {"num_speculative_tokens": rng.choice([1, 3, 9])},
        block_size=rng.choice([1, 4]),
        num_gpu_blocks_override=48,
        max_num_batched_tokens=rng.choice([10, 64]),
    )
    outputs = llm.generate(prompts, params)
    assert {1, 2} <= {len(run.token_ids) for run in runs}
    for ours, plain in zip(outputs, make_llm().generate(prompts, params), strict=True):
        for a, b in zip(ours.outputs, plain.outputs, strict=True):
            assert (a.token_ids, a.text, a.stop_reason) == (b.token_ids, b.text, b.stop_reason)
            assert a.cumulative_logprob == pytest.approx(b.cumulative_logprob, abs=1e-3)
            assert list(map(list, a.logprobs)) == list(map(list, b.logprobs))
    check_idle(llm.llm_engine)


def test_sampled_output_keeps_its_distribution(drafting, oracle, steps):
    """Over all 81 outputs of four tokens, of which the middle two are checked drafts."""
    prompt, n = [*FEW, FEW[1], FEW[0], FEW[2]], 4000
    params = SamplingParams(
        n=n, seed=0, temperature=2, max_tokens=4, allowed_token_ids=FEW, detokenize=False
    )
    counts = Counter(map(tuple, tokens_of(drafting().generate(prompt, params))))
    assert sum(count == 3 for step in steps for _, count in step) > n / 3
    chi_square = cells = 0
    for tokens in itertools.product(FEW, repeat=4):
        shares = (oracle.logits([*prompt, *tokens[:-1]])[-4:, FEW] / 2).softmax(-1)
        expected = n * shares[range(4), [FEW.index(token) for token in tokens]].prod()
        if expected >= 5:
            chi_square, cells = chi_square + (counts[tokens] - expected) ** 2 / expected, cells + 1
    assert cells > 50 and chi_square < cells + 4 * (2 * cells) ** 0.5


@pytest.mark.parametrize(
    "arguments",
    [
        {"speculative_config": NGRAM},
        {"speculative_config": {"model": "ngram", "num_speculative_tokens": 3}},
        {"spec_model": "[ngram]", "spec_tokens": 3, "speculative_config": {"prompt_lookup_max": 2}},
        {"spec_method": "ngram", "spec_tokens": 3},
    ],
)
def test_an_accepted_run_takes_one_step(make_llm, arguments):
    engine = make_llm(enable_lora=False, **arguments).llm_engine
    params = greedy(11, output_kind=RequestOutputKind.DELTA, **LOOP)
    engine.add_request("a", FEW[:1] * 6, params)
    runs = [engine.step()[0].outputs[0] for _ in range(4)]
    assert [len(run.token_ids) for run in runs] == [len(r.logprobs) for r in runs] == [1, 4, 4, 2]
    assert runs[-1].finish_reason == "length" and not engine.has_unfinished_requests()


@pytest.fixture(scope="module")
def counting_model(tmp_path_factory):
    """Follows each token of CYCLE with the next, and makes nonsense of POISON."""
    folder = tmp_path_factory.mktemp("counting")
    weights = load_file(file := f"{save_model(folder)}/model.safetensors")
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            weight.zero_()
    weights["model.norm.weight"].fill_(1)
    for index, token in enumerate(CYCLE):
        weights["model.embed_tokens.weight"][token] = torch.eye(72)[index]
        weights["lm_head.weight"][CYCLE[(index + 1) % len(CYCLE)], index] = 1
    weights["model.embed_tokens.weight"][POISON] = torch.nan
    save_file(weights, file, {"format": "pt"})
    return str(folder)


@pytest.mark.parametrize("count", [2, 3, 4, 5])
@pytest.mark.parametrize("kind", ["string", "token", "end", "length", "context"])
def test_a_stop_inside_a_run(counting_model, steps, kind, count):
    """The second step drafts all that would follow the stop, and rightly."""
    prompt, text = CYCLE, byte_level_tokenizer().decode(CYCLE[:count])
    fields = {
        "string": {"stop": text[-2:]},
        "token": {"stop_token_ids": [CYCLE[count - 1]]},
        "length": {"max_tokens": count},
    }
    llm = LLM(
        counting_model,
        device="cpu",
        speculative_config=EAGER | {"num_speculative_tokens": 5},
        max_model_len=len(prompt) + count if kind == "context" else 64,
    )
    if kind == "end":
        prompt = CYCLE[-count:] + CYCLE[:-count]
    [output] = llm.generate(prompt, SamplingParams(temperature=0, **fields.get(kind, {})))
    [sample] = output.outputs
    assert sample.token_ids == prompt[:count]
    assert sample.finish_reason == ("length" if kind in ("length", "context") else "stop")
    if kind != "end":
        assert sample.text == {"string": text[:-2], "token": text[:-1]}.get(kind, text)
    assert len(steps) == 2
    check_idle(llm.llm_engine)


def test_min_tokens_counts_each_drafted_place(counting_model):
    params = SamplingParams(temperature=0, min_tokens=3, stop_token_ids=[CYCLE[2]], max_tokens=6)
    plain, drafting = (
        tokens_of(
            LLM(counting_model, device="cpu", speculative_config=config).generate(CYCLE, params)
        )
        for config in (None, EAGER)
    )
    assert drafting == plain and plain[0][:2] == CYCLE[:2] and plain[0][2] != CYCLE[2]


def test_a_wrong_draft_that_would_fail_does_no_harm(counting_model, monkeypatch):
    monkeypatch.setattr(PromptLookup, "propose", lambda _, *arguments: [POISON][: arguments[-1]])
    llm = LLM(counting_model, device="cpu", speculative_config=NGRAM)
    assert tokens_of(llm.generate(CYCLE, greedy(7))) == [CYCLE]


def test_only_accepted_tokens_reach_the_prefix_cache(drafting, oracle):
    llm, rng = drafting(block_size=2), random.Random(0)
    prompts = [rng.choices(FEW, k=5) for _ in range(6)]
    params = SamplingParams(seed=0, max_tokens=20, allowed_token_ids=FEW)
    longer = [p + t for p, t in zip(prompts, tokens_of(llm.generate(prompts, params)), strict=True)]
    outputs = llm.generate(longer, greedy(3))
    oracle.check(outputs, [None] * 6)
    assert min(output.num_cached_tokens for output in outputs) >= 20


def test_beams_share_steps_with_drafts(drafting, oracle, steps):
    llm, params = drafting(), BeamSearchParams(3, 8, allowed_token_ids=FEW)
    llm.llm_engine.add_request("a", FEW[:1] * 4, greedy(29, **LOOP))
    check_beams(oracle, llm.beam_search([FEW * 2], params), [FEW * 2], [None], params)
    assert [[count for _, count in step] for step in steps[1:]] == [[4, 1, 1, 1]] * 7
    assert drain(llm.llm_engine)[-1].finished


def test_disable_by_batch_size(drafting, steps):
    llm = drafting(EAGER | {"disable_by_batch_size": 1})
    llm.generate([FEW[:1] * 4] * 2, [greedy(3, **LOOP), greedy(7, **LOOP)])
    assert [[count for _, count in step] for step in steps[1:]] == [[1, 1], [1, 1], [4]]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("cause", "config"),
    [
        ("method 'eagle'", NGRAM | {"method": "eagle", "model": "draft"}),
        ("method 'medusa'", {"method": "medusa"}),
        ("method 'draft_model'", {"model": "draft", "num_speculative_tokens": 3}),
        ("unset with method 'ngram'", NGRAM | {"model": "draft"}),
        ("num_speculative_tokens", {"method": "ngram"}),
        ("num_speculative_tokens", NGRAM | {"num_speculative_tokens": 0}),
        ("prompt_lookup_max", NGRAM | {"prompt_lookup_max": 0}),
        ("prompt_lookup_min must be at most", NGRAM | {"prompt_lookup_min": 4}),
        ("rejection_sample_method", NGRAM | {"rejection_sample_method": "synthetic"}),
    ],
)
def test_bad_settings_are_named_before_the_model_is_looked_for(device, cause, config):
    with pytest.raises(VLLMValidationError, match=cause):
        LLM("/no/such/model", device=device, speculative_config=config)
