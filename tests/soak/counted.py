"""The server, which on SIGUSR2 writes down how many of Python's allocations are alive."""

import gc
import os
import runpy
import signal
import sys
from pathlib import Path


def _count(*_):
    gc.collect()
    Path(os.environ["SOAK_COUNT_FILE"]).write_text(f"{sys.getallocatedblocks()}\n")


if __name__ == "__main__":
    signal.signal(signal.SIGUSR2, _count)
    runpy.run_module("vllm_lora", run_name="__main__")
