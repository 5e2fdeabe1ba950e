"""Every kernel in every launch configuration, compiled for Ampere and Hopper with no GPU."""

import json
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest

from tests.cuda.interpreter import CUDA
from tests.support import run_python

pytestmark = [*CUDA, pytest.mark.slow, pytest.mark.xdist_group("compilation")]

# sm_80 itself allows 163 KiB, but consumer cards (sm_86, sm_89) get the same tiles and allow 99.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


@pytest.fixture(scope="module")
def all_reports():
    def compile_for(architecture):
        printed = run_python("-m", "tests.cuda.compile_all", architecture, TRITON_INTERPRET="0")
        return [json.loads(line) for line in printed.splitlines()]

    with ThreadPoolExecutor() as pool:
        return dict(zip((80, 90), pool.map(compile_for, (80, 90)), strict=True))


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def reports(request, all_reports):
    return all_reports[request.param]


def kernel_names():
    """Triton's functions that return nothing. The others are their subroutines."""
    from triton.runtime import KernelInterface

    from vllm_lora_kernels import cuda

    modules = pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")
    values = [value for module in modules for value in vars(import_module(module.name)).values()]
    functions = [value.fn for value in values if isinstance(value, KernelInterface)]
    return {one.__name__ for one in functions if one.__annotations__["return"] is None}


def test_every_kernel_and_tile_is_covered(reports):
    from vllm_lora_kernels.cuda import attention, lora_plan

    assert {report["kernel"] for report in reports} == kernel_names()

    def launched(kernel, *names):
        return {tuple(r["options"][n] for n in names) for r in reports if r["kernel"] == kernel}

    tiles = [value for value in vars(lora_plan).values() if isinstance(value, lora_plan.Tiles)]
    assert launched("_shrink", "ROWS", "RANKS", "DEPTH") == {tile[:3] for tile in tiles}
    assert launched("_expand", "ROWS", "RANKS", "COLUMNS") == {(*t[:2], t.columns) for t in tiles}
    assert launched("_attend", "PAIRS", "KEYS", "num_warps", "num_stages") == {
        attention._launch_shape(is_decode, dims, has_tensor_cores)
        for is_decode in (False, True)
        for dims in (16, 32, 64, 128, 256)
        for has_tensor_cores in (False, True)
    }


def test_each_fits_the_card(reports):
    for report in reports:
        assert report["shared_bytes"] <= SHARED_BYTES[report["architecture"]], report
        assert report["registers"] * 32 * report["options"]["num_warps"] <= 2**16, report


def test_none_uses_atomics_or_rounds_to_tf32(reports):
    assert not [report for report in reports if report["atomics"] or report["tf32"]]


def test_llamas_kernels_use_tensor_cores_and_wide_accesses(reports):
    for report in (report for report in reports if report["case"] == "start-up"):
        assert report["tensor_cores"] == (report["kernel"] in ("_shrink", "_expand", "_attend"))
        assert report["narrow_accesses"] == 0 or report["kernel"] == "_merge", report
        assert report["spilled_bytes"] <= 64, report


def test_nothing_is_left_to_compile_while_serving(reports):
    assert not [report for report in reports if report["case"] == "serving"]
