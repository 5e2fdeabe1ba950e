"""The cache of downloads, against a plain LRU list and under threads and killed processes."""

import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support import ROOT
from tests.support.brakes import SECONDS
from vllm_lora.storage import download_cache
from vllm_lora.storage.download_cache import DownloadCache

# Without the package's own imports, which take seconds. Says when it has made some rounds.
CHURN = f"""
import itertools, random, sys, types
sys.modules["vllm_lora"] = package = types.ModuleType("vllm_lora")
package.__path__ = [{str(ROOT / "vllm_lora")!r}]
from vllm_lora.storage.download_cache import DownloadCache

cache, rng = DownloadCache(sys.argv[1], 300), random.Random(sys.argv[2])
for count in itertools.count():
    version = rng.randrange(20)
    data = bytes([version % 7]) * 100
    with cache.fetching(str(version), 100, lambda to: (to / "data").write_bytes(data)) as copy:
        assert (copy / "data").read_bytes() == data
    if count == 20:
        print("going", flush=True)
"""


def fetch(cache, version, data, before=lambda: None):
    def fill(folder):
        before()
        (folder / "data").write_bytes(data)

    return cache.fetching(version, len(data), fill)


def use(*arguments):
    with fetch(*arguments) as copy:
        return (copy / "data").read_bytes()


def audit(folder):
    """The copies' contents. Nothing else may lie around."""
    root = folder / "remote/adapters"
    assert not os.listdir(root / "partial")
    assert all(link.exists() for link in (root / "index").iterdir())
    return sorted((copy / "data").read_bytes() for copy in (root / "copies").iterdir())


@pytest.mark.parametrize("seed", range(5))
def test_random_use_matches_an_lru_list(tmp_path, seed):
    rng, bound = random.Random(seed), 400
    contents = [bytes([index]) * rng.randint(20, 200) for index in range(10)]
    versions = {f"v{index}": rng.choice(contents) for index in range(25)}
    kept = {}  # The versions known to have each content, least recently used first.
    held, fills = [], []

    def shrink(extra=0):
        for data in list(kept):
            if sum(map(len, kept)) + extra > bound and all(data != one for one, *_ in held):
                del kept[data]

    def fail():
        raise ConnectionError

    for _ in range(300):
        cache, (version, data) = (
            DownloadCache(str(tmp_path), bound),
            rng.choice([*versions.items()]),
        )
        is_new, stack = version not in kept.get(data, ()), ExitStack()
        if is_new:
            shrink(len(data))
        if is_new and rng.random() < 0.1:
            with pytest.raises(ConnectionError):
                use(cache, version, data, fail)
        else:
            copy = stack.enter_context(fetch(cache, version, data, lambda: fills.append(1)))
            assert len(fills) == is_new
            fills.clear()
            kept[data] = kept.pop(data, set()) | {version}
            held.append((data, copy, stack, is_new))
        while held and rng.random() < 0.7:
            data, copy, stack, is_new = held.pop(rng.randrange(len(held)))
            assert (copy / "data").read_bytes() == data
            stack.close()
            if is_new:
                shrink()
        assert audit(tmp_path) == sorted(kept)
    for *_, stack, _ in held:
        stack.close()


def test_threads_and_killed_processes_leave_it_right(tmp_path):
    cache = DownloadCache(str(tmp_path), 300)

    def churn(seed):
        for version in random.Random(seed).choices(range(20), k=30):
            data = bytes([version % 7]) * 100
            assert use(cache, str(version), data) == data

    for round_ in range(3):
        with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
            processes = []
            for seed in range(2):
                command = [sys.executable, "-c", CHURN, str(tmp_path), f"{round_} {seed}"]
                process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
                stack.callback(process.kill)
                processes.append(process)
            assert [process.stdout.readline() for process in processes] == [b"going\n"] * 2
            list(pool.map(churn, range(3 * round_, 3 * round_ + 3)))
            assert [process.poll() for process in processes] == [None] * 2
        use(cache, None, b"x" * 300)
        assert audit(tmp_path) == [b"x" * 300]


def test_a_slow_download_holds_up_no_other_and_counts(tmp_path):
    cache, began, release = DownloadCache(str(tmp_path), 5), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(use, cache, "slow", b"sss", lambda: began.set() or release.wait(SECONDS))
        assert began.wait(SECONDS)
        assert [use(cache, name, name.encode()) for name in ("aa", "bb")] == [b"aa", b"bb"]
        assert not slow.done() and len(list(tmp_path.rglob("data"))) == 1
        release.set()
    assert audit(tmp_path) == [b"bb", b"sss"]


def test_use_leaves_the_files_fingerprint_alone(tmp_path):
    cache, seen = DownloadCache(str(tmp_path), None), set()
    for version in "a", "a", "b", None:
        with fetch(cache, version, b"equal") as copy:
            stat = (copy / "data").stat()
            seen.add((copy, stat.st_ino, stat.st_nlink, stat.st_mtime_ns, stat.st_ctime_ns))
    assert len(seen) == 1


def test_the_bound_stays_within_the_free_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    for bound, size, advice in (None, 51, "50 in all. Raise max"), (999, 101, "100 in all. Free"):
        with pytest.raises(ValueError, match=advice):
            use(DownloadCache(str(tmp_path), bound), "a", bytes(size), pytest.fail)
    assert use(DownloadCache(str(tmp_path), None), "a", bytes(50)) == bytes(50)


def test_tiny_copies_and_links_cannot_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr(download_cache, "_MAX_ENTRIES", 3)
    cache = DownloadCache(str(tmp_path), None)
    for index in range(12):
        use(cache, str(index), bytes([min(index, 5)]))
    assert audit(tmp_path) == [b"\3", b"\4", b"\5"]
    assert len(os.listdir(tmp_path / "remote/adapters/index")) == 3
