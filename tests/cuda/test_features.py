"""Adapter features on `device="cuda"`: the CPU suite's cases, from the GPU's paged pool."""

import pytest
import torch

from tests.cuda.interpreter import BFLOAT16, CUDA
from tests.support import Oracle, check_idle, drain, greedy, save_adapter, scaled
from tests.support.features import EMBED, GROUPS, HEAD, on, prompt_for, save_group, whole_batch
from vllm_lora import LLM
from vllm_lora_kernels.cuda.pool import AdapterPool, PoolShape
from vllm_lora_kernels.ops import LoraWeights, Stored

pytestmark = [*CUDA, pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")]

SMALL = {"kv_cache_memory_bytes": 2**23, "max_gpu_lora_bytes": 2**24, "enforce_eager": True}


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
def test_all_features_in_one_batch(tmp_path, group):
    model, plain, features = save_group(group, tmp_path)
    prompts, chosen = whole_batch(group, plain, features, 1)
    llm = LLM(model, device="cuda", enable_lora=True, **SMALL)
    for adapter in plain, *features.values():
        llm.add_lora(adapter)
        llm.pin_lora(adapter.lora_int_id)
    Oracle(model).check(llm.generate(prompts, greedy(2), lora_request=chosen), chosen)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, BFLOAT16])
def test_16_bits_are_as_close_as_peft_is(cuda_llm, model, oracle, tmp_path, dtype):
    names = "more tokens, lora", "saved linears", "saved embedding and head", "pissa with dora"
    cases = [GROUPS["untied"][name] for name in names]
    chosen = [scaled(save_adapter(model, tmp_path / str(i), **c), 0.8) for i, c in enumerate(cases)]
    prompts = [prompt_for(case, 20) for case in cases]
    llm = cuda_llm(dtype=dtype, enforce_eager=True)
    outputs = llm.generate(prompts, greedy(1, prompt_logprobs=0), lora_request=chosen)
    narrow, ours, theirs = Oracle(model, dtype), [], []
    for prompt, adapter, output in zip(prompts, chosen, outputs, strict=True):
        exact, rounded = (
            peft.logits(prompt, adapter).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
            for peft in (oracle, narrow)
        )
        scores = zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
        ours.append(torch.tensor([at[token].logprob for token, at in scores]) - exact)
        theirs.append(rounded - exact)
    assert torch.cat(ours).norm() < 1.5 * torch.cat(theirs).norm()


@pytest.mark.slow
def test_only_steps_that_need_more_than_the_kernels_leave_the_graphs(
    cuda_llm, model, oracle, tmp_path, real_graphs, replays
):
    llm = cuda_llm(max_num_seqs=1)
    head = save_adapter(model, tmp_path / "head", **on(modules_to_save=[HEAD]))
    pissa = save_adapter(model, tmp_path / "pissa", **on(init_lora_weights="pissa"))
    dora = save_adapter(model, tmp_path / "dora", **on(use_dora=True))
    for adapter, is_replayed in (
        (head, True),
        (pissa, True),
        (scaled(pissa, 2), True),
        (dora, False),
    ):
        replays.clear()
        oracle.check(llm.generate([5, 6, 7], greedy(2), lora_request=adapter), [adapter])
        assert replays == [(1, True)] * is_replayed


def test_a_pool_sized_by_rank_has_room_for_the_rest(cuda_llm, model, oracle, tmp_path):
    llm = cuda_llm(max_gpu_lora_bytes=None, max_loras=1, max_lora_rank=4, enforce_eager=True)
    adapter = save_adapter(model, tmp_path, use_dora=True, modules_to_save=[EMBED, HEAD])
    oracle.check(llm.generate([5], greedy(1), lora_request=adapter), [adapter])


@pytest.mark.slow
def test_a_step_with_features_waits_only_once(h100, tmp_path, steps):
    """The simulated GPU holds no values, so reading one, or using the host's, is an error."""
    model, plain, features = save_group("untied", tmp_path)
    prompts, chosen = whole_batch("untied", plain, features, 1)
    llm = LLM(model, device="cuda", enable_lora=True, **SMALL)
    for index, (prompt, adapter) in enumerate(zip(prompts, chosen, strict=True)):
        llm.llm_engine.add_request(str(index), prompt, greedy(2), lora_request=adapter)
    h100.calls.clear()
    with h100.forbidding_blocking_copies():
        drain(llm.llm_engine)
    waits = [call.stream is h100.main_stream for call in h100.calls if call.name == "synchronize"]
    assert waits.count(True) == len(steps) > 0


def test_a_pinned_adapter_keeps_its_pages_and_a_removed_one_frees_them(
    cuda_llm, adapters, monkeypatch
):
    llm = cuda_llm(max_loras=2, enforce_eager=True)
    taken, freed, reserve, release = [], [], AdapterPool.reserve, AdapterPool.release
    monkeypatch.setattr(AdapterPool, "reserve", lambda *a: taken.append(reserve(*a)) or taken[-1])
    monkeypatch.setattr(AdapterPool, "release", lambda *a: freed.append(a[1]) or release(*a))
    llm.add_lora(adapters[0])
    llm.pin_lora(1)
    llm.generate([[5]] * 2, greedy(1), lora_request=adapters[1:])
    assert len(taken) == 3 and freed == [taken[1]]
    for lora_id in llm.list_loras():
        llm.remove_lora(lora_id)
    assert sorted(map(id, freed)) == sorted(map(id, taken))
    check_idle(llm.llm_engine)


@pytest.mark.parametrize("width", [1, 3, 72, 700])
def test_tensors_are_read_across_scattered_pages(width):
    from vllm_lora_cuda.platform import open_gpu

    gpu = open_gpu()
    pool = AdapterPool(PoolShape.within(2**18, torch.float16, [(8, 8)], 2), gpu)
    pool._free_pages.reverse()
    pool._free_pages[::2] = pool._free_pages[::2][::-1]
    host = LoraWeights(torch.randn(60000).half(), *torch.zeros(3, 1, dtype=torch.int32).numpy())
    pooled = pool.upload(host, pool.reserve(host.data.nbytes))
    for start in 0, 3840, 4096, 50176:
        matrix = Stored(start, (20000 // width, width), torch.float16)
        rows = torch.randperm(matrix.shape[0])
        expected = host.data[start // 2 :][: len(rows) * width].view(-1, width)
        assert torch.equal(pooled.read(matrix).cpu(), expected)
        assert torch.equal(pooled.read(matrix.rows(3, 5)).cpu(), expected[3:5])
        assert torch.equal(pooled.gather(matrix, rows.to(gpu.device)).cpu(), expected[rows])
