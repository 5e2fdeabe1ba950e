"""`LLMEngine` driven by hand."""

import signal

import pytest

from tests.support import check_idle, drain, greedy, random_prompts
from vllm_lora import EngineArgs, LLMEngine, SamplingParams
from vllm_lora.engine.outputs.completion import Completion
from vllm_lora.layers.attention import Attention
from vllm_lora.sampling_params import RequestOutputKind
from vllm_lora_cpu import replay
from vllm_lora_kernels.cpu.program import Program


@pytest.fixture
def engine(model):
    return LLMEngine.from_engine_args(
        EngineArgs(model, enable_lora=True, max_num_batched_tokens=32)
    )


def finished(outputs):
    return sorted((o for o in outputs if o.finished), key=lambda output: output.request_id)


def test_requests_join_and_leave_a_running_batch(engine, oracle, adapters):
    chosen, outputs = [*adapters, None], []
    for index, (prompt, adapter) in enumerate(
        zip(random_prompts([40, 3, 17, 9]), chosen, strict=True)
    ):
        engine.add_request(str(index), prompt, greedy(20 - 4 * index), lora_request=adapter)
        outputs += engine.step() + engine.step()
    assert engine.get_num_unfinished_requests() == 4
    outputs = finished(outputs + drain(engine))
    oracle.check(outputs, chosen)
    assert [output.lora_request for output in outputs] == chosen
    times = outputs[0].metrics
    assert times.arrival_time <= times.scheduled_ts < times.first_token_time < times.finished_time
    assert engine.step() == []


@pytest.mark.parametrize("num_steps", range(4))
def test_abort_at_any_stage_frees_everything(engine, oracle, adapters, num_steps):
    doomed, kept = random_prompts([50, 5])
    engine.add_request("doomed", doomed, SamplingParams(n=3), lora_request=adapters[0])
    engine.add_request("kept", kept, greedy())
    for _ in range(num_steps):
        engine.step()
    engine.abort_request(["doomed", "unknown"])
    outputs = drain(engine)
    assert {output.request_id for output in outputs} == {"kept"}
    oracle.check(finished(outputs), [None])
    check_idle(engine)


def test_request_ids(engine):
    engine.add_request("a", "hello", greedy())
    with pytest.raises(ValueError, match="in use"):
        engine.add_request("a", "hello", greedy())
    with pytest.raises(TypeError, match="string"):
        engine.add_request(1, "hello", greedy())
    engine.abort_request("a")
    assert not engine.has_unfinished_requests()


def test_the_callers_objects_can_change_after_submission(engine):
    prompt, params = [5, 6, 7], greedy(4, stop_token_ids=[])
    engine.add_request("a", prompt, params)
    prompt.clear()
    params.stop_token_ids += range(300)
    [output] = finished(drain(engine))
    assert (output.prompt_token_ids, len(output.outputs[0].token_ids)) == ([5, 6, 7], 4)


def test_deltas_of_several_samples_add_up(engine):
    for kind in RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY:
        params = SamplingParams(n=3, seed=0, logprobs=1, prompt_logprobs=0, output_kind=kind)
        engine.add_request(kind.name, "the fox", params)
    outputs = drain(engine)
    [final] = [output for output in outputs if output.request_id == "FINAL_ONLY"]
    deltas = [output for output in outputs if output.request_id == "DELTA"]
    assert [d.prompt_logprobs for d in deltas if d.prompt_logprobs] == [final.prompt_logprobs]
    for sample in final.outputs:
        parts = [part for delta in deltas for part in delta.outputs if part.index == sample.index]
        assert "".join(part.text for part in parts) == sample.text
        assert [entry for part in parts for entry in part.logprobs] == sample.logprobs


@pytest.mark.parametrize(("policy", "order"), [("priority", "cba"), ("fcfs", "abc")])
def test_scheduling_policy(make_llm, policy, order):
    engine = make_llm(scheduling_policy=policy, max_num_seqs=1).llm_engine
    for name, priority in zip("abc", (2, 1, 0), strict=True):
        engine.add_request(name, "hello", greedy(1), priority=priority)
    assert "".join(output.request_id for output in drain(engine)) == order


@pytest.mark.parametrize("call", [2, 4, 9])
@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.parametrize(
    "place", [(Attention, "forward"), (Program, "run")], ids=["python", "replay"]
)
def test_stepping_goes_on_after_ctrl_c(engine, oracle, adapters, monkeypatch, call, presses, place):
    """One press waits for the step's end; a second breaks it off, between layers if they run in
    Python."""
    calls, forward = [], getattr(*place)
    if place[0] is Attention:
        monkeypatch.setattr(replay, "_record", lambda *_: None)

    def interrupted(*arguments):
        calls.append(None)
        for _ in range(presses if len(calls) == call else 0):
            signal.raise_signal(signal.SIGINT)
        return forward(*arguments)

    monkeypatch.setattr(*place, interrupted)
    for index, prompt in enumerate(random_prompts([20, 40, 5])):
        params = greedy(1 + 4 * index, prompt_logprobs=0)
        engine.add_request(str(index), prompt, params, lora_request=adapters[index])
    outputs = []
    with pytest.raises(KeyboardInterrupt):
        while engine.has_unfinished_requests():
            outputs += engine.step()
    outputs = finished(outputs + drain(engine))
    oracle.check(outputs, adapters)
    assert [len(output.prompt_logprobs) for output in outputs] == [20, 40, 5]
    check_idle(engine)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_no_number_of_presses_breaks_into_the_bookkeeping(engine, oracle, monkeypatch):
    output = Completion.output

    def interrupted(*arguments):
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)
        return output(*arguments)

    monkeypatch.setattr(Completion, "output", interrupted)
    engine.add_request("a", "hello", greedy(1))
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    oracle.check(engine.step(), [None])
    assert not engine.has_unfinished_requests()


def test_a_fault_in_one_requests_output_spares_the_others(engine, oracle, monkeypatch):
    append = Completion.append

    def faulty(completion, *arguments):
        if completion.sequence.request.request_id == "a":
            raise RuntimeError("tokenizer fault")
        append(completion, *arguments)

    monkeypatch.setattr(Completion, "append", faulty)
    for name in "ab":
        engine.add_request(name, "hello", greedy())
    failed, spared = finished(drain(engine))
    assert failed.outputs[0].finish_reason == "error"
    assert "tokenizer fault" in failed.outputs[0].stop_reason
    oracle.check([spared], [None])
