"""A fault in the cache of compiled CPU kernels costs a compile, and nothing else."""

import errno
import os
import resource
import struct
import tempfile
from contextlib import contextmanager
from types import FunctionType

import numba
import numpy as np
import pytest

from vllm_lora_kernels.cpu import cache, jit

FACTOR = 1234.5678


def scale(values):
    return values[0] * FACTOR


def start():
    """The function as a new process has it: with nothing compiled or loaded."""
    return jit.cached(FunctionType(scale.__code__, globals()))


def count_compiles(function, dtypes=(np.float64, np.int64)):
    for dtype in dtypes:
        assert function(np.array([3], dtype)) == 3 * FACTOR
    return function.stats.cache_misses.total()


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@contextmanager
def files_limited_to(num_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    cache._warn_once.cache_clear()
    return tmp_path


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: b"garbage" * 100,
        lambda data: data.replace(struct.pack("d", FACTOR), struct.pack("d", 1)),
        lambda data: None,
    ],
    ids=["empty", "truncated", "zeroed", "garbage", "other machine code", "missing"],
)
def test_a_damaged_cache_is_compiled_again_and_heals(folder, caplog, damage):
    assert count_compiles(start()) == 2
    for path in files_in(folder):
        data = damage(path.read_bytes())
        path.unlink() if data is None else path.write_bytes(data)
    assert count_compiles(start()) == 2
    assert count_compiles(start()) == 0
    assert not caplog.records


def test_code_for_other_types_is_never_run(folder):
    count_compiles(start())
    first, second = folder.rglob("*.nbc")
    first.write_bytes(second.read_bytes())
    assert count_compiles(start()) == 1
    assert count_compiles(start()) == 0


@pytest.mark.parametrize("room", [0, 2000], ids=["no room", "room for a part"])
def test_a_disk_that_fills_costs_one_warning(folder, caplog, room):
    running = start()
    count_compiles(running, [np.int32])
    saved = files_in(folder)
    with files_limited_to(room):
        assert count_compiles(running) == 3
        assert count_compiles(start(), [np.int32, np.int64]) == 1
    [record] = caplog.records
    assert os.strerror(errno.EFBIG) in record.message and "NUMBA_CACHE_DIR" in record.message
    assert files_in(folder) == saved
    assert count_compiles(start()) == 2
    assert count_compiles(start()) == 0


def test_a_folder_that_is_lost_while_running_costs_one_warning(folder, caplog):
    running = start()
    [inner] = folder.iterdir()
    inner.rmdir()
    inner.touch()
    assert count_compiles(running) == 2
    assert len(caplog.records) == 1


def test_having_no_writable_folder_costs_one_warning(monkeypatch, caplog):
    def refuse(**_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # How Numba tries a folder.
    assert count_compiles(start()) == count_compiles(start()) == 2
    assert len(caplog.records) == 1
