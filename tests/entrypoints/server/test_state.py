"""Names across evictions, restarts and crashes."""

import errno
import hashlib
import json
import logging
import os
import random
import shutil
import stat
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support import copy_adapter, edit_json
from tests.support.brakes import Brake, wait_until
from tests.support.serving import (
    as_a_process,
    check_error,
    lora_flags,
    on_a_thread,
    read_arguments,
    receive,
)
from vllm_lora.entrypoints.server.settings import UPDATING_VARIABLE
from vllm_lora.entrypoints.server.state.copies import Copies
from vllm_lora.entrypoints.server.state.folder import StateFolder, open_state
from vllm_lora.entrypoints.server.state.records import Records
from vllm_lora.lora.loader import AdapterLoader
from vllm_lora.lora.request import LoRARequest

SAMPLE = Path(__file__).with_name("state_format_1")
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
REQUEST = {"prompt": "the fox", "temperature": 0, "max_tokens": 8}


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def start(model, state):
    return lambda *flags, **options: on_a_thread(
        model, "--enable-lora", "--state-dir", state, *flags, **options
    )


def ask(server, name):
    return server.call("/v1/completions", REQUEST | {"model": name})


def size_of(adapter):
    return sum(Path(adapter.path, name).stat().st_size for name in (CONFIG, WEIGHTS))


def weights_of(adapter):
    return Path(adapter.path, WEIGHTS).read_bytes()


def copied_weights(state):
    return {path.read_bytes() for path in state.glob(f"adapters/*/{WEIGHTS}")}


def record_of(state, name):
    return state / "names" / f"{hashlib.sha256(name.encode()).hexdigest()}.json"


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("state", ["none"])
@pytest.mark.parametrize("fate", ["changed", "deleted"])
def test_an_evicted_name_outlives_its_folder(start, peft, adapters, tmp_path, fate):
    flagged, loaded = (copy_adapter(a, tmp_path / a.name) for a in adapters[:2])
    with start(*lora_flags([flagged]), "--max-cpu-loras=1") as server:
        assert server.load("loaded", loaded.path).status == 200
        assert server.load("other", adapters[2].path).status == 200
        for path in flagged.path, loaded.path:
            copy_adapter(adapters[2], path) if fate == "changed" else shutil.rmtree(path)
        assert server.text("rank3") == peft(adapters[0])
        assert server.text("loaded") == peft(adapters[1])


def test_a_replaced_versions_copy_lasts_as_long_as_its_request(
    start, state, peft, adapters, tmp_path
):
    with start("--max-cpu-loras=1") as server:
        server.load("a", copy_adapter(adapters[0], tmp_path / "a").path)
        with Brake(server.engine, "process_input") as checks:
            waiting = server.send("/v1/completions", REQUEST | {"model": "a"})
            checks.wait()
            own = copy_adapter(adapters[1], tmp_path / "a")
            assert server.load("a", own.path, load_inplace=True).status == 200
            assert copied_weights(state) == set(map(weights_of, adapters[:2]))
        assert receive(waiting).json["choices"][0]["text"] == peft(adapters[0])
        wait_until(lambda: len(os.listdir(state / "adapters")) == 1)
        assert server.unload("a").status == 200 and not os.listdir(state / "adapters")


def test_a_restart_keeps_loads_replacements_and_unloads(
    start, state, peft, adapters, tmp_path, caplog
):
    caplog.set_level(logging.INFO)
    own, flags = copy_adapter(adapters[2], tmp_path / "own"), lora_flags(adapters)
    with start(*flags) as server:
        assert server.load("team/é", own.path).status == 200
        assert server.load("brief", adapters[0].path).status == 200
        assert server.load("rank3", adapters[1].path, load_inplace=True).status == 200
        assert server.unload("rank16").status == server.unload("brief").status == 200
        cards = {card.id: card.root for card in server.client.models.list()}
    shutil.rmtree(own.path)
    for _ in range(2):
        with start(*flags) as server:
            assert {card.id: card.root for card in server.client.models.list()} == cards
            assert server.text("team/é") == server.text("rank40") == peft(adapters[2])
            assert server.text("rank3") == peft(adapters[1])
            check_error(ask(server, "rank16"), 404)
            check_error(server.unload("brief"), 404)
            # A start-up script's unload succeeds at every start.
            assert [server.unload("rank16").status for _ in range(2)] == [200, 404]
    assert "2 in all: 'rank3', 'team/é'" in caplog.text and "records: 'rank16'" in caplog.text
    assert stat.S_IMODE(state.stat().st_mode) == 0o700
    assert copied_weights(state) == set(map(weights_of, adapters[1:]))


