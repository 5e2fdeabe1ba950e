"""The launcher behind every CPU kernel."""

import numpy as np
import pytest

from vllm_lora_kernels.cpu import jit, threads
from vllm_lora_kernels.cpu.primitives import split, take_next


def count_visits(part, shared_out, claimed, scratch_size):
    scratch = np.ones(scratch_size, np.int64)
    for index in range(*split(len(shared_out), part)):
        shared_out[index] += scratch[index]
    while True:
        task = take_next(part)
        if task >= len(claimed):
            return
        claimed[task] += 1


@pytest.mark.parametrize("has_openmp", [True, False])
def test_all_work_is_done_once_and_a_failure_is_raised(monkeypatch, has_openmp):
    monkeypatch.setattr(jit, "find_openmp", threads.find_openmp if has_openmp else lambda: 0)
    launch = jit.kernel(count_visits)
    for num_threads in (1, 2, 5):
        visits = np.zeros((2, 1001), np.int64)
        launch(num_threads, visits[0], visits[1], 1001)
        assert (visits == 1).all()
        with pytest.raises(MemoryError):
            launch(num_threads, visits[0], visits[1], 2**59)


def wait_for_another_part(part, has_met):
    """A gap in the shared counter is another part's doing."""
    for expected in range(2**32 if part[0] == 0 else 1):
        if take_next(part) != expected and part[0] == 0:
            has_met[0] = 1
            return


@pytest.mark.skipif(not threads.find_openmp(), reason="torch has no GNU OpenMP here")
def test_parts_run_at_the_same_time_whatever_the_default_number_of_threads():
    has_met = np.zeros(1, np.int64)
    jit.kernel(wait_for_another_part)(2, has_met)
    assert has_met[0]
