"""Limits on templates and on long text, and `/tokenizer_info`."""

import shutil

import pytest

from tests.support import CHAT_TEMPLATE, copy_adapter, edit_json
from tests.support.brakes import Brake
from tests.support.serving import check_error, lora_flags, on_a_thread, receive
from vllm_lora.engine.inputs import long_text
from vllm_lora.entrypoints.sandbox import pool, renderer
from vllm_lora.entrypoints.server import tokenization

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
USER = {"role": "user", "content": "the fox"}
LOOPS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"


def test_chats_on_an_endless_template_hold_no_shared_thread(model, peft, adapters, tmp_path):
    own = copy_adapter(adapters[0], tmp_path)
    (tmp_path / "chat_template.jinja").write_text(LOOPS)
    with on_a_thread(model, *lora_flags([own])) as server:
        with Brake(pool.Child, "ask") as brake:
            sent = [server.send(CHAT, {"model": own.name, "messages": [USER]}) for _ in range(12)]
            brake.wait()
            assert server.text(own.name) == peft(adapters[0])
            assert server.call(CHAT, {"messages": [USER], "max_tokens": 1}).status == 200
        answers = list(map(receive, sent))
    for answer in answers:
        check_error(answer, 400, "1 s of CPU time")
    assert sum("not run again" in answer.text for answer in answers) == 11


def test_a_request_cannot_make_the_operators_template_endless(model, peft, monkeypatch):
    monkeypatch.setattr(renderer, "CPU_SECONDS", 0.3)
    monkeypatch.setattr(renderer, "PAUSE_SECONDS", 0)
    template = (
        "{{ '-' * (width or 0) }}{{ messages[0].content }}"
        "{% for a in documents or [] %}{% for b in documents %}{% endfor %}{% endfor %}"
        "{% for c in messages[0].tool_calls %}{{ c | tojson(indent=8) }}{% endfor %}"
    )
    nested = {"name": "f", "arguments": "[" * 100 + "1," * 5000 + "1" + "]" * 100}
    with on_a_thread(model, "--chat-template", template) as server:
        for fields, word in [
            ({"chat_template_kwargs": {"width": 10**10}}, "memory"),
            ({"documents": [{}] * 50_000}, "CPU time"),
            ({"messages": [USER | {"tool_calls": [nested]}]}, "The chat template"),
        ]:
            check_error(server.call(CHAT, {"messages": [USER]} | fields), 400, word)
        body = {"messages": [USER], "chat_template_kwargs": {"width": 2000}}
        expected = peft.tokenizer.encode("-" * 2000 + "the fox", add_special_tokens=False)
        assert server.call("/tokenize", body).json["tokens"] == expected


def test_long_texts_take_turns_and_short_ones_do_not_wait(server, peft):
    text = "1" * 100_000
    with Brake(long_text, "_pieces") as brake:
        sent = [server.send(COMPLETE, {"prompt": text}) for _ in range(9)]
        sent.append(server.send(CHAT, {"messages": [USER | {"content": text}]}))
        counted = server.send("/tokenize", {"prompt": text})
        brake.wait()
        assert server.text("base") == peft(None)
        assert brake.num_reached == 1
    for connection in sent:
        check_error(receive(connection), 400, "too long")
    assert receive(counted).json["tokens"] == peft.encode(text)


def test_the_echo_of_a_truncated_prompt_does_not_tokenise_it_all(server, peft, monkeypatch):
    text = "the fox 1 " * 100_000
    body = {"prompt": text, "truncate_prompt_tokens": 9, "echo": True, "max_tokens": 0}
    sizes, kind = [], type(peft.tokenizer)
    encode = kind.encode
    monkeypatch.setattr(kind, "encode", lambda *a, **k: sizes.append(len(a[1])) or encode(*a, **k))
    [choice] = server.call(COMPLETE, body).json["choices"]
    assert choice["text"] == peft.decode(peft.encode(text[-100:])[-8:])
    assert max(sizes) <= long_text.WINDOW


def test_tokenize_and_detokenize_have_limits(server, peft, monkeypatch):
    monkeypatch.setattr(tokenization, "MAX_TOKENS", 2000)
    assert server.call("/tokenize", {"prompt": "1" * 1999}).json["count"] == 2000
    check_error(server.call("/tokenize", {"prompt": "1" * 2000}), 400, "at most 2000 tokens")
    assert server.call("/detokenize", {"tokens": [0] * 2000}).json["prompt"] == "<s>" * 2000
    check_error(server.call("/detokenize", {"tokens": [0] * 2001}), 400, "at most 2000 tokens")
    monkeypatch.setattr(tokenization, "_CHARACTERS_PER_TOKEN", 2)
    check_error(server.call("/detokenize", {"tokens": [0] * 2000}), 400, "4000 characters")


@pytest.mark.parametrize("operators", [None, "{{ messages }}"])
def test_tokenizer_info(model, peft, adapters, tmp_path, operators):
    base, own = shutil.copytree(model, tmp_path / "base"), tmp_path / "own"
    left_over = {"use_auth_token": "hf_secret", "trained": {"in": str(tmp_path)}, "legacy": False}
    edit_json(base / "tokenizer_config.json", **left_over)
    adapter = copy_adapter(adapters[0], own)
    (own / "tokenizer_config.json").write_text('{"eos_token": "<s>", "chat_template": "{{ 1 }}"}')
    flags = ["--chat-template", operators] if operators else ["--enable-tokenizer-info-endpoint"]
    with on_a_thread(base, *lora_flags([adapter]), *flags, "--api-key=k", key="k") as server:
        plain, adapted = (server.call(f"/tokenizer_info{q}") for q in ("", "?model=rank3"))
        check_error(server.call("/tokenizer_info?model=other"), 404, "other")
        check_error(server.with_key(None).call("/tokenizer_info"), 401)
    assert plain.json["tokenizer_class"] == type(peft.tokenizer).__name__
    assert plain.json["model_max_length"] == peft.tokenizer.model_max_length
    assert plain.json["added_tokens_decoder"] == {"0": "<s>", "1": "</s>"}
    assert (plain.json["eos_token"], adapted.json["eos_token"]) == ("</s>", "<s>")
    assert plain.json["chat_template"] == (operators or CHAT_TEMPLATE)
    assert adapted.json["chat_template"] == (operators or "{{ 1 }}")
    assert not any(word in plain.text + adapted.text for word in ("hf_secret", tmp_path.name))
