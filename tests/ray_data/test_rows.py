"""What an actor makes of its rows, without a cluster."""

import asyncio
import pickle
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.ray_data.expected import GREEDY, check_against_peft
from tests.support import BOS, EOS, copy_adapter
from vllm_lora.exceptions import EngineDeadError
from vllm_lora.ray_data import ChatTemplateStageConfig, vLLMEngineProcessorConfig
from vllm_lora.ray_data.actor import PACKED_COLUMN, LoraEngineActor
from vllm_lora.ray_data.plan import make_plan
from vllm_lora.runtime.worker import TorchWorker

ERROR = "__inference_error__"
QUESTION = [{"role": "user", "content": "the fox"}]
OUTPUTS = {
    *("generated_text", "generated_tokens", "num_generated_tokens", "prompt", "prompt_token_ids"),
    *("num_input_tokens", "request_id", "batch_uuid", "time_taken_llm", "params", "metrics"),
    *("embeddings", "logprobs", "prompt_logprobs", ERROR),
}


@pytest.fixture
def run(model):
    def run(*batches, template_kwargs=None, **fields):
        fields = {"model": model, "engine_kwargs": {"enable_lora": True}} | fields
        plan = make_plan(vLLMEngineProcessorConfig(**fields), template_kwargs)
        actor = LoraEngineActor(plan, "cpu", torch.get_num_threads())

        async def answer(rows):
            packed = [pickle.dumps({"sampling_params": GREEDY} | row) for row in rows]
            [batch] = [batch async for batch in actor({PACKED_COLUMN: packed})]
            return [pickle.loads(row) for row in batch[PACKED_COLUMN]]

        async def answer_all():
            return [row for rows in await asyncio.gather(*map(answer, batches)) for row in rows]

        return asyncio.run(answer_all())

    return run


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


def test_a_mixed_batch_keeps_its_order_and_columns(run, model, adapters, oracle, tokenizer):
    names = [*(adapter.path for adapter in adapters), Path(model), None, float("nan")]
    rows = run([{"id": i, "model": name, "messages": QUESTION} for i, name in enumerate(names)])
    check_against_peft(oracle, rows, [*adapters, None, None, None])
    text = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    for index, row in enumerate(rows):
        assert row.keys() == {"id", "model", "messages", *OUTPUTS}
        assert (row["id"], row["messages"], row["prompt"]) == (index, QUESTION, text)
        assert row["prompt_token_ids"] == tokenizer.encode(text, add_special_tokens=False)
        assert row["num_input_tokens"] == len(row["prompt_token_ids"])
        assert row["num_generated_tokens"] == row["metrics"]["num_generation_tokens"] == 6
        assert row["generated_text"] == tokenizer.decode(row["generated_tokens"], True)
    assert len({row["request_id"] for row in rows}) == len(rows)
    assert len({row["batch_uuid"] for row in rows}) == 1


def test_an_endless_template_fails_only_its_own_rows(run, adapters, tmp_path):
    copy_adapter(adapters[0], tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for i in range(99999) %}" * 2 + "{% endfor %}" * 2
    )
    rows = [{"model": name, "messages": QUESTION} for name in (*[str(tmp_path)] * 9, None)]
    *failed, answered = run(rows, should_continue_on_error=True)
    assert all("CPU time" in row[ERROR] for row in failed) and not answered[ERROR]
    assert sum("not run again" in row[ERROR] for row in failed) == 8


def test_batches_overlap_up_to_the_pending_limit(run, steps):
    params = GREEDY | {"max_tokens": 200}
    batches = [[{"messages": QUESTION, "sampling_params": params}] * 2] * 3
    run(*batches, max_pending_requests=5)
    assert max(map(len, steps)) == 5


def test_values_as_arrow_gives_them(run):
    messages = np.array([QUESTION[0] | {"name": None, "tool_calls": None}])
    params = GREEDY | {"top_p": None, "n": np.int64(1), "stop_token_ids": np.array([EOS])}
    plain, arrow = run([{"messages": QUESTION}, {"messages": messages, "sampling_params": params}])
    assert arrow["generated_tokens"] == plain["generated_tokens"]


def test_a_last_message_that_is_not_the_users_is_continued(run):
    [row] = run([{"messages": [*QUESTION, {"role": "assistant", "content": "jumps"}]}])
    assert row["prompt"] == "<s>[user] the fox\n[assistant] jumps"


