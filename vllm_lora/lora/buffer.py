"""An adapter's one buffer, as it is put together."""

import numpy as np
import torch
from torch import Tensor

from vllm_lora.lora.pacing import Pace
from vllm_lora.lora.tensor_file import bits
from vllm_lora_kernels.memory import allocate
from vllm_lora_kernels.ops import Stored

_ALIGN_BYTES = 256  # As a GPU's allocator gives, which its libraries' fastest paths expect.


class Buffer:
    """Tensors are only listed until `join`, which copies each once."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._tensors: list[tuple[Stored, Tensor]] = []
        self._size = 0

    @property
    def num_bytes(self) -> int:
        return -(-self._size // 4) * 4

    def append(self, tensor: Tensor) -> Stored:
        """In the buffer's own type, directly after the last: the layout that kernels read."""
        return self._place(tensor, self._size, self.dtype)

    def add(self, tensor: Tensor, dtype: torch.dtype) -> Stored:
        return self._place(tensor, _aligned(self._size), dtype)

    def join(self, pace: Pace = iter) -> Tensor:
        raw = allocate(self.num_bytes)
        memory = raw.numpy()
        for stored, tensor in pace(self._tensors):
            converted = tensor if tensor.dtype == stored.dtype else tensor.to(stored.dtype)
            values = bits(converted) if converted.is_floating_point() else converted.numpy()
            np.ndarray(values.shape, values.dtype, memory, stored.start)[...] = values
        return raw.view(self.dtype)

    def _place(self, tensor: Tensor, start: int, dtype: torch.dtype) -> Stored:
        stored = Stored(start, tuple(tensor.shape), dtype)
        self._tensors.append((stored, tensor))
        self._size = stored.stop
        return stored


def _aligned(num_bytes: int) -> int:
    return -(-num_bytes // _ALIGN_BYTES) * _ALIGN_BYTES
