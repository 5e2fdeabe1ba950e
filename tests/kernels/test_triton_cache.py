"""A fault in the cache of compiled GPU kernels costs a compile, and nothing else."""

import json

import pytest
import torch

from tests.cuda.interpreter import CUDA
from tests.support import run_python

pytestmark = [*CUDA, pytest.mark.slow, pytest.mark.xdist_group("triton_cache")]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    program = "-m", "tests.kernels.triton_cache_faults", folder
    return json.loads(run_python(*program, TRITON_INTERPRET="0"))


@pytest.mark.parametrize("files", ["*.cubin", "*.json", "*"])
@pytest.mark.parametrize("damage", ["empty", "truncated", "garbage", "missing"])
def test_a_damaged_cache_is_compiled_again_and_heals(report, damage, files):
    assert report[f"{damage} {files}"] == {"compiled": [True, False], "right": True, "lines": 0}


def test_an_unwritable_cache_costs_one_warning(report):
    assert report["unwritable"] == {"compiled": [True, True], "right": True, "lines": 1}


def test_a_damaged_launcher_is_not_loaded(tmp_path):
    from triton import knobs

    from vllm_lora_kernels.cuda.cache import CheckedCacheManager

    with knobs.cache.scope():
        knobs.cache.dir = str(tmp_path)
        manager = CheckedCacheManager("key")
    path = manager.put(b"a whole library", "launcher.so")
    assert manager.get_file("launcher.so") == path
    (tmp_path / "key/launcher.so").write_bytes(b"a whole")
    assert manager.get_file("launcher.so") is None


@pytest.mark.parametrize("has_own", [False, True])
def test_the_kernels_use_the_checked_cache_unless_the_user_has_another(monkeypatch, has_own):
    from triton import knobs
    from triton.runtime.cache import FileCacheManager

    from vllm_lora_cuda.platform import open_gpu
    from vllm_lora_kernels.cuda.cache import CheckedCacheManager
    from vllm_lora_kernels.cuda.ops import CudaOps

    with knobs.cache.scope():
        del knobs.cache.manager_class
        if has_own:
            monkeypatch.setenv("TRITON_CACHE_MANAGER", "triton.runtime.cache:FileCacheManager")
        CudaOps(open_gpu(), torch.float32)
        assert knobs.cache.manager_class is (FileCacheManager if has_own else CheckedCacheManager)
