"""Copies between the host and a device that never make the host wait, except in `wait`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Transfers:
    """On a GPU, `torch.tensor(..., device=...)`, indexing with a list and `tolist()` each wait for
    all the work queued so far. Code that runs in a step uses this class instead."""

    def __init__(self, device: torch.device, is_remote: bool = False) -> None:
        self.device = device
        self.is_remote = is_remote  # If not, reading a value costs nothing.

    def send(self, values: Any, dtype: type[np.number] = np.int64) -> Tensor:
        """A list or an array as a tensor on the device."""
        source = torch.from_numpy(np.ascontiguousarray(values, dtype))
        return self._stage(source).to(self.device, non_blocking=True)

    def send_into(self, target: Tensor, source: Tensor) -> None:
        """Fill the start of `target`."""
        target[: len(source)].copy_(self._stage(source), non_blocking=True)

    def fetch(self, tensor: Tensor) -> Tensor:
        """A host tensor that holds the values once `wait` has returned."""
        return tensor.to("cpu", non_blocking=True)

    def wait(self) -> None:
        """Block until the work queued on this thread's stream is done."""

    def _stage(self, source: Tensor) -> Tensor:
        return source
