"""A recorded pass over the blocks gives what Python's gives, and only a safe one is recorded."""

import pytest
import torch

from tests.support import greedy, random_prompts
from tests.support.families import save_family
from tests.support.internals import worker_of
from vllm_lora import LLM
from vllm_lora.models.llama import LlamaBlock, LlamaModel
from vllm_lora_cpu import replay
from vllm_lora_kernels.cpu import program
from vllm_lora_kernels.cpu.program import Program
from vllm_lora_kernels.memory import allocate


@pytest.fixture
def replays(monkeypatch):
    """The number of rows of each replay."""
    seen, run = [], Program.run

    def counted(self, inputs, tables):
        seen.append(len(inputs[0]))
        return run(self, inputs, tables)

    monkeypatch.setattr(Program, "run", counted)
    return seen


def scores(llm, adapters):
    """Steps shrink and grow again, and adapters of each type come and go."""
    found = []
    for lengths, chosen in ([3], [None]), ([40, 9, 2], adapters), ([70, 70], adapters[:0:-1]):
        outputs = llm.generate(random_prompts(lengths), greedy(), lora_request=chosen)
        found += [(out.outputs[0].token_ids, out.outputs[0].logprobs) for out in outputs]
    return found


def test_replay_changes_no_bit(make_llm, adapters, replays, steps, monkeypatch):
    replayed = scores(make_llm(), adapters)
    assert replays == [sum(count for _, count in step) for step in steps]
    monkeypatch.setattr(replay, "_record", lambda *_: None)
    replays.clear()
    assert scores(make_llm(), adapters) == replayed
    assert not replays


def test_scratch_memory_is_taken_once_for_each_512_rows(make_llm, oracle, replays, monkeypatch):
    llm, sizes = make_llm(max_num_batched_tokens=1024), []
    monkeypatch.setattr(program, "allocate", lambda size: sizes.append(size) or allocate(size))
    for lengths in [3], [40], [100] * 5, [100] * 7, [9]:
        llm.reset_prefix_cache()
        outputs = llm.generate(random_prompts(lengths), greedy())
        oracle.check(outputs, [None] * len(lengths))
    assert max(replays) == 700
    first, second = filter(None, sizes)
    assert second == 2 * first


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "gemma2", "phi3", "gpt2"])
def test_these_families_are_replayed(family, tmp_path, replays):
    LLM(save_family(family, tmp_path), device="cpu").generate(random_prompts([5]), greedy())
    assert replays[:2] == [5, 1]


@pytest.mark.parametrize("uses", ["activations", "positions"])
def test_blocks_that_use_torch_run_in_python(make_llm, oracle, replays, monkeypatch, uses):
    llm, forward, model_forward, tables = make_llm(), LlamaBlock.forward, LlamaModel.forward, []

    def with_a_table(model, batch):
        tables.append(model.rotary.cos_sin(torch.arange(64)))
        return model_forward(model, batch)

    def with_torch(block, residual, update, cos_sin, batch):
        if uses == "positions":
            return forward(block, residual, update, tables[0][batch.positions], batch)
        return forward(block, residual, update, cos_sin, batch) * 1

    monkeypatch.setattr(LlamaModel, "forward", with_a_table)
    monkeypatch.setattr(LlamaBlock, "forward", with_torch)
    oracle.check(llm.generate(random_prompts([9, 4]), greedy()), [None, None])
    assert not replays


@pytest.mark.parametrize("cos_sin", ["kept", "float64", "captured"])
def test_inputs_that_a_recording_would_misread(llm, oracle, replays, monkeypatch, cos_sin):
    def with_kept(model, residual, batch):
        return model._blocks(residual, model.kept, batch)

    def forward(model, batch):
        residual = model.embed_tokens(batch.token_ids, batch)
        angles = model.kept = model.rotary.cos_sin(batch.positions)
        if cos_sin == "float64":
            return batch.replay(model._blocks, residual, angles.double())
        if cos_sin == "kept":
            return batch.replay(model.with_kept, residual)
        return batch.replay(lambda rows, batch: model._blocks(rows, angles, batch), residual)

    monkeypatch.setattr(LlamaModel, "with_kept", with_kept, raising=False)
    monkeypatch.setattr(LlamaModel, "forward", forward)
    oracle.check(llm.generate(random_prompts([9, 4]), greedy()), [None, None])
    assert not replays
    assert len(worker_of(llm)._runner._replayer._programs) <= 8
