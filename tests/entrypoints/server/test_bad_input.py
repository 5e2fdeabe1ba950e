import json
import random

import pytest

from tests.support.serving import JSON, check_error, events, on_a_thread, receive
from vllm_lora.entrypoints.server.protocol import requests

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "a"}]
BOTH = {"prompt": "a", "messages": MESSAGES, "max_tokens": 2}
BEAMS = {"use_beam_search": True, "n": 2}


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 100_000],
    ids=range(7),
)
def test_malformed_json(server, content):
    for route in COMPLETE, CHAT, "/tokenize", "/detokenize", "/v1/load_lora_adapter":
        check_error(server.call(route, content), 400, "JSON")


def test_json_as_files_hold_it(server, peft):
    text = json.dumps({"prompt": "café", "temperature": 0, "max_tokens": 8}, ensure_ascii=False)
    for encoding in "utf-8-sig", "utf-16":
        headers = {"Content-Type": "Application/JSON; charset=utf-8"}
        answer = server.call(COMPLETE, text.encode(encoding), headers).json
        assert answer["choices"][0]["text"] == peft(None, "café")
    check_error(server.call(COMPLETE, BOTH, {"Content-Type": "text/plain"}), 400, "Content-Type")


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"n": 0}, "n"),
        ({"n": 3000}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 257}, "max_tokens"),
        ({"logit_bias": {"333": 1}}, "logit_bias"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"stop_token_ids": [333]}, "stop_token_ids"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"stop": ["a"] * 257}, "stop"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"stream_options": {}}, "stream_options"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"lora_scale": 2}, "lora_scale"),
        ({"lora_scale": float("inf"), "model": "rank3"}, "lora_scale"),
        ({"prompt": "x" * 256, "messages": [{"role": "user", "content": "x" * 256}]}, "prompt"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"guided_json": {}}, "guided_json"),
        ({"structured_outputs": {"regex": "a"}}, "structured_outputs"),
        ({"suffix": "a"}, "suffix"),
        ({"moderation": {"model": "omni-moderation-latest"}}, "moderation"),
        ({"verbosity": "low"}, "verbosity"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"lora_path": "org/sql"}, "lora_path"),
        ({"lora_name": "rank3", "model": "base"}, "lora_name"),
        ({"adapter_id": 0}, "adapter_id"),
        ({"lora": [{"id": 0, "scale": 1}]}, "lora"),
        ({"loraName": "rank3"}, "loraName"),
        ({"useAdapter": True}, "useAdapter"),
        ({"peft_model_id": "rank3"}, "peft_model_id"),
        ({"model_name": "rank3"}, "model_name"),
        ({"extra_body": {"lora_request": {"lora_name": "a"}}}, "extra_body.lora_request"),
        ({"parameters": {"adapter_id": "rank3"}}, "parameters.adapter_id"),
        ({"model": "base", "model_id": "rank3"}, "model_id"),
        ({"extra_body": {"model": "rank3"}}, "extra_body.model"),
        ({"extensions": [{"options": {"multilora": "a"}}]}, "extensions.options.multilora"),
        ({"best_of": 3}, "best_of"),
        (BEAMS | {"stop": "a"}, "stop"),
        (BEAMS | {"repetition_penalty": 1.2}, "repetition_penalty"),
        (BEAMS | {"n": 257}, "n"),
    ],
)
def test_a_bad_value_is_named(server, fields, name):
    for route in COMPLETE, CHAT:
        response = server.call(route, BOTH | fields)
        check_error(response, 400, name)
        assert response.json["error"]["param"] == name


@pytest.mark.parametrize(
    ("route", "body", "word"),
    [
        (COMPLETE, {}, "prompt"),
        (COMPLETE, {"prompt": ""}, "empty"),
        (COMPLETE, {"prompt": []}, "empty"),
        (COMPLETE, {"prompt": {"prompt": "a"}}, "prompt"),
        (COMPLETE, {"prompt": [333]}, "out of range"),
        (COMPLETE, {"prompt": [[5], [-1]], "stream": True}, "Prompt 1"),
        (COMPLETE, {"prompt": [1.5]}, "integer"),
        (COMPLETE, BEAMS | {"prompt": "a", "echo": True, "logprobs": 0}, "echo"),
        (COMPLETE, BEAMS | {"prompt": "a", "logprobs": 5}, "logprobs"),
        (COMPLETE, {"prompt": [5] * 250, "n": 2000, "echo": True, "logprobs": 20}, "limit"),
        (COMPLETE, {"prompt": ["a"] * 2000, "bad_words": ["b" * 1000] * 5}, "limit"),
        (CHAT, {"messages": [{"role": "user", "content": ["a"] * 200}] * 2}, "400 parts"),
        (COMPLETE, {"prompt": "a", "notes": [{}] * 5000}, "unknown fields"),
        (COMPLETE, {"prompt": "a"} | dict.fromkeys(map(str, range(5000)), 1), "unknown fields"),
        (COMPLETE, {"prompt": [[[]] * 2**19]}, "524288 strings, lists and objects"),
        (CHAT, {"messages": ["a"] * 2**19}, "524288 strings, lists and objects"),
        # The length is refused before any entry is looked at.
        (COMPLETE, {"prompt": "a", "stop_token_ids": [-1] * (2**19 + 1)}, "524289 entries"),
        (CHAT, {"messages": MESSAGES, "allowed_token_ids": [-1] * (2**19 + 1)}, "524289 entries"),
        (CHAT, {}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": MESSAGES, "top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "images"),
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [2**70]}, "out of range"),
    ],
)
def test_a_bad_prompt(server, route, body, word):
    check_error(server.call(route, body), 400, word)


