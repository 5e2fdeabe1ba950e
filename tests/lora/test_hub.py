"""Adapters named by a Hub id, and by their place in the Hub's cache."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.support import byte_level_tokenizer, copy_adapter, edit_json, greedy
from tests.support.brakes import Brake
from vllm_lora.engine.arg_utils import EngineArgs
from vllm_lora.exceptions import LoRAAdapterNotFoundError, SourceUnavailableError
from vllm_lora.lora import sources
from vllm_lora.lora.peft_format.files import SizeLimit
from vllm_lora.lora.request import LoRARequest
from vllm_lora.lora.sources.local import locate

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def make_llm(make_llm, hub, tmp_path):
    return lambda **settings: make_llm(download_dir=str(tmp_path / "cache"), **settings)


@pytest.fixture
def llm(make_llm):
    return make_llm()


def answer(llm, path, **fields):
    return llm.generate("hello", greedy(4), lora_request=LoRARequest("a", 1, path, **fields))


def test_only_the_adapters_files_are_fetched_and_only_once(llm, hub, oracle, adapters, tmp_path):
    copy_adapter(adapters[0], tmp_path / "repo")
    for stray in "optimizer.pt", "adapter_model.bin", "training_args.bin":
        (tmp_path / "repo" / stray).write_text("large")
    hub.publish("org/sql", tmp_path / "repo")
    oracle.check(answer(llm, "org/sql"), adapters[:1])
    assert hub.downloads() == {CONFIG, WEIGHTS}
    hub.requests.clear()
    oracle.check(answer(llm, "org/sql"), adapters[:1])
    assert not hub.requests


def test_a_timeout_of_decades(llm, hub, oracle, adapters, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    hub.publish("org/sql", Path(adapters[0].path))
    oracle.check(answer(llm, "org/sql"), adapters[:1])


def test_revisions_and_subfolders(llm, hub, oracle, adapters, tmp_path):
    copy_adapter(adapters[1], tmp_path / "runs/checkpoint-5")
    hub.publish("org/sql", adapters[0].path)
    commit = hub.publish("org/sql", adapters[2].path, "refs/pr/1")
    hub.publish("org/sql", tmp_path / "runs", "v2")
    for path, index in (
        ("org/sql/", 0),
        ("org/sql@refs/pr/1", 2),
        (f"org/sql@{commit}", 2),
        ("org/sql/checkpoint-5@v2", 1),
        ("org/sql@v2", 1),
    ):
        oracle.check(answer(llm, path), [adapters[index]])
    copy_adapter(adapters[0], tmp_path / "runs/checkpoint-10")
    hub.publish("org/runs", tmp_path / "runs")
    with pytest.raises(ValueError, match="2 adapters: 'checkpoint-5', 'checkpoint-10'"):
        answer(llm, "org/runs")


def test_a_new_commit_is_taken_only_when_asked_for(llm, hub, oracle, adapters):
    hub.publish("org/sql", adapters[0].path)
    answer(llm, "org/sql")
    hub.publish("org/sql", adapters[1].path)
    oracle.check(answer(llm, "org/sql"), adapters[:1])
    oracle.check(answer(llm, "org/sql", load_inplace=True), adapters[1:2])
    oracle.check(answer(llm, "org/sql"), adapters[1:2])


def test_the_cache_by_its_root_its_files_and_offline(
    make_llm, hub, oracle, adapters, tmp_path, monkeypatch
):
    hub.publish("org/sql", adapters[1].path, "old")
    commit, root = hub.publish("org/sql", adapters[0].path), tmp_path / "cache/models--org--sql"
    llm = make_llm()
    for path in "org/sql", "org/sql@old":
        answer(llm, path)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shutil.rmtree(root / "vllm-lora-listings")  # As in a cache that another program filled.
    llm = make_llm()
    for path in f"{root}/", root / "snapshots" / commit / WEIGHTS, "org/sql":
        oracle.check(answer(llm, path), adapters[:1])
    with pytest.raises(LoRAAdapterNotFoundError, match="HF_HUB_OFFLINE is set"):
        answer(llm, "org/other")
    assert not hub.requests
    shutil.rmtree(root / "refs")
    with pytest.raises(ValueError, match=f"2 adapters: .*snapshots/{commit}"):
        answer(llm, root)
    shutil.rmtree(root / "snapshots" / commit)
    oracle.check(answer(llm, root), adapters[1:2])


def test_a_private_adapter_needs_the_token(make_llm, hub, oracle, adapters):
    hub.publish("org/private", adapters[0].path)
    hub.tokens["org/private"] = "secret"
    with pytest.raises(LoRAAdapterNotFoundError, match="hf_token"):
        answer(make_llm(), "org/private")
    oracle.check(answer(make_llm(hf_token="secret"), "org/private"), adapters[:1])


def test_what_the_hub_lacks_is_named(llm, hub, model, adapters):
    hub.publish("org/sql", adapters[0].path)
    hub.publish("org/model", model)
    for path, cause in (
        ("org/typo", "Repository Not Found"),
        ("org/sql@typo", "Revision Not Found"),
        ("org/sql/typo", "In the Hub, adapter_config.json was not found; the folder lists nothing"),
        ("org/model", "adapter_config.json was not found.*full or merged model"),
    ):
        with pytest.raises(LoRAAdapterNotFoundError, match=cause):
            answer(llm, path)


def test_a_tokenizer_that_cannot_be_fetched_is_not_done_without(llm, hub, adapters, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<sql>"])
    tokenizer.save_pretrained(copy_adapter(adapters[0], tmp_path / "repo").path)
    hub.publish("org/sql", tmp_path / "repo")
    hub.failing["tokenizer.json"] = 403
    with pytest.raises(ValueError, match=r"tokenizer\.json"):
        answer(llm, "org/sql")
    hub.failing.clear()
    assert "<sql>" in llm.get_tokenizer(LoRARequest("a", 1, "org/sql")).get_vocab()


def test_a_run_with_its_tokenizer_above_its_checkpoint(llm, hub, oracle, adapters, tmp_path):
    tokenizer, run = byte_level_tokenizer(), tmp_path / "repo/run"
    tokenizer.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    tokenizer.save_pretrained(run)
    shutil.copy(Path(copy_adapter(adapters[0], run / "checkpoint-5").path) / CONFIG, run)
    hub.publish("org/runs", tmp_path / "repo")
    oracle.check(answer(llm, "org/runs/run"), adapters[:1])
    own = llm.get_tokenizer(LoRARequest("a", 1, "org/runs/run"))
    assert own.chat_template == tokenizer.chat_template


def test_refusals_come_before_the_large_download(make_llm, hub, adapters, tmp_path):
    llm, repo = make_llm(max_cpu_lora_bytes=10**5), tmp_path / "repo"
    copy_adapter(adapters[0], repo)
    (repo / WEIGHTS).write_bytes(bytes(3 * 10**6))
    hub.publish("org/large", repo)
    edit_json(repo / CONFIG, peft_type="IA3")
    hub.publish("org/ia3", repo)
    for path, cause in ("org/large", "3000000 bytes.*max_cpu_lora_bytes"), ("org/ia3", "IA3"):
        with pytest.raises(ValueError, match=cause):
            answer(llm, path)
    assert hub.downloads() == {CONFIG}


def test_paths_are_never_looked_up(llm, hub, oracle, adapters, tmp_path, monkeypatch):
    hub.publish("org/sql", adapters[1].path)
    copy_adapter(adapters[0], tmp_path / "org/sql")
    monkeypatch.chdir(tmp_path)
    oracle.check(answer(llm, "org/sql"), adapters[:1])
    for path in "./org/typo", "../org/typo", "/org/typo", "~/typo/x", "typo", "org/x/../../y":
        with pytest.raises(LoRAAdapterNotFoundError, match="the folder was not found"):
            answer(llm, path)
    assert not hub.requests


@pytest.mark.parametrize("subfolder", ["", "checkpoint-5"])
@pytest.mark.parametrize("missing_status", [404, 403])
def test_a_cached_adapter_is_served_while_the_hub_is_down(
    make_llm, hub, oracle, adapters, tmp_path, subfolder, missing_status
):
    tokenizer, hub.missing_status = byte_level_tokenizer(), missing_status
    tokenizer.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    tokenizer.save_pretrained(copy_adapter(adapters[0], tmp_path / "repo" / subfolder).path)
    hub.publish("org/sql", tmp_path / "repo")
    hub.failing["*"] = 503
    with pytest.raises(SourceUnavailableError, match=r"503.*try again"):
        answer(make_llm(), "org/sql")
    for hub.failing in {}, {"*": 503}:
        llm = make_llm()
        oracle.check(answer(llm, "org/sql"), adapters[:1])
        own = llm.get_tokenizer(LoRARequest("a", 1, "org/sql"))
        assert own.chat_template == tokenizer.chat_template


def test_named_templates_are_not_done_without(llm, hub, adapters, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    tokenizer.save_pretrained(copy_adapter(adapters[0], tmp_path / "repo").path)
    hub.publish("org/sql", tmp_path / "repo")
    hub.publish("org/plain", adapters[0].path)
    hub.failing[""] = 503
    for _ in range(2):
        with pytest.raises(SourceUnavailableError, match="the list of its files"):
            answer(llm, "org/sql")
    assert answer(llm, "org/plain")


def test_a_cache_with_no_listing_is_served_while_the_hub_is_down(
    make_llm, hub, oracle, adapters, tmp_path
):
    copy_adapter(adapters[0], tmp_path / "repo")
    (tmp_path / "repo/chat_template.jinja").write_text("{{ 1 }}")
    hub.publish("org/sql", tmp_path / "repo")
    hub.failing[""] = 404  # So the cache notes each file that is absent instead.
    answer(make_llm(), "org/sql")
    hub.failing["*"], hub.failing[""] = 503, 503
    oracle.check(answer(make_llm(), "org/sql"), adapters[:1])


@pytest.fixture
def download(hub, tmp_path):
    config = EngineArgs(model="none", download_dir=str(tmp_path / "cache")).create_engine_config()

    def download(path):
        with sources.download(path, config.model, SizeLimit(10**9, "the limit")) as folder:
            return folder

    return download


@pytest.fixture
def run(adapters, tmp_path):
    """A repository's folder, with a tokenizer above the adapter and names that read as globs."""
    byte_level_tokenizer().save_pretrained(tmp_path / "repo")
    copy_adapter(adapters[0], tmp_path / "repo/run[1]")
    (tmp_path / "repo/run1").mkdir()
    (tmp_path / "repo/run1" / WEIGHTS).write_text("stray")
    return tmp_path / "repo"


