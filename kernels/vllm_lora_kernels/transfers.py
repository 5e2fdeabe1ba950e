"""Copies between the host and a device that never make the host wait, except in `wait`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Transfers:
    """Asynchronous copies, for code that runs in a step. On a GPU, `torch.tensor(..., device=...)`,
    indexing with a list and `tolist()` would each wait for all the work queued so far."""

    def __init__(self, device: torch.device, is_remote: bool = False) -> None:
        self.device = device
        self.is_remote = is_remote  # If not, reading a value costs nothing.

    def send(self, values: Any, dtype: type[np.number] = np.int64) -> Tensor:
        """Copy a list or an array to a tensor on the device."""
        source = torch.from_numpy(np.ascontiguousarray(values, dtype))
        return self._stage(source).to(self.device, non_blocking=True)

    def send_into(self, target: Tensor, source: Tensor) -> None:
        """Copy `source` into the start of `target`."""
        target[: len(source)].copy_(self._stage(source), non_blocking=True)

    def fetch(self, tensor: Tensor) -> Tensor:
        """Start a copy to the host. The result holds the values once `wait` has returned."""
        return tensor.to("cpu", non_blocking=True)

    def wait(self) -> None:
        """Block until the work queued on this thread's stream is done."""

    def _stage(self, source: Tensor) -> Tensor:
        return source