def test_fields_that_ask_for_nothing_are_accepted(server):
    idle = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "user": "u"}
    idle |= {"suffix": None, "n": None, "stop": "", "best_of": 1, "unheard_of": 1}
    idle |= {"lora_path": "", "adapters": [], "exploration": 1, "metadata": {"adapter": "a"}}
    idle |= {"reasoning_effort": "none", "verbosity": "medium", "moderation": {}}
    idle |= {"model": "base", "model_name": "base"}
    assert [server.call(route, BOTH | idle).status for route in (COMPLETE, CHAT)] == [200, 200]


def test_other_routes_ignore_no_choice_of_adapter_either(server, adapters):
    for route in "/tokenize", "/detokenize":
        body = {"prompt": "a", "tokens": [5], "lora_name": "rank3"}
        check_error(server.call(route, body), 400, "lora_name", "as model")
    for name in "lora_scale", "scale", "lora_alpha", "revision", "subfolder":
        check_error(server.load("new", adapters[0].path, **{name: 0}), 400, f"{name} is not")
    assert "new" not in server.names()
    assert server.load("new", adapters[0].path, lora_int_id=3, base_model_name="base").status == 200
    assert server.unload("new").status == 200


def test_a_hub_that_is_down_is_not_a_missing_adapter(model, hub, adapters, tmp_path):
    hub.publish("org/sql", adapters[0].path)
    with on_a_thread(model, "--enable-lora", "--download-dir", tmp_path) as server:
        check_error(server.load("a", "org/typo"), 404, "org/typo")
        hub.failing["*"] = 503
        check_error(server.load("a", "org/sql"), 503, "try again")


def test_unknown_routes_and_methods(server):
    check_error(server.call("/v1/embeddings", {}), 404, "/v1/embeddings")
    response = server.call(COMPLETE)
    check_error(response, 405)
    assert response.getheader("Allow") == "POST"


def test_a_request_that_fails_while_it_runs(server, peft):
    body = BOTH | {"model": "rank3", "lora_scale": 1e38}
    check_error(server.call(COMPLETE, body), 400, "finite")
    [event] = events(server.call(COMPLETE, body | {"stream": True}).text)
    assert "finite" in event["error"]["message"]
    assert server.text("base") == peft(None)


def test_the_body_limit(model):
    with on_a_thread(model, "--max-body-bytes=100") as server:
        body = json.dumps({"prompt": "a"}).encode()
        assert server.call(COMPLETE, body.ljust(100)).status == 200
        check_error(server.call(COMPLETE, body.ljust(101)), 413, "100 bytes", "--max-body-bytes")
        assert server.call(COMPLETE, iter([body, b" " * 80])).status == 200  # Chunked.
        check_error(server.call(COMPLETE, iter([body, b" " * 80, b" " * 80])), 413)
        check_error(server.call(COMPLETE, body.ljust(20 * 2**20)), 413)
        unsent = server.send(COMPLETE, b"", JSON | {"Content-Length": str(10**12)})
        check_error(receive(unsent), 413)


ODD = [None, True, False, 0, 1, 2, -1, 5, 332, 2**31, 2**64, -(2**64), 10**400, 0.5, -0.0, 1e-320]
ODD += [
    1e38,
    -1e38,
    1e308,
    float("inf"),
    float("-inf"),
    float("nan"),
    "",
    " ",
    "a",
    "1",
    "\0",
    "🙂",
]
ODD += [[], [0], [1, 1], [2**64], [[]], [None], ["a", 1], [" "], ["</s>"], [{}], {}, {"a": None}]
ODD += [{"1": -1e38}, {"1": float("-inf")}, {"9" * 5000: 1}, {"²": 1}, {"٣": 1}, {"1": 10**400}]
ODD += [{"include_usage": True}, {"self": 1}, {"messages": 1}, {"add_generation_prompt": []}]
ODD += [[{"role": "", "content": None}], [{"role": "a", "tool_calls": 1}], [{"role": "a"}]]
ODD += [[{"role": "a", "content": value}] for value in (5, 0, {}, {"a": 1}, [1], [{"text": 1}])]
STARTS = {
    COMPLETE: (requests.CompletionBody, {"prompt": "a", "max_tokens": 2}),
    CHAT: (requests.ChatBody, {"messages": MESSAGES, "max_tokens": 2}),
    "/tokenize": (requests.TokenizeBody, {"messages": MESSAGES}),
    "/detokenize": (requests.DetokenizeBody, {"tokens": [5]}),
}
MODES = [{}, {"stream": True}, BEAMS, {"echo": True, "logprobs": 1}, {"model": "rank3"}]


def check_answered(server, route, body):
    response = server.call(route, body)
    assert response.status in (200, 400, 404), (route, body, response.text)
    assert '"code":50' not in response.text, (route, body, response.text)
    return response.status


@pytest.mark.parametrize("route", STARTS)
def test_no_value_gives_a_500_or_stops_the_engine(server, peft, route):
    (kind, start), rng = STARTS[route], random.Random(0)
    names = list(kind.model_fields)
    bodies_ = [start | {n: value} for n in names for value in rng.sample(ODD, 12)]
    for _ in range(100):
        chosen = {name: rng.choice(ODD[:8]) for name in rng.sample(names, 2)}
        bodies_.append(start | rng.choice(MODES) | rng.choice(MODES) | chosen)
    assert {check_answered(server, route, body) for body in bodies_} >= {200, 400}
    assert server.text("base") == peft(None)
    server.wait_until_idle()
