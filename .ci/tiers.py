"""Run lint, the quick tests, and the slow groups that a change touches, all within 20 minutes.

It runs before anything is installed, so it uses only the standard library.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

LIMIT_SECONDS = 20 * 60
GRACE_SECONDS = 20  # For a command that is stopped at the limit to say where it was.
QUICK_SECONDS = 120  # `make test`, where the groups were timed: two Zen 5 cores, empty caches.
MARGIN = 2  # A group starts only with time for this many times its estimate.
RECENT_COMMITS = 20


class Group(NamedTuple):
    """The slow tests under some paths, less those under another group's longer path."""

    seconds: int
    tests: str
    sources: str


_MODELS = "vllm_lora/models vllm_lora/layers vllm_lora/lora"
_CUDA_KERNELS = "kernels/vllm_lora_kernels/cuda"
_CUDA = f"platforms/vllm_lora_cuda {_CUDA_KERNELS}"
GROUPS = {
    "server": Group(
        80, "tests/entrypoints tests/engine", "vllm_lora/entrypoints vllm_lora/engine tests/soak"
    ),
    "ranks": Group(25, "tests/parallel", f"vllm_lora/parallel vllm_lora/runtime {_MODELS}"),
    "models": Group(
        45,
        "tests/cpu tests/lora tests/models tests/model_loader",
        f"{_MODELS} vllm_lora/model_loader platforms/vllm_lora_cpu kernels/vllm_lora_kernels/cpu "
        "examples",
    ),
    "cuda": Group(55, "tests/cuda", f"{_CUDA} vllm_lora/runtime benchmarks/gpu"),
    "cuda-models": Group(
        70, "tests/cuda/test_families.py tests/cuda/test_features.py", f"{_CUDA} {_MODELS}"
    ),
    "kernels": Group(40, "tests/kernels tests/cpu/test_platform.py", "kernels"),
    "cuda-compile": Group(
        80, "tests/cuda/test_compilation.py", f"{_CUDA_KERNELS} tests/cuda/compile_all.py"
    ),
    "ray": Group(60, "tests/ray_data", "vllm_lora/ray_data vllm_lora/storage"),
    # Its paths are pytest's `testpaths`, so every slow test has a group.
    "rest": Group(50, "tests tests_neuron", "vllm_lora platforms benchmarks"),
}
EVERY_GROUPS_SOURCES = ".ci Makefile constraints.txt pyproject.toml tests/conftest.py tests/support"


def is_under(path: str, folders: str) -> bool:
    return any(map(PurePosixPath(path).is_relative_to, folders.split()))


def owner(path: str) -> str | None:
    """The group that runs the slow tests at `path`."""
    matches = [
        (len(p), name) for name, g in GROUPS.items() for p in g.tests.split() if is_under(path, p)
    ]
    return max(matches)[1] if matches else None


def pytest_paths(name: str) -> list[str]:
    own = GROUPS[name].tests
    others = [path for other in GROUPS if other != name for path in GROUPS[other].tests.split()]
    return [*own.split(), *(f"--ignore={path}" for path in others if is_under(path, own))]


def changed_files() -> tuple[set[str], bool]:
    """The files that differ from the base, and True; with no base, those of the last commits."""

    def git(*words: str) -> list[str]:
        return subprocess.run(["git", *words], capture_output=True, text=True).stdout.splitlines()

    base = git("merge-base", "HEAD", os.environ.get("CI_BASE") or "origin/main")
    if base and base != git("rev-parse", "HEAD"):
        return set(git("diff", "--name-only", "--no-renames", *base)), True
    return set(git("log", f"-{RECENT_COMMITS}", "--name-only", "--format=")), False


def choose(files: set[str], has_base: bool) -> list[str]:
    """The groups to try, from the one with the most changed files. With no base, all of them."""
    counts = {
        name: sum(owner(file) == name or is_under(file, group.sources) for file in files)
        for name, group in GROUPS.items()
    }
    wants_all = not has_base or any(is_under(file, EVERY_GROUPS_SOURCES) for file in files)
    chosen = [name for name in GROUPS if wants_all or counts[name]]
    # The last group watches nearly every file, so its count says little.
    return sorted(chosen, key=lambda name: (name == "rest", -counts[name]))


def run(command: list[str], deadline: float) -> bool:
    """Whether the command succeeded in time. One that is late is stopped, with its children."""
    process = subprocess.Popen(command, start_new_session=True)
    try:
        return process.wait(deadline - time.monotonic()) == 0
    except subprocess.TimeoutExpired:
        print(f"Out of time: {' '.join(command)}", flush=True)
        return False
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS / 2)
            os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    deadline = time.monotonic() + LIMIT_SECONDS - GRACE_SECONDS
    if not run(["make", "lint"], deadline):  # It also installs.
        return 1
    began = time.monotonic()
    if not run(["make", "test"], deadline):
        return 1
    slowdown = max((time.monotonic() - began) / QUICK_SECONDS, 1)

    files, has_base = changed_files()
    outcomes, status = {}, 0
    for name in choose(files, has_base):
        began, estimate = time.monotonic(), GROUPS[name].seconds * slowdown
        if began + MARGIN * estimate > deadline:
            outcomes[name] = f"left out, no time for an estimated {estimate:.0f} s"
            continue
        arguments = " ".join(["-m slow", *pytest_paths(name)])
        has_passed = run(["make", "test-all", f"ARGS={arguments}"], deadline)
        outcomes[name] = f"{'passed' if has_passed else 'FAILED'}, {time.monotonic() - began:.0f} s"
        status |= not has_passed
    print("Slow groups:" if has_base else "Slow groups (no base, so all count as changed):")
    for name in GROUPS:
        print(f"  {name}: {outcomes.get(name, 'left out, unchanged')}")
    return status


if __name__ == "__main__":
    sys.exit(main())
