"""`LLM.generate` and `LLM.chat`."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.support import (
    BOS,
    VOCAB_SIZE,
    check_idle,
    drain,
    edit_json,
    greedy,
    random_prompts,
    tokens_of,
)
from vllm_lora import LLM, LLMEngine, SamplingParams, TextPrompt, TokensPrompt
from vllm_lora.lora.request import LoRARequest

USER = [{"role": "user", "content": "the fox"}]


def test_every_form_of_prompt_gives_pefts_text(llm, oracle, adapters):
    tokenizer = llm.get_tokenizer()
    ids = tokenizer.encode("the fox")
    expected = oracle.model(adapters[0]).generate(
        torch.tensor([ids]), do_sample=False, max_new_tokens=30
    )
    text = tokenizer.decode(expected[0, len(ids) :], skip_special_tokens=True)
    params = SamplingParams(temperature=0, max_tokens=30)
    forms = [
        "the fox",
        TextPrompt(prompt="the fox"),
        TokensPrompt(prompt_token_ids=ids),
        ids,
        np.array(ids),
    ]
    outputs = llm.generate(forms, params, lora_request=adapters[0])
    outputs += [llm.generate(form, params, lora_request=adapters[0])[0] for form in forms]
    outputs += llm.generate([ids], params, lora_request=adapters[0])
    assert [output.request_id for output in outputs] == [str(index) for index in range(11)]
    assert [output.prompt for output in outputs[:3]] == ["the fox", "the fox", None]
    for output in outputs:
        [sample] = output.outputs
        assert (output.prompt_token_ids, sample.text) == (ids, text)
        assert (sample.logprobs, sample.cumulative_logprob, output.prompt_logprobs) == (None,) * 3
    assert llm.generate([]) == []


BAD_CALLS = {
    "empty": {"prompts": ["fine", ""]},
    "prompt is empty": {"prompts": ["fine", {"prompt_token_ids": []}]},
    "too long": {"prompts": ["fine", [5] * 256]},
    "at least": {"prompts": ["fine", "word " * 10**6]},
    "out of range": {"prompts": ["fine", [5, VOCAB_SIZE]]},
    "id -1": {"prompts": ["fine", [-1]]},
    "integer": {"prompts": ["fine", [5.5]]},
    "surrogate": {"prompts": ["fine", "a\ud800"]},
    "prompt must be": {"prompts": ["fine", None]},
    "multi_modal_data": {"prompts": ["fine", {"prompt": "a", "multi_modal_data": {"image": 1}}]},
    "lora_request has length 1": {"lora_request": [None]},
    "lora_request must be": {"lora_request": [None, "sql"]},
    "not found": {"lora_request": [None, LoRARequest("gone", 1, "/no/such/adapter")]},
    "sampling_params has length 3": {"sampling_params": [greedy()] * 3},
    "max_logprobs": {"sampling_params": [greedy(), greedy(logprobs=21)]},
    "logit_bias": {"sampling_params": [greedy(), greedy(logit_bias={VOCAB_SIZE: 1})]},
    "tokenization_kwargs must be": {"tokenization_kwargs": 5},
    "padding": {"tokenization_kwargs": {"padding": True}},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_queues_nothing(llm, oracle, steps, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(**{"prompts": ["fine", "also fine"]} | BAD_CALLS[message])
    assert not steps
    assert not llm.llm_engine.has_unfinished_requests()
    oracle.check(llm.generate("hello", greedy()), [None])


def test_an_adapter_needs_enable_lora(make_llm, adapters):
    with pytest.raises(ValueError, match="enable_lora=True"):
        make_llm(enable_lora=False).generate("hello", lora_request=adapters[0])


@pytest.mark.parametrize("method", ["submit", "step"])
def test_ctrl_c_leaves_nothing_behind(make_llm, oracle, adapters, monkeypatch, method):
    llm, original, calls = make_llm(max_num_seqs=2), getattr(LLMEngine, method), []

    def interrupted(*arguments):
        result = original(*arguments)
        calls.append(None)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(LLMEngine, method, interrupted)
    prompts = random_prompts([20, 30, 40])
    with pytest.raises(KeyboardInterrupt):
        llm.generate(prompts, [greedy(1), greedy(), greedy()], lora_request=adapters)
    assert not llm.llm_engine.has_unfinished_requests()
    check_idle(llm.llm_engine)
    oracle.check(llm.generate(prompts[1:], greedy(), lora_request=adapters[1:]), adapters[1:])


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_output_ends_at_the_context(make_llm, max_tokens):
    [output] = make_llm(max_model_len=20).generate([5] * 15, greedy(max_tokens))
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (5, "length")


def test_a_pool_smaller_than_the_context(make_llm, caplog):
    small = {"num_gpu_blocks_override": 2, "block_size": 8}
    assert len(tokens_of(make_llm(**small).generate([5] * 10, greedy(100)))[0]) == 7
    assert "kv_cache_memory_bytes" in caplog.text
    llm = make_llm(max_model_len=100, **small)
    assert len(tokens_of(llm.generate([5] * 10, greedy(7)))[0]) == 7
    for prompt, max_tokens in ([5] * 10, 8), ([5] * 17, None):
        with pytest.raises(ValueError, match="too long for the KV cache"):
            llm.generate(prompt, greedy(max_tokens))


def test_truncation(llm):
    prompt = list(range(2, 302))
    assert (
        llm.generate(prompt, greedy(1, truncate_prompt_tokens=3))[0].prompt_token_ids == prompt[-3:]
    )
    options = {"truncation": True, "max_length": 3}
    assert llm.generate(prompt, tokenization_kwargs=options)[0].prompt_token_ids == prompt[:3]


def test_truncated_text_keeps_its_start_token_unless_a_side_is_named(llm, model):
    text, tokenizer = "the quick brown fox", AutoTokenizer.from_pretrained(model)
    tokenizer.truncation_side, whole = "left", tokenizer.encode(text)

    def kept(count, **options):
        params = greedy(1, truncate_prompt_tokens=count)
        return llm.generate(text, params, tokenization_kwargs=options)[0].prompt_token_ids

    for count in 2, 3, len(whole), 99:
        assert kept(count) == tokenizer.encode(text, truncation=True, max_length=count)
    assert kept(3)[0] == BOS and kept(1) == whole[-1:]
    assert kept(3, truncation_side="left") == kept(3, add_special_tokens=False) == whole[-3:]
    assert kept(3, truncation_side="right") == whole[:3]


def test_without_a_tokenizer(make_llm, oracle):
    llm = make_llm(skip_tokenizer_init=True)
    oracle.check(llm.generate([5, 6], greedy()), [None])
    for prompt, params in ("text", None), ([5], SamplingParams(stop="x")):
        with pytest.raises(ValueError, match="skip_tokenizer_init"):
            llm.generate(prompt, params)


def test_generation_config_applies_only_when_no_parameters_are_given(model, tmp_path):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "generation_config.json", top_k=1, max_new_tokens=3)
    llm = LLM(tmp_path, override_generation_config={"temperature": 0.5})
    assert llm.get_default_sampling_params() == SamplingParams(
        top_k=1, max_tokens=3, temperature=0.5
    )
    assert tokens_of(llm.generate("the"))[0] == tokens_of(llm.generate("the", greedy()))[0][:3]
    assert LLM(tmp_path, generation_config="vllm").get_default_sampling_params() == SamplingParams()


def test_a_bad_generation_override_shows_at_once(make_llm):
    with pytest.raises(ValueError, match="temperature"):
        make_llm(override_generation_config={"temperature": -1})


def test_progress_bar(llm, capsys):
    llm.generate(["a", "b"], use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    llm.generate(["a", "b"])
    assert "2/2" in capsys.readouterr().err


def test_enqueued_work_survives_another_call(llm, oracle, adapters):
    request_ids = llm.enqueue(["a", "b"], [greedy(2), greedy(30)], adapters[:2])
    oracle.check(llm.generate("c", greedy()), [None])
    outputs = llm.wait_for_completion()
    assert [output.request_id for output in outputs] == request_ids
    oracle.check(outputs, adapters[:2])


def test_a_request_added_by_hand_keeps_its_outputs(llm):
    llm.llm_engine.add_request("mine", "a", greedy(3))
    assert len(llm.generate("b", greedy())) == 1
    assert [len(tokens) for tokens in tokens_of(drain(llm.llm_engine))] == [1, 2, 3]


def test_calls_from_several_threads(llm, oracle, adapters):
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda a: llm.generate("hello", greedy(), lora_request=a)[0], adapters)
    oracle.check(list(results), adapters)


def test_chat(llm, oracle, adapters):
    parts = [{"role": "user", "content": [{"type": "text", "text": "the fox"}]}]
    chosen = [adapters[0], None]
    outputs = llm.chat([USER, parts], greedy(), lora_request=chosen)
    oracle.check(outputs, chosen)
    expected = llm.get_tokenizer().apply_chat_template(
        USER, add_generation_prompt=True, return_dict=True
    )
    for output in outputs:
        assert output.prompt == "<s>[user] the fox\n[assistant]"
        assert output.prompt_token_ids == expected["input_ids"]
        assert output.prompt_token_ids.count(BOS) == 1


def test_a_template_that_loops_over_parts_gets_parts(llm):
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    typed = [{"role": "user", "content": [{"type": "input_text", "text": "the fox"}]}]
    for messages in USER, typed:
        assert llm.chat(messages, greedy(1), chat_template=template)[0].prompt == "the fox"


def test_the_developer_role_is_system_unless_the_template_knows_it(llm):
    messages = [{"role": "system", "content": "a"}, *USER, {"role": "developer", "content": "b"}]
    assert llm.chat(messages)[0].prompt == "<s>[system] a\n\nb\n[user] the fox\n[assistant]"
    template = "{% for m in messages if m.role == 'developer' %}{{ m.content }}{% endfor %}"
    assert llm.chat(messages, chat_template=template)[0].prompt == "b"


def test_chat_template_options(make_llm, tmp_path):
    (tmp_path / "template").write_text("{{ greeting }} {{ messages[0].content }}", "utf-8-sig")
    llm = make_llm(chat_template=str(tmp_path / "template"))
    assert llm.chat(USER, chat_template_kwargs={"greeting": "Hi"})[0].prompt == "Hi the fox"
    continued = make_llm().chat(USER, add_generation_prompt=False, continue_final_message=True)
    assert continued[0].prompt == "<s>[user] the fox"


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "at least one"),
        ("hello", {}, "a list"),
        ([{"content": "hi"}], {}, "role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "images"),
        (USER, {"chat_template": "missing.jinja"}, "chat_template"),
        (USER, {"chat_template": "{% if %}"}, "template failed"),
        (USER, {"continue_final_message": True}, "add_generation_prompt"),
    ],
)
def test_bad_chat(llm, messages, options, message):
    with pytest.raises(ValueError, match=message):
        llm.chat(messages, **options)


def test_a_callers_use_of_the_tokenizer_never_reaches_prompts(llm):
    text, expected = (
        "the quick brown fox jumps",
        llm.get_tokenizer().encode("the quick brown fox jumps"),
    )

    def work(_):
        llm.get_tokenizer()(text, truncation=True, max_length=2)
        return llm.generate([text] * 4, greedy(1), use_tqdm=False)

    with ThreadPoolExecutor(8) as pool:
        outputs = [output for some in pool.map(work, range(40)) for output in some]
    assert all(output.prompt_token_ids == expected for output in outputs)
    llm.get_tokenizer().add_tokens(["quick brown"])
    assert llm.generate(text, greedy(1))[0].prompt_token_ids == expected
