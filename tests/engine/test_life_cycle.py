"""add_lora, remove_lora, pin_lora and list_loras."""

import os
import random
import shutil
import signal
import threading

import pytest

from tests.support import check_idle, copy_adapter, drain, greedy, random_prompts, save_adapter
from vllm_lora.core.block_pool import BlockPool
from vllm_lora.core.residency import Residency
from vllm_lora.core.scheduler import Scheduler
from vllm_lora.engine.lora_manager import LoRAManager
from vllm_lora.lora.loader import AdapterLoader
from vllm_lora.lora.request import LoRARequest
from vllm_lora.runtime.adapters import HostAdapters
from vllm_lora.runtime.runner import ModelRunner

[PROMPT] = random_prompts([40])


def under(lora_id, adapter, **fields):
    return LoRARequest(f"id {lora_id}", lora_id, adapter.path, **fields)


def in_memory(llm):
    return llm.llm_engine.stats().num_cached_adapters


def finished(engine):
    return sorted((o for o in drain(engine) if o.finished), key=lambda o: o.request_id)


def test_adding_listing_and_removing(llm, oracle, adapters):
    assert llm.list_loras() == set()
    assert llm.add_lora(adapters[0]) is True and llm.add_lora(under(9, adapters[0])) is True
    llm.generate(PROMPT, greedy(1), lora_request=adapters[1])
    assert llm.list_loras() == {1, 2, 9} and in_memory(llm) == 2
    assert llm.remove_lora(1) is True and llm.remove_lora(1) is False
    assert llm.list_loras() == {2, 9} and in_memory(llm) == 2
    assert llm.remove_lora(9) and llm.remove_lora(2)
    assert llm.list_loras() == set() and in_memory(llm) == 0
    oracle.check(llm.generate(PROMPT, greedy(), lora_request=adapters[0]), adapters[:1])