def test_a_restored_name_is_read_at_first_use_and_takes_its_own_content_again(
    start, model, peft, adapters, tmp_path
):
    with start() as server:
        server.load("a", adapters[0].path)
    same, scaled, worded = (copy_adapter(adapters[0], tmp_path / name).path for name in "abc")
    edit_json(Path(same, CONFIG), base_model_name_or_path=f"elsewhere/{Path(model).name}")
    edit_json(Path(scaled, CONFIG), lora_alpha=9)
    Path(worded, "chat_template.jinja").write_text("{{ messages[0].content }}")
    with Brake(AdapterLoader, "read") as reads, start() as server:
        assert server.names() == ["base", "a"] and reads.num_reached == 0
    with start() as server:
        for path in scaled, worded, adapters[1].path:
            check_error(server.load("a", path), 400, "already loaded", "load_inplace")
        assert server.load("a", same).status == server.load("a", adapters[0].path).status == 200
        assert server.text("a") == peft(adapters[0])
        assert server.load("a", adapters[1].path, load_inplace=True).status == 200
        check_error(server.load("a", adapters[1].path), 400, "already loaded")


@pytest.mark.parametrize("change", ["path", "content", "added", "removed", "missing", "broken"])
def test_a_changed_flag_wins_and_a_failing_one_does_not(
    start, state, peft, adapters, tmp_path, change, caplog
):
    caplog.set_level(logging.INFO)
    path = copy_adapter(adapters[0], tmp_path / "flag").path
    flags = "--lora-modules", f"a={path}", f"b={path}"
    with start(*() if change == "added" else flags) as server:
        assert server.load("a", adapters[1].path, load_inplace=True).status == 200
        server.unload("b")
    expected = {"a": adapters[0], "b": adapters[0]}
    if change == "path":
        flags = "--lora-modules", f"a={adapters[0].path}", f"b={adapters[0].path}"
    elif change == "content":
        copy_adapter(adapters[2], path)
        expected = {"a": adapters[2], "b": adapters[2]}
    elif change == "removed":
        flags, expected = (), {}
    elif change != "added":
        shutil.rmtree(path) if change == "missing" else Path(path, WEIGHTS).write_bytes(b"half")
        expected = {"a": adapters[1]}
    with start(*flags) as server:
        assert server.names() == ["base", *expected]
        assert all(server.text(name) == peft(adapter) for name, adapter in expected.items())
    stands = change in ("missing", "broken")
    assert record_of(state, "a").exists() == stands
    assert ("of 'a' stands" if stands else "of 'a' is dropped") in caplog.text


def test_a_flag_is_compared_with_what_it_held_when_the_record_was_made(
    start, peft, adapters, tmp_path
):
    flags = lora_flags([copy_adapter(adapters[0], tmp_path / "flag")])
    with start(*flags) as server:
        copy_adapter(adapters[1], tmp_path / "flag")
        assert server.load("rank3", adapters[2].path, load_inplace=True).status == 200
    with start(*flags) as server:
        assert server.text("rank3") == peft(adapters[2])


def test_a_relative_flag_is_unchanged_from_another_working_directory(
    start, peft, adapters, tmp_path, monkeypatch
):
    for release in "12":
        copy_adapter(adapters[0], tmp_path / release / "flag")
    monkeypatch.chdir(tmp_path / "1")
    with start("--lora-modules", "a=./flag") as server:
        assert server.load("a", adapters[1].path, load_inplace=True).status == 200
    for folder, path in ("", tmp_path / "1" / "flag"), ("2", "./flag"), ("", "./flag"):
        monkeypatch.chdir(tmp_path / folder)
        with start("--lora-modules", f"a={path}") as server:
            assert server.text("a") == peft(adapters[1])


