"""Every row gets its own adapter, whatever order sequences arrive, finish and reuse slots in."""

import copy
import random

import pytest
import torch

from tests.support import (
    Oracle,
    check_idle,
    drain,
    greedy,
    random_prompts,
    save_adapter,
    save_model,
    scaled,
)
from tests_neuron.support import DEVICE, HOST, by_name, check_tokens, check_traffic, start, unscored
from vllm_lora import LLM, SamplingParams
from vllm_lora.entrypoints.cli import main
from vllm_lora.exceptions import LoRAAdapterNotFoundError
from vllm_lora.lora.request import LoRARequest


@pytest.mark.parametrize("device", ["neuron", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("vocabulary", [{}, {"target_modules": ["q_proj", "embed_tokens"]}])
def test_vllms_neuron_program_runs_as_written(nxdi, tmp_path, device, vocabulary):
    model = save_model(tmp_path / "model", max_position_embeddings=512)
    adapter = save_adapter(model, tmp_path / "adapter", **vocabulary)
    overrides = {
        "sequence_parallel_enabled": False,
        "skip_warmup": True,
        "lora_modules": [
            {"name": "lora_id_1", "path": adapter.path},
            {"name": "lora_id_2", "path": adapter.path},
        ],
    }
    llm = LLM(
        model=model,
        device=device,
        tensor_parallel_size=2,
        max_num_seqs=4,
        max_model_len=512,
        use_v2_block_manager=True,
        override_neuron_config=overrides,
        enable_lora=True,
        max_loras=2,
        max_lora_rank=256,
    )
    requests = [LoRARequest("lora_id_1", 0, " "), LoRARequest("lora_id_2", 1, " ")]
    outputs = llm.generate(
        ["the quick", "lazy dog"], SamplingParams(top_k=1), lora_request=requests
    )
    check_tokens(Oracle(model), outputs, [adapter, adapter])
    assert [output.lora_request for output in outputs] == requests
    assert llm.list_loras() == {1, 2}


@pytest.mark.parametrize("version", ["0.7.14366", "0.8.0", "0.9.0"])
@pytest.mark.parametrize("overrides", [None, DEVICE, HOST], ids=["default", "device", "host"])
def test_mixed_traffic_equals_peft(nxdi, model, adapters, oracle, version, overrides):
    nxdi.__version__ = version
    llm = start(model, adapters, overrides, tensor_parallel_size=2)
    check_traffic(llm, oracle, adapters, seed=len(version), scored=overrides != DEVICE)


@pytest.mark.parametrize("seed", range(4))
def test_arrivals_and_aborts_between_steps(built, model, adapters, oracle, seed):
    rng, slots = random.Random(seed), seed + 1
    engine = start(model, adapters, max_num_seqs=slots, scheduling_policy="priority").llm_engine
    chosen, outputs = {}, []
    for number in range(60):
        if rng.random() < 0.4:
            adapter = chosen[str(number)] = rng.choice([None, *adapters])
            [prompt], [named] = random_prompts([rng.randint(1, 20)], number), by_name([adapter])
            params, priority = unscored(rng.randint(1, 12)), rng.randrange(3)
            engine.add_request(str(number), prompt, params, lora_request=named, priority=priority)
        if chosen and rng.random() < 0.2:
            engine.abort_request(rng.choice(list(chosen)))
        outputs += engine.step()
        engine.audit()
    finished = [output for output in outputs + drain(engine) if output.finished]
    assert len(finished) > 10
    check_idle(engine)
    check_tokens(oracle, finished, [chosen[output.request_id] for output in finished])
    assert all(call["adapter_ids"] is not None for call in built[0].calls)
    assert max(len(call["seq_ids"]) for call in built[0].calls) == slots


def test_what_the_sdk_is_given(built, model, adapters):
    overrides = {
        "skip_warmup": True,
        "context_encoding_buckets": [64, 16],
        "on_device_sampling_config": {"global_topk": 50},
        "target_modules": ["q_proj"],
        "lora_modules": [{"name": "twin", "path": adapters[0].path}],
    }
    before = copy.deepcopy(overrides)
    llm = start(model, adapters, overrides, tensor_parallel_size=2, max_lora_rank=256)
    assert overrides == before
    config, lora = built[0].neuron_config, built[0].neuron_config.lora_config
    assert (config.tp_degree, config.batch_size, config.seq_len) == (2, 3, 64)
    assert (config.skip_warmup, config.context_encoding_buckets) == (True, [16, 64])
    sampler = config.on_device_sampling_config
    assert (sampler.dynamic, sampler.global_topk) == (True, 50)
    assert not config.given.keys() & {"lora_modules", "target_modules"}
    # The twin shares a place, the base model has one, and no rank is padded to the limit.
    assert (lora.max_loras, lora.max_lora_rank, lora.batch_size) == (4, 40, 3)
    assert llm.list_loras() == {1, 2, 3, 4}


def test_the_sdks_spellings_of_engine_arguments(built, model, oracle):
    overrides = {"batch_size": 2, "tp_degree": 2, "torch_dtype": torch.float32, "seq_len": 128}
    llm = start(model, overrides=overrides | {"ctx_batch_size": 1}, max_num_seqs=None)
    check_traffic(llm, oracle, [])
    assert (built[0].neuron_config.batch_size, built[0].neuron_config.tp_degree) == (2, 2)


@pytest.mark.parametrize("overrides", [None, {"enable_bucketing": False}])
def test_prompts_at_the_edges_of_buckets_and_of_the_context(
    nxdi, model, adapters, oracle, overrides
):
    llm = start(model, adapters, overrides, max_model_len=256)
    prompts, chosen = random_prompts([1, 127, 128, 129, 250, 255]), [adapters[0]] * 6
    outputs = llm.generate(prompts, unscored(), lora_request=by_name(chosen))
    check_tokens(oracle, outputs, chosen)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [8, 8, 8, 8, 6, 1]


@pytest.mark.parametrize(
    "overrides", [{"max_context_length": 16}, {"context_encoding_buckets": [8, 16]}]
)
def test_a_prompt_beyond_the_compiled_length_is_refused(nxdi, model, oracle, overrides):
    llm = start(model, overrides=overrides)
    with pytest.raises(ValueError, match=r"too long \(17 tokens\).*max_context_length"):
        llm.generate(random_prompts([17]), unscored())
    check_tokens(oracle, llm.generate(random_prompts([1, 16]), unscored()), [None, None])


def test_the_engine_goes_on_after_a_call_fails(built, monkeypatch, model, adapters, oracle):
    engine = start(model, adapters, {"max_context_length": 16}).llm_engine
    for name, prompt, named in zip(
        "abc", random_prompts([4, 16, 5]), by_name(adapters), strict=True
    ):
        engine.add_request(name, prompt, unscored(), lora_request=named)
    engine.step(), engine.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(type(built[0]), "forward", lambda *_, **__: 1 / 0)
        engine.step()
    last = {output.request_id: output for output in drain(engine)}
    check_idle(engine)
    check_tokens(oracle, [last["a"], last["c"]], adapters[::2])
    assert len(last["a"].outputs[0].token_ids) == 8
    # Its prompt and output together no longer fit a prefill.
    assert "too long" in last["b"].outputs[0].stop_reason


def test_sixteen_bit_weights(built, tmp_path):
    model = save_model(tmp_path / "model", torch.bfloat16)
    adapter = save_adapter(model, tmp_path / "adapter")
    llm = start(model, [adapter])
    outputs = llm.generate(random_prompts([9, 9]), greedy(), lora_request=by_name([adapter, None]))
    Oracle(model).check(outputs, [adapter, None], tolerance=0.05)
    assert built[0].neuron_config.torch_dtype == torch.bfloat16


def test_only_the_name_counts(nxdi, model, adapters, oracle, caplog):
    llm, (first, second, _) = start(model, adapters), adapters
    requests = [LoRARequest(first.name, 2, second.path), LoRARequest(second.name, 2, "/gone")]
    outputs = llm.generate(random_prompts([9, 9]), unscored(), lora_request=requests)
    check_tokens(oracle, outputs, [first, second])
    assert "'/gone' is not used" in caplog.text
    assert llm.list_loras() == {1, 2, 3}


def test_the_set_of_adapters_is_fixed(nxdi, model, adapters, oracle):
    llm, (first, _, other) = start(model, adapters[:2]), adapters
    with pytest.raises(LoRAAdapterNotFoundError, match=r"lora_modules.*'rank3', 'rank16'"):
        llm.generate("a", unscored(), lora_request=other)
    replacing = LoRARequest(first.name, 1, other.path, load_inplace=True)
    for name, change in {
        "add_lora": lambda: llm.add_lora(other),
        "remove_lora": lambda: llm.remove_lora(1),
        "pin_lora": lambda: llm.pin_lora(1),
        "load_inplace": lambda: llm.generate("a", unscored(), lora_request=replacing),
    }.items():
        with pytest.raises(ValueError, match=f"{name} is not .*preregistered.*lora_modules"):
            change()
    with pytest.raises(ValueError, match="lora_scale"):
        llm.generate("a", unscored(), lora_request=scaled(first, 0.5))
    assert llm.list_loras() == {1, 2}
    check_traffic(llm, oracle, adapters[:2])


def test_lora_with_nothing_registered_serves_the_base_model(nxdi, model, adapters, oracle):
    llm = start(model, enable_lora=True)
    check_traffic(llm, oracle, [])
    with pytest.raises(ValueError, match="Registered: none"):
        llm.generate("a", unscored(), lora_request=adapters[0])


def test_the_command_prints_what_it_prints_on_a_cpu(nxdi, model, adapters, capsys):
    words = ["generate", model, "--prompt", "the fox", "--max-tokens", "6"]
    words += ["--lora", f"a={adapters[0].path}", "--lora-modules", f"b={adapters[1].path}"]
    printed = []
    for device in "cpu", "neuron":
        assert main([*words, "--device", device, "--override-neuron-config", '{"x": 1}']) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
    assert "[a] " in printed[0] and "[b] " in printed[0]