def test_bad_calls_change_nothing(llm, make_llm, adapters, tmp_path):
    llm.add_lora(adapters[0])
    for call, message in (
        (lambda: llm.add_lora(LoRARequest("a", 1, tmp_path)), "adapter_config.json was not found"),
        (lambda: llm.add_lora(None), "lora_request must be"),
        (lambda: llm.pin_lora(5), "call add_lora first"),
        (lambda: llm.remove_lora("1"), "lora_id must be an integer"),
        (lambda: make_llm(enable_lora=False).add_lora(adapters[0]), "enable_lora=True"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert llm.list_loras() == {1}


@pytest.mark.parametrize("are_distinct", [True, False])
def test_the_least_recently_used_goes_unless_pinned(make_llm, adapters, are_distinct):
    llm = make_llm(max_cpu_loras=2)
    chosen = [under(i, adapters[i * are_distinct]) for i in range(3)]
    for lora_id, expected in (0, {0}), (1, {0, 1}), (0, {0, 1}), (2, {0, 2}):
        llm.add_lora(chosen[lora_id])
        assert llm.list_loras() == expected
    assert llm.pin_lora(0) is True
    for lora_id in 1, 2, 1:
        llm.generate(PROMPT, greedy(1), lora_request=chosen[lora_id])
        assert llm.list_loras() == {0, lora_id}
    with pytest.raises(ValueError, match="add_lora first"):
        llm.pin_lora(2)


def test_the_bound_in_bytes_spares_a_pin(make_llm, adapters):
    sizes = [make_llm().llm_engine.lora_manager.resolve(one).num_bytes for one in adapters]
    llm = make_llm(max_cpu_lora_bytes=sizes[0] + max(sizes[1:]))
    llm.add_lora(adapters[0])
    llm.pin_lora(1)
    for adapter in adapters[1:] * 2:
        llm.generate(PROMPT, greedy(1), lora_request=adapter)
        assert llm.list_loras() == {1, adapter.lora_int_id}


def test_pins_that_leave_no_room_are_an_error_not_a_hang(make_llm, oracle, adapters):
    llm = make_llm(max_loras=1)
    engine = llm.llm_engine
    llm.add_lora(adapters[0])
    engine.add_request("waiting", PROMPT, greedy(), lora_request=adapters[1])
    with pytest.raises(ValueError, match="leaves unfinished requests no room"):
        llm.pin_lora(1)
    drain(engine)
    llm.pin_lora(1)
    with pytest.raises(ValueError, match=r"Pinned ids: \[1\]. Call remove_lora"):
        llm.generate([PROMPT] * 2, greedy(), lora_request=adapters[:2])
    assert not engine.has_unfinished_requests()
    llm.remove_lora(1)
    oracle.check(llm.generate(PROMPT, greedy(), lora_request=adapters[1]), adapters[1:2])


@pytest.mark.parametrize("num_steps", [0, 2])
def test_removing_an_adapter_lets_its_requests_finish(llm, oracle, adapters, tmp_path, num_steps):
    engine, adapter = llm.llm_engine, copy_adapter(adapters[0], tmp_path / "a")
    engine.add_request("0", PROMPT, greedy(), lora_request=adapter)
    for _ in range(num_steps):
        engine.step()
    assert engine.remove_lora(1) and engine.list_loras() == set()
    shutil.rmtree(tmp_path / "a")
    oracle.check(finished(engine), adapters[:1])
    assert in_memory(llm) == 0


def test_adding_again_calls_off_a_removal(llm, adapters):
    llm.llm_engine.add_request("0", PROMPT, greedy(2), lora_request=adapters[0])
    llm.remove_lora(1)
    llm.add_lora(adapters[0])
    drain(llm.llm_engine)
    assert llm.list_loras() == {1}


def test_add_lora_says_when_there_is_no_room_yet(make_llm, adapters):
    llm = make_llm(max_cpu_loras=1)
    llm.llm_engine.add_request("0", PROMPT, greedy(2), lora_request=adapters[0])
    assert llm.add_lora(adapters[1]) is False
    drain(llm.llm_engine)
    assert llm.add_lora(adapters[1]) is True


def test_a_pin_follows_its_id_to_new_content(make_llm, oracle, adapters, tmp_path):
    llm = make_llm(max_cpu_loras=1)
    for version in adapters[:2]:
        live = under(7, copy_adapter(version, tmp_path), load_inplace=True)
        llm.add_lora(live)
        if version is adapters[0]:
            llm.pin_lora(7)
        [output] = llm.generate(PROMPT, greedy(), lora_request=live)
        oracle.check([output], [version])
        assert output.num_cached_tokens == 0 and in_memory(llm) == 1
    with pytest.raises(ValueError, match="Pinned ids"):
        llm.add_lora(adapters[2])


def test_load_inplace_sees_a_change_that_the_file_system_hides(
    llm, model, oracle, adapters, tmp_path, monkeypatch
):
    live, other = copy_adapter(adapters[0], tmp_path / "a"), save_adapter(model, tmp_path / "b", 7)
    frozen = (("file", 0, 0, 0, 1),)
    monkeypatch.setattr("vllm_lora.lora.sources.local.AdapterFiles.fingerprint", lambda _: frozen)
    llm.generate(PROMPT, greedy(), lora_request=live)
    copy_adapter(other, tmp_path / "a")
    for request in under(1, live, load_inplace=True), live:
        oracle.check(llm.generate(PROMPT, greedy(), lora_request=request), [other])


def test_a_pin_outlives_a_broken_step(llm, adapters, monkeypatch):
    llm.add_lora(adapters[0])
    llm.pin_lora(1)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(ModelRunner, "run", None)
        llm.generate(PROMPT, greedy())
    llm.llm_engine.audit()
    assert llm.llm_engine.stats().num_resident_adapters == 1


def test_steps_go_on_while_an_adapter_is_read_back(make_llm, oracle, adapters, monkeypatch):
    engine = make_llm(max_cpu_loras=1).llm_engine
    engine.add_request("0", PROMPT, greedy(1), lora_request=adapters[0])
    engine.add_request("1", PROMPT, greedy(), lora_request=adapters[1])
    engine.add_request("2", PROMPT, greedy())
    may_read, read = threading.Event(), AdapterLoader.read
    monkeypatch.setattr(AdapterLoader, "read", lambda *given: may_read.wait(60) and read(*given))
    while engine.get_num_unfinished_requests() > 1:
        engine.step()
    may_read.set()
    oracle.check(finished(engine), adapters[1:2])


def test_a_pin_whose_files_are_gone_is_dropped(make_llm, oracle, adapters, tmp_path, caplog):
    sizes = [make_llm().llm_engine.lora_manager.resolve(one).num_bytes for one in adapters]
    llm = make_llm(max_cpu_lora_bytes=sizes[0] + sizes[2])
    for adapter in copy_adapter(adapters[0], tmp_path / "a"), adapters[1], adapters[2]:
        llm.add_lora(adapter)
    os.rename(tmp_path / "a", tmp_path / "b")
    llm.pin_lora(1)
    oracle.check(llm.generate(PROMPT, greedy(50), lora_request=adapters[2]), adapters[2:])
    assert "[1] are no longer pinned" in caplog.text and 1 not in llm.list_loras()


@pytest.mark.parametrize("seed", range(6))
def test_random_traffic(make_llm, oracle, adapters, seed):
    rng = random.Random(seed)
    llm = make_llm(max_loras=2, max_cpu_loras=rng.choice([2, 3, None]))
    engine, sent, outputs, pinned = llm.llm_engine, {}, [], set()
    for index in range(120):
        lora_id, action = rng.randrange(4), rng.choice("rrrrsssapddx")
        adapter = under(lora_id, rng.choice(adapters))
        try:
            if action == "r":
                engine.add_request(str(index), PROMPT[:18], greedy(3), lora_request=adapter)
                sent[str(index)] = adapter
            elif action == "a":
                engine.add_lora(adapter)
            elif action == "p":
                engine.pin_lora(lora_id)
                pinned.add(lora_id)
            elif action == "d":
                engine.remove_lora(lora_id)
                pinned.discard(lora_id)
                assert lora_id not in engine.list_loras()
            elif action == "x" and sent:
                engine.abort_request(sent.popitem()[0])
            else:
                outputs += engine.step()
        except ValueError as error:
            assert "Pinned ids" in str(error) or "add_lora first" in str(error)
        engine.audit()
        assert pinned <= engine.list_loras() and engine.stats().num_resident_adapters <= 2
    done = {o.request_id: o for o in outputs + drain(engine) if o.finished}
    oracle.check([done[request_id] for request_id in sent], sent.values())
    for lora_id in range(4):
        engine.remove_lora(lora_id)
    check_idle(engine)
    assert not engine.stats().num_resident_adapters


def test_a_call_that_fails_keeps_no_lease(llm, adapters):
    with pytest.raises(ValueError, match="Prompt 2"):
        llm.generate([PROMPT, PROMPT, ""], greedy(), lora_request=adapters)
    with pytest.raises(ValueError, match="empty"):
        llm.llm_engine.add_request("0", "", greedy(), lora_request=adapters[0])
    check_idle(llm.llm_engine)


def test_a_leased_adapter_outlasts_idle_ones_in_a_full_cache(make_llm, oracle, adapters, tmp_path):
    llm, own = make_llm(max_cpu_loras=2), copy_adapter(adapters[0], tmp_path / "a")
    llm.enqueue(PROMPT, greedy(), lora_request=own)
    shutil.rmtree(own.path)
    assert llm.add_lora(adapters[1]) and llm.add_lora(adapters[2])
    oracle.check(llm.wait_for_completion(), adapters[:1])


@pytest.mark.parametrize(
    ("owner", "method"),
    [(BlockPool, "release"), (HostAdapters, "evict"), (Residency, "evict"), (Scheduler, "remove")],
)
def test_the_audit_finds_a_leak(llm, adapters, monkeypatch, owner, method):
    monkeypatch.setattr(owner, method, lambda *_: None)
    llm.generate(PROMPT, greedy(1), lora_request=adapters[0])
    with pytest.raises(AssertionError):
        llm.llm_engine.audit()


def test_two_pins_move_to_new_content_in_one_call(make_llm, oracle, adapters, model, tmp_path):
    llm = make_llm(max_loras=2)
    for lora_id in 1, 2:
        llm.add_lora(adapters[lora_id - 1])
        llm.pin_lora(lora_id)
    new = [under(1, adapters[2]), under(2, save_adapter(model, tmp_path, 7))]
    oracle.check(llm.generate([PROMPT] * 2, greedy(), lora_request=new), new)
    check_idle(llm.llm_engine)


@pytest.mark.parametrize("method", ["_hold", "_unhold"])
def test_ctrl_c_as_a_lease_begins_or_ends_leaks_none(llm, adapters, monkeypatch, method):
    original = getattr(LoRAManager, method)

    def interrupted(*given):
        signal.raise_signal(signal.SIGINT) if method == "_unhold" else None
        result = original(*given)
        signal.raise_signal(signal.SIGINT) if method == "_hold" else None
        return result

    monkeypatch.setattr(LoRAManager, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.generate([PROMPT] * 3, greedy(), lora_request=adapters)
    check_idle(llm.llm_engine)