def test_a_hub_flag_wins_once_it_has_a_new_commit(start, peft, adapters, tmp_path, hub):
    hub.publish("org/a", adapters[0].path)
    flags = "--lora-modules", "a=org/a", "--download-dir", tmp_path / "downloads"
    with start(*flags) as server:
        assert server.load("b", "org/a").status == 200
        assert server.load("a", adapters[1].path, load_inplace=True).status == 200
    with start(*flags) as server:
        assert server.text("a") == peft(adapters[1])
    hub.publish("org/a", adapters[2].path)
    shutil.rmtree(tmp_path / "downloads")
    with start(*flags) as server:
        assert (server.text("a"), server.text("b")) == (peft(adapters[2]), peft(adapters[0]))


def test_a_start_that_fails_drops_no_record(start, peft, adapters, tmp_path):
    with start() as server:
        server.load("a", adapters[1].path)
    with pytest.raises(ValueError, match="not found"), start("--lora-modules", "a=/no/such/folder"):
        pass
    with start() as server:
        assert server.text("a") == peft(adapters[1])


@pytest.mark.parametrize("damage", ["record", "other's record", "weights", "config", "copy"])
def test_damage_is_an_error_and_never_older_weights(start, state, peft, adapters, tmp_path, damage):
    copy_adapter(adapters[0], tmp_path / "root" / "a")
    flags = "--lora-dir", tmp_path / "root", "--lora-modules", f"a={adapters[0].path}"
    with start(*flags) as server:
        server.load("a", adapters[1].path, load_inplace=True)
        server.load("b", adapters[2].path)
    record = record_of(state, "a")
    copy = state / "adapters" / json.loads(record.read_text())["copy"]
    if "record" in damage:
        record.write_bytes(b'{"na' if damage == "record" else record_of(state, "b").read_bytes())
    elif damage == "weights":
        (copy / WEIGHTS).write_bytes(weights_of(adapters[1])[:-2] + b"\0\0")
    elif damage == "config":
        edit_json(copy / CONFIG, lora_alpha=1)
    else:
        shutil.rmtree(copy)
    with start(*flags) as server:
        for _ in range(2):
            check_error(ask(server, "a"), 500, "damaged", "Load it again")
        assert server.text("b") == peft(adapters[2]) and copy.exists() == (damage != "copy")
        assert server.load("a", adapters[1].path).status == 200
        assert server.text("a") == peft(adapters[1])
    with start(*flags) as server:
        assert server.text("a") == peft(adapters[1])


def test_unloading_a_damaged_name_deletes_what_it_may_have_needed(start, state, adapters):
    with start() as server:
        server.load("a", adapters[1].path)
    record_of(state, "a").write_text("[]")
    with start() as server:
        assert copied_weights(state) == {weights_of(adapters[1])}
        assert server.unload("a").status == 200 and not copied_weights(state)
        check_error(ask(server, "a"), 404)


def test_a_copy_has_the_tokenizer_from_the_folder_above(start, model, peft, adapters, tmp_path):
    copy_adapter(adapters[0], tmp_path / "out" / "sql")
    (tmp_path / "out/sql" / WEIGHTS).unlink()
    torch.save(load_file(f"{adapters[0].path}/{WEIGHTS}"), tmp_path / "out/sql/adapter_model.bin")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = {"default": "own {{ messages[0].content }}", "tool_use": "tools"}
    tokenizer.save_pretrained(tmp_path / "out")
    with start() as server:
        assert server.load("a", tmp_path / "out").status == 200
    shutil.rmtree(tmp_path / "out")
    with start() as server:
        body = {"model": "a", "messages": [{"role": "user", "content": "fox"}]}
        tokens = server.call("/tokenize", body).json["tokens"]
        assert tokenizer.decode(tokens) == "own fox" and server.text("a") == peft(adapters[0])


def test_the_disk_bound(start, state, peft, adapters):
    bound = f"--max-state-bytes={size_of(adapters[0]) + size_of(adapters[2]) - 1}"
    with start(bound, "--max-cpu-loras=1") as server:
        assert server.load("a", adapters[0].path).status == 200
        for name in "ab":
            refusal = server.load(name, adapters[2].path, load_inplace=True)
            check_error(refusal, 507, "--max-state-bytes")
        assert server.names() == ["base", "a"] and server.text("a") == peft(adapters[0])
        assert server.unload("a").status == server.load("b", adapters[2].path).status == 200
        assert server.load("c", adapters[2].path).status == 200  # Equal files share a copy.
        assert copied_weights(state) == {weights_of(adapters[2])}
    with start("--max-state-bytes=0", *lora_flags(adapters[:1])) as server:
        assert (server.text("b"), server.text("rank3")) == (peft(adapters[2]), peft(adapters[0]))
        assert copied_weights(state) == {weights_of(adapters[2])}


