"""Large answers, which are encoded on a thread in pieces."""

import json
import math
import threading

import pytest

from tests.support.brakes import Brake, wait_until
from tests.support.serving import events, on_a_thread, receive
from vllm_lora.entrypoints.server import replies
from vllm_lora.entrypoints.server.protocol import json_parts as parts
from vllm_lora.entrypoints.server.protocol.logprobs import LogprobWriter

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
TEXT = "the naïve fox, 日本語 🙂 " * 8
SHARED = {"max_tokens": 5, "seed": 0, "n": 3, "request_id": "same", "return_token_ids": True}
ECHO = SHARED | {"prompt": TEXT, "echo": True, "logprobs": 20}
TALK = SHARED | {"messages": [{"role": "user", "content": TEXT}], "logprobs": True}


@pytest.fixture
def in_the_smallest_pieces(monkeypatch):
    def switch_on():
        for name in "_MAX_INLINE_COST", "_PIECE_SECONDS", "_MAX_BUFFERED_BYTES", "_REST_FACTOR":
            monkeypatch.setattr(replies, name, 0)

    return switch_on


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("text", ["", "[{" * 9, '"[', "\\", '\\"{\\\\', "\u225b\u5c22"])
def test_the_limit_on_a_bodys_objects_skips_what_is_in_strings(text, encoding, monkeypatch):
    value = {text: [text, [], {}, 1.5, None, text]}  # Three strings, two lists and two objects.
    content = json.dumps(value, ensure_ascii=False).encode(encoding)
    monkeypatch.setattr(parts, "_MAX_OBJECTS", 7)
    assert parts.from_json(content) == value
    monkeypatch.setattr(parts, "_MAX_OBJECTS", 6)
    with pytest.raises(ValueError, match="more than 6 strings, lists and objects"):
        parts.from_json(content)


def test_parts_are_short_and_join_to_what_json_writes():
    plain = {"a": 'é"🙂\n' * 20_000, "b": list(range(50_000)), "c": [{"d": [], "e": {}}, None] * 2}

    def lazy():
        items = parts.LargeItems(iter(plain["c"]))
        return plain | {
            "b": iter(plain["b"]),
            "c": items,
            "f": lambda: 1,
            "g": parts.LargeItems([]),
        }

    found, expected = list(parts.json_parts(lazy())), plain | {"f": 1, "g": []}
    assert "".join(found) == parts.to_json(lazy()) == json.dumps(expected, separators=(",", ":"))
    assert max(map(len, found)) < 50_000


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (COMPLETE, ECHO | {"prompt": ["the", "fox 🙂"], "prompt_logprobs": 2}),
        (CHAT, TALK | {"top_logprobs": 3, "prompt_logprobs": 0}),
    ],
)
def test_a_body_in_pieces_equals_one_made_at_once(
    server, monkeypatch, in_the_smallest_pieces, route, body
):
    monkeypatch.setattr(replies, "_MAX_INLINE_COST", math.inf)
    at_once = server.call(route, body)
    in_the_smallest_pieces()
    in_pieces = server.call(route, body)
    assert at_once.getheader("Content-Length") and not in_pieces.getheader("Content-Length")
    assert in_pieces.json | {"created": 0} == at_once.json | {"created": 0}


def test_a_stream_in_pieces_adds_up_to_the_whole_answer(server, in_the_smallest_pieces):
    body = ECHO | {"prompt": ["the fox", "日本語 🙂"]}
    whole = server.call(COMPLETE, body).json["choices"]
    in_the_smallest_pieces()
    chunks = [
        one["choices"][0] for one in events(server.call(COMPLETE, body | {"stream": True}).text)
    ]
    for choice in whole:
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(chunk["text"] for chunk in own) == choice["text"]
        for name in "tokens", "text_offset", "token_logprobs":
            found = [item for chunk in own for item in chunk["logprobs"][name]]
            assert found == choice["logprobs"][name]


def test_a_stream_of_many_small_chunks_has_them_all(server):
    body = TALK | {"n": 300, "max_tokens": 2, "logprobs": False}
    whole, texts = server.call(CHAT, body).json["choices"], [""] * 300
    for event in events(server.call(CHAT, body | {"stream": True}).text):
        texts[event["choices"][0]["index"]] += event["choices"][0]["delta"]["content"]
    assert texts == [choice["message"]["content"] for choice in whole]


@pytest.mark.parametrize("stream", [False, True])
def test_others_are_served_while_a_large_answer_is_encoded(server, peft, stream):
    with Brake(LogprobWriter, "_by_text") as encoding:
        connection = server.send(COMPLETE, ECHO | {"stream": stream})
        encoding.wait()
        assert server.text("base") == peft(None)
    assert json.dumps(TEXT)[:-1] in receive(connection).text


@pytest.mark.parametrize("stream", [False, True])
def test_small_output_is_encoded_on_the_event_loop(server, monkeypatch, stream):
    threads, by_text = set(), LogprobWriter._by_text

    def watched(*arguments):
        threads.add(threading.current_thread())
        return by_text(*arguments)

    monkeypatch.setattr(LogprobWriter, "_by_text", watched)
    server.call(COMPLETE, ECHO | {"prompt": "the", "stream": stream})
    assert threads == {server.thread}


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_encoding(model, monkeypatch, stream):
    monkeypatch.setattr(replies, "_PIECE_SECONDS", 0)
    with on_a_thread(model) as server, Brake(replies, "_next_piece") as pieces:
        connection = server.send(COMPLETE, ECHO | {"stream": stream})
        pieces.allow(3)
        connection.close()
        wait_until(lambda: not server.server.server_state.tasks)
        pieces._permits.release(100)
        assert server.call("/health").status == 200 and pieces.num_reached == 4


def test_a_fault_inside_an_event_is_told_in_an_event_of_its_own(
    server, monkeypatch, in_the_smallest_pieces
):
    in_the_smallest_pieces()
    monkeypatch.setattr(LogprobWriter, "_by_text", None)
    _, rest = server.call(COMPLETE, ECHO | {"stream": True}).text.split("\n\n", 1)
    assert [event["error"]["code"] for event in events(rest)] == [500]
