"""Each token's text and offset, offline and from the server, on tokenizers of both kinds."""

import itertools
import random
import shutil

import pytest
from tokenizers import normalizers, processors

from tests.support import BOS, EOS, byte_fallback_tokenizer, byte_level_tokenizer, greedy
from tests.support.serving import events, on_a_thread
from vllm_lora import LLM, SamplingParams
from vllm_lora.runtime.sampling.sampler import Sampler
from vllm_lora.sampling_params import BeamSearchParams

LLAMA2 = byte_fallback_tokenizer()
NO, EMOJI = LLAMA2.convert_tokens_to_ids("▁no"), [2 + byte for byte in "🙂".encode()]


def with_tokenizer(model, folder, tokenizer):
    tokenizer.save_pretrained(shutil.copytree(model, folder / "model"))
    return folder / "model"


@pytest.fixture(scope="module")
def llama2(model, tmp_path_factory):
    return with_tokenizer(model, tmp_path_factory.mktemp("llama2"), LLAMA2)


@pytest.fixture(scope="module")
def server(llama2):
    with on_a_thread(llama2) as endpoint:
        yield endpoint


@pytest.fixture
def script(monkeypatch):
    """The tokens that each request is made to generate."""
    tokens, sample = [], Sampler.sample

    def follow(sampler, logits, sequences, results):
        for row, sequence in enumerate(sequences):
            logits[row, tokens[sequence.stop - sequence.rules.num_prompt_tokens]] += 100
        return sample(sampler, logits, sequences, results)

    monkeypatch.setattr(Sampler, "sample", follow)
    return tokens


def pieces(token_ids, places):
    return [at[token].decoded_token for token, at in zip(token_ids, places, strict=True)]


def complete(server, script, stream, **fields):
    """The text, and each field of the logprobs."""
    body = {"prompt": "no", "max_tokens": len(script), "logprobs": 0, "temperature": 0} | fields
    response = server.call("/v1/completions", body | {"stream": stream})
    choices = [
        part["choices"][0] for part in (events(response.text) if stream else [response.json])
    ]
    found = {n: [v for c in choices for v in c["logprobs"][n]] for n in choices[0]["logprobs"]}
    return "".join(choice["text"] for choice in choices), found


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([NO] * 3, [" no"] * 3),
        ([*EMOJI, NO], ["", "", "", "🙂", " no"]),
        ([NO, *EMOJI[:2]], [" no", "", "\ufffd\ufffd"]),
        ([NO, BOS, NO, EOS], [" no", "<s>", " no", "</s>"]),
    ],
)
def test_pieces_join_to_the_text(llama2, script, tokens, expected):
    script += tokens
    llm = LLM(llama2)
    [sample] = llm.generate("no", greedy(len(tokens), ignore_eos=False))[0].outputs
    assert pieces(sample.token_ids, sample.logprobs) == expected
    assert "".join(piece for piece in expected if "<" not in piece) == sample.text
    if EOS not in tokens:
        [beam] = llm.beam_search("no", BeamSearchParams(1, len(tokens)))[0].sequences
        assert pieces(tokens, beam.logprobs) == expected


def test_alternatives_are_spelled_as_they_would_go_on(llama2, script):
    script += EMOJI
    [output] = LLM(llama2, max_logprobs=-1).generate("no", greedy(4, logprobs=-1))
    first, *_, last = output.outputs[0].logprobs
    assert (first[NO].decoded_token, first[EOS].decoded_token) == (" no", "</s>")
    assert last[EMOJI[-1] + 1].decoded_token == "🙃"


@pytest.mark.parametrize("make_tokenizer", [byte_level_tokenizer, byte_fallback_tokenizer])
def test_a_prompts_pieces_join_to_it(model, tmp_path, make_tokenizer):
    llm = LLM(with_tokenizer(model, tmp_path, make_tokenizer()), max_num_batched_tokens=16)
    rng, words = random.Random(0), ["no", " no", " ", "🙂", "é", "日本", "\n", " the fox"]
    prompts = ["".join(rng.choices(words, k=rng.randint(1, 12))) for _ in range(40)]
    for prompt, out in zip(
        prompts, llm.generate(prompts, greedy(1, prompt_logprobs=2)), strict=True
    ):
        assert "".join(pieces(out.prompt_token_ids[1:], out.prompt_logprobs[1:])) == prompt


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_offsets_are_into_the_text(server, script, stream, as_ids):
    script += [NO] * 3
    text, found = complete(server, script, stream, return_tokens_as_token_ids=as_ids)
    assert (text, found["text_offset"]) == (" no no no", [0, 3, 6])
    script[:] = [NO, BOS, *EMOJI, NO]
    options = {"prompt": "no🙂 no", "echo": True, "return_tokens_as_token_ids": as_ids}
    text, found = complete(server, script, stream, **options)
    assert text == "no🙂 no no🙂 no"
    assert found["text_offset"] == [0, 0, 2, 2, 2, 2, 3, 6, 9, 9, 9, 9, 9, 10]
    assert as_ids or "".join(found["tokens"]).replace("<s>", "") == text


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [BOS, NO, *EMOJI, NO]},
        {"prompt": "no no🙂 no", "truncate_prompt_tokens": 7},
        {"prompt": "no no", "add_special_tokens": False, "skip_special_tokens": False},
    ],
)
def test_each_offset_is_where_its_piece_starts(server, script, fields):
    script += [NO, BOS, NO] if "skip_special_tokens" in fields else [NO]
    text, found = complete(server, script, False, echo=True, **fields)
    shown = [piece if piece in text else "" for piece in found["tokens"]]
    assert "".join(shown) == text
    assert found["text_offset"] == list(itertools.accumulate(map(len, shown[:-1]), initial=0))


def test_offsets_end_with_a_text_that_was_cut_at_a_stop(server, script):
    script += [NO, *EMOJI, NO, NO]
    text, found = complete(server, script, False, stop="🙂 no")
    assert (text, found["text_offset"]) == (" no", [0, 3, 3, 3, 3, 3])


def test_offsets_follow_a_prompt_through_its_normaliser(model, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    with on_a_thread(with_tokenizer(model, tmp_path, tokenizer)) as server:
        text, found = complete(server, [], False, prompt="cafe\u0301 the", echo=True)
    assert text[found["text_offset"][-1] :] == found["tokens"][-1] == " the"


def test_the_positions_own_token_comes_first_and_none_is_lost(server, llama2):
    fields = {"temperature": 2, "seed": 1, "max_tokens": 12, "logprobs": 20}
    [sample] = LLM(llama2).generate("no", SamplingParams(**fields))[0].outputs
    _, found = complete(server, [], False, **fields)
    assert max(at[t].rank for t, at in zip(sample.token_ids, sample.logprobs, strict=True)) > 20
    for index, (top, at) in enumerate(zip(found["top_logprobs"], sample.logprobs, strict=True)):
        assert next(iter(top.items())) == (found["tokens"][index], found["token_logprobs"][index])
        assert list(top.values()) == pytest.approx([one.logprob for one in at.values()], abs=1e-3)


def test_a_choice_has_null_prompt_logprobs_unless_they_were_asked_for(server):
    for fields in {}, {"echo": True, "logprobs": 1}:
        [choice] = server.call("/v1/completions", {"prompt": "no"} | fields).json["choices"]
        assert choice["prompt_logprobs"] is None
