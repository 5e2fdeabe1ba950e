"""What a GPU would be asked to do, seen on a simulated one that refuses to reveal any value."""

import random
from collections import defaultdict

import pytest
import torch

from tests.cuda.interpreter import CUDA
from tests.cuda.large_model import large_adapter, large_llm
from tests.cuda.simulator import describe
from tests.support import drain, greedy
from tests.support.internals import worker_of
from vllm_lora import SamplingParams

pytestmark = CUDA


@pytest.fixture
def ranked(tmp_path):
    modules = "self_attn.q_proj", "self_attn.o_proj"
    return [large_adapter(tmp_path / str(r), r, modules[r % 2]) for r in (1, 16, 17, 512)]


def names(calls):
    return [call.name for call in calls]


def test_a_graphs_work_is_the_same_for_every_step_it_serves(h100, tmp_path, ranked, monkeypatch):
    """Each step's own batch is run through the model, and must ask for what was captured: the same
    operations, grids, numbers, streams and buffers."""
    from vllm_lora_cuda.runner import GraphRunner

    traces, mixes, stage = defaultdict(list), set(), GraphRunner._stage

    def trace(runner, rows, is_adapted, token_ids, layout, segments):
        batch = stage(runner, rows, is_adapted, token_ids, layout, segments)
        with torch.inference_mode(), h100.recording() as calls:
            runner._model(batch)
        traces[rows, is_adapted].append(describe(calls))
        mixes.add(tuple((s.start, s.stop, s.weights.max_rank) for s in segments))
        return batch

    monkeypatch.setattr(GraphRunner, "_stage", trace)
    llm, rng = large_llm(tmp_path, max_num_seqs=24), random.Random(0)
    for choices in [None], ranked[3:], [None, *ranked], ranked:
        prompts = [[5] * rng.choice([1, 20, 3000]) for _ in range(24)]
        params = [greedy(rng.randint(2, 14)) for _ in prompts]
        llm.generate(prompts, params, lora_request=rng.choices(choices, k=24))
    assert len(mixes) > 20
    assert sum(len(steps) > 1 for steps in traces.values()) >= 10
    for captured, *steps in traces.values():
        assert all(step == captured for step in steps)


def test_the_shrink_runs_beside_the_base_product(h100, tmp_path):
    runner = worker_of(large_llm(tmp_path, max_num_seqs=1))._runner
    h100.calls.clear()
    with torch.inference_mode(), h100.recording() as calls:
        runner.capture(has_lora=True)
    # The warm-up before a capture does the same work: four projections, for seven modules.
    shrinks = [index for index, name in enumerate(names(calls)) if name == "_shrink"]
    assert len(shrinks) == names(calls).count("_expand") == 4
    for index in shrinks:
        fork, shrink, product, join, expand = calls[index - 1 : index + 4]
        main, side = product.stream, shrink.stream
        assert (product.name, expand.name) == ("aten.linear.default", "_expand")
        assert expand.stream is main is not side
        assert (fork.name, fork.stream, fork.arguments) == ("wait_stream", side, (main,))
        assert (join.name, join.stream, join.arguments) == ("wait_stream", main, (side,))


@pytest.mark.slow
def test_launches_follow_the_adapters_present(h100, tmp_path, ranked):
    llm = large_llm(tmp_path, max_num_seqs=4, enforce_eager=True)
    llm.generate([[5]] * 4, greedy(1), lora_request=ranked)
    for chosen, expected in ([None] * 4, 0), ([ranked[1], None, ranked[3], None], 1), (ranked, 2):
        h100.calls.clear()
        llm.generate([[5, 6]] * 4, greedy(1), lora_request=chosen)
        launches = names(h100.calls)
        assert launches.count("_shrink") == launches.count("_expand") == expected


@pytest.mark.slow
@pytest.mark.parametrize("logprobs_mode", ["raw_logprobs", "processed_logits"])
def test_a_step_waits_for_the_gpu_once(h100, tmp_path, ranked, logprobs_mode, steps):
    llm = large_llm(tmp_path, max_num_batched_tokens=200, logprobs_mode=logprobs_mode)
    fields = [
        {"temperature": 0},
        {"top_p": 0.8, "logprobs": 2, "n": 3},
        {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.5, "prompt_logprobs": 1},
        {"min_p": 0.1, "frequency_penalty": 1, "logit_bias": {9: 5}},
        {"temperature": 0, "allowed_token_ids": [1, 7, 8], "min_tokens": 3, "logprobs": 0},
    ]
    for index, (own, adapter) in enumerate(zip(fields, [None, *ranked], strict=True)):
        params = SamplingParams(max_tokens=6, ignore_eos=True, **own)
        llm.llm_engine.add_request(str(index), [index] * 250, params, lora_request=adapter)
    h100.calls.clear()
    with h100.forbidding_blocking_copies():
        finished = [output for output in drain(llm.llm_engine) if output.finished]
    assert {sample.finish_reason for o in finished for sample in o.outputs} == {"length"}
    waits = [call.stream is h100.main_stream for call in h100.calls if call.name == "synchronize"]
    assert waits.count(True) == len(steps)
    assert waits.count(False) == len(ranked)  # Each upload waits on its own stream and thread.
    assert "replay" in names(h100.calls)


@pytest.mark.parametrize(
    "fault",
    [
        lambda t: t.tolist(),
        lambda t: bool(t.any()),
        lambda t: t[t > 0],
        lambda t: t[[0, 1]],
        lambda t: t[torch.tensor([0, 1])],
        lambda t: t + torch.ones(3).to(t.device),
        lambda t: t.copy_(torch.ones(3), non_blocking=True),
        lambda t: torch.tensor([1], device=t.device),
    ],
)
def test_the_simulator_notices_a_hidden_wait(h100, fault):
    with pytest.raises((AssertionError, RuntimeError)), h100.forbidding_blocking_copies():
        fault(torch.empty(3, device="meta"))
