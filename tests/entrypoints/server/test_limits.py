"""The bounds on a request's memory, on unfinished bodies and on a step's time."""

import http.client
import json
import select

import pytest

from tests.support.brakes import held_steps, wait_until
from tests.support.serving import JSON, check_error, on_a_thread, receive
from vllm_lora.entrypoints.server import middleware, sizes, uploads

ROUTE, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": "the fox", "max_tokens": 1}
MESSAGES = {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True}
MAX_BODY_BYTES = 10_000


@pytest.fixture(scope="module")
def small(model):
    flags = f"--max-body-bytes={MAX_BODY_BYTES}", "--max-answer-logprobs=600"
    flags += "--max-queued-bytes=270000", "--max-step-seconds=0.05"
    with on_a_thread(model, *flags) as endpoint:
        yield endpoint


def begin_upload(server, num_sent):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    headers = JSON | {"Content-Length": MAX_BODY_BYTES}
    connection.request("POST", ROUTE, json.dumps(SHORT).ljust(num_sent), headers)
    return connection


def test_bodies_that_never_finish_hold_bounded_memory_and_keep_no_smaller_one_out(small):
    slow = begin_upload(small, 100)
    stuck = [begin_upload(small, MAX_BODY_BYTES - 100) for _ in range(20)]

    def answered():
        return select.select([connection.sock for connection in stuck], [], [], 0)[0]

    wait_until(lambda: len(answered()) == 12)
    assert small.call(ROUTE, SHORT).status == 200
    slow.send(b" " * (MAX_BODY_BYTES - 100))
    assert receive(slow).status == 200
    refused = answered()
    for connection in stuck:
        if connection.sock in refused:
            check_error(receive(connection), 429, "bodies")
        connection.close()


def test_a_body_that_stops_coming_is_given_up(small, monkeypatch):
    monkeypatch.setattr(uploads, "_IDLE_SECONDS", 0.05)
    check_error(receive(begin_upload(small, 100)), 408, "Content-Length")


@pytest.mark.parametrize(
    ("route", "fits", "more"),
    [
        (ROUTE, {"prompt": "a", "logprobs": 5, "max_tokens": 50, "n": 2}, {"max_tokens": 51}),
        (
            ROUTE,
            {"prompt": [5] * 49, "logprobs": 5, "echo": True, "max_tokens": 1, "n": 2},
            {"n": 3},
        ),
        (ROUTE, {"prompt": "a", "use_beam_search": True, "n": 2, "max_tokens": 60}, {"n": 3}),
        (CHAT, MESSAGES | {"logprobs": True, "max_completion_tokens": 200, "n": 3}, {"n": 4}),
    ],
)
def test_logprobs_of_prompts_and_outputs_are_counted(small, route, fits, more):
    assert small.call(route, fits).status == 200
    check_error(small.call(route, fits | more), 400, "--max-answer-logprobs")


def test_an_open_length_ends_at_the_limit_of_logprobs(small, monkeypatch):
    monkeypatch.setattr(sizes, "_USUAL_TOKENS", 20)
    body = MESSAGES | {"logprobs": True, "top_logprobs": 19}
    [choice] = small.call(CHAT, body).json["choices"]
    assert (len(choice["logprobs"]["content"]), choice["finish_reason"]) == (30, "length")
    check_error(small.call(CHAT, body | {"n": 2}), 400, "--max-answer-logprobs")


def test_what_n_copies_of_a_prompt_echo_is_bounded(server, peft, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_ECHOED_CHARACTERS", 1000)
    text = "the quick brown fox " * 10
    for prompt in text, peft.encode(text):
        body = SHORT | {"prompt": prompt, "n": 6}
        assert server.call(ROUTE, body).status == 200
        check_error(server.call(ROUTE, body | {"echo": True}), 400, "characters to echo")


def test_all_answers_together_have_bounded_memory(small):
    body = {"prompt": [5] * 99, "n": 99, "max_tokens": 1}
    check_error(
        small.call(ROUTE, SHORT | {"prompt": [5] * 99, "n": 999}), 400, "--max-queued-bytes"
    )
    with held_steps(small.engine) as steps:
        first = small.send(ROUTE, body)
        steps.wait()
        check_error(small.call(ROUTE, body), 429, "--max-queued-bytes")
    assert receive(first).status == 200
    wait_until(lambda: small.call(ROUTE, body).status == 200)


def test_a_stuck_step_fails_the_probes_until_it_ends(small):
    def statuses():
        return {small.call(path).status for path in ("/health", "/ping", "/ready")}

    wait_until(lambda: statuses() == {200})
    with held_steps(small.engine):
        connection = small.send(ROUTE, SHORT)
        wait_until(lambda: statuses() == {503})
        check_error(small.call("/health"), 503, "--max-step-seconds")
    assert receive(connection).status == 200
    wait_until(lambda: statuses() == {200})


def test_bad_words_are_bounded_in_all(server):
    words = [f"{number:064}" for number in range(256)]
    assert server.call(ROUTE, SHORT | {"bad_words": words}).status == 200
    words[0] += "1"
    check_error(server.call(ROUTE, SHORT | {"bad_words": words}), 400, "bad_words", "16384")


def test_a_key_that_is_refused_again_and_again_is_made_to_wait(model, monkeypatch):
    pauses, pause_for = [], middleware.RequestMiddleware._pause_for
    monkeypatch.setattr(middleware, "_REFUSAL_MS", 500)
    monkeypatch.setattr(
        middleware.RequestMiddleware, "_pause_for", lambda *a: pauses.append(pause_for(*a)) or 0
    )
    with on_a_thread(model, "--api-key", "sk-a", "sk-b") as server:
        for key in *["sk-a"] * 4, "sk-b", "sk-wrong":
            assert server.with_key(key).call(ROUTE, SHORT | {"n": 0}).status in (400, 401)
    assert pauses == [0, 0, 5, 5, 0, 0]
