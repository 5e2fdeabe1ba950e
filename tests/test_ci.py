"""Which slow groups `.ci/run` chooses, and what makes it fail."""

import importlib.util
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from tests.support import ROOT

spec = importlib.util.spec_from_file_location("tiers", ROOT / ".ci/tiers.py")
tiers = importlib.util.module_from_spec(spec)
spec.loader.exec_module(tiers)


def test_every_test_file_is_run_by_exactly_one_group(pytestconfig):
    def runs(name, file):
        paths = " ".join(tiers.pytest_paths(name))
        own, *ignored = paths.split(" --ignore=")
        return tiers.is_under(file, own) and not tiers.is_under(file, " ".join(ignored))

    for folder in pytestconfig.getini("testpaths"):
        for path in (ROOT / folder).rglob("test_*.py"):
            file = str(path.relative_to(ROOT))
            assert [name for name in tiers.GROUPS if runs(name, file)] == [tiers.owner(file)]


def test_the_table_names_only_paths_that_exist():
    paths = [f"{group.tests} {group.sources}" for group in tiers.GROUPS.values()]
    paths = " ".join([*paths, tiers.EVERY_GROUPS_SOURCES]).split()
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_changed_folders_choose_the_groups_and_their_order():
    assert tiers.choose({"docs/api.md"}, True) == []
    assert tiers.choose({"tests/cuda/test_parity.py"}, True) == ["cuda"]
    files = {"vllm_lora/ray_data/a.py", "vllm_lora/ray_data/b.py", "vllm_lora/parallel/c.py"}
    assert tiers.choose(files, True) == ["ray", "ranks", "rest"]
    for chosen in tiers.choose(files, False), tiers.choose(files | {"constraints.txt"}, True):
        assert chosen[:2] == ["ray", "ranks"] and set(chosen) == set(tiers.GROUPS)


def test_the_base_is_where_the_commits_leave_main(tmp_path, monkeypatch):
    def git(*words):
        settings = "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=no"
        subprocess.check_output(["git", *settings, *words])

    monkeypatch.chdir(tmp_path)
    for name in "CI_BASE", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE":
        monkeypatch.delenv(name, raising=False)
    git("init", "-q")
    for name in "abc":
        (tmp_path / name).write_text(name)
        git("add", name)
        git("commit", "-m", name)
    git("checkout", "-q", "--detach")
    assert tiers.changed_files() == (set("abc"), False)
    for main, expected in ("HEAD", (set("abc"), False)), ("HEAD~", ({"c"}, True)):
        git("update-ref", "refs/remotes/origin/main", main)
        assert tiers.changed_files() == expected
    monkeypatch.setenv("CI_BASE", "HEAD~2")
    assert tiers.changed_files() == (set("bc"), True)


@pytest.mark.parametrize("failing", [None, "lint", "test", "tests/ray_data"])
def test_a_slow_machine_skips_what_does_not_fit_and_any_failure_counts(
    monkeypatch, capsys, failing
):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)

    def run(command, deadline):
        clock.now += 5 * tiers.QUICK_SECONDS if command == ["make", "test"] else 1
        return failing not in " ".join(command).split()

    groups = {
        "cuda": tiers.Group(100, "tests/cuda", ""),
        "ray": tiers.Group(9, "tests/ray_data", ""),
    }
    stand_ins = {
        "time": clock,
        "run": run,
        "GROUPS": groups,
        "changed_files": lambda: (set(), False),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(tiers, name, value)
    assert tiers.main() == bool(failing)
    printed = capsys.readouterr().out
    assert ("cuda: left out, no time" in printed) == (failing not in ("lint", "test"))
    assert ("ray: passed" in printed) == (not failing)


def test_a_command_is_stopped_at_the_deadline():
    began = time.monotonic()
    assert not tiers.run([sys.executable, "-c", "import time; time.sleep(60)"], began + 0.1)
    assert time.monotonic() - began < 30
