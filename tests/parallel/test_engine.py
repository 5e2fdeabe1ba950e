"""The engine's features, and the life of an adapter, over several ranks."""

import enum
import random
import shutil
import threading

import pytest

from tests.support import check_idle, copy_adapter, drain, greedy, random_prompts, tokens_of
from tests.support.beams import check_beams
from tests.support.internals import worker_of
from vllm_lora import SamplingParams
from vllm_lora.exceptions import EngineDeadError, GenerationError, VLLMValidationError
from vllm_lora.parallel import processes
from vllm_lora.parallel.shards import ShardSender
from vllm_lora.runtime.adapters import HostAdapters
from vllm_lora.runtime.runner import ModelRunner
from vllm_lora.sampling_params import BeamSearchParams


@pytest.fixture
def two(threads, make_llm):
    return lambda **settings: make_llm(tensor_parallel_size=2, **settings)


def held(threads):
    """For each rank, how many adapters its worker has, and how many shards lie beside it."""
    return [
        (len(worker._adapters.resident), len(inbox._received) + len(inbox._claimed))
        for worker, inbox in threads.workers
    ]


@pytest.mark.parametrize("seed", range(3))
def test_random_traffic_in_little_room(two, threads, adapters, oracle, seed):
    """Chunked prompts, preemption, prefix hits, evictions and aborts."""
    room = {"num_gpu_blocks_override": 12, "block_size": 4, "max_num_batched_tokens": 16}
    engine, rng = two(max_loras=2, max_model_len=48, **room).llm_engine, random.Random(seed)
    [stem], chosen, ended = random_prompts([9]), {}, []
    for index, ending in enumerate(random_prompts(rng.choices(range(1, 15), k=24), seed)):
        name = str(index)
        chosen[name] = rng.choice([*adapters, None])
        params = greedy(rng.randint(4, 16), prompt_logprobs=rng.choice([None, None, 0]))
        engine.add_request(name, stem + ending, params, lora_request=chosen[name])
        for _ in range(rng.randrange(4)):
            ended += [output for output in engine.step() if output.finished]
        if rng.random() < 0.2:
            engine.abort_request(rng.choice(list(chosen)))
        engine.audit()
    ended += [output for output in drain(engine) if output.finished]
    check_idle(engine)
    assert len(ended) >= 16 and engine.stats().num_preemptions
    oracle.check(ended, [chosen[output.request_id] for output in ended])
    assert all(count <= 2 for count, _ in held(threads))


def test_sampling_and_prompt_scores_are_those_of_one_rank(two, llm, adapters):
    rules = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_tokens": 3, "top_k": 20}
    params = SamplingParams(n=3, seed=5, prompt_logprobs=1, extra_args={"f": lambda: 0}, **rules)
    prompts, chosen = random_prompts([120, 7]), [adapters[0], None]
    one, other = (each.generate(prompts, params, lora_request=chosen) for each in (llm, two()))
    assert tokens_of(one) == tokens_of(other)
    for a, b in zip(one[0].prompt_logprobs[1:], other[0].prompt_logprobs[1:], strict=True):
        assert {t: e.logprob for t, e in b.items()} == pytest.approx(
            {t: e.logprob for t, e in a.items()}, abs=1e-3
        )


def test_beams(two, adapters, oracle):
    prompts, chosen = random_prompts([20, 6]), [adapters[2], None]
    params = BeamSearchParams(beam_width=3, max_tokens=6)
    outputs = two().beam_search(prompts, params, lora_request=chosen)
    check_beams(oracle, outputs, prompts, chosen, params)


def test_parameters_of_the_programs_own_types(two, llm):
    """A rank cannot import these, nor any that a script or a notebook defines."""

    class Word(enum.StrEnum):
        END = "zzz"

    class Params(SamplingParams):
        pass

    class Search(BeamSearchParams):
        pass

    params = Params(temperature=0, max_tokens=3, stop=[Word.END], bad_words=[Word.END])
    split = two()
    assert tokens_of(split.generate("a", params)) == tokens_of(llm.generate("a", params))
    one, other = (each.beam_search(["a"], Search(2, 3))[0].sequences for each in (llm, split))
    assert [beam.tokens for beam in one] == [beam.tokens for beam in other]


def test_drafts(two, threads, llm):
    lookup = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    split = two(enable_lora=False, speculative_config=lookup | {"prompt_lookup_min": 1})
    params = greedy(40, allowed_token_ids=[5, 6, 7], presence_penalty=0.1)
    prompts = [[5, 6, 7, 5, 6], [7, 7, 5]]
    assert tokens_of(split.generate(prompts, params)) == tokens_of(llm.generate(prompts, params))
    assert threads.sums["first"] < 40


def test_ranks_keep_an_idle_adapter_until_it_is_removed(two, threads, adapters, oracle, tmp_path):
    llm, adapter = two(), copy_adapter(adapters[0], tmp_path / "a")
    oracle.check(llm.generate("a", greedy(3), lora_request=adapter), [adapter])
    assert held(threads) == [(1, 0)] * 2
    llm.remove_lora(adapter.lora_int_id)
    llm.generate("a", greedy(1))
    assert held(threads) == [(0, 0)] * 2


