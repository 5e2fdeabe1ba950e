"""A second OpenMP team halves the speed of decoding, so only a thread that steps may keep one."""

import sys

import pytest

from tests.support import run_python

PROGRAM = """
import os, sys, time
from concurrent.futures import ThreadPoolExecutor
import torch
from vllm_lora import LLM
from vllm_lora.host.openmp import beside_steps, release_team

def threads_added(since, expected):
    for _ in range(500):  # A team's members end a moment after they are told to.
        if (added := len(os.listdir("/proc/self/task")) - since) == expected:
            break
        time.sleep(0.01)
    return added

def work():
    return (torch.ones(512, 512) @ torch.ones(512, 512)).exp().sum()

llm = LLM(sys.argv[1], device="cpu")
llm.generate("a", use_tqdm=False)
helper = ThreadPoolExecutor(1)
helper.submit(time.sleep, 0.2).result()
start = len(os.listdir("/proc/self/task"))
for call, expected in [
    (work, 1),
    (release_team, 0),
    (lambda: llm.generate("the quick brown fox " * 20, use_tqdm=False), 0),
    (lambda: beside_steps(work), 0),
]:
    helper.submit(call).result()
    print(threads_added(start, expected))
print(torch.get_num_threads(), ThreadPoolExecutor(1).submit(torch.get_num_threads).result())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="torch uses GNU OpenMP on Linux only")
def test_threads_that_are_done_keep_no_team(model):
    settings = {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2", "MKL_DYNAMIC": "false"}
    assert run_python("-c", PROGRAM, model, **settings).split() == ["1", "0", "0", "0", "2", "2"]
