"""`--lora-dir` while its folders are being written."""

import asyncio
import os
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from tests.support import copy_adapter, edit_json
from tests.support.brakes import wait_until
from tests.support.serving import check_error, on_a_thread
from vllm_lora.entrypoints.server.names import folders, lora_dir
from vllm_lora.entrypoints.server.names.lora_dir import LoraDir, activity_of
from vllm_lora.lora.loader import AdapterLoader
from vllm_lora.lora.peft_format import tokenizers
from vllm_lora.lora.request import LoRARequest

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
REQUEST = {"prompt": "the fox", "temperature": 0, "max_tokens": 8}
STILL = 1000  # Seconds. Only the test's own clock gets that far.


class Clock:
    """The time as `--lora-dir` sees it. Its sleeps take none, and call `on_sleep`."""

    def __init__(self):
        self.skipped, self.disk_lag, self.on_sleep = 0, 0, lambda: None

    def monotonic(self):
        return time.monotonic() + self.skipped

    def time_ns(self):
        return time.time_ns() + int(self.disk_lag * 1e9)

    async def sleep(self, seconds):
        self.skipped += seconds
        self.on_sleep()
        await asyncio.sleep(0)

    def pass_time(self):
        self.skipped += STILL


@pytest.fixture
def clock(monkeypatch, no_wait_for_stillness):
    clock = Clock()
    monkeypatch.setattr(folders, "STILL_SECONDS", STILL)
    monkeypatch.setattr(folders, "_PATIENCE_SECONDS", STILL / 2)
    monkeypatch.setattr(folders, "asyncio", SimpleNamespace(sleep=clock.sleep))
    for module in folders, lora_dir:
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def start(model, root, tmp_path):
    flags = "--enable-lora", "--lora-dir", root, "--state-dir", tmp_path / "state"
    return lambda *more: on_a_thread(model, *flags, "--max-cpu-loras=1", *more)


@pytest.fixture
def reads(monkeypatch):
    """The folder of each adapter that is read."""
    seen, read = [], AdapterLoader.read
    monkeypatch.setattr(AdapterLoader, "read", lambda s, f: seen.append(f.folder) or read(s, f))
    return seen


def ask(server, name):
    return server.call("/v1/completions", REQUEST | {"model": name})


def prompt_of(server, name, model):
    body = {"model": name, "messages": [{"role": "user", "content": "fox"}]}
    return AutoTokenizer.from_pretrained(model).decode(
        server.call("/tokenize", body).json["tokens"]
    )


def num_copies(root):
    return len(os.listdir(root.with_name("state") / "adapters"))


def test_a_changed_folder_is_taken_once_it_is_still(start, root, clock, peft, adapters):
    copy_adapter(adapters[0], root / "a")
    with start() as server:
        assert server.text("a") == peft(adapters[0]) and clock.skipped > STILL / 2
        edit_json(root / "a" / CONFIG, lora_alpha=80)  # It passes every check.
        assert server.text("a") == peft(adapters[0])
        clock.pass_time()
        copy_adapter(adapters[1], root / "a")
        assert server.text("a") == peft(adapters[0])
        clock.pass_time()
        assert server.text("a") == peft(adapters[1])
        copy_adapter(adapters[2], root / "a")
        clock.disk_lag = STILL  # Old timestamps need no watching.
        assert server.text("a") == peft(adapters[2])
        wait_until(lambda: num_copies(root) == 1)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_version_that_nobody_asked_for_is_the_one_to_fall_back_on(
    start, root, peft, adapters, monkeypatch, reads, restarts
):
    def recorded():
        return {path.read_text() for path in root.parent.glob("state/folders/*.json")}

    monkeypatch.setattr("vllm_lora.entrypoints.server.served_models._SWEEP_SECONDS", 0.01)
    with ExitStack() as running:
        server = running.enter_context(start())
        for name in "unchanged", "a":
            copy_adapter(adapters[0], root / name)
            assert server.text(name) == peft(adapters[0])
        before = recorded()
        if restarts:
            running.close()
            time.sleep(1)  # A record's time is in whole seconds.
        reads.clear()
        copy_adapter(adapters[1], root / "a")
        server = running.enter_context(start()) if restarts else server
        wait_until(lambda: recorded() != before)
        (root / "a" / WEIGHTS).write_bytes(b"half")
        assert server.text("a") == peft(adapters[1])
        assert root / "unchanged" not in reads


