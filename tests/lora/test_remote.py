"""Adapters at `s3://` and other fsspec addresses."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from s3fs import S3FileSystem
from werkzeug import Response

from tests.support import ROOT, byte_level_tokenizer, copy_adapter, drain, edit_json, greedy
from tests.support.brakes import SECONDS, wait_until
from tests.support.object_store import ObjectStore
from tests.support.serving import Texts, check_error, on_a_thread
from vllm_lora import LLM
from vllm_lora.engine.arg_utils import EngineArgs
from vllm_lora.exceptions import LoRAAdapterNotFoundError, SourceUnavailableError
from vllm_lora.lora import sources
from vllm_lora.lora.inspection import inspect_adapter
from vllm_lora.lora.loader import AdapterLoader
from vllm_lora.lora.request import LoRARequest
from vllm_lora.storage import remote as remote_storage
from vllm_lora.storage.download_cache import DownloadCache
from vllm_lora.storage.remote import RemoteStore

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Without the package's own imports, which take seconds. Says when it has listed the folder.
FETCH = f"""
import sys, types
sys.modules["vllm_lora"] = package = types.ModuleType("vllm_lora")
package.__path__ = [{str(ROOT / "vllm_lora")!r}]
from vllm_lora.storage.download_cache import DownloadCache
from vllm_lora.storage.remote import Download

def choose(store):
    store.ls(store.root)
    print("listed", flush=True)
    return {{name: store.root + "/" + name for name in ({CONFIG!r}, {WEIGHTS!r})}}

files, cache = Download(sys.argv[1], choose), DownloadCache(sys.argv[2], None)
with cache.fetching(files.version, sum(files.sizes.values()), files.write_to) as folder:
    print(folder)
"""


@pytest.fixture(scope="module")
def server():
    with ObjectStore() as store, pytest.MonkeyPatch.context() as patch:
        for name, value in store.env.items():
            patch.setenv(name, value)
        S3FileSystem.clear_instance_cache()
        yield store
    S3FileSystem.clear_instance_cache()


@pytest.fixture
def s3(server):
    server.downloads.clear()
    server.before_download = lambda key: None
    return server


@pytest.fixture
def memory(tmp_path):
    """Uploads a folder to fsspec's store in memory."""
    fs, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"

    def upload(folder):
        fs.put(f"{folder}/", root, recursive=True)
        return root

    yield upload
    fs.rm(root, recursive=True)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def make_llm(make_llm, cache):
    return lambda **settings: make_llm(**{"download_dir": str(cache)} | settings)


