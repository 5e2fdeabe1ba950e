"""Clients that leave or do not read, and a full queue."""

import http.client
import json
import socket

import pytest

from tests.support.brakes import Brake, held_steps, wait_until
from tests.support.internals import num_queued_calls
from tests.support.serving import check_error, lora_flags, on_a_thread, receive
from vllm_lora.entrypoints.server import middleware
from vllm_lora.lora.loader import AdapterLoader

LONG = {"model": "rank3", "prompt": "a", "max_tokens": 250, "ignore_eos": True}


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/completions", {}),
        ("/v1/completions", {"stream": True, "prompt": ["a", "b"], "n": 2}),
        ("/v1/completions", {"stream": True, "use_beam_search": True, "n": 3}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
    ],
)
def test_a_hang_up_frees_the_blocks_before_the_next_step(server, route, fields):
    with held_steps(server.engine) as steps:
        connection = server.send(route, LONG | fields)
        steps.allow(2)
        assert server.metric("kv_cache_usage_perc") > 0
        connection.close()
        wait_until(lambda: num_queued_calls(server.engine))
        steps._permits.release()
        server.wait_until_idle()
        assert steps.num_reached == 3


def test_a_full_queue_gets_429_and_a_hang_up_makes_room(model, peft, adapters):
    flags = "--max-num-queued-reqs=4", "--enable-lora", "--lora-dir", f"{adapters[0].path}/.."
    with on_a_thread(model, *flags) as server:
        one = {"prompt": "a", "max_tokens": 1}
        check_error(server.call("/v1/completions", one | {"n": 5}), 400, "--max-num-queued-reqs")
        with Brake(AdapterLoader, "read") as reads:
            waiting = server.send("/v1/completions", LONG | {"n": 3})
            reads.wait()
            assert server.call("/v1/completions", one).status == 200
            response = server.call("/v1/completions", one | {"prompt": ["a", "b", "c"]})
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
    monkeypatch.setattr(middleware, "_STALL_SECONDS", 0.2)
    with on_a_thread(model, *lora_flags(adapters), "--max-num-queued-reqs=8") as server:
        connection, _ = send_without_reading(server)
        wait_until(lambda: server.call("/v1/completions", LONG | {"max_tokens": 1}).status == 200)
        with pytest.raises(http.client.IncompleteRead):
            receive(connection)
