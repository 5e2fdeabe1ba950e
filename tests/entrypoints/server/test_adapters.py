import asyncio
import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import huggingface_hub
import openai
import pytest

from tests.support import copy_adapter, edit_json
from tests.support.brakes import Brake, held_steps, wait_until
from tests.support.serving import check_error, lora_flags, on_a_thread, receive
from vllm_lora.entrypoints.server.names import folders
from vllm_lora.entrypoints.server.names.lora_dir import LoraDir
from vllm_lora.lora.loader import AdapterLoader

REQUEST = {"prompt": "the fox", "temperature": 0, "max_tokens": 8}


@pytest.fixture
def empty(model):
    with on_a_thread(model, "--enable-lora") as endpoint:
        yield endpoint


def num_in_memory(server):
    asyncio.run(server.engine.audit())
    return server.engine.stats().num_cached_adapters


def test_models_lists_the_base_first_and_two_names_may_share_a_path(model, peft, adapters):
    path = adapters[0].path
    entry = json.dumps({"name": "org/b", "path": path, "base_model_name": "alias"})
    flags = "--enable-lora", "--lora-modules", f"a={path}", entry
    with on_a_thread(model, *flags, "--served-model-name", "main", "alias") as server:
        cards = [(c.id, c.parent, c.root, c.max_model_len) for c in server.client.models.list()]
        assert cards == [
            ("main", None, model, 256),
            ("alias", None, model, 256),
            ("a", "main", path, None),
            ("org/b", "alias", path, None),
        ]
        assert server.call("/models").json == server.call("/v1/models").json
        assert server.call("/v1/models/").json == server.call("/v1/models").json
        assert server.client.models.retrieve("org/b").root == path
        check_error(server.call("/v1/models/c"), 404, "The model `c` does not exist.")
        assert server.text("a") == server.text("org/b") == peft(adapters[0])
        assert server.text("alias") == peft(None)
        assert server.call("/v1/completions", REQUEST).json["model"] == "main"
        assert num_in_memory(server) == 1
        assert server.unload("a").status == 200
        assert num_in_memory(server) == 1 and server.text("org/b") == peft(adapters[0])


def test_load_use_and_unload(empty, peft, adapters):
    response = empty.load("sql", adapters[0].path)
    assert response.text == "Success: LoRA adapter 'sql' added successfully."
    assert response.getheader("Content-Type").startswith("text/plain")
    assert empty.names() == ["base", "sql"] and empty.text("sql") == peft(adapters[0])
    check_error(empty.load("sql", adapters[1].path), 400, "already loaded", "load_inplace")
    assert empty.unload("sql").text == "Success: LoRA adapter 'sql' removed successfully."
    assert empty.names() == ["base"] and num_in_memory(empty) == 0
    with pytest.raises(openai.NotFoundError, match="The model `sql` does not exist"):
        empty.text("sql")
    check_error(empty.unload("sql"), 404, "sql")
    check_error(empty.unload("base"), 400, "base model")


def test_a_load_is_checked_in_full(empty, adapters, tmp_path):
    good, wrong = adapters[0].path, copy_adapter(adapters[0], tmp_path / "wrong").path
    edit_json(tmp_path / "wrong" / "adapter_config.json", r=5)
    check_error(empty.load("a", wrong), 400, "rank")
    check_error(empty.load("a", tmp_path / "nothing"), 404, "not found")
    check_error(empty.load("base", good, load_inplace=True), 400, "base model")
    check_error(empty.load("a", good, is_3d_lora_weight=True), 400, "is_3d_lora_weight")
    for name in "", " a", "a\nb", "a" * 2000:
        check_error(empty.load(name, good), 400, "lora_name")
    for path in "", " ":
        check_error(empty.load("a", path), 400, "lora_path")
    for path in "/a\0b", "/" + "a" * 4000:
        assert empty.load("a", path).status in (400, 404)
    assert empty.names() == ["base"] and num_in_memory(empty) == 0