def test_the_default_bound_is_half_of_what_could_be_used(tmp_path, monkeypatch):
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy" / WEIGHTS).write_bytes(bytes(100))
    usage = shutil.disk_usage(tmp_path)._replace(free=900)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert Copies(tmp_path, None, is_durable=True).max_bytes == 500


def test_files_that_change_before_they_are_copied_are_refused(start, state, adapters, tmp_path):
    own = copy_adapter(adapters[0], tmp_path / "own")
    with start() as server, ThreadPoolExecutor() as pool:
        with Brake(Copies, "_write") as writes:
            load = pool.submit(server.load, "a", own.path)
            writes.wait()
            copy_adapter(adapters[1], own.path)
        check_error(load.result(), 400, own.path, "changed")
        assert server.names() == ["base"] and not os.listdir(state / "adapters")


def test_a_download_that_goes_before_it_is_copied_is_fetched_again(
    start, peft, adapters, tmp_path, hub
):
    hub.publish("org/a", adapters[0].path)
    with start("--download-dir", tmp_path / "downloads") as server, ThreadPoolExecutor() as pool:
        with Brake(Copies, "_write") as writes:
            load = pool.submit(server.load, "a", "org/a")
            writes.wait()
            shutil.rmtree(tmp_path / "downloads")
        assert load.result().status == 200 and server.text("a") == peft(adapters[0])


def test_a_hang_up_leaves_memory_and_disk_agreeing(start, peft, adapters):
    with start() as server:
        server.load("a", adapters[0].path)
        body = {"lora_name": "a", "lora_path": adapters[1].path, "load_inplace": True}
        with Brake(Records, "write") as writes:
            connection = server.send("/v1/load_lora_adapter", body)
            writes.wait()
            connection.close()
            wait_until(lambda: server.engine.stats().num_leases == 0)
            assert server.text("a") == peft(adapters[0])
        wait_until(lambda: server.text("a") == peft(adapters[1]))
    with start() as server:
        assert server.text("a") == peft(adapters[1])


