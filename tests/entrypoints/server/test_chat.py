import shutil

import openai
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import EOS, byte_level_tokenizer, copy_adapter, edit_json
from tests.support.beams import plain_search
from tests.support.serving import check_error, lora_flags, on_a_thread
from vllm_lora.engine.outputs.places import pack
from vllm_lora.entrypoints import chat as rendering
from vllm_lora.entrypoints.server.protocol.logprobs import LogprobWriter
from vllm_lora.sampling_params import BeamSearchParams

MESSAGES = [{"role": "system", "content": "the dog"}, {"role": "user", "content": "naïve café"}]
OTHER_TEMPLATE = "{{ greeting }}{% for m in messages %}{{ m.content }}|{% endfor %}"
ROUTE = "/v1/chat/completions"


def chat(server, model, messages=MESSAGES, **options):
    options = {"temperature": 0, "max_completion_tokens": 12, "max_tokens": 1} | options
    return server.client.chat.completions.create(model=model, messages=messages, **options)


def test_each_name_gives_pefts_answer_whole_and_streamed(server, peft, adapters):
    for adapter in None, *adapters:
        name, expected = adapter.name if adapter else "base", peft(adapter, MESSAGES, 12)
        answer = chat(server, name)
        assert (answer.model, answer.object) == (name, "chat.completion")
        assert answer.id.startswith("chatcmpl-")
        message = answer.choices[0].message
        assert (message.role, message.content) == ("assistant", expected)
        assert answer.usage.prompt_tokens == len(peft.encode(MESSAGES))

        stream = chat(server, name, stream=True, stream_options={"include_usage": True})
        first, *chunks, last = stream
        assert {chunk.object for chunk in (first, *chunks, last)} == {"chat.completion.chunk"}
        assert (first.choices[0].delta.role, first.choices[0].delta.content) == ("assistant", "")
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
        assert chunks[-1].choices[0].finish_reason == answer.choices[0].finish_reason
        assert (last.choices, last.usage) == ([], answer.usage)


def test_the_clients_stream_helper_rebuilds_the_whole_answer(server):
    options = {"model": "rank3", "messages": MESSAGES, "n": 3, "seed": 1, "max_tokens": 30}
    options |= {"logprobs": True, "top_logprobs": 2}
    with server.client.chat.completions.stream(**options) as stream:
        stream.until_done()
        rebuilt = stream.current_completion_snapshot.choices
    whole = server.client.chat.completions.create(**options).choices
    assert len({choice.message.content for choice in whole}) == 3
    for ours, theirs in zip(rebuilt, whole, strict=True):
        assert ours.message.content == theirs.message.content
        assert [e.bytes for e in ours.logprobs.content] == [
            e.bytes for e in theirs.logprobs.content
        ]