def test_the_routes_need_the_variable_and_lora(model, adapters):
    with on_a_thread(model, *lora_flags(adapters), updating=False) as server:
        for response in server.load("a", adapters[0].path), server.unload("rank3"):
            check_error(response, 404, "VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    with on_a_thread(model) as server:
        check_error(server.load("a", adapters[0].path), 400, "--enable-lora")


@pytest.mark.parametrize("is_same_folder", [False, True])
def test_requests_finish_on_the_version_they_began_with(
    model, peft, adapters, tmp_path, is_same_folder
):
    old, body = copy_adapter(adapters[0], tmp_path / "old"), REQUEST | {"model": "rank3"}
    with on_a_thread(model, *lora_flags([old]), "--max-num-seqs=1") as server:
        engine = server.engine
        with Brake(
            engine, "process_input", lambda _, prompt, *__: "prompt_token_ids" in prompt
        ) as checks:
            unchecked = server.send("/v1/completions", body | {"prompt": peft.encode("the fox")})
            checks.wait()
            with held_steps(engine) as steps:
                running, waiting = (server.send("/v1/completions", body) for _ in range(2))
                steps.allow(2)
                new = copy_adapter(adapters[1], tmp_path / ("old" if is_same_folder else "new"))
                assert server.load("rank3", new.path, load_inplace=True).status == 200
            assert server.text("rank3") == peft(adapters[1])
            assert num_in_memory(server) == 2
        for connection in running, waiting, unchecked:
            assert receive(connection).json["choices"][0]["text"] == peft(adapters[0])
        wait_until(lambda: num_in_memory(server) == 1)
        assert server.client.models.retrieve("rank3").root == new.path


def test_a_failed_replacement_leaves_the_old_version_serving(empty, peft, adapters, tmp_path):
    own = copy_adapter(adapters[0], tmp_path / "own")
    assert empty.load("a", own.path).status == 200
    assert empty.load("a", own.path, load_inplace=True).status == 200  # The same content.
    (tmp_path / "own" / "adapter_model.safetensors").write_bytes(b"half a file")
    check_error(empty.load("a", own.path, load_inplace=True), 400, "adapter_model.safetensors")
    assert empty.text("a") == peft(adapters[0])
    shutil.rmtree(own.path)
    check_error(empty.load("a", own.path, load_inplace=True), 404)
    assert empty.text("a") == peft(adapters[0])


def test_with_memory_full_an_idle_adapter_goes_before_a_replaced_one(
    model, peft, adapters, tmp_path
):
    old, body = copy_adapter(adapters[0], tmp_path / "old"), REQUEST | {"model": "rank3"}
    with on_a_thread(model, *lora_flags([old, adapters[2]]), "--max-cpu-loras=2") as server:
        assert server.text("rank40") == peft(adapters[2])
        with Brake(server.engine, "process_input") as checks:
            waiting = server.send("/v1/completions", body)
            checks.wait()
            shutil.rmtree(old.path)
            own = copy_adapter(adapters[1], tmp_path / "own")
            assert server.load("rank3", own.path, load_inplace=True).status == 200
        assert receive(waiting).json["choices"][0]["text"] == peft(adapters[0])

        assert server.text("rank3") == peft(adapters[1])
        (tmp_path / "own" / "adapter_model.safetensors").write_bytes(b"half a file")
        check_error(server.load("rank3", own.path, load_inplace=True), 400)
        assert server.text("rank40") == peft(adapters[2])
        assert server.load("other", adapters[0].path).status == 200
        assert server.text("rank3") == peft(adapters[1])


def test_unloading_a_name_keeps_content_that_another_has(model, peft, adapters, tmp_path):
    path = copy_adapter(adapters[0], tmp_path / "own").path
    flags = "--enable-lora", "--max-cpu-loras=1", "--lora-modules", f"a={path}", f"b={path}"
    with on_a_thread(model, *flags) as server:
        shutil.rmtree(path)
        assert server.unload("b").status == 200 and server.text("a") == peft(adapters[0])
        assert server.unload("a").status == 200 and num_in_memory(server) == 0


def test_slow_listings_and_downloads_hold_up_no_folder(model, peft, adapters, tmp_path, hub):
    copy_adapter(adapters[0], tmp_path / "root" / "a")
    hub.publish("org/b", adapters[1].path)
    flags = "--enable-lora", "--lora-dir", tmp_path / "root", "--download-dir", tmp_path
    with on_a_thread(model, *flags) as server, ThreadPoolExecutor(20) as pool:
        with (
            Brake(os, "scandir", lambda path: path == tmp_path / "root") as scans,
            Brake(huggingface_hub, "hf_hub_download") as files,
        ):
            listings = [pool.submit(server.names) for _ in range(12)]
            loads = [pool.submit(server.load, f"b{index}", "org/b") for index in range(6)]
            scans.wait(), files.wait(4)
            assert server.text("a") == peft(adapters[0])
            assert server.client.models.retrieve("a").parent == "base"
            assert scans.num_reached == 1
        assert all(listing.result()[-1] == "a" for listing in listings)
        assert [load.result().status for load in loads] == [200] * 6


def test_of_two_loads_under_one_name_one_wins(empty, peft, adapters):
    with ThreadPoolExecutor() as pool:
        with Brake(AdapterLoader, "read") as reads:
            loads = [pool.submit(empty.load, "a", adapter.path) for adapter in adapters[:2]]
            reads.wait(2)
        statuses = [load.result().status for load in loads]
    assert sorted(statuses) == [200, 400] and num_in_memory(empty) == 1
    assert empty.text("a") == peft(adapters[statuses.index(200)])


def test_more_names_than_memory(model, peft, adapters, tmp_path):
    copies = [copy_adapter(adapter, tmp_path / adapter.name) for adapter in adapters]
    with on_a_thread(model, *lora_flags(copies), "--max-cpu-loras=1") as server:
        with ThreadPoolExecutor(6) as pool:
            texts = list(pool.map(server.text, [adapter.name for adapter in adapters] * 2))
        assert texts == list(map(peft, adapters)) * 2
        assert server.metric("lora_load_time_seconds_count", stage="activate") >= 2
        server.text("rank40")
        copy_adapter(adapters[1], tmp_path / "rank3")
        assert server.text("rank3") == peft(adapters[0])
        assert server.load("rank3", copies[0].path, load_inplace=True).status == 200
        assert server.text("rank3") == peft(adapters[1])


def test_hub_ids_and_a_download_that_hangs(model, peft, adapters, tmp_path, hub):
    hub.publish("org/a", adapters[0].path)
    flags = "--enable-lora", "--lora-modules", "a=org/a", "--download-dir", tmp_path
    with on_a_thread(model, *flags) as server, ThreadPoolExecutor() as pool:
        hub.publish("org/a", adapters[1].path)
        with Brake(huggingface_hub, "hf_hub_download") as downloads:
            replaced = pool.submit(server.load, "a", "org/a", load_inplace=True)
            downloads.wait()
            assert server.text("a") == peft(adapters[0])
        assert replaced.result().status == 200 and server.text("a") == peft(adapters[1])
        check_error(server.load("b", "org/missing"), 404, "Hub")


def test_lora_dir_follows_its_folders(model, peft, adapters, tmp_path, monkeypatch):
    copy_adapter(adapters[0], tmp_path / "a b,é")
    copy_adapter(adapters[1], tmp_path / "run" / "checkpoint-5")
    copy_adapter(adapters[1], tmp_path / ".unfinished")
    (tmp_path / "lost+found").mkdir()
    monkeypatch.setenv("VLLM_LORA_RESOLVER_CACHE_DIR", str(tmp_path))
    with on_a_thread(model, "--enable-lora") as server:
        assert server.names() == ["base", "a b,é", "run"] and num_in_memory(server) == 0
        assert server.text("a b,é") == peft(adapters[0])
        assert server.text("run") == peft(adapters[1])
        assert server.unload("run").status == 200 and num_in_memory(server) == 1

        (tmp_path / ".unfinished").rename(tmp_path / "new")
        assert server.text("new") == peft(adapters[1])
        copy_adapter(adapters[2], tmp_path / "new")
        assert server.text("new") == peft(adapters[2])
        assert server.load("new", adapters[0].path).status == 200  # A loaded name comes first.
        assert server.text("new") == peft(adapters[0])
        server.unload("new")
        edit_json(tmp_path / "new" / "adapter_config.json", peft_type="IA3")
        assert server.text("new") == peft(adapters[2])
        shutil.copytree(tmp_path / "new", tmp_path / "bad")
        check_error(server.call("/v1/completions", REQUEST | {"model": "bad"}), 400, "IA3")
        shutil.rmtree(tmp_path / "new")
        check_error(server.call("/v1/completions", REQUEST | {"model": "new"}), 404, "not exist")


def test_the_names_of_deleted_folders_are_forgotten(model, peft, adapters, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_lora.entrypoints.server.served_models._SWEEP_SECONDS", 0.01)
    monkeypatch.setattr(folders, "_GONE_SECONDS", 0.02)
    copy_adapter(adapters[0], tmp_path / "stays")
    flags = f"--lora-dir={tmp_path}", "--state-dir", tmp_path / ".state"
    with on_a_thread(model, "--enable-lora", *flags) as server:
        assert server.text("stays") == peft(adapters[0])
        for number in range(12):
            passing = copy_adapter(adapters[1], tmp_path / str(number)).path
            assert server.text(str(number)) == peft(adapters[1])
            shutil.rmtree(passing)
        wait_until(lambda: len(list(tmp_path.glob(".state/adapters/*"))) == 1)
        [record] = tmp_path.glob(".state/folders/*")
        assert json.loads(record.read_text())["name"] == "stays"
        edit_json(Path(copy_adapter(adapters[2], tmp_path / "0").path, "adapter_config.json"), r=5)
        check_error(server.call("/v1/completions", REQUEST | {"model": "0"}), 400, "rank")


def test_a_link_that_goes_while_it_is_followed_names_no_model(adapters, tmp_path, monkeypatch):
    copy_adapter(adapters[0], tmp_path / ".version")
    (tmp_path / "link").symlink_to(".version")
    folder, readlink = LoraDir(tmp_path), os.readlink
    assert folder.look("link")
    monkeypatch.setattr(os, "readlink", lambda _: readlink(tmp_path / "gone"))
    assert folder.look("link") is None and folder.list() == {}


def test_no_name_reaches_outside_lora_dir(model, adapters, tmp_path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    for folder in outside, tmp_path, root, root / "inside", root / "leaky", root / "wordy":
        copy_adapter(adapters[0], folder)
    (root / "alias").symlink_to("inside")
    (root / "link").symlink_to(outside)
    (root / "nested").mkdir()
    (root / "nested" / "checkpoint-1").symlink_to(outside)
    (root / "leaky" / "adapter_model.safetensors").unlink()
    (root / "leaky" / "adapter_model.safetensors").symlink_to(outside / "adapter_model.safetensors")
    (root / "wordy" / "chat_template.jinja").symlink_to(outside / "README.md")
    names = [
        "..",
        ".",
        "../outside",
        str(outside),
        "inside/../../outside",
        "inside/",
        "..\\outside",
    ]
    names += ["link", "nested", "leaky", "wordy", "%2e%2e", "~", "inside\0", "x" * 1000, "org/a"]
    with on_a_thread(model, "--enable-lora", "--lora-dir", root) as server:
        assert server.names() == ["base", "alias", "inside"]
        for name in names:
            response = server.call("/v1/completions", REQUEST | {"model": name})
            check_error(response, 404, "does not exist")
        assert num_in_memory(server) == 0


def test_a_folder_whose_name_is_not_printable_is_left_out(adapters, tmp_path):
    copy_adapter(adapters[0], tmp_path / "a")
    copy_adapter(adapters[0], tmp_path / "b\nc")
    assert list(LoraDir(os.fspath(tmp_path)).list()) == ["a"]


@pytest.mark.parametrize("seed", range(4))
def test_random_loads_leave_in_memory_just_what_a_name_or_a_request_holds(
    empty, peft, adapters, seed
):
    rng, meaning = random.Random(seed), {}
    for _ in range(25):
        name, adapter, action = rng.choice("abc"), rng.choice(adapters), rng.choice("llux")
        with ExitStack() as held:
            begun = meaning.get(name)
            if begun:  # A request that has its lease, and is not yet queued.
                checks = held.enter_context(Brake(empty.engine, "process_input"))
                connection = empty.send("/v1/completions", REQUEST | {"model": name})
                checks.wait()
            if action == "l":
                assert empty.load(name, adapter.path, load_inplace=True).status == 200
                meaning[name] = adapter
            elif action == "u":
                assert empty.unload(name).status == (200 if meaning.pop(name, None) else 404)
            else:
                assert empty.load(name, f"{adapter.path}/none", load_inplace=True).status == 404
            assert num_in_memory(empty) == len({*meaning.values(), begun} - {None})
        if begun:
            assert receive(connection).json["choices"][0]["text"] == peft(begun)
        wait_until(lambda: empty.engine.stats().num_leases == 0)  # A lease outlives its reply.
        wait_until(lambda: num_in_memory(empty) == len(set(meaning.values())))
        assert set(empty.names()) == {"base", *meaning}


def test_unloading_a_folders_name_frees_it_however_many_names_followed(model, adapters, tmp_path):
    for name, adapter in zip("abc", (adapters[0], adapters[1], adapters[1]), strict=True):
        copy_adapter(adapter, tmp_path / name)
    with on_a_thread(model, "--enable-lora", "--max-cpu-loras=2", "--lora-dir", tmp_path) as server:
        for name in "abc":
            server.text(name)
        assert num_in_memory(server) == 2
        assert server.unload("a").status == 200 and num_in_memory(server) == 1