TEMPLATE = "{{ mood }}: {{ messages[0].content }}"


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template": TEMPLATE, "template_kwargs": {"mood": "calm"}},
        {"chat_template_stage": {"chat_template": TEMPLATE}, "template_kwargs": {"mood": "calm"}},
        {
            "chat_template_stage": ChatTemplateStageConfig(
                chat_template=TEMPLATE, chat_template_kwargs={"mood": "calm"}
            )
        },
    ],
)
def test_each_spelling_of_a_template(run, fields):
    assert run([{"messages": QUESTION}], **fields)[0]["prompt"] == "calm: the fox"


@pytest.mark.parametrize(
    "fields",
    [
        {"apply_chat_template": False, "tokenize": False},
        {"chat_template_stage": False, "tokenize_stage": {"enabled": False}},
    ],
)
def test_text_and_token_prompts(run, tokenizer, fields):
    text, ids = run([{"prompt": "the fox"}, {"tokenized_prompt": np.array([5, 6, 7])}], **fields)
    assert text["prompt_token_ids"] == tokenizer.encode("the fox")
    assert text["prompt_token_ids"][0] == BOS
    assert (ids["prompt"], ids["prompt_token_ids"]) == ("", [5, 6, 7])
    assert "tokenized_prompt" not in ids


def test_the_detokenize_stage_rewrites_the_text(run, tokenizer):
    [token] = tokenizer.encode("x", add_special_tokens=False)
    params = GREEDY | {"allowed_token_ids": [token]}
    rows = [
        {"messages": QUESTION, "sampling_params": params | more}
        for more in ({"stop": "xx"}, {"detokenize": False})
    ]
    assert [row["generated_text"] for row in run(rows)] == ["xx", "xxxxxx"]
    assert [row["generated_text"] for row in run(rows, detokenize=False)] == ["", ""]
    [row] = run(rows[1:], engine_kwargs={"skip_tokenizer_init": True})
    assert row["generated_text"] == "xxxxxx"


def test_each_bad_row_names_its_cause(run, adapters, oracle, tmp_path):
    copy_adapter(adapters[0], tmp_path / "root/team/good")
    copy_adapter(adapters[1], tmp_path / "outside")
    faults = [
        ({"model": "team/absent"}, "the folder was not found"),
        ({"model": "../outside"}, "a name under dynamic_lora_loading_path"),
        ({"model": str(tmp_path / "outside")}, "a name under dynamic_lora_loading_path"),
        ({"model": "s3://bucket/adapter"}, "put the store there"),
        ({"model": 3}, "model must be"),
        ({"messages": None}, "no 'messages'"),
        ({"messages": "the fox"}, "messages must be a list"),
        ({"messages": []}, "at least one message"),
        ({"sampling_params": None}, "no 'sampling_params'"),
        ({"sampling_params": {"temprature": 1}}, "temprature"),
        ({"sampling_params": {"structured_outputs": {"json": {}}}}, "structured_outputs is not"),
        ({"multimodal_data": {"image": b"."}}, "'multimodal_data' is not supported"),
        ({"tokenization_kwargs": {"padding": True}}, "padding"),
    ]
    given = [{"messages": QUESTION} | row for row, _ in [*faults, ({"model": "team/good"}, "")]]
    *bad, good = run(
        given, dynamic_lora_loading_path=tmp_path / "root", should_continue_on_error=True
    )
    check_against_peft(oracle, [good], adapters[:1])
    for row, (_, cause) in zip(bad, faults, strict=True):
        assert cause in row[ERROR]
        assert row.keys() >= OUTPUTS
        assert (row["request_id"], row["generated_tokens"]) == (-1, [])


def test_a_dead_engine_is_never_a_row(run, monkeypatch):
    monkeypatch.setattr(TorchWorker, "execute", lambda *_: 1 / 0)
    with pytest.raises(EngineDeadError):
        run([{"messages": QUESTION}], should_continue_on_error=True)


def test_the_base_model_may_be_in_a_store(run, model, oracle, tmp_path):
    address = f"memory://{tmp_path.name}/model"
    fsspec.filesystem("memory").put(f"{model}/", address, recursive=True)
    rows = [{"messages": QUESTION, "model": address}]
    answers = run(rows, model=address, engine_kwargs={"download_dir": str(tmp_path)})
    check_against_peft(oracle, answers, [None])