def test_logprobs_are_pefts_and_their_bytes_spell_the_text(server, peft, oracle, adapters):
    options = {"logprobs": True, "top_logprobs": 3, "temperature": 2, "seed": 0}
    [choice] = chat(server, "rank40", **options, extra_body={"return_token_ids": True}).choices
    prompt, entries = peft.encode(MESSAGES), choice.logprobs.content
    rows = oracle.logits(prompt + choice.token_ids, adapters[2]).log_softmax(-1)[len(prompt) - 1 :]
    for entry, token, row in zip(entries, choice.token_ids, rows[:-1], strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        top = [other.logprob for other in entry.top_logprobs]
        assert top == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
    spelled = bytes(byte for entry in entries for byte in entry.bytes)
    assert spelled.decode(errors="replace") == choice.message.content


def sentencepiece_like():
    pieces = ["<unk>", "▁", "▁the", "▁fox", *"thefox", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize(
    ("build", "start"), [(byte_level_tokenizer, ""), (sentencepiece_like, " ")]
)
def test_a_tokens_bytes_keep_spaces_and_parts_of_characters(build, start):
    tokenizer, text = build(), "the fox  語é🎉\n the"
    tokens = tokenizer.encode(text, add_special_tokens=False)
    places = [pack({token: (float("-inf"), 1, None)}) for token in tokens]
    entries = list(LogprobWriter(tokenizer, 0, False).for_chat(tokens, places)["content"])
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == start + text
    assert {entry["logprob"] for entry in entries} == {-9999}


@pytest.mark.parametrize("stream", [False, True])
def test_beams(server, peft, oracle, adapters, stream):
    params, prompt = BeamSearchParams(3, 12), peft.encode(MESSAGES)
    beams = plain_search(oracle.model(adapters[1]), prompt, params, [EOS])
    answer = chat(server, "rank16", n=3, stream=stream, extra_body={"use_beam_search": True})
    if stream:
        deltas = [chunk.choices[0].delta for chunk in answer]
        texts = [delta.content for delta in deltas if delta.role == "assistant"]
    else:
        texts = [choice.message.content for choice in answer.choices]
    assert texts == [peft.decode(tokens[len(prompt) :]) for tokens, _, _ in beams]


def test_continuing_a_message_with_echo(server, peft, adapters):
    messages = [*MESSAGES, {"role": "assistant", "content": [{"type": "text", "text": "the"}]}]
    prompt = "<s>[system] the dog\n[user] naïve café\n[assistant] the"
    expected = peft(adapters[0], peft.tokenizer.encode(prompt, add_special_tokens=False), 12)
    fields = {"continue_final_message": True, "echo": True}
    [choice] = chat(server, "rank3", messages, extra_body=fields).choices
    assert choice.message.content == "the" + expected


def test_errors_name_the_fields_of_a_chat(server):
    for fields in {"logprobs": True, "top_logprobs": 99}, {"max_completion_tokens": 999}:
        response, name = server.call(ROUTE, {"messages": MESSAGES} | fields), list(fields)[-1]
        check_error(response, 400, f"{name} must be")
        assert response.json["error"]["param"] == name


def test_min_tokens_lifts_the_models_own_default_length(model, tmp_path):
    own = shutil.copytree(model, tmp_path / "model")
    edit_json(own / "generation_config.json", max_new_tokens=3)
    with on_a_thread(own) as server:
        body = {"messages": MESSAGES, "ignore_eos": True}
        usages = [server.call(ROUTE, body | {"min_tokens": n}).json["usage"] for n in (0, 5)]
    assert [usage["completion_tokens"] for usage in usages] == [3, 5]


def test_with_no_limit_the_answer_may_fill_the_context(server):
    answer = server.call(ROUTE, {"messages": MESSAGES, "ignore_eos": True}).json
    assert answer["usage"]["total_tokens"] == 256


def test_tokenize_and_detokenize(server, peft):
    answer = server.call("/tokenize", {"prompt": "the fox", "return_token_strs": True}).json
    tokens = peft.encode("the fox")
    assert answer == {
        "count": len(tokens),
        "max_model_len": 256,
        "tokens": tokens,
        "token_strs": peft.tokenizer.convert_ids_to_tokens(tokens),
    }
    answer = server.call("/tokenize", {"model": "rank3", "messages": MESSAGES}).json
    assert answer["tokens"] == peft.encode(MESSAGES)
    assert server.call("/tokenize", {"prompt": "x" * 300}).json["count"] == 301
    assert server.call("/detokenize", {"tokens": tokens}).json == {"prompt": "<s>the fox"}


def test_no_template_names_the_flag_and_an_adapter_may_bring_one(model, peft, adapters, tmp_path):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    own = copy_adapter(adapters[0], tmp_path / "own")
    (tmp_path / "own" / "chat_template.jinja").write_text(OTHER_TEMPLATE)
    prompt = peft.tokenizer.encode("the dog|naïve café|", add_special_tokens=False)
    with on_a_thread(bare, *lora_flags([own])) as server:
        with pytest.raises(openai.BadRequestError, match="--chat-template"):
            chat(server, "base")
        check_error(server.call("/tokenize", {"messages": MESSAGES}), 400, "--chat-template")
        assert chat(server, "rank3").choices[0].message.content == peft(adapters[0], prompt, 12)
        assert server.call("/tokenize", {"model": "rank3", "messages": MESSAGES}).json[
            "tokens"
        ] == list(prompt)


def test_the_operator_decides_on_templates(server, model, peft, tmp_path):
    (file := tmp_path / "template.jinja").write_text(OTHER_TEMPLATE, "utf-8-sig")

    def rendered(endpoint, **fields):
        tokens = endpoint.call("/tokenize", {"messages": MESSAGES, **fields}).json["tokens"]
        return peft.tokenizer.decode(tokens)

    for fields, word in [
        ({"chat_template": "a"}, "--trust-request-chat-template"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"tools": [{}]}}, "tools"),
    ]:
        check_error(server.call(ROUTE, {"messages": MESSAGES, **fields}), 400, word)
    flags = "--chat-template", file, "--trust-request-chat-template", "--response-role", "bot"
    with on_a_thread(model, *flags, "--default-chat-template-kwargs", '{"greeting": "hi "}') as own:
        assert rendered(own) == "hi the dog|naïve café|"
        assert rendered(own, chat_template_kwargs={"greeting": "!"}) == "!the dog|naïve café|"
        assert rendered(own, chat_template="{{ messages[0].role }}") == "system"
        assert rendered(own, chat_template=str(file)) == str(file)
        assert chat(own, "base").choices[0].message.role == "bot"


def test_a_template_is_probed_once_for_each_setting_of_its_switches(model, monkeypatch):
    template = (
        "{% for m in messages %}{% if loops %}{% for p in m.content %}{{ p.text }}{% endfor %}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    probed, probe = [], rendering._needs_parts
    monkeypatch.setattr(rendering, "_needs_parts", lambda apply: probed.append(1) or probe(apply))
    with on_a_thread(model, "--trust-request-chat-template", "--chat-template", template) as server:

        def rendered(loops, template=template):
            body = {"messages": MESSAGES[:1], "chat_template": template}
            tokens = server.call("/tokenize", body | {"chat_template_kwargs": {"loops": loops}})
            return server.call("/detokenize", {"tokens": tokens.json["tokens"]}).json["prompt"]

        assert {rendered(loops) for loops in (True, False) * 3} == {"the dog"}
        assert len(probed) == 2
        assert rendered(True, OTHER_TEMPLATE) == "the dog|"
        assert rendered([1]) == rendered([]) == "the dog"


def test_no_reasoning_effort_switches_a_templates_thinking_off(model, peft, tmp_path):
    template = "{{ messages[0].content }}{% if enable_thinking is false %}!{% endif %}"
    (file := tmp_path / "template.jinja").write_text(template, "utf-16", newline="\r\n")
    with on_a_thread(model, "--chat-template", file) as server:
        for effort, text in (None, "the dog"), ("none", "the dog!"):
            options = {"reasoning_effort": effort, "extra_body": {"return_token_ids": True}}
            answer = chat(server, "base", **options)
            assert peft.tokenizer.decode(answer.prompt_token_ids) == text


def test_half_an_emoji_in_a_calls_arguments(model):
    call = {"function": {"name": "f", "arguments": '{"a": "\\ud83d"}'}}
    body = {"messages": [{"role": "assistant", "tool_calls": [call]}]}
    with on_a_thread(model, "--chat-template", "{{ messages | tojson }}") as server:
        for route in ROUTE, "/tokenize":
            check_error(server.call(route, body), 400, "surrogate")