def test_files_come_together_and_by_their_exact_names(download, hub, run):
    hub.publish("org/sql", run)
    with Brake(hub, "before_download", lambda name: name and CONFIG not in name) as downloads:
        done = (pool := ThreadPoolExecutor()).submit(download, "org/sql")
        downloads.wait(3)
    pool.shutdown()
    assert locate(done.result()).weights.read_bytes() == (run / "run[1]" / WEIGHTS).read_bytes()
    tokenizer = {path.name for path in run.iterdir() if path.is_file()}
    assert hub.downloads() == {f"run[1]/{CONFIG}", f"run[1]/{WEIGHTS}", *tokenizer}


def test_a_partial_snapshot_is_not_taken_while_the_hub_is_down(download, hub, run):
    hub.publish("org/sql", run)
    hub.before_download = lambda _: hub.failing.update({"*": 503})  # It fails after the config.
    for _ in range(2):
        with pytest.raises(SourceUnavailableError, match="503"):
            download("org/sql")
    hub.before_download, hub.failing = lambda _: None, {}
    whole = download("org/sql")
    assert "tokenizer.json" in locate(whole).tokenizer_files()
    hub.failing["*"] = 503
    assert download("org/sql") == whole


@pytest.mark.parametrize("moves_after", [CONFIG, ""])
def test_a_push_during_the_download_mixes_no_commits(
    download, hub, adapters, tmp_path, moves_after
):
    """The push comes just after the config has been sent, or the listing."""
    for name, adapter in zip(("old", "new"), adapters, strict=False):
        copy_adapter(adapter, tmp_path / name / "sql")
    (tmp_path / "new/chat_template.jinja").write_text("{{ 1 }}")
    hub.publish("org/sql", tmp_path / "old")

    def push(name):
        if name.removeprefix("sql/") == moves_after:
            hub.publish("org/sql", tmp_path / "new")

    hub.before_download = push
    got = locate(download("org/sql"))
    expected = locate(tmp_path / ("old" if moves_after else "new"))
    assert got.config.read_bytes() == expected.config.read_bytes()
    assert got.weights.read_bytes() == expected.weights.read_bytes()
    assert got.tokenizer_files().keys() == expected.tokenizer_files().keys()


def test_offline_a_subfolder_is_found_in_another_programs_cache(
    download, hub, run, tmp_path, monkeypatch
):
    hub.publish("org/sql", run)
    snapshot = huggingface_hub.snapshot_download("org/sql", cache_dir=tmp_path / "cache")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(download("org/sql")).folder == Path(snapshot, "run[1]")
    assert not hub.requests


def test_a_mirror_with_no_listing_is_asked_for_sizes_first(hub, adapters, tmp_path):
    hub.publish("org/sql", adapters[0].path)
    hub.failing[""] = 404
    config = EngineArgs(model="none", download_dir=str(tmp_path)).create_engine_config()
    with pytest.raises(ValueError, match=f"{WEIGHTS} holds .* Raise the limit"):
        sources.download("org/sql", config.model, SizeLimit(3000, "the limit"))
    assert hub.downloads() == {CONFIG}


def test_a_download_prints_no_count_of_files(download, hub, run, capfd):
    hub.publish("org/sql", run)
    download("org/sql")
    assert "Fetching" not in capfd.readouterr().err
