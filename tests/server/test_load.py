"""Many clients at once, clients that leave or do not read, and a full queue."""

import asyncio
import http.client
import itertools
import json
import random
import socket

import openai
import pytest

from tests.beams import plain_search
from tests.brakes import Brake, held_steps, wait_until
from tests.serving import as_a_process, check_error, lora_flags, on_a_thread, receive
from tests.support import EOS
from vllm_lora.entrypoints.server import gate
from vllm_lora.sampling_params import BeamSearchParams

LONG = {"model": "rank3", "prompt": "a", "max_tokens": 250, "ignore_eos": True}
PROMPTS = ["the fox", "the quick brown fox jumps over the lazy dog " * 3, "naïve café"]


def test_200_requests_on_48_connections_with_hang_ups_and_swaps(model, peft, adapters, tmp_path):
    rng, versions = random.Random(0), adapters[:2]
    by_name = {"base": [None], "swapped": versions} | {a.name: [a] for a in adapters}
    num_hung_up = 0

    def expected(adapter, prompt, form):
        if form != "beams":
            return peft(adapter, prompt, 16)
        tokens = peft.encode(prompt)
        beams = plain_search(peft.oracle.model(adapter), tokens, BeamSearchParams(2, 4), [EOS])
        return peft.decode(beams[0][0][len(tokens) :])

    async def ask(client, name, prompt, form):
        options = {"model": name, "temperature": 0, "max_tokens": 16}
        if form == "chat":
            stream = await client.chat.completions.create(messages=prompt, stream=True, **options)
            return "".join([chunk.choices[0].delta.content async for chunk in stream])
        if form == "beams":
            options |= {"n": 2, "max_tokens": 4, "extra_body": {"use_beam_search": True}}
        if form == "stream":
            stream = await client.completions.create(prompt=prompt, stream=True, **options)
            return "".join([chunk.choices[0].text async for chunk in stream])
        return (await client.completions.create(prompt=prompt, **options)).choices[0].text

    async def hang_up(client, name, streams):
        options = {"model": name, "prompt": "a", "max_tokens": 250, "stream": streams}
        asking = client.completions.create(**options, extra_body={"ignore_eos": True})
        if streams:
            async with await asking as stream:
                await anext(aiter(stream))
        else:
            task = asyncio.create_task(asking)
            await asyncio.sleep(rng.uniform(0, 0.1))
            task.cancel()
            await asyncio.wait([task])

    async def connection(server, jobs, answers):
        nonlocal num_hung_up
        transport = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(**server.options, http_client=transport) as client:
            for number in jobs:
                name = rng.choice([*by_name, "swapped"])
                form, prompt = rng.choice(["whole", "stream", "chat", "beams"]), rng.choice(PROMPTS)
                if number % 3 == 0:
                    await hang_up(client, name, number % 2 == 0)
                    num_hung_up += 1
                    continue
                given = [{"role": "user", "content": prompt}] if form == "chat" else prompt
                answers.append((name, given, form, await ask(client, name, given, form)))

    async def run(server):
        jobs, answers = iter(range(200)), []
        clients = asyncio.gather(*(connection(server, jobs, answers) for _ in range(48)))
        for num_swaps, version in enumerate(itertools.cycle(versions)):
            if clients.done() and num_swaps > 1:
                break
            loaded = await asyncio.to_thread(
                server.load, "swapped", version.path, load_inplace=True
            )
            assert loaded.status == 200
            if num_swaps < 2:  # So that both versions answer under load, whatever the timing.
                text = await asyncio.to_thread(server.text, "swapped", PROMPTS[0], 16)
                assert text == peft(version, PROMPTS[0], 16)
        await clients
        return answers

    command = "-m", "vllm_lora", "serve", model, "--served-model-name", "base"
    # So few blocks and places for adapters that requests are preempted and wait for room.
    flags = *lora_flags(adapters), f"swapped={versions[0].path}", "--max-loras=3"
    flags += "--num-gpu-blocks-override=40", "--api-key", "k"
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True", "OMP_WAIT_POLICY": "PASSIVE"}
    with as_a_process(tmp_path / "log", *command, *flags, key="k", **variables) as server:
        answers = asyncio.run(run(server))
        server.wait_until_idle()
        assert server.metric("request_success_total", finished_reason="abort") >= 20
        assert server.metric("request_success_total", finished_reason="error") == 0
    assert (len(answers), num_hung_up) == (133, 67)
    for name, prompt, form, text in answers:
        assert text in [expected(adapter, prompt, form) for adapter in by_name[name]]
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/completions", {}),
        ("/v1/completions", {"stream": True, "prompt": ["a", "b"], "n": 2}),
        ("/v1/completions", {"stream": True, "use_beam_search": True, "n": 3}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
        ("/generate", {"stream": True}),
    ],
)
def test_a_hang_up_frees_the_blocks_before_the_next_step(server, route, fields):
    with held_steps(server.engine) as steps:
        connection = server.send(route, LONG | fields)
        steps.allow(2)
        assert server.metric("kv_cache_usage_perc") > 0
        connection.close()
        wait_until(server.engine.steps._calls.qsize)
        steps._permits.release()
        server.wait_until_idle()
        assert steps.num_reached == 3


def test_a_full_queue_gets_429_and_a_hang_up_makes_room(model, peft, adapters):
    flags = "--max-num-queued-reqs=4", "--enable-lora", "--lora-dir", f"{adapters[0].path}/.."
    with on_a_thread(model, *flags) as server:
        one = {"prompt": "a", "max_tokens": 1}
        check_error(server.call("/v1/completions", one | {"n": 5}), 400, "--max-num-queued-reqs")
        with Brake(server.engine.llm_engine.cache._loader, "read") as reads:
            waiting = server.send("/v1/completions", LONG | {"n": 3})
            reads.wait()
            assert server.call("/v1/completions", one).status == 200
            response = server.call("/v1/completions", one | {"prompt": ["a", "b"]})
            check_error(response, 429, "queue of 4")
            assert response.getheader("Retry-After") == "1"
            assert server.call("/health").status == server.call("/metrics").status == 200
            waiting.close()
            wait_until(lambda: server.call("/v1/completions", one | {"n": 4}).status == 200)
        assert server.text("rank3") == peft(adapters[0])


def send_without_reading(server):
    body = LONG | {"n": 8, "stream": True, "logprobs": 20, "return_tokens_as_token_ids": True}
    others = set(server.server.server_state.connections)
    connection = server.send("/health")
    connection.getresponse().read()
    [own] = server.server.server_state.connections - others
    own.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    headers = {"Content-Type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps(body), headers)
    wait_until(lambda: own.flow.write_paused)
    return connection, own


def test_a_client_that_does_not_read_holds_up_nobody_and_loses_nothing(server, peft):
    connection, own = send_without_reading(server)
    server.wait_until_idle()
    assert own.flow.write_paused and server.text("base") == peft(None)
    lines = receive(connection).text.split("\n\n")[:-2]
    choices = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines]
    assert sum(len(choice["logprobs"]["tokens"]) for choice in choices) == 8 * 250


def test_a_client_that_never_reads_loses_its_places_in_the_end(model, adapters, monkeypatch):
    monkeypatch.setattr(gate, "_STALL_SECONDS", 0.2)
    with on_a_thread(model, *lora_flags(adapters), "--max-num-queued-reqs=8") as server:
        connection, _ = send_without_reading(server)
        wait_until(lambda: server.call("/v1/completions", LONG | {"max_tokens": 1}).status == 200)
        with pytest.raises(http.client.IncompleteRead):
            receive(connection)
