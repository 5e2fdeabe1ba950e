"""`lora_modules` names adapters at start-up, on a platform that could also load them later."""

import copy
import random
from types import SimpleNamespace

import pytest

from tests.support import copy_adapter, greedy, random_prompts, scaled
from vllm_lora import LLM, EngineArgs
from vllm_lora.exceptions import LoRAAdapterNotFoundError, VLLMValidationError
from vllm_lora.lora.request import LoRARequest
from vllm_lora_cpu.platform import CpuPlatform


def listed(adapters):
    return [{"name": adapter.name, "path": adapter.path} for adapter in adapters]


def parsed(entries):
    return (
        EngineArgs("m", enable_lora=True, lora_modules=entries).create_engine_config().lora.modules
    )


@pytest.mark.parametrize("in_override", [False, True])
def test_a_name_alone_chooses_the_adapter(make_llm, adapters, oracle, in_override):
    settings = {"lora_modules": listed(adapters)}
    settings = {"override_neuron_config": settings} if in_override else settings
    before, llm = copy.deepcopy(settings), make_llm(**settings, max_loras=1)
    assert settings == before
    assert llm.list_loras() == {1, 2, 3}
    named = [LoRARequest(adapter.name, 0, " ") for adapter in adapters]
    requests, meant = (
        [*named, scaled(named[0], 0.5), None],
        [*adapters, scaled(adapters[0], 0.5), None],
    )
    outputs = llm.generate(random_prompts([6] * 5), greedy(4), lora_request=requests)
    oracle.check(outputs, meant)
    assert all(output.lora_request is own for output, own in zip(outputs, requests, strict=True))
    assert llm.list_loras() == {1, 2, 3}


def test_other_adapters_still_come_by_path(make_llm, adapters, oracle):
    llm = make_llm(lora_modules=listed(adapters[:1]))
    with pytest.raises(LoRAAdapterNotFoundError, match=r"'x' is not preregistered.*'rank3'"):
        llm.generate("a", lora_request=LoRARequest("x", 5, " "))
    assert llm.pin_lora(1) and llm.remove_lora(1)
    requests = [LoRARequest("rank3", 9, " "), adapters[2]]
    oracle.check(llm.generate(["a", "b"], greedy(4), lora_request=requests), adapters[::2])
    assert llm.list_loras() == {1, 3}


def test_a_relative_path_outlives_the_directory(make_llm, adapters, oracle, tmp_path, monkeypatch):
    copy_adapter(adapters[0], tmp_path / "first/own")
    copy_adapter(adapters[1], tmp_path / "second/own")
    monkeypatch.chdir(tmp_path / "first")
    llm = make_llm(lora_modules=["a=own"])
    monkeypatch.chdir(tmp_path / "second")
    outputs = llm.generate("a b", greedy(4), lora_request=LoRARequest("a", 1, " "))
    oracle.check(outputs, adapters[:1])


def test_a_bad_adapter_stops_the_start(make_llm, tmp_path):
    with pytest.raises(LoRAAdapterNotFoundError, match="'a'"):
        make_llm(lora_modules=[{"name": "a", "path": tmp_path}])
    with pytest.raises(ValueError, match="enable_lora must be True"):
        LLM("/no/such/model", lora_modules=["a=b"])


def test_every_spelling_of_an_entry():
    rng = random.Random(0)
    for _ in range(200):
        name, path = (rng.choice("aé/") + "".join(rng.choices("a ,:{/ü", k=4)) for _ in "ab")
        path += rng.choice(["", "=1"])
        entries = [
            f"{name}={path}",
            f'{{"name": "{name}", "path": "{path}", "base_model_name": "m"}}',
            {"name": name, "path": path},
            SimpleNamespace(name=name, path=path),
        ]
        assert parsed(entries) == ((name, path),)


@pytest.mark.parametrize(
    "entries",
    [
        "a=b",
        {"a": "b"},
        ["a"],
        ["a="],
        [None],
        ['{"name": "a"'],
        [{"name": 1, "path": "b"}],
        [{"name": "a", "path": " "}],
        [{"name": "a", "path": "b", "lora_scale": 0}],
        ["a=b", "a=c"],
    ],
)
def test_a_bad_entry_is_named(entries):
    with pytest.raises(VLLMValidationError) as caught:
        parsed(entries)
    assert caught.value.parameter == "lora_modules"


def test_neurons_arguments_elsewhere(make_llm, oracle, caplog, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "accepts", ("speculative",))  # Like a plug-in with no ranks.
    llm = make_llm(tensor_parallel_size=2, override_neuron_config={"skip_warmup": True})
    oracle.check(llm.generate("a", greedy(2)), [None])
    assert "one rank" in caplog.text and "skip_warmup" in caplog.text
    with pytest.raises(ValueError, match=r"'quantized'\] is not supported"):
        make_llm(override_neuron_config={"quantized": True})
    with pytest.raises(ValueError, match=r"'draft_model' \(from spec_model\) is not supported"):
        make_llm(enable_lora=False, spec_model="draft", spec_tokens=2)
