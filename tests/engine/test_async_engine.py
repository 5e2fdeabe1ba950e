import asyncio
import copy
import gc
import random
from contextlib import aclosing

import pytest
from transformers import AutoTokenizer

from tests.support import EOS, copy_adapter, greedy, random_prompts, scaled
from tests.support.beams import plain_search
from tests.support.brakes import Brake, held_steps, wait_until
from tests.support.internals import num_queued_calls, step_loop_of
from vllm_lora import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from vllm_lora.engine.inputs.prompts import PromptEncoder
from vllm_lora.exceptions import EngineDeadError, GenerationError, LoRAAdapterNotFoundError
from vllm_lora.lora.loader import AdapterLoader
from vllm_lora.lora.request import LoRARequest
from vllm_lora.runtime.runner import ModelRunner
from vllm_lora.sampling_params import BeamSearchParams, RequestOutputKind


@pytest.fixture
def engine(model):
    built = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model, enable_lora=True, device="cpu"))
    yield built
    built.shutdown()


async def collect(outputs):
    return [output async for output in outputs]


async def last(outputs):
    return (await collect(outputs))[-1]


def is_empty(engine):
    stats = engine.stats()
    return not (stats.running or stats.waiting or stats.num_used_blocks or stats.num_leases)


def test_requests_get_pefts_results_from_any_event_loop(engine, oracle, adapters, steps):
    mixed, prompts = [None, *adapters, scaled(adapters[0], 0.5)], random_prompts([5, 30, 9, 17, 3])

    async def run():
        with held_steps(engine) as brake:  # So that they meet in one batch.
            tasks = [
                asyncio.create_task(last(engine.generate(prompt, greedy(), str(index), adapter)))
                for index, (prompt, adapter) in enumerate(zip(prompts, mixed, strict=True))
            ]
            await asyncio.to_thread(brake.wait)
            await asyncio.to_thread(
                wait_until,
                lambda: num_queued_calls(engine) + engine.get_num_unfinished_requests() == 5,
            )
        return await asyncio.gather(*tasks)

    for _ in range(2):
        oracle.check(asyncio.run(run()), mixed)
    assert max(map(len, steps)) == 5 and is_empty(engine)


def test_beam_search(engine, oracle, adapters):
    [prompt], params = random_prompts([7]), BeamSearchParams(3, 5, ignore_eos=True)
    [output] = asyncio.run(collect(engine.generate(prompt, params, "a", adapters[0])))
    expected = plain_search(oracle.model(adapters[0]), prompt, params, [EOS])
    assert [prompt + beam.token_ids for beam in output.outputs] == [beam[0] for beam in expected]


@pytest.mark.parametrize("seed", range(4))
def test_a_reader_at_any_pace_gets_every_token_once(engine, llm, seed):
    rng, fields = random.Random(seed), {"n": 3, "seed": seed, "logprobs": 1, "prompt_logprobs": 0}
    fields |= {"max_tokens": 40, "stop_token_ids": list(range(2, 333, 25)), "stop": ["the"]}
    [whole] = llm.generate("the fox", SamplingParams(**fields))

    async def read():
        params, outputs = SamplingParams(**fields, output_kind=RequestOutputKind.DELTA), []
        async for output in engine.generate("the fox", params, "a"):
            outputs.append(output)
            await asyncio.sleep(rng.choice([0, 0, 0.004]))
        return outputs

    outputs = asyncio.run(read())
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert [len(o.prompt_logprobs) for o in outputs if o.prompt_logprobs] == [
        len(whole.prompt_token_ids)
    ]
    for sample in whole.outputs:
        parts = [s for output in outputs for s in output.outputs if s.index == sample.index]
        assert "".join(part.text for part in parts) == sample.text
        assert [token for part in parts for token in part.token_ids] == sample.token_ids
        assert [set(at) for p in parts for at in p.logprobs] == list(map(set, sample.logprobs))
        assert parts[-1].finish_reason == sample.finish_reason


@pytest.mark.parametrize("kind", [RequestOutputKind.DELTA, RequestOutputKind.CUMULATIVE])
def test_steps_do_not_wait_for_a_reader(engine, kind):
    async def run():
        outputs = engine.generate("a", greedy(100, output_kind=kind), "a")
        first = await anext(outputs)
        await asyncio.to_thread(wait_until, lambda: is_empty(engine))
        await engine.list_loras()  # After the last output has been sent.
        return [first, *await collect(outputs)]

    outputs = asyncio.run(run())
    counts = [len(output.outputs[0].token_ids) for output in outputs]
    assert len(counts) <= 2
    assert (sum(counts) if kind is RequestOutputKind.DELTA else counts[-1]) == 100


