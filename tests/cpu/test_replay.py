"""A recorded pass over the blocks gives what Python's gives, and only a safe one is recorded."""

from contextlib import suppress
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.parallel.threads import ThreadRanks
from tests.support import Oracle, greedy, random_prompts
from tests.support.families import FAMILIES, save_family
from tests.support.features import GROUPS, prompt_for, save_group
from tests.support.internals import worker_of
from vllm_lora import LLM
from vllm_lora.models import RMSNorm, registry
from vllm_lora.models.llama import LlamaBlock, LlamaModel
from vllm_lora_cpu import replay
from vllm_lora_kernels.cpu import program
from vllm_lora_kernels.cpu.program import Program
from vllm_lora_kernels.memory import allocate


@pytest.fixture
def replays(monkeypatch):
    """The number of rows of each replay."""
    seen, run = [], Program.run

    def counted(self, num_rows, *rest):
        seen.append(num_rows)
        return run(self, num_rows, *rest)

    monkeypatch.setattr(Program, "run", counted)
    return seen


def scores(llm, adapters):
    """Steps shrink and grow again, and adapters of each type come and go."""
    found = []
    for lengths, chosen in ([3], [None]), ([40, 9, 2], adapters), ([70, 70], adapters[:0:-1]):
        outputs = llm.generate(random_prompts(lengths), greedy(), lora_request=chosen)
        found += [(out.outputs[0].token_ids, out.outputs[0].logprobs) for out in outputs]
    return found


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_replay_changes_no_bit(make_llm, adapters, replays, steps, monkeypatch, dtype):
    replayed = scores(make_llm(dtype=dtype), adapters)
    assert replays == [sum(count for _, count in step) for step in steps]
    monkeypatch.setattr(replay, "_record", lambda *_: None)
    replays.clear()
    assert scores(make_llm(dtype=dtype), adapters) == replayed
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


@pytest.fixture
def python_calls(monkeypatch):
    """The names of the functions that replays have stopped for."""
    seen, call = set(), Program._call
    monkeypatch.setattr(
        Program, "_call", lambda s, c, *rest: seen.add(c.function.__name__) or call(s, c, *rest)
    )
    return seen


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_replayed(family, ranks, tmp_path, replays, python_calls, monkeypatch):
    assert set(FAMILIES) == set(registry._BUILT_IN.values())
    ThreadRanks(monkeypatch)
    heads = {"n_head": 4} if family == "gpt2" else {}
    llm = LLM(save_family(family, tmp_path, **heads), device="cpu", tensor_parallel_size=ranks)
    llm.generate(random_prompts([5]), greedy(2))
    llm.llm_engine.close()
    assert sorted(replays) == [1] * ranks + [5] * ranks
    assert python_calls - {"_cos_sin"} == {"_look_up", *["all_reduce"] * (ranks > 1)}


@pytest.mark.parametrize("group", GROUPS)
def test_every_adapter_feature_is_replayed(group, tmp_path, replays, python_calls, steps):
    model, _, features = save_group(group, tmp_path)
    llm, stopping = LLM(model, enable_lora=True, device="cpu"), set()
    for name, adapter in features.items():
        python_calls.clear()
        llm.generate([prompt_for(GROUPS[group][name], 5)], greedy(2), lora_request=adapter)
        stopping |= {name} if python_calls - {"_look_up", "_cos_sin"} else set()
    assert len(replays) == len(steps) > 0
    # These replace a linear's rows.
    assert stopping <= {"saved linears", "tokens by module", "saved"}


def test_activations_can_be_added_and_scaled(make_llm, oracle, replays, monkeypatch):
    def roundabout(block, residual, update, cos_sin, batch):
        update = forward(block, residual, update, cos_sin, batch)
        half = 0.25 * update + update * 0.25
        half *= 3
        return half.add_(update, alpha=-0.5)

    forward = LlamaBlock.forward
    monkeypatch.setattr(LlamaBlock, "forward", roundabout)
    oracle.check(make_llm().generate(random_prompts([9, 4]), greedy()), [None, None])
    assert replays


def test_blocks_are_replayed_if_only_their_surroundings_use_torch(
    llm, oracle, replays, monkeypatch
):
    def forward(model, batch):
        residual = model.embed_tokens(batch.token_ids, batch).clone()
        return batch.replay(model.blocks, residual, model.rotary.cos_sin(batch.positions))

    monkeypatch.setattr(LlamaModel, "blocks", blocks, raising=False)
    monkeypatch.setattr(LlamaModel, "forward", forward)
    oracle.check(llm.generate(random_prompts([9, 4]), greedy()), [None, None])
    assert replays[:2] == [13, 2]


