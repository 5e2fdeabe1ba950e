"""The whole engine on `device="cuda"` against PEFT. Runs are short, for the interpreter."""

import gc
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.cuda.interpreter import BFLOAT16, CUDA, needs_gpu
from tests.support import (
    Oracle,
    check_idle,
    copy_adapter,
    drain,
    greedy,
    random_prompts,
    save_adapter,
    save_model,
    tokens_of,
)
from tests.support.internals import worker_of
from vllm_lora import LLM, SamplingParams
from vllm_lora.exceptions import GenerationError
from vllm_lora.lora.store import AdapterStore

pytestmark = [*CUDA, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

LENGTHS = [1, 17, 5, 33, 16]


@pytest.fixture
def mixed(adapters):
    return [adapters[0], None, adapters[1], adapters[2], adapters[0]]


def with_adapters_resident(llm, adapters):
    """Uploads end at their own pace, which would otherwise decide what shares a step."""
    llm.generate([[2]] * len(adapters), greedy(1), lora_request=adapters)
    return llm


def errors_against(oracle, outputs, adapters):
    return torch.tensor(
        [
            at[token].logprob - row[token]
            for output, adapter in zip(outputs, adapters, strict=True)
            for sample in output.outputs
            for token, at, row in zip(
                sample.token_ids,
                sample.logprobs,
                oracle.output_logprobs(output, sample, adapter),
                strict=True,
            )
        ]
    )


def test_mixed_ranks_and_base_rows_share_every_step(cuda_llm, oracle, adapters, mixed, steps):
    llm = with_adapters_resident(cuda_llm(), adapters)
    steps.clear()
    oracle.check(llm.generate(random_prompts(LENGTHS), greedy(4), lora_request=mixed), mixed)
    assert [len(step) for step in steps] == [5] * 4


@pytest.mark.slow
def test_graphs_replay_any_mix_as_eager_computes_it(
    cuda_llm, oracle, adapters, mixed, real_graphs, replays
):
    """Requests end at different steps, so the mix changes within a bucket and across buckets."""
    prompts, params = random_prompts(LENGTHS), [greedy(count) for count in (2, 6, 3, 4, 5)]
    results = []
    for enforce_eager in False, True:
        llm = with_adapters_resident(cuda_llm(enforce_eager=enforce_eager), adapters)
        replays.clear()
        results.append(llm.generate(prompts, params, lora_request=mixed))
        expected = [(8, True), (4, True), (4, True), (2, True), (1, False)]
        assert replays == ([] if enforce_eager else expected)
        oracle.check(results[-1], mixed)
    assert tokens_of(results[0]) == tokens_of(results[1])
    replayed, eager = (errors_against(oracle, outputs, mixed) for outputs in results)
    torch.testing.assert_close(replayed, eager, rtol=0, atol=1e-4)


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_long_replayed_runs_repeat_exactly(cuda_llm, oracle, adapters, dtype):
    """A race between the two streams would show as a difference."""
    llm = cuda_llm(dtype=dtype, max_num_seqs=40, enable_prefix_caching=False)
    with_adapters_resident(llm, adapters)
    chosen, prompts = [None, *adapters] * 10, random_prompts(range(3, 123, 3))
    params = [greedy(10 + 3 * index) for index in range(40)]
    first, *others = (llm.generate(prompts, params, lora_request=chosen) for _ in range(3))
    assert all([o.outputs for o in again] == [o.outputs for o in first] for again in others)
    if dtype == "float32":
        oracle.check(first, chosen)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, BFLOAT16], ids=str)
def test_16_bit_models_are_as_close_to_float32_as_peft_is(tmp_path, dtype):
    """Widths here allow wide loads, and the head size is 80."""
    sizes = {"hidden_size": 160, "intermediate_size": 272, "num_attention_heads": 2}
    model = save_model(
        tmp_path / "model",
        dtype,
        num_key_value_heads=1,
        attention_bias=True,
        tie_word_embeddings=True,
        **sizes,
    )
    one, other = (save_adapter(model, tmp_path / f"r{r}", r, r=r, lora_alpha=r) for r in (8, 40))
    chosen, prompts = [one, None, other, one], random_prompts([70, 9, 40, 2])
    llm = LLM(model, enable_lora=True, device="cuda", max_num_seqs=4, max_loras=2)
    outputs = llm.generate(prompts, greedy(3, prompt_logprobs=0), lora_request=chosen)
    exact, rounded, ours, pefts = Oracle(model), Oracle(model, dtype), [], []
    for output, adapter in zip(outputs, chosen, strict=True):
        tokens = output.prompt_token_ids + output.outputs[0].token_ids
        entries = output.prompt_logprobs[1:] + output.outputs[0].logprobs
        expected, theirs = (
            oracle.logits(tokens[:-1], adapter).log_softmax(-1)[range(len(entries)), tokens[1:]]
            for oracle in (exact, rounded)
        )
        found = [at[token].logprob for token, at in zip(tokens[1:], entries, strict=True)]
        ours.append(torch.tensor(found) - expected)
        pefts.append(theirs - expected)
    ours, pefts = torch.cat(ours), torch.cat(pefts)
    assert ours.norm() <= 1.25 * pefts.norm()
    assert ours.abs().max() <= 2 * pefts.abs().max()