def test_timestamps_from_the_future_do_not_hold_a_folder_back(start, root, clock, peft, adapters):
    copy_adapter(adapters[0], root / "a")
    clock.disk_lag = -100 * STILL
    with start() as server:
        assert server.text("a") == peft(adapters[0])


@pytest.mark.parametrize(
    ("growing", "is_upload"),
    [
        (f".{WEIGHTS}.Xy12Ab", True),
        ("upload-17.part", True),
        ("optimizer.pt", True),
        ("train.log", False),
        ("events.out.tfevents.1", False),
    ],
)
def test_an_upload_beside_the_files_counts_and_a_log_does_not(
    start, root, clock, peft, adapters, growing, is_upload
):
    def grow():
        with (root / "a" / growing).open("a") as file:
            file.write("more")

    copy_adapter(adapters[0], root / "a")
    clock.on_sleep = grow
    grow()
    with start() as server:
        if is_upload:
            check_error(ask(server, "a"), 503, "still being written")
            clock.pass_time()
        assert server.text("a") == peft(adapters[0])


@pytest.mark.parametrize("upload", [f".{WEIGHTS}.Xy12Ab", f"{WEIGHTS}.part", f"{WEIGHTS}.bak"])
def test_a_new_config_waits_for_weights_whose_upload_has_stalled(
    start, root, clock, peft, adapters, monkeypatch, upload
):
    monkeypatch.setattr(folders, "_STALLED_SECONDS", 2.5 * STILL)
    copy_adapter(adapters[0], root / "a")
    edit_json(Path(copy_adapter(adapters[0], root / "mixed").path, CONFIG), lora_alpha=80)
    old, mixed = peft(adapters[0]), peft(LoRARequest("mixed", 1, root / "mixed"))
    with start() as server:
        assert server.text("a") == old != mixed
        shutil.copy(root / "mixed" / CONFIG, root / "a")
        (root / "a" / upload).write_bytes(b"half")
        assert server.text("a") == old
        for _ in range(2):
            clock.pass_time()
            assert server.text("a") == (mixed if upload.endswith(".bak") else old)
        clock.pass_time()  # It was abandoned.
        assert server.text("a") == mixed


def test_a_hidden_folder_beside_a_checkpoint_leaves_its_name_served(start, root, peft, adapters):
    copy_adapter(adapters[0], root / "run" / "checkpoint-5")
    with start() as server:
        assert server.text("run") == peft(adapters[0])
        for folder in "run", "team":
            copy_adapter(adapters[1], root / folder / ".next")
        assert server.text("run") == peft(adapters[0]) and "team" not in server.names()
        check_error(ask(server, "team"), 404)
        shutil.rmtree(root / "run" / "checkpoint-5")
        assert server.text("run") == peft(adapters[0])
        (root / "run" / ".next").rename(root / "run" / "checkpoint-10")
        assert server.text("run") == peft(adapters[1])


def test_a_deleted_file_is_a_write_too(root, adapters):
    copy_adapter(adapters[0], root / "out" / "a")
    for folder, lost_files in (root / "out" / "a", False), (root / "out", True):
        (folder / "chat_template.jinja").write_text("own")
        (folder / "chat_template.jinja").unlink()
        marks = activity_of(LoraDir(root).look("out/a").files, lost_files).marks
        assert folder.stat().st_mtime_ns in [mark[-1] for mark in marks]