def blocks(model, residual, cos_sin, batch):
    update = None
    for block in model.layers:
        update = block(residual, update, cos_sin, batch)
    return model.norm(residual, update, batch)


@pytest.mark.parametrize("uses", ["activations", "positions"])
def test_blocks_that_use_torch_run_in_python(make_llm, oracle, replays, monkeypatch, uses):
    llm, forward, model_forward, tables = make_llm(), LlamaBlock.forward, LlamaModel.forward, []

    def with_a_table(model, batch):
        tables.append(model.rotary.cos_sin(torch.arange(64)))
        return model_forward(model, batch)

    def with_torch(block, residual, update, cos_sin, batch):
        if uses == "positions":
            return forward(block, residual, update, tables[0][batch.positions], batch)
        return forward(block, residual, update, cos_sin, batch).clone()

    monkeypatch.setattr(LlamaModel, "forward", with_a_table)
    monkeypatch.setattr(LlamaBlock, "forward", with_torch)
    oracle.check(llm.generate(random_prompts([9, 4]), greedy()), [None, None])
    assert not replays


def succeeds(function, *arguments):
    with suppress(TypeError, AttributeError):
        return function(*arguments) is not None
    return False


@pytest.mark.parametrize(
    "is_tensor",
    [
        torch.is_tensor,
        lambda x: hasattr(x, "dtype"),
        partial(succeeds, torch.sum),
        partial(succeeds, lambda x: x.sum()),
    ],
    ids=["isinstance", "hasattr", "function", "method"],
)
def test_a_model_that_asks_what_it_was_given_runs_in_python(
    make_llm, oracle, replays, monkeypatch, is_tensor
):
    def asking(block, residual, update, cos_sin, batch):
        return forward(block, residual, update if is_tensor(update) else None, cos_sin, batch)

    forward = LlamaBlock.forward
    monkeypatch.setattr(LlamaBlock, "forward", asking)
    oracle.check(make_llm().generate(random_prompts([9, 4]), greedy()), [None, None])
    assert not replays


def test_a_head_norm_with_its_own_forward_is_called(tmp_path, monkeypatch):
    class Doubling(RMSNorm):
        def forward(self, residual, update, batch):
            return super().forward(residual, update, batch) * 2

    model = save_family("qwen3", tmp_path / "own")
    doubled = AutoModelForCausalLM.from_pretrained(model)
    for block in doubled.model.layers:
        block.self_attn.q_norm.weight.data *= 2
        block.self_attn.k_norm.weight.data *= 2
    doubled.save_pretrained(tmp_path / "doubled")
    monkeypatch.setattr("vllm_lora.models.qwen3.RMSNorm", Doubling)
    outputs = LLM(model, device="cpu").generate(random_prompts([9, 4]), greedy())
    Oracle(tmp_path / "doubled").check(outputs, [None, None])


@pytest.mark.parametrize("cos_sin", ["kept", "float64", "captured"])
def test_inputs_that_a_recording_would_misread(llm, oracle, replays, monkeypatch, cos_sin):
    def with_kept(model, residual, batch):
        return blocks(model, residual, model.kept, batch)

    def forward(model, batch):
        residual = model.embed_tokens(batch.token_ids, batch)
        angles = model.kept = model.rotary.cos_sin(batch.positions).clone()
        if cos_sin == "float64":
            return batch.replay(model.blocks, residual, angles.double())
        if cos_sin == "kept":
            return batch.replay(model.with_kept, residual)
        return batch.replay(lambda rows, batch: blocks(model, rows, angles, batch), residual)

    monkeypatch.setattr(LlamaModel, "blocks", blocks, raising=False)
    monkeypatch.setattr(replay, "_MAX_PROGRAMS", 4)
    monkeypatch.setattr(LlamaModel, "with_kept", with_kept, raising=False)
    monkeypatch.setattr(LlamaModel, "forward", forward)
    oracle.check(llm.generate(random_prompts([9, 4]), greedy()), [None, None])
    assert not replays
    assert len(worker_of(llm)._runner._replayer._programs) <= replay._MAX_PROGRAMS