@contextmanager
def before_each_disk_operation(hook):
    lock = threading.RLock()

    def hooked(operation):
        def call(*arguments, **options):
            with lock:
                hook(operation.__name__)
                return operation(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in "fsync", "replace", "rename", "unlink", "rmdir", "mkdir":
            patch.setattr(os, name, hooked(getattr(os, name)))
        yield


def write_out(image, folder):
    for path, content in image.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return folder


def stored_weights(folder, model):
    """What a start would find there: the weights of each recorded name, or None for an unload."""
    opened = StateFolder(folder, model, None)
    records, faults = opened.names.read()
    opened.close()
    assert not faults
    return {r.name: r.copy and opened.copies.verified(r.copy).weights.read_bytes() for r in records}


@pytest.mark.parametrize("seed", range(3))
def test_a_crash_at_any_disk_operation_leaves_the_old_or_the_new(
    start, state, model, peft, adapters, tmp_path, seed
):
    rng, flags = random.Random(seed), ("--lora-modules", f"a={adapters[0].path}")
    meaning, crashes, images = {"a": adapters[0]}, [], []

    def crash(_):
        images.append(contents(state))

    def as_weights(meant):
        return {name: weights_of(adapter) for name, adapter in meant.items()}

    def after_a_restart(folder):
        found = {"a": weights_of(adapters[0])} | stored_weights(folder, model)
        return {name: weights for name, weights in found.items() if weights}

    with before_each_disk_operation(crash), start(*flags) as server:
        for _ in range(10):
            before, name = meaning, rng.choice("abc")
            if name in meaning and rng.random() < 0.4:
                meaning = {other: meaning[other] for other in meaning if other != name}
                assert server.unload(name).status == 200
            else:
                meaning = meaning | {name: rng.choice(adapters)}
                assert server.load(name, meaning[name].path, load_inplace=True).status == 200
            crashes += [(image, [before, meaning]) for image in images]
            crashes.append((contents(state), [meaning]))
            images.clear()
    assert len(crashes) > 50
    for number, (image, allowed) in enumerate(crashes):
        folder = write_out(image, tmp_path / str(number))
        assert after_a_restart(folder) in map(as_weights, allowed)
    for number in rng.sample(range(len(crashes)), 4):
        image, allowed = crashes[number]
        folder = write_out(image, tmp_path / f"served-{number}")
        with on_a_thread(model, "--enable-lora", *flags, "--state-dir", folder) as server:
            texts = {name: server.text(name) for name in server.names()[1:]}
            assert texts in [{name: peft(one) for name, one in meant.items()} for meant in allowed]
            assert len(os.listdir(folder / "adapters")) == len(set(texts.values()))
            assert not list(folder.rglob("*.draft"))


def test_everything_is_synced_before_it_is_named_and_before_the_200(start, state, adapters):
    events = []
    with start() as server, pytest.MonkeyPatch.context() as patch:
        fsync = os.fsync
        patch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
        with before_each_disk_operation(lambda op: op.startswith("re") and events.append(op)):
            assert server.load("a", adapters[0].path).status == 200
    [copy] = state.glob("adapters/*")
    rest = copy, "rename", copy.parent, record_of(state, "a"), "replace", state / "names"
    assert set(events[:2]) == {path.stat().st_ino for path in copy.iterdir()}
    assert events[2:] == [one if isinstance(one, str) else one.stat().st_ino for one in rest]


@pytest.mark.parametrize("action", ["load", "unload"])
def test_a_write_that_fails_at_any_point_changes_nothing(
    start, state, model, peft, adapters, action
):
    with start("--lora-modules", f"a={adapters[2].path}", "--max-cpu-loras=1") as server:
        server.load("a", adapters[0].path, load_inplace=True)
        for failing in range(50):
            calls, number = [], (errno.ENOSPC, errno.EIO)[failing % 2]

            def fail(operation, calls=calls, failing=failing, number=number):
                if operation in ("fsync", "replace", "rename"):
                    calls.append(operation)
                    if len(calls) == failing + 1:
                        raise OSError(number, os.strerror(number))

            with before_each_disk_operation(fail):
                if action == "load":
                    response = server.load("a", adapters[1].path, load_inplace=True)
                else:
                    response = server.unload("a")
            if len(calls) <= failing:
                break
            check_error(response, 507 if number == errno.ENOSPC else 500, "--state-dir")
            assert server.text("a") == peft(adapters[0])
            image = write_out(contents(state), state.with_name(f"image-{failing}"))
            assert stored_weights(image, model) == {"a": weights_of(adapters[0])}
            assert len(os.listdir(state / "adapters")) == 1
        assert response.status == 200 and failing >= 3


@pytest.mark.slow
def test_sigkill_among_loads_loses_none_that_was_answered(model, state, peft, adapters, tmp_path):
    words = "-m", "vllm_lora", "serve", model, "--enable-lora", "--state-dir", state
    variables, answered = {UPDATING_VARIABLE: "1"}, []

    def keep_loading(server):
        with suppress(OSError):
            for number in range(10**6):
                assert server.load(f"n{number}", adapters[number % 3].path).status == 200
                answered.append(number)

    with (
        as_a_process(tmp_path / "log", *words, **variables) as server,
        ThreadPoolExecutor() as pool,
    ):
        loading = pool.submit(keep_loading, server)
        try:
            wait_until(lambda: len(answered) > 6)
            assert server.unload("n0").status == 200
            fingerprint = ask(server, "n1").json["system_fingerprint"]
        finally:
            server.process.kill()
        loading.exception()
    with as_a_process(tmp_path / "log", *words, **variables) as server:
        numbers = sorted(int(name[1:]) for name in server.names()[1:])
        assert numbers in (answered[1:], [*answered[1:], len(answered)])
        for number in *numbers[:3], *numbers[-2:]:
            assert server.text(f"n{number}") == peft(adapters[number % 3])
        assert ask(server, "n1").json["system_fingerprint"] == fingerprint


def test_the_sample_of_format_1(start, state, peft, tmp_path, caplog):
    """The sample is never to be written again: every later release must read it as it is."""
    shutil.copytree(SAMPLE, state)
    copy = state / "adapters" / json.loads(record_of(state, "team/sql").read_text())["copy"]
    expected = peft(LoRARequest("sql", 1, shutil.copytree(copy, tmp_path / "sql")))
    listing = "".join(
        f"{hashlib.sha256(content).hexdigest()}  {name}\n"
        for name, content in sorted(contents(copy).items())
    )
    assert hashlib.sha256(listing.encode()).hexdigest() == copy.name
    (tmp_path / "root" / "ner").mkdir(parents=True)
    [record] = state.glob("folders/*")
    record.write_text(record.read_text().replace("/srv/lora-dir", str(tmp_path / "root")))
    flags = "--lora-modules", "replaced=/srv/adapters/old", "unloaded=/srv/adapters/old"
    with start(*flags, "--lora-dir", tmp_path / "root") as server:
        assert server.names() == ["base", "replaced", "team/sql", "ner"]
        assert [server.text(name) for name in server.names()[1:]] == [expected] * 3
        assert server.client.models.retrieve("team/sql").root == "/srv/adapters/sql"
    assert "written for the model '/srv/models/tiny'" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("state.json", '{"version": 2, "model": "m"}', "format version 2"),
        ("state.json", '{"theirs": 1}', "neither empty nor a state folder"),
        ("state.json", '{"vers', "not valid JSON"),
        ("notes.txt", "mine", "neither empty nor a state folder"),
    ],
)
def test_a_folder_that_is_not_format_1_is_left_alone(start, state, name, content, message):
    image = {Path(name): content.encode(), Path("adapters/mine/file"): b"kept"}
    write_out(image, state)
    with pytest.raises(ValueError, match=f"{message}.*--state-dir"), start():
        pass
    assert contents(state) == image


