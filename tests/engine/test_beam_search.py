"""Beam search, against a plain search over PEFT's logits and against transformers' own."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import (
    EOS,
    VOCAB_SIZE,
    byte_level_tokenizer,
    check_idle,
    copy_adapter,
    drain,
    greedy,
    random_prompts,
    save_adapter,
    scaled,
)
from tests.support.beams import END_TOKENS, check_beams, copy_with_end_tokens, plain_search
from vllm_lora import LLM, SamplingParams
from vllm_lora.exceptions import GenerationError, VLLMValidationError
from vllm_lora.runtime.runner import ModelRunner
from vllm_lora.sampling_params import BeamSearchParams

PROMPTS = random_prompts([16, 1, 23])


@pytest.fixture(scope="module")
def ending_llm(model, tmp_path_factory):
    folder = copy_with_end_tokens(model, tmp_path_factory.mktemp("ending"))
    return lambda **settings: LLM(folder, enable_lora=True, device="cpu", **settings)


@pytest.fixture
def chosen(adapters):
    return [adapters[0], None, adapters[1]]


def search(llm, oracle, adapters, params, prompts=PROMPTS, **options):
    outputs = llm.beam_search(prompts, params, adapters, **options)
    check_beams(oracle, outputs, prompts, adapters, params, END_TOKENS)
    check_idle(llm.llm_engine)
    return outputs


def lengths_of(outputs):
    return [len(beam.logprobs) for output in outputs for beam in output.sequences]


@pytest.mark.parametrize("width", [1, 2, 5, 12])
@pytest.mark.parametrize("length_penalty", [1, 0.8])
def test_beams_equal_a_plain_search(ending_llm, oracle, chosen, width, length_penalty):
    params = BeamSearchParams(width, 20, length_penalty=length_penalty)
    lengths = lengths_of(search(ending_llm(), oracle, chosen, params))
    assert len(lengths) == 3 * width
    assert min(lengths) < 20


def test_beams_that_never_end_equal_those_of_transformers(ending_llm, oracle, chosen):
    params = BeamSearchParams(4, 10, ignore_eos=True)
    outputs = search(ending_llm(), oracle, chosen, params)
    options = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 10}
    for output, prompt, adapter in zip(outputs, PROMPTS, chosen, strict=True):
        model = oracle.model(adapter)
        theirs = model.generate(input_ids=torch.tensor([prompt]), eos_token_id=None, **options)
        assert [beam.tokens for beam in output.sequences] == theirs.tolist()
    assert set(END_TOKENS) & {t for o in outputs for b in o.sequences for t in b.tokens[-10:-1]}


@pytest.mark.parametrize("length_penalty", [-1, 0, 0.3])
def test_a_search_that_is_decided_stops(ending_llm, oracle, chosen, steps, length_penalty):
    search(ending_llm(), oracle, chosen, BeamSearchParams(3, 40, length_penalty=length_penalty))
    assert len(steps) < 40


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_stopping_early_changes_no_beam(llm, monkeypatch, seed):
    """On made-up logits, some so sure that a beam goes on at almost no cost."""
    rng = random.Random(seed)

    def logits_after(tokens):
        own = random.Random(str([seed, tokens]))
        spread = own.choice([1, 1, 20])
        return [spread * own.gauss(0, 1) for _ in range(5)]

    def made_up(batch):
        return SimpleNamespace(logits=torch.tensor([[logits_after(t)] for t in batch.tolist()]))

    def head(runner, hidden, sequences, *_):
        return [torch.tensor([logits_after(sequence.token_ids) for sequence in sequences])]

    monkeypatch.setattr(ModelRunner, "_logits", head)
    params = BeamSearchParams(rng.randint(1, 3), 9, length_penalty=rng.choice([-2, -0.5, 1, 2]))
    prompts = [[token] for token in range(4)]
    for prompt, output in zip(prompts, llm.beam_search(prompts, params), strict=True):
        expected = plain_search(made_up, prompt, params, [EOS])
        assert [beam.tokens for beam in output.sequences] == [t for t, _, _ in expected]


@pytest.mark.parametrize(("length_penalty", "longest"), [(1e4, True), (-1e4, False)])
def test_a_huge_length_penalty_ranks_by_length(ending_llm, length_penalty, longest):
    params = BeamSearchParams(8, 9, length_penalty=length_penalty)
    lengths = lengths_of(ending_llm().beam_search(PROMPTS[:1], params))
    assert lengths == [9] * 8 if longest else lengths == sorted(lengths) and lengths[-1] < 9


@pytest.mark.parametrize("allowed", [[7, 200, 8, 7, END_TOKENS[2], 9], [7], [7, EOS], [EOS]])
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_allowed_tokens_keep_their_raw_scores(ending_llm, oracle, chosen, allowed, mode):
    params = BeamSearchParams(3, 5, allowed_token_ids=allowed)
    outputs = search(ending_llm(logprobs_mode=mode), oracle, chosen, params)
    assert {entry.rank for entry in outputs[0].sequences[0].logprobs[0].values()} == {None}


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logprobs", "processed_logits"])
def test_no_setting_or_temperature_changes_a_score(ending_llm, oracle, chosen, mode):
    llm = ending_llm(logprobs_mode=mode, max_logprobs=0)
    cold = search(llm, oracle, chosen, BeamSearchParams(3, 6, ignore_eos=True))
    llm.enqueue(PROMPTS[0], SamplingParams(top_k=3, logprobs=0, min_tokens=9))
    warm = llm.beam_search(PROMPTS, BeamSearchParams(3, 6, True, temperature=2), chosen)
    for ours, theirs in zip(warm, cold, strict=True):
        assert [b.tokens for b in ours.sequences] == [b.tokens for b in theirs.sequences]
        assert ours.sequences[0].cum_logprob == pytest.approx(theirs.sequences[0].cum_logprob)
    assert {len(at) for o in warm for b in o.sequences for at in b.logprobs} == {6, 7}


def test_a_long_list_of_allowed_tokens_gives_its_likeliest(llm, oracle):
    params = BeamSearchParams(3, 4, True, allowed_token_ids=list(range(9, VOCAB_SIZE)))
    [output] = llm.beam_search(PROMPTS[:1], params)
    expected = plain_search(oracle.model(), PROMPTS[0], params, ())
    assert [beam.tokens for beam in output.sequences] == [tokens for tokens, _, _ in expected]
    first = expected[0][2][0]
    assert set(output.sequences[0].logprobs[0]) == set(sorted(first, key=first.get)[-256:])
    assert output.sequences[0].logprobs[0] is output.sequences[2].logprobs[0]


def test_a_width_past_the_vocabulary(ending_llm, oracle):
    llm, params = ending_llm(max_num_seqs=400), BeamSearchParams(400, 1)
    [output] = llm.beam_search(PROMPTS[:1], params)
    expected = oracle.logits(PROMPTS[0])[-1].log_softmax(-1).sort(descending=True).values
    assert [beam.cum_logprob for beam in output.sequences] == pytest.approx(expected, abs=1e-3)
    assert len(output.sequences) == VOCAB_SIZE


def test_the_fields_of_a_beam(llm, adapters):
    from vllm_lora.entrypoints.generate.beam_search.utils import BeamSearchOutput

    tokenizer, prompt = byte_level_tokenizer(), {"prompt": "the quick", "cache_salt": "s"}
    [output] = llm.beam_search([prompt], BeamSearchParams(2, 4), adapters[0])
    beam, prompt_ids = output.sequences[1], tokenizer.encode("the quick")
    assert isinstance(output, BeamSearchOutput)
    assert beam.tokens[:-4] == prompt_ids
    assert beam.text == tokenizer.decode(beam.tokens[1:]) and beam.text.startswith("the quick")
    assert (beam.lora_request, beam.finish_reason, beam.stop_reason) == (adapters[0], None, None)
    assert beam.orig_prompt == prompt | {"type": "token", "prompt_token_ids": prompt_ids}
    for at in beam.logprobs:
        assert [entry.rank for entry in at.values()] == [1, 2, 3, 4]
    pieces = [at[t].decoded_token for t, at in zip(beam.tokens[-4:], beam.logprobs, strict=True)]
    assert "the quick" + "".join(pieces) == beam.text

    params = BeamSearchParams(1, 4, skip_special_tokens=0, allowed_token_ids=[EOS])
    [beam] = llm.beam_search("the quick", params)[0].sequences
    assert (beam.text, beam.finish_reason) == ("<s>the quick</s>", None)


def test_the_end_of_the_context(make_llm, oracle):
    llm = make_llm(max_model_len=20, skip_tokenizer_init=True)
    for max_tokens, reason in (3, None), (4, "length"), (50, "length"), (None, "length"):
        outputs = llm.beam_search(PROMPTS[:1], BeamSearchParams(2, max_tokens))
        check_beams(oracle, outputs, PROMPTS[:1], [None], BeamSearchParams(2, 4 if reason else 3))
        assert {(b.finish_reason, b.text) for b in outputs[0].sequences} == {(reason, "")}


def test_each_prompt_has_its_adapters_vocabulary_and_scale(llm, model, oracle, adapters, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([f"<{index}>" for index in range(VOCAB_SIZE + 6 - len(tokenizer))])
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    saved = ["embed_tokens", "lm_head"]
    own = save_adapter(model, tmp_path / "own", 5, vocab_size=len(tokenizer), modules_to_save=saved)
    tokenizer.save_pretrained(own.path)
    text, chosen = "the <2>", [own, scaled(adapters[0], 0.5), None]
    prompts = [tokenizer.encode(text), *[byte_level_tokenizer().encode(text)] * 2]
    params = BeamSearchParams(5, 6)
    outputs = llm.beam_search([text] * 3, params, chosen)
    check_beams(oracle, outputs[1:], prompts[1:], chosen[1:], params)
    expected = plain_search(oracle.model(own), prompts[0], params, [EOS, tokenizer.eos_token_id])
    found = [(beam.tokens, beam.text) for beam in outputs[0].sequences]
    assert found == [(t, tokenizer.decode(t, skip_special_tokens=True)) for t, _, _ in expected]

    params = BeamSearchParams(2, 6, allowed_token_ids=[tokenizer.eos_token_id])
    [beam] = llm.beam_search(text, params, own)[0].sequences
    assert beam.tokens == [*prompts[0], tokenizer.eos_token_id]


def test_the_prompt_runs_once_and_a_step_is_a_row_for_each_beam(make_llm, oracle, steps):
    llm = make_llm(enable_prefix_caching=False, block_size=4)
    llm.enqueue(PROMPTS[0], greedy(8))
    llm.beam_search(PROMPTS[2:], BeamSearchParams(5, 8, ignore_eos=True))
    assert [[count for _, count in step] for step in steps] == [[16, 23]] + [[1] * 6] * 7
    oracle.check(llm.wait_for_completion(), [None])


@pytest.mark.parametrize("seed", range(12))
def test_tight_limits_change_no_beam(ending_llm, oracle, chosen, seed):
    rng = random.Random(seed)
    llm = ending_llm(
        block_size=4,
        num_gpu_blocks_override=rng.choice([17, 19]),
        max_num_batched_tokens=rng.choice([5, 7, 64]),
        max_num_seqs=rng.choice([9, 16]),
        enable_prefix_caching=seed % 2 == 0,
    )
    llm.enqueue(random_prompts([9, 2], seed), greedy(30))
    search(llm, oracle, chosen, BeamSearchParams(3, 12, ignore_eos=seed % 3 == 0))
    assert llm.llm_engine.stats().num_preemptions > 0
    oracle.check(llm.wait_for_completion(), [None, None])


@pytest.mark.parametrize("keeps_end", [False, True])
def test_the_engine_gives_one_output_without_the_prompt(ending_llm, oracle, adapters, keeps_end):
    engine, tokenizer = ending_llm().llm_engine, byte_level_tokenizer()
    prompt, params = tokenizer.encode("the"), BeamSearchParams(12, 4, False, 0, 0.9, keeps_end)
    engine.add_request("a", "the", params, lora_request=adapters[0])
    [output] = drain(engine)
    expected = plain_search(oracle.model(adapters[0]), prompt, params, END_TOKENS)
    for index, (beam, (tokens, total, _)) in enumerate(zip(output.outputs, expected, strict=True)):
        new, has_ended = tokens[len(prompt) :], tokens[-1] in END_TOKENS
        body = new[:-1] if has_ended else new
        assert (beam.index, beam.token_ids) == (index, new if keeps_end else body)
        assert beam.text == tokenizer.decode(body, skip_special_tokens=True)
        assert beam.stop_reason == (tokens[-1] if has_ended else None)
        assert beam.cumulative_logprob == pytest.approx(total, abs=1e-3)
    assert {beam.finish_reason for beam in output.outputs} == {"stop", "length"}


@pytest.mark.parametrize("num_steps", range(0, 24, 3))
def test_an_abort_leaks_nothing(make_llm, oracle, adapters, num_steps):
    llm = make_llm(block_size=4, num_gpu_blocks_override=20, max_num_batched_tokens=6)
    engine, params = llm.llm_engine, BeamSearchParams(3, 12, ignore_eos=True)
    for name, prompt, adapter in zip("abc", PROMPTS, adapters, strict=True):
        engine.add_request(name, prompt, params, lora_request=adapter)
    outputs = [output for _ in range(num_steps) for output in engine.step()]
    engine.abort_request(["a", "c"])
    [kept] = [output for output in outputs if output.request_id == "b"] + drain(engine)
    expected = plain_search(oracle.model(adapters[1]), PROMPTS[1], params, ())
    assert [PROMPTS[1] + beam.token_ids for beam in kept.outputs] == [t for t, _, _ in expected]
    check_idle(engine)


def test_steps_that_break_off_change_no_beam(make_llm, oracle, adapters, monkeypatch):
    run, calls = ModelRunner.run, Counter()

    def faulty(*arguments):
        calls["all"] += 1
        results = run(*arguments)
        if calls["all"] in (2, 9, 15, 16):
            raise MemoryError
        return results

    monkeypatch.setattr(ModelRunner, "run", faulty)
    engine, outputs = make_llm(block_size=4, max_num_batched_tokens=3).llm_engine, []
    params = BeamSearchParams(4, 9, ignore_eos=True)
    engine.add_request("a", PROMPTS[0][:6], params, lora_request=adapters[0])
    while not outputs:
        try:
            outputs = engine.step()
        except MemoryError:
            calls["failed"] += 1
    expected = plain_search(oracle.model(adapters[0]), PROMPTS[0][:6], params, ())
    assert [beam.token_ids for beam in outputs[0].outputs] == [t[6:] for t, _, _ in expected]
    assert calls["failed"] == 4
    check_idle(engine)


def test_a_failed_search_leaves_the_others(llm, oracle, adapters, tmp_path):
    broken = copy_adapter(adapters[0], tmp_path / "broken")
    file = tmp_path / "broken/adapter_model.safetensors"
    save_file({key: value * 1e25 for key, value in load_file(file).items()}, file)
    params = BeamSearchParams(2, 3)
    with pytest.raises(GenerationError, match=r"1 of 2.*Prompt 0.*not finite") as caught:
        llm.beam_search(PROMPTS[:2], params, [broken, adapters[1]])
    [failed] = caught.value.outputs[0].sequences
    assert failed.finish_reason == "error" and "not finite" in failed.stop_reason
    check_beams(oracle, caught.value.outputs[1:], PROMPTS[1:2], adapters[1:2], params)
    check_idle(llm.llm_engine)


def test_concurrency_limit_and_priority(ending_llm, oracle, chosen, steps):
    params = BeamSearchParams(2, 4, ignore_eos=True)
    search(ending_llm(), oracle, chosen, params, concurrency_limit=2, use_tqdm=True)
    assert max(map(len, steps)) == 4
    steps.clear()
    llm = ending_llm(scheduling_policy="priority", max_num_seqs=3)
    search(llm, oracle, [None] * 3, params, priority=[1, 2, 0])
    assert [step[0][1] for step in steps[::4]] == [23, 16, 1]


@pytest.mark.parametrize("prompt_length", [3, 8])
def test_the_longest_search_that_the_cache_allows(make_llm, oracle, prompt_length):
    llm, prompts = make_llm(block_size=4, num_gpu_blocks_override=14), [PROMPTS[0][:prompt_length]]
    most = {3: 10, 8: 13}[prompt_length]  # Three blocks for each beam, after those that all share.
    with pytest.raises(VLLMValidationError, match=r"KV cache.*beam_width=4.*kv_cache_memory_bytes"):
        llm.beam_search(prompts, BeamSearchParams(4, most + 1))
    outputs = llm.beam_search(prompts, BeamSearchParams(4, None, ignore_eos=True))
    check_beams(oracle, outputs, prompts, [None], BeamSearchParams(4, most, ignore_eos=True))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("beam_width", 0),
        ("beam_width", 2.0),
        ("beam_width", 257),
        ("max_tokens", 0),
        ("temperature", -1),
        ("length_penalty", float("nan")),
        ("allowed_token_ids", []),
        ("allowed_token_ids", [VOCAB_SIZE]),
        ("structured_outputs", {"json": {}}),
        ("watermarking", True),
    ],
)
def test_a_bad_field_is_named_even_if_assigned_later(llm, name, value):
    params = BeamSearchParams(beam_width=2, max_tokens=4)
    setattr(params, name, value)
    with pytest.raises(VLLMValidationError, match=name):
        llm.beam_search(PROMPTS, params)
    with pytest.raises(VLLMValidationError, match=name):
        llm.llm_engine.add_request("a", PROMPTS[0], params)
    assert not llm.llm_engine.has_unfinished_requests()


def test_bad_calls(llm, make_llm, adapters):
    params = BeamSearchParams(2, 4)
    for cause, call in {
        "lora_request has length 2": lambda: llm.beam_search(PROMPTS, params, adapters[:2]),
        "must be a .*BeamSearchParams": lambda: llm.beam_search(PROMPTS, greedy()),
        "Call beam_search": lambda: llm.generate(PROMPTS, params),
        "concurrency_limit": lambda: llm.beam_search(PROMPTS, params, concurrency_limit=0),
        "Prompt 1: .*empty": lambda: llm.beam_search(["a", ""], params),
        "enable_lora": lambda: make_llm(enable_lora=False).beam_search("a", params, adapters[0]),
    }.items():
        with pytest.raises(VLLMValidationError, match=cause):
            call()
    assert not llm.llm_engine.has_unfinished_requests()
    assert llm.beam_search([], params) == []