def test_a_slow_read_or_prompt_holds_up_no_other_request(engine, oracle, adapters, tmp_path):
    warm = adapters[0]
    cold = [copy_adapter(adapters[1], tmp_path / str(index)) for index in range(6)]

    async def run():
        await engine.add_lora(warm)
        with (
            Brake(AdapterLoader, "read") as reads,
            Brake(PromptEncoder, "encode", lambda _, text, *__: text == "slow") as prompts,
        ):
            held = [engine.generate("a", greedy(), f"{i}", one) for i, one in enumerate(cold * 8)]
            tasks = [asyncio.create_task(last(outputs)) for outputs in held]
            slow = asyncio.create_task(last(engine.generate("slow", greedy(), "slow")))
            await asyncio.to_thread(lambda: (reads.wait(4), prompts.wait()))
            others = [await last(engine.generate("a", greedy(), "b", a)) for a in (None, warm)]
            assert not any(task.done() for task in (*tasks, slow))
            tasks.pop(0).cancel()  # The others who share its read go on.
        oracle.check([*others, await slow], [None, warm, None])
        oracle.check((await asyncio.gather(*tasks))[-8:], [adapters[1]] * 8)

    asyncio.run(run())


def test_requests_that_come_together_read_their_adapter_once(engine, adapters, monkeypatch):
    reads, read = [], AdapterLoader.read
    monkeypatch.setattr(AdapterLoader, "read", lambda *given: reads.append(given) or read(*given))

    async def run():
        with Brake(AdapterLoader, "read") as brake:
            generators = (engine.generate("a", greedy(2), str(i), adapters[0]) for i in range(20))
            tasks = asyncio.gather(*map(last, generators))
            await asyncio.to_thread(brake.wait)
        await tasks

    asyncio.run(run())
    assert len(reads) == 1


def test_abort_ends_the_generator_and_leaving_it_ends_the_request(engine, adapters):
    async def run():
        with held_steps(engine) as brake:
            aborted = asyncio.create_task(last(engine.generate("a", greedy(200), "aborted")))
            await asyncio.to_thread(brake.allow, 3)
            with pytest.raises(ValueError, match="in use"):
                refused = asyncio.create_task(last(engine.generate("a", greedy(), "aborted")))
                await asyncio.to_thread(wait_until, lambda: num_queued_calls(engine))
                await asyncio.to_thread(brake.allow)
                await refused
            aborting = asyncio.create_task(engine.abort(["aborted", "unknown"]))
            await asyncio.sleep(0)
        await aborting
        [sample] = (await aborted).outputs
        assert sample.finish_reason == "abort" and len(sample.token_ids) == 5

        async with aclosing(engine.generate("a", greedy(250), "left")) as outputs:
            await anext(outputs)
        await engine.list_loras()
        assert is_empty(engine)

        with Brake(AdapterLoader, "read") as reads:
            early = asyncio.create_task(last(engine.generate("a", greedy(1), "b", adapters[0])))
            await asyncio.to_thread(reads.wait)
            await engine.abort("b")
            assert (await asyncio.wait_for(early, 30)).outputs[0].finish_reason == "abort"

        with held_steps(engine) as brake:
            running = asyncio.create_task(last(engine.generate("a", greedy(250), "c")))
            await asyncio.to_thread(brake.wait)
            aborting = asyncio.create_task(engine.abort("c"))
            await asyncio.sleep(0)
            aborting.cancel()
            await asyncio.wait([aborting])
        assert (await running).outputs[0].finish_reason == "abort"

    asyncio.run(run())
    asyncio.run(engine.audit())
    assert is_empty(engine)
    for request_id in "aborted", "left", "b", "c":  # Each id is free again.
        assert asyncio.run(last(engine.generate("a", greedy(1), request_id))).finished


def test_bad_requests_raise_and_the_engine_goes_on(engine, oracle, adapters):
    async def run():
        for prompt, adapter, error in [
            ([999], None, ValueError),
            ("a", "not a request", ValueError),
            ("a", LoRARequest("a", 1, "/no/such/adapter"), LoRAAdapterNotFoundError),
            ("a", scaled(adapters[0], 1e38), GenerationError),
        ]:
            with pytest.raises(error):
                await collect(engine.generate(prompt, greedy(), "same", adapter))
        await engine.check_health()
        return await last(engine.generate("a", greedy(), "same", adapters[0]))

    oracle.check([asyncio.run(run())], adapters[:1])


def test_adapter_methods(engine, adapters):
    async def run():
        assert await engine.add_lora(adapters[0]) and await engine.add_lora(adapters[1])
        assert await engine.pin_lora(1) and await engine.remove_lora(2)
        assert await engine.list_loras() == {1} and await engine.reset_prefix_cache()
        with pytest.raises(ValueError, match="loaded adapter"):
            await engine.pin_lora(2)

    asyncio.run(run())


