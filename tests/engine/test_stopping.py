"""Stops and streaming, with the sampler made to follow a script."""

import random
import shutil

import pytest

from tests.support import EOS, drain, edit_json
from vllm_lora import LLM, SamplingParams
from vllm_lora.runtime.sampling.sampler import Sampler
from vllm_lora.sampling_params import RequestOutputKind


@pytest.fixture
def speak(llm, monkeypatch):
    """Every output of a request whose tokens are `script`, which is text or token ids."""

    def run(script, engine=llm.llm_engine, **fields):
        if isinstance(script, str):
            script = llm.get_tokenizer().encode(script, add_special_tokens=False)

        def follow_script(_, logits, sequences, results):
            results[0].token_ids.append(script[sequences[0].stop - 1])
            return lambda: None

        monkeypatch.setattr(Sampler, "sample", follow_script)
        engine.add_request("id", [5], SamplingParams(**{"max_tokens": len(script)} | fields))
        return [output.outputs[0] for output in drain(engine)]

    return run


@pytest.mark.parametrize(
    ("script", "fields", "text", "finish_reason", "stop_reason"),
    [
        ("ab</s>cd", {}, "ab", "stop", None),
        ("ab</s>", {}, "ab", "stop", None),
        ("ab</s>cd", {"ignore_eos": True}, "abcd", "length", None),
        ("ab</s>cd", {"skip_special_tokens": False}, "ab", "stop", None),
        (
            "ab</s>",
            {"skip_special_tokens": False, "include_stop_str_in_output": True},
            "ab</s>",
            "stop",
            None,
        ),
        ("the fox jumps", {"stop": "x j"}, "the fo", "stop", "x j"),
        (
            "the fox jumps",
            {"stop": "x j", "include_stop_str_in_output": True},
            "the fox j",
            "stop",
            "x j",
        ),
        ("the fox", {"stop": ["the", "h"]}, "t", "stop", "h"),
        ("the fox", {"stop": "fox!"}, "the fox", "length", None),
        ("1,2,3,4", {"stop": ",", "min_tokens": 2}, "1,2", "stop", ","),
        ("a<s>b", {"stop": "<s>"}, "ab", "length", None),
        ("a😀b🙃c", {"stop": "🙃"}, "a😀b", "stop", "🙃"),
        ("abc", {"detokenize": False}, "", "length", None),
    ],
)
def test_stops(speak, script, fields, text, finish_reason, stop_reason):
    last = speak(script, **fields)[-1]
    assert (last.text, last.finish_reason, last.stop_reason) == (text, finish_reason, stop_reason)


def test_a_stop_token_stays_in_the_ids_but_not_in_the_text(speak, llm):
    a, b, c = llm.get_tokenizer().convert_tokens_to_ids(["a", "b", "c"])
    last = speak([a, b, c], stop_token_ids=[b], ignore_eos=True)[-1]
    assert (last.text, last.token_ids, last.stop_reason) == ("a", [a, b], b)


def test_further_end_tokens_come_from_generation_config(speak, model, tmp_path):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[EOS, 70])
    engine = LLM(tmp_path).llm_engine
    assert speak([69, 70, 71], engine)[-1].stop_reason == 70
    assert speak([69, 70, 71], engine, ignore_eos=True)[-1].finish_reason == "length"


def test_streamed_text_is_never_taken_back(speak):
    rng = random.Random(0)
    for _ in range(40):
        script = "".join(rng.choices("ab😀", k=12))
        stop = "".join(rng.choices("ab😀", k=rng.randint(1, 4)))
        expected = script.split(stop)[0]
        cumulative = speak(script, stop=stop)
        deltas = speak(script, stop=stop, output_kind=RequestOutputKind.DELTA)
        [final] = speak(script, stop=stop, output_kind=RequestOutputKind.FINAL_ONLY)
        assert all(expected.startswith(output.text) for output in cumulative)
        assert (
            "".join(delta.text for delta in deltas) == cumulative[-1].text == final.text == expected
        )
        assert [token for delta in deltas for token in delta.token_ids] == final.token_ids
        assert [len(output.token_ids) for output in cumulative] == list(range(1, len(deltas) + 1))
