import json

import pytest
import torch

from tests.support import EOS, greedy, random_prompts, scaled
from tests.support.beams import plain_search
from tests.support.serving import check_error, events, on_a_thread
from vllm_lora import SamplingParams
from vllm_lora.sampling_params import BeamSearchParams

GREEDY = {"temperature": 0, "max_tokens": 8}


def joined(chunks):
    """The text of each choice of a stream, which must end exactly once."""
    choices = [choice for chunk in chunks for choice in chunk.choices]
    texts = []
    for index in range(1 + max(choice.index for choice in choices)):
        *running, last = own = [choice for choice in choices if choice.index == index]
        assert last.finish_reason and not any(choice.finish_reason for choice in running)
        texts.append("".join(choice.text for choice in own))
    return texts


def test_each_name_gives_pefts_text_whole_and_streamed(server, peft, adapters):
    for adapter in None, *adapters:
        name, expected = adapter.name if adapter else "base", peft(adapter, max_tokens=20)
        options = {"model": name, "prompt": "the fox", "temperature": 0, "max_tokens": 20}
        answer = server.client.completions.create(**options)
        assert (answer.model, answer.object) == (name, "text_completion")
        assert answer.id.startswith("cmpl-") and answer.choices[0].text == expected
        counts = len(peft.encode("the fox")), len(peft.tokens(adapter, max_tokens=20))
        usage = answer.usage
        assert (usage.prompt_tokens, usage.completion_tokens) == counts
        assert usage.total_tokens == sum(counts)

        chunks = list(
            server.client.completions.create(
                **options, stream=True, stream_options={"include_usage": True}
            )
        )
        assert joined(chunks) == [expected] and {chunk.model for chunk in chunks} == {name}
        assert [chunk.usage for chunk in chunks] == [None] * (len(chunks) - 1) + [usage]
        assert chunks[-1].choices == []


@pytest.mark.parametrize(
    "prompt", [[5, 6, 7], ["the fox", "naïve café", "12"], random_prompts([4, 40])]
)
def test_prompt_forms(server, peft, adapters, prompt):
    answer = server.client.completions.create(model="rank3", prompt=prompt, **GREEDY)
    each = [prompt] if isinstance(prompt[0], int) else prompt
    assert [choice.text for choice in answer.choices] == [peft(adapters[0], one) for one in each]
    assert answer.usage.prompt_tokens == sum(len(peft.encode(one)) for one in each)


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 3, "temperature": 0.9, "top_p": 0.8},
        {"top_k": 3, "min_p": 0.1, "repetition_penalty": 1.7},
        {"presence_penalty": 2, "frequency_penalty": -2, "max_tokens": 40},
        {"logit_bias": {"1": 100}, "min_tokens": 5},
        {"logit_bias": {"1": 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"allowed_token_ids": [66, 67, 68, 66], "bad_words": ["a"], "stop": "cb"},
        {"allowed_token_ids": [66, 67], "stop": ["ab", "zz"], "include_stop_str_in_output": True},
        {"allowed_token_ids": [66, 67, 68], "stop_token_ids": [68]},
        {"truncate_prompt_tokens": 2},
    ],
)
def test_sampling_fields_reach_the_engine(server, llm, adapters, fields):
    prompts = ["the fox", "the lazy dog"]
    plain, outputs = (
        llm.generate(prompts, SamplingParams(seed=5, **given), lora_request=adapters[0])
        for given in ({}, fields)
    )
    expected = [sample for output in outputs for sample in output.outputs]
    assert [s.text for s in expected] != [s.text for output in plain for s in output.outputs]
    options = {"model": "rank3", "prompt": prompts, "seed": 5, "extra_body": fields}
    choices = server.client.completions.create(**options).choices
    assert [(c.index, c.text, c.finish_reason, c.stop_reason) for c in choices] == [
        (index, s.text, s.finish_reason, s.stop_reason) for index, s in enumerate(expected)
    ]
    streamed = joined(server.client.completions.create(**options, stream=True))
    assert streamed == [sample.text for sample in expected]


def test_lora_scale(server, peft, adapters):
    for scale in 0.4, -1:
        expected = peft(scaled(adapters[0], scale))
        assert server.text("rank3", extra_body={"lora_scale": scale}) == expected
        assert expected != peft(adapters[0])


@pytest.mark.parametrize("max_tokens", [0, 6])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_and_logprobs_are_pefts(server, peft, oracle, adapters, max_tokens, stream):
    prompt = peft.encode("the lazy dog")
    tokens = prompt + peft.tokens(adapters[1], prompt, 6)[:max_tokens]
    rows = oracle.logits(tokens, adapters[1]).log_softmax(-1)
    answer = server.client.completions.create(
        **{"model": "rank16", "prompt": "the lazy dog", "temperature": 0, "stream": stream},
        **{"max_tokens": max_tokens, "echo": True, "logprobs": 2},
        extra_body={"return_tokens_as_token_ids": True},
    )
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    found = {
        name: [item for choice in choices for item in getattr(choice.logprobs, name)]
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    }
    assert "".join(c.text for c in choices) == "the lazy dog" + peft.decode(tokens[len(prompt) :])
    assert found["tokens"] == [f"token_id:{token}" for token in tokens]
    texts = (peft.decode(tokens[:i]) for i in range(len(prompt) + 1))
    assert found["text_offset"][: len(prompt) + 1] == list(map(len, texts))[: len(tokens)]
    assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
    for place, (row, token) in enumerate(zip(rows, tokens[1:], strict=False), 1):
        assert found["token_logprobs"][place] == pytest.approx(row[token].item(), abs=1e-3)
        top = {f"token_id:{t}": row[t].item() for t in (token, *row.topk(2).indices.tolist())}
        assert found["top_logprobs"][place] == pytest.approx(top, abs=1e-3)
    assert choices[-1].finish_reason == "length"
    assert stream or answer.usage.completion_tokens == max_tokens