@pytest.mark.parametrize("is_fault", [True, False])
def test_when_it_stops_every_request_is_told(engine, monkeypatch, is_fault):
    async def run():
        with held_steps(engine) as brake:
            tasks = [asyncio.create_task(last(engine.generate("a", greedy(99), i))) for i in "abc"]
            await asyncio.to_thread(brake.wait)
            if is_fault:
                monkeypatch.setattr(ModelRunner, "run", lambda *_: 1 / 0)
            else:
                engine.shutdown(timeout=0)
        later = (
            last(engine.generate("a", greedy(), "d")),
            engine.list_loras(),
            engine.check_health(),
        )
        errors = await asyncio.gather(*tasks, return_exceptions=True)
        return errors + await asyncio.gather(*later, return_exceptions=True)

    for error in asyncio.run(run()):
        assert isinstance(error, EngineDeadError)
        assert isinstance(error.__cause__, ZeroDivisionError) == is_fault
    assert engine.errored and engine.is_stopped and not engine.is_running


def test_shutdown_waits_for_neither_a_step_nor_a_read_to_tell_requests(engine, adapters):
    async def run():
        with held_steps(engine) as steps, Brake(AdapterLoader, "read") as reads:
            generators = [engine.generate("a", greedy(), str(a), a) for a in (None, adapters[0])]
            tasks = asyncio.gather(*map(last, generators), return_exceptions=True)
            await asyncio.to_thread(lambda: (steps.wait(), reads.wait()))
            engine.shutdown(timeout=0)
            return await asyncio.wait_for(tasks, 30)

    assert list(map(type, asyncio.run(run()))) == [EngineDeadError] * 2


def test_a_reload_holds_up_no_request_for_the_same_files(engine, oracle, adapters):
    async def run():
        await engine.add_lora(adapters[0])
        again = LoRARequest(adapters[0].name, 1, adapters[0].path, load_inplace=True)
        with Brake(AdapterLoader, "read") as reads:
            reloading = asyncio.create_task(engine.add_lora(again))
            await asyncio.to_thread(reads.wait)
            warm = last(engine.generate("a", greedy(), "a", adapters[0]))
            oracle.check([await asyncio.wait_for(warm, 30)], adapters[:1])
        assert await reloading

    asyncio.run(run())


def test_an_engine_that_is_dropped_ends_its_thread(model):
    thread = step_loop_of(
        AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model, device="cpu"))
    ).thread
    gc.collect()
    assert not thread.is_alive()


def test_the_tokenizer_is_not_the_engines(engine, model):
    lent, expected = engine.get_tokenizer(), AutoTokenizer.from_pretrained(model).encode("the fox")
    assert lent.encode("the fox") == expected
    lent.add_tokens(["the fox"])
    assert (
        asyncio.run(last(engine.generate("the fox", greedy(1), "a"))).prompt_token_ids == expected
    )


def test_arguments_count_as_they_were_at_the_call(engine, oracle, adapters):
    params, prompt = greedy(stop_token_ids=[]), {"prompt_token_ids": [5, 6]}
    adapter, options = copy.copy(adapters[0]), {"truncate_prompt_tokens": 9}

    async def run():
        tasks = []
        for params.max_tokens, adapter.lora_path in zip((3, 5, 7), paths, strict=True):
            prompt["prompt_token_ids"].append(params.max_tokens)
            outputs = engine.generate(
                prompt, params, str(len(tasks)), adapter, tokenization_kwargs=options
            )
            tasks.append(asyncio.create_task(last(outputs)))
            await asyncio.sleep(0)
        params.stop_token_ids.extend(range(300))
        adapter.lora_scale, options["truncate_prompt_tokens"] = 0, 1
        return await asyncio.gather(*tasks)

    paths = [one.path for one in adapters]
    outputs = asyncio.run(run())
    assert [len(output.outputs[0].token_ids) for output in outputs] == [3, 5, 7]
    assert [output.prompt_token_ids[2:] for output in outputs] == [[3], [3, 5], [3, 5, 7]]
    oracle.check(outputs, adapters)


def test_vllms_names(model, caplog):
    from vllm_lora.engine.async_llm_engine import AsyncEngineDeadError
    from vllm_lora.v1.engine import async_llm, exceptions

    assert async_llm.AsyncLLM is AsyncLLMEngine
    assert exceptions.EngineDeadError is AsyncEngineDeadError is EngineDeadError
    args = AsyncEngineArgs(model, device="cpu", disable_log_requests=False)
    assert LLM.from_engine_args(args).generate("a", greedy(1))
    with caplog.at_level("INFO", "vllm_lora"):
        asyncio.run(last(AsyncLLMEngine.from_engine_args(args).generate("a", greedy(1), "x\ny")))
    assert "Request 'x\\ny': 2 prompt tokens" in caplog.text
