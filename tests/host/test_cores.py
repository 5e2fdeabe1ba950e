import os

import pytest

from vllm_lora.host import cores
from vllm_lora.host.cores import ThreadCount, usable_cores

V2, V1 = "0::/pod/app\n", "5:cpu,cpuacct:/docker/x\n4:memory:/docker/x\n"


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("", {}, 8),
        (V2, {"pod/app/cpu.max": "max 100000\n"}, 8),
        (V2, {"pod/app/cpu.max": "max 100000\n", "pod/cpu.max": "300000 100000\n"}, 3),
        (V2, {"pod/app/cpu.max": "2400000 100000\n"}, 8),
        (V2, {"cpu.max": "120000 100000\n"}, 1),
        (V2, {"cpu.max": "10000 100000\n"}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        (V1, {"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 2),
    ],
)
def test_a_quota_or_the_affinity_binds(eight_cores, tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == expected


class Machine:
    def __init__(self, max_threads):
        self.now = self.others = 0
        self.threads = ThreadCount(max_threads, lambda: self.now, lambda: self.others)

    def after(self, seconds, busy_cores):
        self.now, self.others = self.now + seconds, self.others + seconds * busy_cores
        return self.threads.now()


def test_threads_leave_busy_cores_and_come_back(eight_cores):
    machine = Machine(8)
    assert machine.after(0.01, 8) == 8  # Too short to tell.
    assert machine.after(9, 0.1) == 8
    busy = [0.7, 1, 3, 8, 2, 0]
    assert [machine.after(0.25, count) for count in busy] == [7, 7, 5, 1, 6, 8]


def test_others_on_spare_cores_change_nothing(eight_cores):
    machine = Machine(2)
    assert [machine.after(0.25, count) for count in (5, 6, 6.4, 7)] == [2, 2, 2, 1]


def test_cores_that_others_only_borrowed_are_tried_again(eight_cores):
    machine = Machine(8)
    counts = [machine.after(0.25, 7) for _ in range(100)]
    assert counts.count(8) == 2 and set(counts) == {1, 8}


def test_only_other_processes_on_our_cores_count(monkeypatch):
    times = [type("Core", (), {"user": 10**n, "nice": 0, "system": 1}) for n in range(4)]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 3, 9}, raising=False)
    monkeypatch.setattr(cores.psutil, "cpu_times", lambda percpu: times)
    monkeypatch.setattr(cores.time, "process_time", lambda: 500)
    assert cores.others_seconds() == 512