def test_echo_shows_what_the_model_was_given(server, peft):
    tokens = peft.encode("the lazy dog")

    def echoed(prompt, **fields):
        return server.text("base", prompt, 0, echo=True, extra_body=fields)

    assert echoed(tokens) == "<s>the lazy dog"
    assert echoed("the lazy dog", truncate_prompt_tokens=1) == peft.decode(tokens[-1:])
    right = echoed("the lazy dog", truncate_prompt_tokens=2, truncation_side="right")
    assert right == peft.decode(tokens[:2])
    assert echoed("the</s>dog", truncate_prompt_tokens=99) == "the</s>dog"


def test_echo_lists_as_many_alternatives_as_logprobs_asks_for(server):
    body = {"prompt": "the fox", "echo": True, "logprobs": 3, "prompt_logprobs": 0, "max_tokens": 0}
    [choice] = server.call("/v1/completions", body).json["choices"]
    assert min(map(len, choice["logprobs"]["top_logprobs"][1:])) >= 3


def test_prompt_logprobs_and_token_ids(server, peft, oracle, adapters):
    body = {"model": "rank3", "prompt": "the fox", "prompt_logprobs": 0, "return_token_ids": True}
    body |= {"add_special_tokens": False, **GREEDY}
    [choice], prompt = (
        server.call("/v1/completions", body).json["choices"],
        peft.encode("the fox")[1:],
    )
    assert choice["prompt_token_ids"] == prompt
    assert choice["token_ids"] == peft.tokens(adapters[0], prompt)
    first, *places = choice["prompt_logprobs"]
    rows = oracle.logits(prompt, adapters[0]).log_softmax(-1)
    found = [place[str(token)]["logprob"] for place, token in zip(places, prompt[1:], strict=True)]
    assert first is None
    torch.testing.assert_close(
        torch.tensor(found), rows[range(len(places)), prompt[1:]], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("stream", [False, True])
def test_beams_are_those_of_a_plain_search_over_peft(server, peft, oracle, adapters, stream):
    prompts, params = ["the fox", "more"], BeamSearchParams(3, 6, length_penalty=0.5)
    for adapter in adapters:
        beams = [
            beam
            for prompt in map(peft.encode, prompts)
            for beam in plain_search(oracle.model(adapter), prompt, params, [EOS])
        ]
        answer = server.client.completions.create(
            **{"model": adapter.name, "prompt": prompts, "n": 3, "max_tokens": 6},
            **{"temperature": 0, "stream": stream, "logprobs": 1},
            extra_body={"use_beam_search": True, "length_penalty": 0.5},
        )
        choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
        for choice, (tokens, total, history) in zip(
            sorted(choices, key=lambda choice: choice.index), beams, strict=True
        ):
            assert choice.text == peft.decode(tokens[-len(history) :])
            if tokens[-1] != EOS:
                assert sum(choice.logprobs.token_logprobs) == pytest.approx(total, abs=1e-3)


def test_usage_on_every_chunk_counts_up(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "a", "n": 2, "ignore_eos": True, "stream": True, "stream_options": options}
    response = server.call("/v1/completions", body | {"return_token_ids": True})
    assert response.getheader("Content-Type").startswith("text/event-stream")
    total = 0
    for chunk in events(response.text):
        total += sum(len(choice["token_ids"]) for choice in chunk["choices"])
        assert chunk["usage"]["completion_tokens"] == total
    assert total == 2 * 16


def test_max_tokens_stops_at_the_context(server):
    for max_tokens in None, 256:
        body = {"prompt": [5] * 250, "max_tokens": max_tokens, "ignore_eos": True}
        assert server.call("/v1/completions", body).json["usage"]["total_tokens"] == 256


def test_the_operators_defaults_fill_what_a_request_leaves_out(model, llm, peft):
    defaults = json.dumps({"temperature": 0, "repetition_penalty": 0.2, "max_new_tokens": 5})
    with on_a_thread(model, "--override-generation-config", defaults) as server:
        [penalised] = llm.generate("the fox", greedy(5, repetition_penalty=0.2, ignore_eos=False))
        assert penalised.outputs[0].text != peft(None, max_tokens=5)
        for fields, expected in [
            ({}, penalised.outputs[0].text),
            ({"repetition_penalty": 1, "max_tokens": 100}, peft(None, max_tokens=5)),
        ]:
            answer = server.call("/v1/completions", {"prompt": "the fox", **fields}).json
            assert answer["choices"][0]["text"] == expected


def test_a_model_with_no_tokenizer_works_in_token_ids(model, peft):
    with on_a_thread(model, "--skip-tokenizer-init") as server:
        body = {"prompt": [5, 6], "return_token_ids": True, "logprobs": 0, "echo": True, **GREEDY}
        [choice] = server.call("/v1/completions", body).json["choices"]
        assert choice["token_ids"] == peft.tokens(None, [5, 6])
        assert choice["logprobs"]["tokens"][0] == "token_id:5"
        check_error(server.call("/v1/completions", {"prompt": "a"}), 400, "skip_tokenizer_init")
        check_error(server.call("/detokenize", {"tokens": [5]}), 400, "skip_tokenizer_init")