@pytest.mark.slow
def test_chunks_preemption_shared_prefixes_and_forks(cuda_llm, oracle, adapters):
    llm = cuda_llm(num_gpu_blocks_override=9, block_size=4, max_num_batched_tokens=16)
    with_adapters_resident(llm, adapters[1:2])
    [prefix] = random_prompts([10], seed=1)
    prompts = [prefix + ending for ending in random_prompts([0, 6, 2])]
    params = [SamplingParams(n=2, seed=1, max_tokens=4, logprobs=0), greedy(3), greedy(3)]
    chosen = [adapters[1], adapters[1], None]
    outputs = llm.generate(prompts, params, lora_request=chosen)
    oracle.check(outputs, chosen, is_greedy=False)
    assert outputs[1].num_cached_tokens == 8
    assert llm.llm_engine.stats().num_preemptions > 0
    check_idle(llm.llm_engine)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"max_gpu_lora_bytes": 160_000}, {"max_cpu_loras": 1}], ids=str
)
def test_adapters_take_turns_in_a_small_pool(cuda_llm, oracle, adapters, settings, steps):
    chosen = [*adapters, adapters[0]]
    llm = cuda_llm(**settings)
    oracle.check(llm.generate(random_prompts([3] * 4), greedy(2), lora_request=chosen), chosen)
    assert max(len({adapter for adapter, _ in step}) for step in steps) < 3


@pytest.mark.slow
def test_a_rank_past_what_graphs_hold_runs_eagerly(cuda_llm, model, oracle, tmp_path, replays):
    chosen = [
        save_adapter(model, tmp_path / str(r), r=r, lora_alpha=r / 4, target_modules=["o_proj"])
        for r in (512, 520)
    ]
    llm = cuda_llm()
    for adapter in chosen:
        oracle.check(llm.generate([4, 5], greedy(2), lora_request=adapter), [adapter])
    assert replays == [(1, True)]


def test_requests_decode_while_an_adapter_uploads(cuda_llm, oracle, adapters, monkeypatch):
    may_upload, fetch = threading.Event(), AdapterStore.fetch
    monkeypatch.setattr(AdapterStore, "fetch", lambda *a: may_upload.wait(600) and fetch(*a))
    engine = cuda_llm().llm_engine
    engine.add_request("held", [4, 5], greedy(2), lora_request=adapters[1])
    engine.add_request("running", [6, 7], greedy(3))
    try:
        early = [output for _ in range(3) for output in engine.step()]
    finally:
        may_upload.set()
    assert [output.request_id for output in early] == ["running"] * 3
    oracle.check([early[-1], drain(engine)[-1]], [None, adapters[1]])


@pytest.mark.slow
def test_every_sampling_rule_gives_the_cpus_tokens(cuda_llm, make_llm, real_graphs):
    fields = [
        {"temperature": 0},
        {"top_p": 0.8, "logprobs": 2},
        {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.5, "prompt_logprobs": 1},
        {"min_p": 0.1, "frequency_penalty": 1, "logit_bias": {9: 5}, "logprobs": 0},
        {"temperature": 0, "allowed_token_ids": [1, 7, 8], "min_tokens": 3},
        {"temperature": 2, "top_k": 3, "bad_words": ["the"]},
    ]
    params = [SamplingParams(seed=i, max_tokens=3, **own) for i, own in enumerate(fields)]
    prompts = random_prompts([4] * len(params))
    alone = [make_llm().generate(*request)[0] for request in zip(prompts, params, strict=True)]
    together = cuda_llm().generate(prompts, params)
    assert tokens_of(together) == tokens_of(alone)
    for ours, expected in zip(together, alone, strict=True):
        assert ours.outputs[0].cumulative_logprob == pytest.approx(
            expected.outputs[0].cumulative_logprob, abs=1e-3
        )


@pytest.mark.slow
def test_float16_overflow_fails_only_its_own_request(cuda_llm, oracle, adapters, tmp_path):
    huge = copy_adapter(adapters[0], tmp_path / "huge")
    path = tmp_path / "huge/adapter_model.safetensors"
    save_file({k: v * 3e3 if "v_proj" in k else v for k, v in load_file(path).items()}, path)
    llm, chosen = cuda_llm(dtype="float16"), [None, huge, adapters[1]]
    params = [greedy(2), SamplingParams(top_p=0.9, logprobs=1), greedy(2)]
    with pytest.raises(GenerationError, match=r"Prompt 1: .*dtype='bfloat16'") as caught:
        llm.generate(random_prompts([6] * 3), params, lora_request=chosen)
    oracle.check(caught.value.outputs[::2], chosen[::2], 0.05)


def test_reference_kernels_on_the_gpu(cuda_llm, oracle, mixed):
    llm = cuda_llm(kernels="reference", max_loras=2)
    oracle.check(llm.generate(random_prompts(LENGTHS), greedy(), lora_request=mixed), mixed)


@needs_gpu
def test_the_allocator_stays_within_the_budget(make_llm, oracle, mixed):
    gc.collect()
    torch.cuda.empty_cache()
    reserved, allocated = torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
    allowed = 0.2 * torch.cuda.mem_get_info()[1]
    llm = make_llm(device="cuda", gpu_memory_utilization=0.2)
    oracle.check(llm.generate(random_prompts(LENGTHS), greedy(), lora_request=mixed), mixed)
    assert torch.cuda.memory_allocated() - allocated > allowed - 2**30
    assert torch.cuda.memory_reserved() - reserved <= allowed


@needs_gpu
def test_the_driver_sees_one_synchronisation_in_a_step(cuda_llm, adapters, mixed, monkeypatch):
    engine, waits = with_adapters_resident(cuda_llm(), adapters).llm_engine, []

    def wait():
        waits.append(None)
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")

    monkeypatch.setattr(worker_of(engine)._gpu, "wait", wait)
    costly = {"top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 2, "prompt_logprobs": 1}
    for index, (prompt, adapter) in enumerate(zip(random_prompts(LENGTHS), mixed, strict=True)):
        params = SamplingParams(top_k=index, max_tokens=4, ignore_eos=True, **costly)
        engine.add_request(str(index), prompt, params, lora_request=adapter)
    torch.cuda.set_sync_debug_mode("error")
    try:
        drain(engine)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 4
