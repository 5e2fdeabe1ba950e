"""How GPU memory is divided, on a simulated H100 that counts every tensor."""

import random

import pytest
import torch

from tests.cuda.interpreter import CUDA
from tests.cuda.large_model import large_adapter, large_llm
from tests.support.internals import worker_of
from vllm_lora import SamplingParams
from vllm_lora.core.residency import Residency
from vllm_lora.request import Adapter
from vllm_lora.step import Capacity, SequenceResult, StepResult
from vllm_lora_cuda.budget import RESERVE_BYTES
from vllm_lora_kernels.cuda.pool import AdapterPool, PoolShape
from vllm_lora_kernels.transfers import Transfers

pytestmark = CUDA

GIB = 2**30
BLOCK_BYTES = 16 * 2 * 8 * 128 * 2  # Of one layer: tokens, keys and values, heads, head size, bf16.
# One layer's seven projections at rank 1, in bf16.
RANK_BYTES = 2 * (2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336))


@pytest.fixture
def counted(h100):
    with h100.counting_memory():
        yield h100


def capacity(llm):
    return llm.llm_engine.capacity


@pytest.mark.slow
@pytest.mark.parametrize(("utilization", "tokens"), [(0.1, 512), (0.5, 16384)])
def test_the_fullest_steps_just_fit_the_budget(counted, tmp_path, utilization, tokens):
    llm = large_llm(tmp_path, 2, gpu_memory_utilization=utilization, max_num_batched_tokens=tokens)
    adapter = large_adapter(tmp_path / "adapter", 512)
    params = [
        SamplingParams(top_p=0.9, top_k=i % 2, presence_penalty=1, logprobs=1, max_tokens=2)
        for i in range(256)
    ]
    llm.generate([[i] * (tokens // 256) for i in range(256)], params, lora_request=adapter)
    allowed = utilization * 80 * GIB
    assert allowed - 2 * RESERVE_BYTES < counted.peak <= allowed


@pytest.mark.slow
def test_the_reference_kernels_fit_it_with_a_long_prompt(counted, tmp_path, monkeypatch):
    sizes = {"gpu_memory_utilization": 0.2, "hf_overrides": {"max_position_embeddings": 2**16}}
    # Widening a large head would hide the attention's own peak.
    sizes["hf_overrides"]["vocab_size"] = 1000
    llm = large_llm(tmp_path, kernels="reference", **sizes)
    cached = [5] * 60_000
    execute = worker_of(llm).execute

    def skipping_the_start(step):
        [sequence] = step.sequences
        if sequence.start < len(cached):
            return StepResult({sequence.sequence_id: SequenceResult()})
        return execute(step)

    monkeypatch.setattr(worker_of(llm), "execute", skipping_the_start)
    [output] = llm.generate(cached + [6] * 600, SamplingParams(max_tokens=1))
    assert len(output.outputs[0].token_ids) == 1
    assert counted.peak <= 0.2 * 80 * GIB


@pytest.mark.slow
def test_memory_that_others_hold_is_left_to_them(counted, tmp_path):
    counted.used_by_others = 70 * GIB
    assert capacity(large_llm(tmp_path)).num_blocks * BLOCK_BYTES > 3 * GIB
    assert counted.peak < 10 * GIB


@pytest.mark.slow
def test_a_dropped_engine_gives_its_memory_to_the_next(counted, tmp_path):
    llm = large_llm(tmp_path, gpu_memory_utilization=0.9)
    llm.generate([5], lora_request=large_adapter(tmp_path / "adapter", 8))
    first = capacity(llm)
    del llm
    assert capacity(large_llm(tmp_path, gpu_memory_utilization=0.9)) == first


def test_by_default_no_more_is_taken_than_can_be_used(counted, tmp_path):
    found = capacity(large_llm(tmp_path, max_num_seqs=4, max_loras=3, max_lora_rank=64))
    assert (found.num_blocks, found.max_adapters) == (4 * 8192 // 16, 3)
    # The rest is for adapters that hold more, such as Llama 3's embedding and head, 2 GiB in all.
    assert 2 * GIB < found.adapter_bytes - 3 * 64 * RANK_BYTES < 0.05 * 0.9 * 80 * GIB


@pytest.mark.slow
def test_stated_sizes_are_obeyed(counted, tmp_path):
    sizes = {"kv_cache_memory_bytes": 60 * GIB, "max_gpu_lora_bytes": 10 * GIB}
    found = capacity(large_llm(tmp_path, gpu_memory_utilization=0.1, **sizes))
    assert found.num_blocks == 60 * GIB // BLOCK_BYTES
    assert 9.5 * GIB < found.adapter_bytes < 10 * GIB
    assert capacity(large_llm(tmp_path, num_gpu_blocks_override=7, **sizes)).num_blocks == 7


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [{"kv_cache_memory_bytes": 70 * GIB}, {"num_gpu_blocks_override": 70 * GIB // BLOCK_BYTES}],
    ids=str,
)
def test_adapters_leave_room_for_a_stated_cache(counted, tmp_path, setting):
    assert capacity(large_llm(tmp_path, **setting)).num_blocks == 70 * GIB // BLOCK_BYTES


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        {"gpu_memory_utilization": 0.03},
        {"kv_cache_memory_bytes": 79 * GIB},
        {"kv_cache_memory_bytes": 5},
        {"num_gpu_blocks_override": 2**21},
        {"max_gpu_lora_bytes": 79 * GIB},
    ],
    ids=str,
)
def test_sizes_that_cannot_work_are_refused_with_the_figures(counted, tmp_path, setting):
    [name] = setting
    with pytest.raises(ValueError, match=rf"The weights take 2\.36 GiB.* {name}") as caught:
        large_llm(tmp_path, **setting)
    assert caught.value.parameter == name


def test_running_out_while_loading_says_what_to_change(h100, tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("Tried to allocate 1 GiB")

    monkeypatch.setattr("vllm_lora_kernels.cuda.ops.CudaOps.pack", exhausted)
    with pytest.raises(ValueError, match=r"does not fit.*16-bit dtype.*Tried to allocate"):
        large_llm(tmp_path)


def test_an_adapter_larger_than_the_pool_is_refused_at_once(h100, tmp_path):
    llm = large_llm(tmp_path, max_gpu_lora_bytes=2**22)
    with pytest.raises(ValueError, match="Raise max_gpu_lora_bytes"):
        llm.generate([5], lora_request=large_adapter(tmp_path / "adapter", 512))


@pytest.mark.parametrize("seed", range(20))
def test_the_pool_has_room_whenever_the_scheduler_thinks_so(seed):
    rng, places = random.Random(seed), {}
    limit, dtype = rng.randint(10**5, 10**6), rng.choice([torch.float16, torch.float32])
    shape = PoolShape.within(limit, dtype, [(72, 100)] * 14, rng.choice([1, 5, 1024]))
    pool = AdapterPool(shape, Transfers(torch.device("cpu")))
    assert pool.pages.nbytes + pool.slots.nbytes == shape.total_bytes <= limit

    class Host:
        def prepare(self, adapter):
            places[adapter.digest] = pool.reserve(adapter.num_bytes)
            return True

        def evict(self, digest):
            pool.release(places.pop(digest))

    room = shape.num_pages * shape.page_bytes
    limits = Capacity(
        **dict.fromkeys(["block_size", "num_blocks", "max_num_seqs", "max_num_batched_tokens"], 1),
        max_adapters=shape.num_slots,
        adapter_bytes=room,
        adapter_page_bytes=shape.page_bytes,
    )
    residency = Residency(limits, Host())
    adapters = [Adapter(str(i), int(room ** rng.uniform(0.5, 1)), "") for i in range(40)]
    for adapter in rng.choices(adapters, k=300):
        residency.request(adapter, in_use=())
        assert len(places[adapter.digest].pages) * shape.page_bytes >= adapter.num_bytes
        held = [page for place in places.values() for page in place.pages]
        assert sorted(held + pool._free_pages) == list(range(shape.num_pages))
        assert len({place.slot for place in places.values()}) == len(places)