def test_shards_of_an_adapter_that_left_before_any_step_are_dropped(two, threads, adapters, oracle):
    llm = two()
    for adapter in *adapters, *adapters:
        llm.add_lora(adapter)
        llm.pin_lora(adapter.lora_int_id)
        worker_of(llm)._shards.wait_briefly()
        llm.remove_lora(adapter.lora_int_id)
    oracle.check(llm.generate("a", greedy(3), lora_request=adapters[0]), adapters[:1])
    assert held(threads) == [(1, 0)] * 2


def test_steps_go_on_while_shards_are_sent(two, adapters, oracle, monkeypatch):
    may_send, send = threading.Event(), ShardSender._send
    monkeypatch.setattr(ShardSender, "_send", lambda *given: may_send.wait(60) and send(*given))
    engine = two().llm_engine
    engine.add_request("cold", "a", greedy(3), lora_request=adapters[0])
    engine.add_request("base", "b", greedy(3))
    assert [[output.request_id for output in engine.step()] for _ in range(3)] == [["base"]] * 3
    may_send.set()
    oracle.check(drain(engine)[-1:], adapters[:1])


def test_an_adapter_counts_as_its_largest_shard(two, threads, llm, adapters):
    whole = llm.llm_engine.lora_manager.resolve(adapters[0]).num_bytes
    split = two()
    split.generate("a", greedy(1), lora_request=adapters[0])
    sizes = [
        w.data.nbytes for worker, _ in threads.workers for w in worker._adapters.resident.values()
    ]
    assert (
        whole / 2
        < split.llm_engine.lora_manager.resolve(adapters[0]).num_bytes
        == max(sizes)
        < whole
    )


def test_an_adapter_that_cannot_be_read_back_fails_alone(two, adapters, oracle, tmp_path):
    llm, gone = two(max_cpu_loras=1), copy_adapter(adapters[0], tmp_path / "a")
    engine = llm.llm_engine
    engine.add_request("kept", "a", greedy(3), lora_request=adapters[1])
    engine.add_request("gone", "a", greedy(3), lora_request=gone)
    shutil.rmtree(gone.path)
    last = {output.request_id: output for output in drain(engine)}
    assert "cannot be read back" in last["gone"].outputs[0].stop_reason
    oracle.check([last["kept"]], adapters[1:2])


def test_an_adapter_that_one_rank_cannot_take_fails_alone(two, adapters, oracle, monkeypatch):
    llm, prepare, turns = two(), HostAdapters.prepare, iter([True])

    def fail_once(own, adapter):
        if next(turns, False):
            own._start_load(adapter, lambda: 1 / 0)
            return False
        return prepare(own, adapter)

    monkeypatch.setattr(HostAdapters, "prepare", fail_once)
    with pytest.raises(GenerationError, match="division by zero"):
        llm.generate("a", greedy(3), lora_request=adapters[0])
    oracle.check(llm.generate("a", greedy(3), lora_request=adapters[0]), adapters[:1])


def test_an_interrupted_wait_loses_nothing(two, adapters, oracle, monkeypatch):
    engine, wait = two().llm_engine, processes.wait
    engine.add_request("a", "a b c", greedy(8), lora_request=adapters[0])
    while not engine.step():
        pass

    def interrupt(*_):
        monkeypatch.setattr(processes, "wait", wait)
        raise KeyboardInterrupt

    monkeypatch.setattr(processes, "wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    [*_, output] = drain(engine)
    assert len(output.outputs[0].token_ids) == 8
    oracle.check([output], adapters[:1])


def test_a_step_that_fails_in_a_rank_ends_the_engine(two, adapters, monkeypatch):
    llm = two()
    monkeypatch.setattr(ModelRunner, "run", lambda *_: [][0])
    for _ in range(2):
        with pytest.raises(EngineDeadError, match=r"Rank \d has failed \(IndexError"):
            llm.generate("a", greedy(3), lora_request=adapters[0])


def test_a_forked_copy_sends_the_ranks_nothing(two, adapters, monkeypatch):
    """Its shards would arrive under the tickets that the parent gives to other adapters."""
    llm, sent = two(), []
    monkeypatch.setattr(ShardSender, "_send", lambda _, arrival: sent.append(arrival))
    with monkeypatch.context() as child:
        child.setattr(worker_of(llm)._ranks, "_owner", -1)
        with pytest.raises(EngineDeadError, match="after a fork"):
            llm.generate("a", greedy(1), lora_request=adapters[0])
    assert not sent


def test_a_closed_engine_says_so(two, adapters):
    llm = two()
    llm.llm_engine.close()
    with pytest.raises(EngineDeadError, match="shut down"):
        llm.generate("a", greedy(1), lora_request=adapters[0])


def test_a_ranks_refusal_is_the_usual_error(two):
    with pytest.raises(VLLMValidationError, match="KV cache would have 0 blocks") as caught:
        two(kv_cache_memory_bytes=10)
    assert caught.value.parameter == "kv_cache_memory_bytes"
