"""The whole engine against PEFT, with adapters and base rows in one batch."""

import pytest
import torch

from tests.support import Oracle, check_idle, greedy, random_prompts, save_model
from vllm_lora import LLM, SamplingParams
from vllm_lora_kernels.cpu import CpuOps
from vllm_lora_kernels.reference import ReferenceOps

pytestmark = pytest.mark.parametrize("kernels", ["auto", "reference"])

LENGTHS = [1, 5, 16, 17, 33, 64, 40, 9, 48, 2, 31, 20]


@pytest.fixture
def mixed(adapters):
    return [adapters[0], None, adapters[1], adapters[2]] * 3


def test_mixed_ranks_and_base_rows_share_every_step(make_llm, oracle, mixed, kernels, steps):
    llm = make_llm(kernels=kernels, dtype="float32")
    oracle.check(llm.generate(random_prompts(LENGTHS), greedy(), lora_request=mixed), mixed)
    assert [len(step) for step in steps] == [12] * 12
    assert len({adapter for adapter, _ in steps[0]}) == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_batched_tokens": 7},
        {"max_num_batched_tokens": 1},
        {"max_num_seqs": 3},
        {"block_size": 1},
        {"block_size": 128},
        {"max_loras": 2},
        {"max_loras": 1, "max_cpu_loras": 1},
        {"max_cpu_lora_bytes": 90_000},
        {"enable_prefix_caching": False},
    ],
    ids=str,
)
def test_limits_bind_and_change_nothing(make_llm, oracle, mixed, kernels, settings, steps):
    llm = make_llm(kernels=kernels, **settings)
    oracle.check(llm.generate(random_prompts(LENGTHS), greedy(), lora_request=mixed), mixed)
    for step in steps:
        assert len(step) <= settings.get("max_num_seqs", 12)
        assert sum(count for _, count in step) <= settings.get("max_num_batched_tokens", 512)
        assert len({adapter for adapter, _ in step if adapter}) <= settings.get("max_loras", 3)


def test_tiny_pool_eviction_shared_prefixes_and_warm_cache(make_llm, oracle, mixed, kernels):
    llm = make_llm(
        kernels=kernels,
        num_gpu_blocks_override=24,
        block_size=4,
        max_loras=2,
        max_num_batched_tokens=20,
    )
    [prefix] = random_prompts([21], seed=1)
    prompts = [prefix + ending for ending in random_prompts([0, 3, 9, 0] * 3)]
    for _ in range(2):
        outputs = llm.generate(prompts, greedy(30), lora_request=mixed)
        oracle.check(outputs, mixed)
    assert llm.llm_engine.stats().num_preemptions > 0
    assert any(output.num_cached_tokens for output in outputs)
    check_idle(llm.llm_engine)


def test_prefix_cache_is_shared_only_by_equal_adapter_and_salt(make_llm, oracle, adapters, kernels):
    llm, [tokens] = make_llm(kernels=kernels), random_prompts([48])
    chosen = [None, *adapters, None, None, adapters[0]]
    prompts = [{"prompt_token_ids": tokens} for _ in chosen]
    prompts[4]["cache_salt"] = "tenant"
    for expected in [0, 0, 0, 0, 0, 32, 32], [32] * 7:
        outputs = llm.generate(prompts, greedy(), lora_request=chosen)
        oracle.check(outputs, chosen)
        assert [output.num_cached_tokens for output in outputs] == expected
    assert llm.reset_prefix_cache()
    assert llm.generate(tokens, greedy())[0].num_cached_tokens == 0


@pytest.mark.parametrize(
    "settings", [{}, {"num_gpu_blocks_override": 5, "max_num_seqs": 2}], ids=str
)
def test_samples_fork_from_one_prefill(make_llm, oracle, adapters, kernels, settings, steps):
    llm = make_llm(kernels=kernels, enable_prefix_caching=False, **settings)
    params = SamplingParams(n=4, seed=1, max_tokens=20, logprobs=0, ignore_eos=True)
    prompts = random_prompts([1, 32, 37])
    outputs = llm.generate(prompts, params, lora_request=adapters)
    oracle.check(outputs, adapters, is_greedy=False)
    assert all(len({tuple(s.token_ids) for s in output.outputs}) == 4 for output in outputs)
    if not settings:
        rows = sum(count for step in steps for _, count in step)
        assert rows == sum(len(prompt) - 1 + 4 * 20 for prompt in prompts)
    check_idle(llm.llm_engine)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_checkpoints(tmp_path, mixed, kernels, dtype, monkeypatch):
    model, caches = save_model(tmp_path, dtype), []
    ops = ReferenceOps if kernels == "reference" else CpuOps
    allocate = ops.allocate_kv
    monkeypatch.setattr(ops, "allocate_kv", lambda *a: caches.append(allocate(*a)) or caches[-1])
    for setting, tolerance in ("auto", 0.05), ("float32", 1e-3):
        llm = LLM(model, enable_lora=True, device="cpu", kernels=kernels, dtype=setting)
        outputs = llm.generate(random_prompts(LENGTHS), greedy(), lora_request=mixed)
        Oracle(model).check(outputs, mixed, tolerance)
        assert caches[-1].keys.dtype == (
            torch.int16 if setting == kernels == "auto" else torch.float32
        )


@pytest.mark.parametrize(
    "settings", [{}, {"max_num_batched_tokens": 5, "num_gpu_blocks_override": 10}], ids=str
)
def test_prompt_logprobs_with_a_warm_cache(make_llm, oracle, adapters, kernels, settings):
    llm, chosen = make_llm(kernels=kernels, **settings), [None, *adapters]
    prompts = random_prompts([1, 2, 40, 110])
    llm.generate(prompts, greedy(1), lora_request=chosen)
    outputs = llm.generate(prompts, greedy(30, prompt_logprobs=2), lora_request=chosen)
    for prompt, adapter, output in zip(prompts, chosen, outputs, strict=True):
        assert output.prompt_logprobs[0] is None
        expected = oracle.logits(prompt, adapter)[:-1].log_softmax(-1)
        for token, entry, row in zip(prompt[1:], output.prompt_logprobs[1:], expected, strict=True):
            assert set(entry) == {token, *row.topk(2).indices.tolist()}
            for candidate, found in entry.items():
                assert found.logprob == pytest.approx(row[candidate].item(), abs=1e-3)
                assert (
                    (row > row[candidate] + 1e-4).sum()
                    < found.rank
                    <= (row > row[candidate] - 1e-4).sum()
                )
