"""The GPU benchmark, shrunk until it runs anywhere, so that it works when a GPU is at hand."""

import dataclasses

import pytest
import torch
from transformers import LlamaConfig

from benchmarks import workloads
from tests.cuda.interpreter import CUDA, HAS_GPU
from vllm_lora_cuda.platform import open_gpu
from vllm_lora_kernels.cuda.pool import AdapterPool

pytestmark = [*CUDA, pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture
def run(monkeypatch):
    from benchmarks.gpu import __main__, kernels, timing

    # The accuracy check compares typical errors, so it needs some dozens of tokens.
    sizes = {"PROMPT_TOKENS": 2, "OUTPUT_TOKENS": 16 if HAS_GPU else 2, "NUM_ADAPTERS": 3}
    for name, value in sizes.items():
        monkeypatch.setattr(workloads, name, value)
    for name, adapters in {"base": [None], "identical": [0, 0], "distinct": [0, 1, 2] * 10}.items():
        monkeypatch.setitem(workloads.WORKLOADS, name, adapters)
    monkeypatch.setitem(workloads.WORKLOADS, "beams", [0, 1])
    cases = {"decode": (1, [0, 1], [4, 20]), "prefill": (40, [0, 0, 1], [3, 16])}
    monkeypatch.setattr(kernels, "CASES", cases)
    monkeypatch.setattr(timing, "REPLAYS", 1)
    monkeypatch.setattr(timing, "BANDWIDTH_BYTES", 2**20)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        dtype=torch.float16,
    )
    return lambda *parts: __main__.run(open_gpu(), config, parts, rounds=1)


def test_every_part_runs_and_passes_its_accuracy_check(run):
    assert run("kernels", "decode", "speculation", "peft")


def test_wrong_results_fail_it(run, monkeypatch):
    upload = AdapterPool.upload

    def upload_doubled(pool, weights, place):
        return upload(pool, dataclasses.replace(weights, scales=2 * weights.scales), place)

    monkeypatch.setattr(AdapterPool, "upload", upload_doubled)
    monkeypatch.setattr("benchmarks.gpu.__main__.compare_throughput", lambda *_: None)
    with pytest.raises(RuntimeError, match="SGMV differs"):
        run("kernels")
    assert not run("peft")
