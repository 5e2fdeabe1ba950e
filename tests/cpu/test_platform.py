"""What is particular to the CPU platform: memory, kernel choice and exact repeatability."""

import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import (
    Oracle,
    copy_adapter,
    greedy,
    random_prompts,
    run_python,
    save_model,
    tokens_of,
)
from vllm_lora import LLM
from vllm_lora.exceptions import GenerationError
from vllm_lora.runtime.runner import ModelRunner
from vllm_lora_cpu import worker

BLOCK_BYTES = 16 * 2 * 2 * 2 * 12 * 4  # Tokens, layers, keys and values, heads, head size, fp32.


def num_blocks(llm):
    return llm.llm_engine.capacity.num_blocks


def test_kv_size_settings_in_order_of_precedence(make_llm, monkeypatch):
    monkeypatch.setattr(worker, "available_host_bytes", lambda: 400 * BLOCK_BYTES)
    assert num_blocks(make_llm()) == 100
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "0.25")
    assert num_blocks(make_llm()) == 2**28 // BLOCK_BYTES
    assert num_blocks(make_llm(kv_cache_memory_bytes=30 * BLOCK_BYTES + 1)) == 30
    assert num_blocks(make_llm(kv_cache_memory_bytes=2**20, num_gpu_blocks_override=7)) == 7


@pytest.mark.parametrize("setting", ["lots", "-1", "nan", "1e-12", "1e9"])
def test_unusable_kv_space_is_refused(make_llm, monkeypatch, setting):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", setting)
    with pytest.raises(ValueError, match="VLLM_CPU_KVCACHE_SPACE"):
        make_llm()


def test_kv_memory_is_touched_only_when_used(make_llm):
    make_llm().generate("warm up", greedy())
    before = psutil.Process().memory_info().rss
    llm = make_llm(kv_cache_memory_bytes=2**30)
    llm.generate("hello", greedy())
    assert psutil.Process().memory_info().rss - before < 2**27


def test_results_repeat_bit_for_bit_whatever_shares_the_batch(make_llm, adapters):
    prompts, chosen = random_prompts([70, 3, 29, 50]), [*adapters, None]
    together = make_llm(dtype="bfloat16").generate(prompts, greedy(), lora_request=chosen)
    chunked = make_llm(dtype="bfloat16", max_num_batched_tokens=11)
    for prompt, adapter, expected in zip(prompts, chosen, together, strict=True):
        [alone] = chunked.generate(prompt, greedy(), lora_request=adapter)
        assert alone.outputs == expected.outputs


@pytest.mark.parametrize("settings", [{"dtype": "float32"}, {"kv_cache_dtype": "float32"}], ids=str)
def test_float32_rounds_no_product(tmp_path, adapters, settings):
    model, chosen = save_model(tmp_path, torch.bfloat16), [adapters[0], None]
    llm = LLM(model, enable_lora=True, device="cpu", **settings)
    outputs = llm.generate(random_prompts([20, 9]), greedy(), lora_request=chosen)
    Oracle(model).check(outputs, chosen, tolerance=3e-5)


def test_threads_follow_the_quota_and_the_free_cores(make_llm, oracle, monkeypatch):
    def noting(runner, *arguments):
        seen.append((runner._ops.num_threads, torch.get_num_threads()))
        return run(runner, *arguments)

    seen, run, before = [], ModelRunner.run, torch.get_num_threads()
    monkeypatch.setattr(ModelRunner, "run", noting)
    monkeypatch.setattr(worker, "usable_cores", lambda: 3)
    monkeypatch.setattr(worker.ThreadCount, "now", lambda self: self._max - len(seen) % 3)
    torch.set_num_threads(4)
    try:
        oracle.check(make_llm().generate("hello", greedy(4)), [None])
        assert torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(before)
    assert seen == [(3, 3), (2, 2), (1, 1), (3, 3)]


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_cache_overflow_fails_only_its_own_request(tmp_path, adapters, kernels):
    model = save_model(tmp_path / "model", torch.bfloat16)
    huge = copy_adapter(adapters[0], tmp_path / "huge")
    path = tmp_path / "huge/adapter_model.safetensors"
    save_file({k: v * 1e6 if "v_proj.lora_B" in k else v for k, v in load_file(path).items()}, path)
    prompts, chosen = random_prompts([20, 20, 20]), [None, huge, adapters[1]]
    narrow = {"kv_cache_dtype": "float16", "num_gpu_blocks_override": 16}
    llm = LLM(model, enable_lora=True, kernels=kernels, **narrow)
    with pytest.raises(GenerationError, match=r"Prompt 1: .*kv_cache_dtype='float32'") as caught:
        llm.generate(prompts, greedy(), lora_request=chosen)
    assert [o.outputs[0].finish_reason for o in caught.value.outputs] == [
        "length",
        "error",
        "length",
    ]
    Oracle(model).check(caught.value.outputs[::2], chosen[::2], 0.05)
    # Blocks that held NaN are used again.
    Oracle(model).check(llm.generate(prompts, greedy()), [None] * 3, 0.05)
    for wide in "auto", "float32":
        llm = LLM(model, enable_lora=True, kernels=kernels, kv_cache_dtype=wide)
        Oracle(model).check(llm.generate(prompts, greedy(), lora_request=chosen), chosen, 0.05)


def test_reference_kernels_stand_in_with_one_warning(make_llm, oracle, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm_lora_kernels.cpu", None)
    oracle.check(make_llm().generate("hello", greedy()), [None])
    assert caplog.text.count("reference kernels") == 1


def test_the_callers_torch_settings_change_nothing(make_llm, adapters):
    expected = tokens_of(make_llm().generate("hello", greedy(), lora_request=adapters[0]))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            for kernels in ("auto", "reference"):
                outputs = make_llm(kernels=kernels).generate(
                    "hello", greedy(), lora_request=adapters[0]
                )
                assert tokens_of(outputs) == expected
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
def test_kernels_conform_on_avx2():
    from vllm_lora_kernels.cpu.target import TARGET

    if TARGET.name != "AVX-512":
        pytest.skip(f"the main suite already runs on {TARGET.name}")
    narrowed = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    program = (
        "import pytest; from vllm_lora_kernels.cpu.target import TARGET\n"
        "assert TARGET.name == 'AVX2'\n"
        "raise SystemExit(pytest.main(['-q', '-k', 'cpu', 'tests/kernels']))"
    )
    assert "passed" in run_python("-c", program, **narrowed)