def open_default(model, *flags, is_updating=True):
    return open_state(read_arguments(model, *flags)[1], model, is_updating)


def test_the_lock(start, model, adapters, tmp_path, monkeypatch, caplog):
    with start() as server:
        with pytest.raises(ValueError, match=r"another server.*--state-dir"), start(updating=False):
            pass
        assert server.load("a", adapters[0].path).status == 200
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    first = open_default(model)
    with pytest.raises(ValueError, match=r"another server.*--state-dir"):
        open_default(model)
    second = open_default(model, is_updating=False)
    assert second.names.folder is None and "No names are restored" in caplog.text
    second.close(), first.close()
    open_default(model).close()


def test_the_default_place_is_by_model_and_address(model, tmp_path, monkeypatch):
    def place(*words):
        opened = open_default(*words)
        opened.close()
        return opened.folder

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    usual = place(model)
    assert (usual.parents[1], usual.name) == (tmp_path / "vllm-lora", "8000")
    assert usual.parent.name.startswith(Path(model).name)
    assert place(os.path.relpath(model)) == place(f"{model}/") == usual
    others = place(model, "--port=1"), place(model, "--uds=a"), place(model, "--uds=b")
    assert len({usual, *others, place("org/a"), place("other/a")}) == 6
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", "")
    assert place(model).parents[1] == tmp_path / ".local/state/vllm-lora"
    monkeypatch.setenv("XDG_STATE_HOME", str(usual / "state.json"))
    with pytest.raises(ValueError, match="--state-dir"):
        place(model)


@pytest.mark.parametrize("flags", [(), ("--state-dir", "none")])
def test_without_a_state_folder_nothing_outlives_the_server(
    model, adapters, tmp_path, monkeypatch, flags
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    running = open_default(model, "--port=0")
    write_out(contents(running.folder), killed := tmp_path / "vllm-lora-copies-killed")
    with on_a_thread(model, "--enable-lora", *flags) as server:
        assert server.load("a", adapters[0].path).status == 200
        assert running.folder.exists() and not killed.exists()
    running.close()
    assert not list(tmp_path.glob("vllm-lora*"))


def test_with_no_disk_at_all_the_flags_are_still_served(model, peft, adapters, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.devnull)
    with on_a_thread(model, *lora_flags(adapters[:1])) as server:
        assert server.text("rank3") == peft(adapters[0])
        check_error(server.load("a", adapters[1].path), 507, "--state-dir")


def test_no_state_without_lora(model, state):
    with on_a_thread(model, "--state-dir", state):
        assert not state.exists()
