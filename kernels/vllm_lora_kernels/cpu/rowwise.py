"""Kernels that treat each row alone. They are plain loops, which LLVM vectorises."""

import functools
import math

import numpy as np

from vllm_lora_kernels.cpu.jit import Kernel, kernel, routine
from vllm_lora_kernels.cpu.primitives import exp, pointer, split
from vllm_lora_kernels.cpu.threads import Partition
from vllm_lora_kernels.ops import Nonlinearity


@kernel
def combine(
    part: Partition, out: np.ndarray, x: np.ndarray, a: float, y: np.ndarray, b: float
) -> None:
    """out = a x + b y, where a `b` of 0 leaves y out. `out` may be either."""
    values = np.empty(x.shape[1], np.float32)  # A loop that might overlap would not vectorise.
    for row in range(*split(len(x), part)):
        for i in range(len(values)):
            values[i] = np.float32(a) * x[row, i]
        for i in range(len(values) if b else 0):
            values[i] += np.float32(b) * y[row, i]
        for i in range(len(values)):
            out[row, i] = values[i]


@routine
def _silu(x: np.float32) -> np.float32:
    return x / (np.float32(1) + exp(-x))


@routine
def _gelu(x: np.float32) -> np.float32:
    return x * np.float32(0.5) * np.float32(math.erfc(x * np.float32(-math.sqrt(0.5))))


@routine
def _gelu_tanh(x: np.float32) -> np.float32:
    # (1 + tanh u) / 2 is the sigmoid of 2 u.
    twice = np.float32(math.sqrt(8 / math.pi)) * (x + np.float32(0.044715) * x * x * x)
    return x / (np.float32(1) + exp(-twice))


@functools.cache
def activation(name: Nonlinearity, is_gated: bool) -> Kernel:
    """The kernel of one activation. Each case has its own, so that its loop has no branch."""
    function = {"silu": _silu, "gelu": _gelu, "gelu_tanh": _gelu_tanh}[name]

    def activate(part: Partition, out: np.ndarray, x: np.ndarray) -> None:
        width = out.shape[1]
        for row in range(*split(len(x), part)):
            inputs = pointer(x, row * x.shape[1])
            for column in range(width):
                value = function(inputs[column])
                out[row, column] = value * inputs[width + column] if is_gated else value

    # Compiled code is cached and linked by name.
    activate.__name__ = activate.__qualname__ = f"gated_{name}" if is_gated else name
    return kernel(activate)


@kernel
def rotate(
    part: Partition, qkv: np.ndarray, cos_sin: np.ndarray, num_heads: int, head_size: int
) -> None:
    half = cos_sin.shape[1] // 2
    for row in range(*split(len(qkv), part)):
        angles = pointer(cos_sin, 2 * row * half)
        for head in range(num_heads):
            values = pointer(qkv, row * qkv.shape[1] + head * head_size)
            for i in range(half):
                first, second, cos, sin = values[i], values[half + i], angles[i], angles[half + i]
                values[i] = first * cos - second * sin
                values[half + i] = second * cos + first * sin