@pytest.fixture
def start_fetch(s3, cache):
    started = []

    def start(url):
        command = [sys.executable, "-c", FETCH, url, str(cache)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def evict(cache):
    """Does what an engine with no room would, to all copies that are not in use."""

    def fill(folder):
        (folder / "x").write_text("x")

    def evict():
        with DownloadCache(str(cache), 1).fetching(None, 1, fill):
            return cache.parent

    return evict


def size_of(adapter):
    return sum(os.path.getsize(f"{adapter.path}/{name}") for name in (CONFIG, WEIGHTS))


def versions_of(adapter, folder, count):
    """Copies of one size that differ in their scale."""
    copies = [copy_adapter(adapter, folder / f"version-{index}") for index in range(count)]
    for alpha, copy in enumerate(copies, 1):
        config = Path(copy.path, CONFIG)
        config.write_text(config.read_text().replace('"lora_alpha": 8', f'"lora_alpha": {alpha}'))
    return copies


def answer(llm, path, **fields):
    return llm.generate("hello", greedy(4), lora_request=LoRARequest("a", 1, path, **fields))


def files_in(folder):
    return sorted(p.name for p in folder.rglob("*") if p.is_file() and p.name != ".lock")


def hold_the_weights(s3):
    """Their download waits until the event is set."""
    release = threading.Event()

    def hold(key):
        if key.endswith(WEIGHTS):
            release.wait(SECONDS)

    s3.before_download = hold
    return release


def test_only_the_adapters_files_are_fetched_once_a_node(make_llm, s3, oracle, adapters, tmp_path):
    copy_adapter(adapters[0], tmp_path / "run/checkpoint-5")
    copy_adapter(adapters[1], tmp_path / "run")
    for stray in "optimizer.pt", "adapter_model.bin", "training_args.bin":
        (tmp_path / "run" / stray).write_text("large")
    url = s3.upload(tmp_path / "run", "own")
    s3.upload(adapters[2].path, "own-2")
    oracle.check(answer(make_llm(), url), adapters[1:2])
    oracle.check(answer(make_llm(), f"{url}/", load_inplace=True), adapters[1:2])
    assert s3.downloads == [f"own/{CONFIG}", f"own/{WEIGHTS}"]


def test_the_server_takes_addresses(s3, model, oracle, adapters, cache):
    first, second = (s3.upload(a.path, f"served/day=1/{a.name}") for a in adapters[:2])
    flags = "--enable-lora", f"--download-dir={cache}", "--lora-modules", f"first={first}"
    texts = Texts(model, oracle)
    with on_a_thread(model, *flags) as endpoint:
        assert endpoint.load("second", second).status == 200
        assert [endpoint.text("first"), endpoint.text("second")] == list(map(texts, adapters[:2]))
        assert [card.root for card in endpoint.client.models.list()][1:] == [first, second]
        check_error(endpoint.load("third", f"{first}-typo"), 404, "not found in that store")


def test_inspect_and_the_default_cache(s3, adapters, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config = EngineArgs(model="none", enable_lora=True).create_engine_config()
    report = inspect_adapter(s3.upload(adapters[0].path, "inspected"), config, has_model=False)
    assert (report.problem, report.ranks) == (None, [3])
    assert Path(report.weights_file).is_relative_to(tmp_path / "vllm-lora/remote")


def test_processes_and_threads_share_one_download(make_llm, s3, start_fetch, oracle, adapters):
    url, llm, release = s3.upload(adapters[0].path, "shared"), make_llm(), hold_the_weights(s3)
    processes = [start_fetch(url) for _ in range(2)]
    with ThreadPoolExecutor(3) as pool:
        resolve = llm.llm_engine.lora_manager.resolve
        threads = [pool.submit(resolve, LoRARequest("a", 1, url)) for _ in range(3)]
        said = [process.stdout.readline() for process in processes]
        release.set()
    assert said == ["listed\n"] * 2
    folders = {process.communicate(timeout=SECONDS)[0].split()[-1] for process in processes}
    assert folders == {thread.result().folder for thread in threads} and len(folders) == 1
    oracle.check(answer(llm, url), adapters[:1])
    assert s3.downloads == [f"shared/{CONFIG}", f"shared/{WEIGHTS}"]


def test_a_killed_download_is_not_taken(llm, s3, start_fetch, oracle, adapters, cache):
    url, release = s3.upload(adapters[0].path, "killed"), hold_the_weights(s3)
    process = start_fetch(url)
    wait_until(lambda: f"killed/{WEIGHTS}" in s3.downloads)
    process.kill()
    process.wait()
    release.set()
    [left] = cache.glob("remote/adapters/partial/*")
    # Even weights of the right size, and a file that the adapter does not have.
    (left / WEIGHTS).write_bytes(bytes(os.path.getsize(f"{adapters[0].path}/{WEIGHTS}")))
    (left / "tokenizer.json").write_text("{")
    oracle.check(answer(llm, url), adapters[:1])
    assert files_in(cache) == [CONFIG, WEIGHTS]


@pytest.mark.parametrize(
    ("name", "reply", "cause"),
    [
        (WEIGHTS, Response(b"cut short"), "arrived with 9 bytes"),
        (
            "tokenizer.json",
            Response(status=403),
            r"download of tokenizer\.json failed.*credentials",
        ),
    ],
)
def test_a_failed_download_leaves_nothing(
    llm, s3, oracle, adapters, cache, tmp_path, name, reply, cause
):
    byte_level_tokenizer().save_pretrained(copy_adapter(adapters[0], tmp_path / "run").path)
    url = s3.upload(tmp_path / "run", tmp_path.name)
    s3.before_download = lambda key: reply if key.endswith(name) else None
    with pytest.raises(ValueError, match=cause):
        answer(llm, url)
    assert not files_in(cache)
    s3.before_download = lambda key: None
    oracle.check(answer(llm, url), adapters[:1])


def test_a_save_during_the_download_is_noticed(llm, s3, oracle, adapters, cache, tmp_path):
    url = s3.upload(adapters[0].path, "saving")
    changed = copy_adapter(adapters[0], tmp_path / "changed")
    edit_json(tmp_path / "changed" / CONFIG, lora_alpha=16)

    def save(key):
        if key.endswith(WEIGHTS):
            s3.upload(changed.path, "saving")

    s3.before_download = save
    with pytest.raises(ValueError, match="changed while they were downloaded"):
        answer(llm, url)
    assert not files_in(cache)
    s3.before_download = lambda key: None
    oracle.check(answer(llm, url), [changed])


def test_a_new_version_is_taken_only_when_asked_for(make_llm, s3, oracle, adapters, tmp_path):
    llm, url = make_llm(), s3.upload(adapters[0].path, "replaced")
    answer(llm, url)
    changed = copy_adapter(adapters[0], tmp_path / "changed")
    config = tmp_path / "changed" / CONFIG  # Of the same size.
    config.write_text(config.read_text().replace('"lora_alpha": 8', '"lora_alpha": 4'))
    s3.upload(changed.path, "replaced")
    oracle.check(answer(llm, url), adapters[:1])
    oracle.check(answer(make_llm(), url), [changed])
    oracle.check(answer(llm, url, load_inplace=True), [changed])
    oracle.check(answer(llm, url), [changed])


def test_a_cleared_cache_is_filled_again(make_llm, s3, oracle, adapters, cache):
    llm, url = make_llm(), s3.upload(adapters[0].path, "cleared")
    answer(llm, url)
    shutil.rmtree(cache)
    oracle.check(answer(llm, url), adapters[:1])  # From memory.
    oracle.check(answer(make_llm(), url), adapters[:1])
    next(cache.rglob(CONFIG)).unlink()
    oracle.check(answer(make_llm(), url), adapters[:1])
    assert s3.downloads.count(f"cleared/{WEIGHTS}") == 3


def test_equal_adapters_are_kept_once(make_llm, s3, oracle, adapters, cache):
    urls = [s3.upload(adapters[0].path, f"equal/{index}") for index in range(10)]
    for llm in make_llm(), make_llm():
        for url in urls:
            oracle.check(answer(llm, url), adapters[:1])
    assert files_in(cache) == [CONFIG, WEIGHTS]
    assert len(s3.downloads) == len(set(s3.downloads)) == 20


def test_an_adapter_over_the_bound_is_not_downloaded(make_llm, s3, oracle, adapters):
    url, size = s3.upload(adapters[0].path, "over"), size_of(adapters[0])
    with pytest.raises(ValueError, match=f"hold {size} bytes.*Raise max_download_bytes"):
        answer(make_llm(max_download_bytes=size - 1), url)
    assert not s3.downloads
    oracle.check(answer(make_llm(max_download_bytes=size), url), adapters[:1])
    with pytest.raises(ValueError, match="max_download_bytes"):
        make_llm(max_download_bytes=0)


def test_superseded_versions_go_and_base_models_stay(make_llm, s3, model, oracle, adapters, cache):
    base = remote_storage.download_model(s3.upload(model, "stays"), str(cache))
    llm = make_llm(max_download_bytes=2 * size_of(adapters[0]) + 9)
    for version in versions_of(adapters[0], cache.parent, 4):
        url = s3.upload(version.path, "superseded")
        oracle.check(answer(llm, url, load_inplace=True), [version])
    assert files_in(cache).count(WEIGHTS) == 2
    assert files_in(base) == sorted(os.listdir(model))


def test_an_evicted_address_keeps_its_version(make_llm, s3, oracle, adapters, evict, tmp_path):
    old, new = versions_of(adapters[0], tmp_path, 2)
    llm, url = make_llm(max_cpu_loras=1), s3.upload(old.path, "kept")
    answer(llm, url)
    answer(llm, adapters[1].path)
    evict()
    s3.upload(old.path, "kept")  # Another time, and the same bytes.
    oracle.check(answer(llm, url), [old])

    s3.upload(new.path, "kept")
    evict()
    oracle.check(answer(llm, url), [old])  # From memory.
    answer(llm, adapters[1].path)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"store now holds another\. Set load_inplace"):
            answer(llm, url)
    oracle.check(answer(llm, url, load_inplace=True), [new])
    assert s3.downloads.count(f"kept/{WEIGHTS}") == 3


def test_queued_requests_outlive_their_copies(make_llm, s3, oracle, adapters, evict, tmp_path):
    engine = make_llm(max_cpu_loras=1).llm_engine
    same, old, new = versions_of(adapters[0], tmp_path, 3)
    requests = adapters[1], s3.upload(same.path, "queued/same"), s3.upload(old.path, "queued/old")
    for index, request in enumerate(requests):
        request = LoRARequest("a", index + 1, request) if index else request
        engine.add_request(str(index), "hello", greedy(4), lora_request=request)
    s3.upload(new.path, "queued/old")
    evict()
    ended = {output.request_id: output for output in drain(engine) if output.finished}
    oracle.check([ended["0"], ended["1"]], [adapters[1], same])
    assert s3.downloads.count(f"queued/same/{WEIGHTS}") == 2
    [failed] = ended["2"].outputs
    assert (failed.finish_reason, list(failed.token_ids)) == ("error", [])
    assert requests[2] in failed.stop_reason and "files have changed" in failed.stop_reason


def test_an_added_id_outlives_its_copy(make_llm, s3, oracle, adapters, evict):
    llm, url = make_llm(max_cpu_lora_bytes=30_000), s3.upload(adapters[0].path, "added")
    llm.llm_engine.add_lora(LoRARequest("a", 7, url))
    answer(llm, versions_of(adapters[0], evict(), 1)[0].path)
    assert 7 not in llm.llm_engine.list_loras()
    llm.llm_engine.pin_lora(7)
    wait_until(lambda: s3.downloads.count(f"added/{WEIGHTS}") == 2)
    oracle.check(answer(llm, url), adapters[:1])
    assert s3.downloads.count(f"added/{WEIGHTS}") == 2


def test_a_copy_stays_while_it_is_read(llm, s3, oracle, adapters, evict, monkeypatch):
    read = AdapterLoader.read
    monkeypatch.setattr(AdapterLoader, "read", lambda *arguments: evict() and read(*arguments))
    oracle.check(answer(llm, s3.upload(adapters[0].path, "read")), adapters[:1])
    assert len(s3.downloads) == 2


def test_the_least_recent_address_is_forgotten(llm, s3, oracle, adapters, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_lora.lora.sources.versions._MAX_PATHS", 2)
    old, new = versions_of(adapters[0], tmp_path, 2)
    urls = [s3.upload(old.path, f"forgotten/{index}") for index in range(3)]
    for index in 0, 1, 0, 2:
        answer(llm, urls[index])
    for index, expected in (0, old), (1, new):
        s3.upload(new.path, f"forgotten/{index}")
        oracle.check(answer(llm, urls[index]), [expected])


def test_no_key_decides_a_local_path(llm, s3, oracle, adapters, cache, tmp_path):
    url = s3.upload(adapters[0].path, "keys/checkpoint-1")
    for folder in "keys", "keys/checkpoint-1", "keys/checkpoint-1/additional_chat_templates":
        for key in "", "../x", "../../../../x.jinja", f"../{CONFIG}", f"{tmp_path}/x.jinja":
            s3.put(f"{folder}/{key}", b"")
    oracle.check(answer(llm, url.removesuffix("/checkpoint-1")), adapters[:1])
    assert files_in(tmp_path) == files_in(cache) == [CONFIG, WEIGHTS]
    s3.put("keys/checkpoint-1/additional_chat_templates/..\\x.jinja", b"{{ 1 }}")
    with pytest.raises(ValueError, match="not a plain file name"):
        answer(llm, url)
    assert len(s3.downloads) == 2


def test_layouts_mean_what_they_do_on_disk(llm, s3, oracle, adapters, tmp_path):
    tokenizer, run = byte_level_tokenizer(), tmp_path / "run"
    tokenizer.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    tokenizer.save_pretrained(run)
    inner = Path(copy_adapter(adapters[0], run / "checkpoint-5/sql").path)
    shutil.copy(inner / CONFIG, run)
    shutil.copy(inner / WEIGHTS, inner / "best[1].safetensors")
    url = s3.upload(run, "layouts")
    for end in "", CONFIG, "best[1].safetensors":
        end = end and f"/checkpoint-5/sql/{end}"
        oracle.check(answer(llm, url + end), adapters[:1])
        there, here = (llm.get_tokenizer(LoRARequest("a", 1, f"{p}{end}")) for p in (url, run))
        assert there is here
        assert (there.chat_template == tokenizer.chat_template) == (not end)


def test_what_the_store_lacks_is_named(llm, s3, model, adapters, cache, monkeypatch):
    url = s3.upload(adapters[0].path, "lacks/a")
    s3.upload(adapters[0].path, "lacks/b")
    s3.put(f"half/{CONFIG}", b"{}")
    s3.put("hub/snapshots/1/x", b"")
    bucket = f"s3://{s3.bucket}"
    for path, cause in (
        ("s3://no-such-bucket", "not found in that store"),
        ("s3://no-such-bucket/a", "not found in that store"),
        (f"{url}/typo.safetensors", "not found in that store"),
        (f"{bucket}/half", f"{WEIGHTS} was not found; the folder holds '{CONFIG}'"),
        (s3.upload(model, "merged"), "full or merged model"),
    ):
        with pytest.raises(LoRAAdapterNotFoundError, match=cause):
            answer(llm, path)
    with pytest.raises(ValueError, match="2 adapters: 'a', 'b'"):
        answer(llm, f"{bucket}/lacks")
    with pytest.raises(ValueError, match="address of one snapshot"):
        answer(llm, f"{bucket}/hub")
    monkeypatch.setattr(sources, "_MAX_SEARCHED", 1)
    with pytest.raises(ValueError, match="2 folders, too many to search"):
        answer(llm, f"{bucket}/lacks")
    assert not s3.downloads and not cache.exists()


def test_refusals_come_before_the_large_download(make_llm, s3, adapters, tmp_path):
    llm, run = make_llm(max_cpu_lora_bytes=10**5), tmp_path / "run"
    copy_adapter(adapters[0], run)
    edit_json(run / CONFIG, peft_type="IA3")
    ia3, large = s3.upload(run, "ia3"), s3.upload(adapters[0].path, "large")
    s3.put(f"large/{WEIGHTS}", bytes(3 * 10**6))
    for path, cause in (large, "3000000 bytes.*max_cpu_lora_bytes"), (ia3, "IA3"):
        with pytest.raises(ValueError, match=cause):
            answer(llm, path)
    assert s3.downloads == [f"ia3/{CONFIG}"]


def test_addresses_that_are_not_read(llm, s3, monkeypatch):
    def not_installed(url):
        raise ImportError("Install s3fs to access S3")

    own = s3.env["AWS_ENDPOINT_URL"]
    for path, cause in (
        ("simplecache::memory://a", "chained"),
        (f"{own}/{s3.bucket}/a", "web address"),
        ("memory://me:secret@a/b", "no password"),
        ("nonesuch://a/b", "Protocol not known"),
    ):
        with pytest.raises(ValueError, match=cause):
            answer(llm, path)
    monkeypatch.setattr(fsspec.core, "url_to_fs", not_installed)
    with pytest.raises(ValueError, match=r"pip install 'vllm-lora\[s3\]'"):
        answer(llm, f"s3://{s3.bucket}/a")


@pytest.mark.parametrize("start", ["memory://me", "memory://me@home", "simplecache::memory://"])
def test_a_refused_password_is_not_repeated(llm, start):
    url = f"{start}:sec:r@et@a/b"
    with pytest.raises(ValueError) as of_adapter:
        llm.generate("a", lora_request=LoRARequest(url, 1, url))
    with pytest.raises(ValueError) as of_model:
        remote_storage.download_model(url, None)
    config = EngineArgs(model="none", enable_lora=True).create_engine_config()
    for text in map(str, (of_adapter.value, of_model.value, inspect_adapter(url, config, False))):
        assert f"{start}:***@a/b" in text and "sec" not in text


def test_a_password_with_a_slash_is_hidden_too():
    assert remote_storage.redacted("s3://key:ab/cd@bucket/x") == "s3://key:***@bucket/x"


def test_other_stores(llm, memory, oracle, adapters, tmp_path):
    oracle.check(answer(llm, memory(adapters[0].path)), adapters[:1])
    links = tmp_path / "links"
    links.mkdir()
    for name in CONFIG, WEIGHTS, "gone.txt":
        (links / name).symlink_to(Path(adapters[1].path, name))
    oracle.check(answer(llm, f"file://{links}"), adapters[1:2])


def test_a_store_without_versions_is_never_trusted(llm, memory, adapters, cache, monkeypatch):
    url, ls, get, fetched = memory(adapters[0].path), MemoryFileSystem.ls, RemoteStore.get, []
    monkeypatch.setattr(RemoteStore, "get", lambda *a: fetched.append(a[-1].name) or get(*a))

    def bare(*arguments, **options):
        entries = ls(*arguments, **options)
        return [{key: e[key] for key in ("name", "size", "type")} | {"atime": 1} for e in entries]

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "ls", bare)
        for load_inplace in False, False, True:
            answer(llm, url, load_inplace=load_inplace)
    assert fetched.count(WEIGHTS) == 2 and files_in(cache) == [CONFIG, WEIGHTS]


def test_a_base_model_is_mirrored(s3, model, oracle, cache):
    url = s3.upload(model, "base")
    for stray in "pytorch_model.bin", "original/params.json":
        s3.put(f"base/{stray}", b"large")
    copy = remote_storage.download_model(url, str(cache))
    assert remote_storage.download_model(url, str(cache)) == copy
    assert sorted(s3.downloads) == [f"base/{name}" for name in sorted(os.listdir(model))]
    oracle.check(LLM(str(copy), device="cpu").generate("hello", greedy(4)), [None])
    with pytest.raises(ValueError, match=r"Cannot load model 's3://.*config\.json was not found"):
        remote_storage.download_model(f"{url}/original", str(cache))


def test_a_store_that_is_down_is_not_a_missing_model(memory, model, cache, monkeypatch):
    def down(*_, **__):
        raise ConnectionError("no route")

    url = memory(model)
    with monkeypatch.context() as patch, pytest.raises(SourceUnavailableError) as caught:
        patch.setattr(MemoryFileSystem, "ls", down)
        remote_storage.download_model(url, str(cache))
    assert caught.value.parameter == "model" and "no route" in str(caught.value)
