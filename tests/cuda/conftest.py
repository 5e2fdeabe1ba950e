import pytest

from tests.cuda.interpreter import HAS_GPU
from tests.cuda.large_model import H100
from tests.cuda.simulator import SimulatedCuda


@pytest.fixture
def cuda_llm(make_llm):
    """Small, so that many fit one GPU at once and graphs are quick to capture."""
    small = {"kv_cache_memory_bytes": 2**22, "max_gpu_lora_bytes": 2**23, "max_num_seqs": 8}
    return lambda **settings: make_llm(**{"device": "cuda"} | small | settings)


@pytest.fixture
def real_graphs(monkeypatch):
    """Steps are replayed from a recording, on a GPU or on a simulated one."""
    if not HAS_GPU:
        from vllm_lora_kernels.cuda.gpu import Gpu

        SimulatedCuda(monkeypatch, "cpu", processors=2)
        monkeypatch.setattr(Gpu, "peak_bytes", lambda _, work: 0)  # Minutes, when interpreted.


@pytest.fixture
def h100(monkeypatch):
    """A simulated GPU that computes nothing."""
    return SimulatedCuda(monkeypatch, "meta", **H100)


@pytest.fixture
def replays(monkeypatch):
    """The (rows, has adapters) of the graph for each step that uses one."""
    from vllm_lora_cuda.runner import GraphRunner

    seen, stage = [], GraphRunner._stage

    def record(runner, rows, is_adapted, token_ids, *rest):
        seen.extend([(rows, is_adapted)] if token_ids else [])
        return stage(runner, rows, is_adapted, token_ids, *rest)

    monkeypatch.setattr(GraphRunner, "_stage", record)
    return seen