@pytest.mark.parametrize("fault", ["truncated", "preallocated", "mismatched", "two checkpoints"])
def test_the_last_good_version_outlives_eviction_and_a_restart(
    start, root, reads, peft, adapters, caplog, fault
):
    copy_adapter(adapters[0], root / "a")
    copy_adapter(adapters[2], root / "other")
    with start() as server:
        assert server.text("a") == peft(adapters[0])
        copy_adapter(adapters[1], root / "a")
        content = (root / "a" / WEIGHTS).read_bytes()
        half = content[: len(content) // 2]
        if fault == "mismatched":
            shutil.copy(Path(adapters[0].path, WEIGHTS), root / "a")
        elif fault == "two checkpoints":
            shutil.rmtree(root / "a")
            for number in range(2):
                copy_adapter(adapters[1], root / "a" / f"checkpoint-{number}")
        else:
            size = len(content) if fault == "preallocated" else 0
            (root / "a" / WEIGHTS).write_bytes(half.ljust(size, b"\0"))
        shutil.copytree(root / "a", root / "new")
        reads.clear()
        for _ in range(3):
            assert server.text("a") == peft(adapters[0])
            assert server.text("other") == peft(adapters[2])
            check_error(ask(server, "new"), 400, "Cannot load adapter 'new'")
        assert reads.count(root / "a") <= 1 and reads.count(root / "new") <= 1
        assert caplog.text.count("last good version is served") == 1
    with start() as server:
        assert server.text("a") == peft(adapters[0])
        shutil.rmtree(root / "a")
        copy_adapter(adapters[1], root / "a")
        assert server.text("a") == peft(adapters[1])


def test_a_folder_that_is_deleted_and_filled_again(start, root, clock, peft, adapters):
    copy_adapter(adapters[0], root / "a")
    with start() as server:
        assert server.text("a") == peft(adapters[0])
        shutil.rmtree(root / "a")
        check_error(ask(server, "a"), 404, "does not exist")
        assert server.names() == ["base"]
        (root / "a").mkdir()
        for name in CONFIG, WEIGHTS:
            clock.pass_time()
            assert server.text("a") == peft(adapters[0]) and server.names() == ["base", "a"]
            shutil.copy(Path(adapters[1].path, name), root / "a")
            assert server.text("a") == peft(adapters[0])
        clock.pass_time()
        assert server.text("a") == peft(adapters[1])


@pytest.mark.parametrize("slip", ["no flag", "no mount"])
def test_a_start_without_the_folders_keeps_their_copies_until_room_is_needed(
    start, root, model, peft, adapters, tmp_path, slip
):
    flags = "--enable-lora", "--state-dir", tmp_path / "state"
    flags += ("--lora-dir", root) if slip == "no mount" else ()
    copy_adapter(adapters[0], root / "a")
    with start() as server:
        server.text("a")
    size = sum(path.stat().st_size for path in (root / "a").iterdir())
    (root / "a" / WEIGHTS).write_bytes(b"half")
    (root / "a").rename(tmp_path / "away")
    with on_a_thread(model, *flags) as server:
        check_error(ask(server, "a"), 404)
    (tmp_path / "away").rename(root / "a")
    with start() as server:
        assert server.text("a") == peft(adapters[0])
    shutil.rmtree(root / "a")
    edit_json(Path(copy_adapter(adapters[0], tmp_path / "b").path, CONFIG), lora_alpha=1)
    with on_a_thread(model, *flags, f"--max-state-bytes={size}") as server:
        assert server.load("b", tmp_path / "b").status == 200 and num_copies(root) == 1


def test_a_start_with_a_lower_limit_keeps_the_last_good_version(start, root, peft, adapters):
    copy_adapter(adapters[1], root / "a")
    with start() as server:
        server.text("a")
    (root / "a" / WEIGHTS).write_bytes(b"half")
    with start("--max-lora-rank=8") as server:
        check_error(ask(server, "a"), 400, "max_lora_rank")
    with start() as server:
        assert server.text("a") == peft(adapters[1])


def test_a_deleted_folders_copy_goes_at_an_unload_or_a_start(start, root, adapters):
    copy_adapter(adapters[2], root / "other")
    with start() as server:
        for name, adapter in zip("ab", adapters, strict=False):
            copy_adapter(adapter, root / name)
            server.text(name)
            shutil.rmtree(root / name)
        assert server.unload("a").status == 200
        wait_until(lambda: num_copies(root) == 1)
    with start():
        assert num_copies(root) == 0


def test_a_folders_lost_copy_is_made_again(start, root, peft, adapters):
    for name, adapter in zip("ab", adapters, strict=False):
        copy_adapter(adapter, root / name)
    with start() as server:
        for _ in range(2):
            assert [server.text(name) for name in "ab"] == list(map(peft, adapters[:2]))
            for path in root.parent.glob(f"state/adapters/*/{WEIGHTS}"):
                path.unlink()


def test_only_copies_that_can_be_spared_make_room(start, root, peft, adapters, tmp_path):
    def variant(folder, alpha):
        copy_adapter(adapters[0], folder)
        edit_json(folder / CONFIG, lora_alpha=alpha)
        return folder

    size = sum((variant(root / "a", 8) / name).stat().st_size for name in (CONFIG, WEIGHTS))
    expected = {"a": peft(adapters[0]), "b": peft(LoRARequest("b", 1, variant(root / "b", 2)))}
    copy_adapter(adapters[2], root / "large")
    with start(f"--max-state-bytes={2 * size}") as server:
        assert {name: server.text(name) for name in "ab"} == expected
        (root / "a" / WEIGHTS).write_bytes(b"half")
        assert server.load("x", variant(tmp_path / "x", 7)).status == 200  # In place of b's.
        check_error(server.load("y", variant(tmp_path / "y", 6)), 507, "--max-state-bytes")
        for _ in range(2):
            assert server.text("large") == peft(adapters[2])
            assert {name: server.text(name) for name in "ab"} == expected
        assert num_copies(root) == 2


def test_nested_folders_have_their_whole_names(start, root, model, peft, adapters):
    for name in "team/acme", "run/checkpoint-5", "run2/checkpoint-5/sql", "both", "both/named":
        copy_adapter(adapters[name.count("/")], root / name)
    for name in "team/.next", ".team/acme", "a/b/c/d/e":
        copy_adapter(adapters[0], root / name)
    (root / "team" / "loop").symlink_to("..")
    (root / "team" / "self").symlink_to(".")
    (root / "team" / "out").symlink_to(Path(adapters[0].path).parent)
    for folder in "team", "run2":
        (root / folder / "chat_template.jinja").write_text(folder + " {{ messages[0].content }}")
    with start() as server:
        served = ["both", "both/named", "run", "run2/checkpoint-5/sql", "team/acme"]
        assert server.names() == ["base", *served]
        assert server.text("team/acme") == server.text("run") == peft(adapters[1])
        assert server.client.models.retrieve("team/acme").root == str(root / "team" / "acme")
        assert prompt_of(server, "team/acme", model) == "team fox"
        assert prompt_of(server, "run2/checkpoint-5/sql", model) == "run2 fox"
        hidden = "team run2 team/.next .team/acme a/b/c/d/e team//acme team/./acme team/../both"
        for name in *hidden.split(), "team/loop/both", "team/self/acme", "team/out/rank3":
            check_error(ask(server, name), 404, "does not exist")


def test_the_state_folder_is_never_served(model, root, adapters):
    flags = "--enable-lora", "--lora-dir", root, "--state-dir", root / "state"
    with on_a_thread(model, *flags) as server:
        server.load("a", adapters[0].path)
        [copy] = root.glob("state/adapters/*")
        assert server.names() == ["base", "a"]
        check_error(ask(server, str(copy.relative_to(root))), 404)


def test_a_tokenizer_that_has_left_memory_comes_back_from_the_copy(
    start, root, model, adapters, monkeypatch, reads
):
    monkeypatch.setattr(tokenizers, "_KEPT", 1)
    with start() as server:
        for name in "ab":
            copy_adapter(adapters[0], root / name)
            (root / name / "chat_template.jinja").write_text(name + " {{ messages[0].content }}")
            assert prompt_of(server, name, model) == f"{name} fox"
        (root / "a" / "chat_template.jinja").write_bytes(bytes(100))
        assert prompt_of(server, "a", model) == "a fox"
