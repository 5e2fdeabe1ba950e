"""The host in a GPU's place, for `TRITON_INTERPRET=1`: slow, but the same kernels and plans."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import psutil
import torch
from torch import Tensor

from vllm_lora_kernels.cuda.gpu import Gpu, Memory
from vllm_lora_kernels.transfers import Transfers

_MAX_BYTES = 8 * 2**30


class InterpretedGpu(Gpu):
    def __init__(self) -> None:
        Transfers.__init__(self, torch.device("cpu"), is_remote=True)
        self.name, self.num_processors, self.capability = "Triton's interpreter", 2, (8, 0)

    @contextmanager
    def selected(self) -> Iterator[None]:
        with np.errstate(all="ignore"):  # Masked lanes and padding rows hold anything.
            yield

    def wait(self) -> None:
        pass

    def product_in_fp32(self, a: Tensor, b: Tensor) -> Tensor:
        return a.float() @ b.float()

    @contextmanager
    def beside(self, queue_work: Callable[[], None]) -> Iterator[None]:
        queue_work()
        yield

    @contextmanager
    def uploading(self) -> Iterator[None]:
        yield

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return forward

    def memory(self) -> Memory:
        free = min(psutil.virtual_memory().available, _MAX_BYTES)
        return Memory(free, free, 0)

    def peak_bytes(self, work: Callable[[], None]) -> int:
        return 0

    def _stage(self, source: Tensor) -> Tensor:
        return source
