"""An adapter's identity is its content, whatever happens to names, ids and files."""

import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import copy_adapter, drain, edit_json, greedy, random_prompts, save_adapter
from tests.support.internals import store_of
from vllm_lora.lora.loader import AdapterLoader
from vllm_lora.lora.request import LoRARequest

[PROMPT] = random_prompts([40])


@pytest.fixture
def reads(monkeypatch):
    folders, read = [], AdapterLoader.read
    monkeypatch.setattr(
        AdapterLoader, "read", lambda r, f, *rest: folders.append(f.folder) or read(r, f, *rest)
    )
    return folders


def test_one_id_and_name_for_different_folders(llm, oracle, adapters):
    clashing = [LoRARequest("same", 1, adapter.path) for adapter in adapters]
    oracle.check(llm.generate([PROMPT] * 3, greedy(), lora_request=clashing), adapters)


def test_equal_content_shares_memory_and_blocks(llm, adapters, tmp_path):
    twins = [adapters[0], LoRARequest("twin", 9, copy_adapter(adapters[0], tmp_path).path)]
    outputs = llm.generate([PROMPT] * 2, greedy(), lora_request=twins)
    assert [output.num_cached_tokens for output in outputs] == [0, 32]
    assert llm.llm_engine.stats().num_cached_adapters == 1


@pytest.mark.parametrize("pause", [0, 0.05])
def test_rewritten_files_are_never_served_stale(llm, model, oracle, adapters, tmp_path, pause):
    same_size = save_adapter(model, tmp_path / "other", 7, r=3)
    stronger = copy_adapter(same_size, tmp_path / "stronger")
    edit_json(tmp_path / "stronger/adapter_config.json", lora_alpha=12)
    for version in adapters[0], same_size, stronger:
        live = LoRARequest("live", 1, copy_adapter(version, tmp_path / "live").path)
        time.sleep(pause)
        [output] = llm.generate(PROMPT, greedy(), lora_request=live)
        oracle.check([output], [version])
        assert output.num_cached_tokens == 0


@pytest.mark.parametrize("num_steps", [0, 3])
def test_a_request_keeps_the_version_it_began_with(make_llm, oracle, adapters, tmp_path, num_steps):
    engine = make_llm(max_cpu_loras=1).llm_engine
    engine.add_request("old", PROMPT, greedy(), lora_request=copy_adapter(adapters[0], tmp_path))
    for _ in range(num_steps):
        engine.step()
    engine.add_request("new", PROMPT, greedy(), lora_request=copy_adapter(adapters[1], tmp_path))
    oracle.check([output for output in drain(engine) if output.finished], adapters[:2])


def test_an_adapter_lost_while_waiting_fails_only_its_request(make_llm, oracle, adapters, tmp_path):
    engine = make_llm(max_cpu_loras=1).llm_engine
    chosen = [adapters[0], copy_adapter(adapters[1], tmp_path / "lost"), adapters[1]]
    for index, adapter in enumerate(chosen):
        engine.add_request(str(index), PROMPT, greedy(), lora_request=adapter)
    shutil.rmtree(tmp_path / "lost")
    first, lost, last = (output for output in drain(engine) if output.finished)
    assert lost.outputs[0].finish_reason == "error"
    assert "cannot be read back" in lost.outputs[0].stop_reason
    oracle.check([first, last], chosen[::2])


def test_unchanged_files_are_read_once_unless_asked(llm, adapters, reads):
    time.sleep(0.05)
    llm.generate([PROMPT] * 4, greedy(1), lora_request=adapters[0])
    assert len(reads) == 1
    forced = LoRARequest("a", 1, adapters[0].path, load_inplace=True)
    llm.generate([PROMPT] * 4, greedy(1), lora_request=forced)
    assert len(reads) == 2


def test_idle_adapters_leave_memory_before_a_wanted_one(make_llm, adapters, reads):
    time.sleep(0.05)
    llm = make_llm(max_cpu_loras=2)
    for index in (0, 1, 0, 2, 0, 1):
        llm.generate(PROMPT, greedy(1), lora_request=adapters[index])
    assert [folder.name for folder in reads] == ["rank3", "rank16", "rank40", "rank16"]


def test_host_memory_stays_within_its_bound(make_llm, oracle, adapters, reads):
    engine = make_llm(max_cpu_loras=2).llm_engine
    outputs = []
    for index, adapter in enumerate(adapters * 2):
        engine.add_request(str(index), PROMPT, greedy(), lora_request=adapter)
    while engine.has_unfinished_requests():
        outputs += [output for output in engine.step() if output.finished]
        engine.audit()
        assert max(engine.stats().num_cached_adapters, engine.stats().num_resident_adapters) <= 2
    assert len(reads) > 3
    oracle.check(sorted(outputs, key=lambda output: output.request_id), adapters * 2)


def test_deleted_folders_are_forgotten(llm, adapters, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_lora.lora.store.is_settled", lambda _: True)
    store = store_of(llm)
    store.resolve(adapters[1])
    for index in range(20):
        folder = shutil.copytree(adapters[0].path, tmp_path / str(index))
        store.resolve(LoRARequest("passing", 9, str(folder)))
        shutil.rmtree(folder)
    assert len(store._last_reads) <= 3
    assert store.recall(adapters[1])


def test_the_digest_keeps_its_value(llm, adapters, tmp_path):
    """It is part of the key of compiled Neuron models on disk."""
    own, weights = copy_adapter(adapters[1], tmp_path), tmp_path / "adapter_model.safetensors"
    save_file({key: torch.ones_like(t) for key, t in load_file(weights).items()}, weights)
    assert llm.llm_engine.lora_manager.resolve(own).digest[:16] == "509053619e84050f"
