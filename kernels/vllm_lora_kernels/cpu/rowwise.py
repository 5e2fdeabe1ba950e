"""Kernels that treat each row alone. They are plain loops, which LLVM vectorises."""

import numpy as np

from vllm_lora_kernels.cpu.jit import kernel
from vllm_lora_kernels.cpu.primitives import exp, pointer, share
from vllm_lora_kernels.cpu.threads import Part


@kernel
def rms_norm(
    part: Part,
    out: np.ndarray,
    x: np.ndarray,
    update: np.ndarray,
    add: bool,
    weight: np.ndarray,
    eps: float,
) -> None:
    width = x.shape[1]
    for row in range(*share(len(x), part)):
        if add:
            for column in range(width):
                x[row, column] += update[row, column]
        squares = np.float32(0)
        for column in range(width):
            squares += x[row, column] * x[row, column]
        # A sum that overflowed must not pass for a row of zeros.
        factor = np.float32(1 / np.sqrt(squares / width + eps) if squares < np.inf else np.nan)
        for column in range(width):
            out[row, column] = x[row, column] * factor * weight[column]


@kernel
def silu_and_mul(part: Part, out: np.ndarray, x: np.ndarray) -> None:
    width = out.shape[1]
    for row in range(*share(len(x), part)):
        gate = pointer(x, 2 * row * width)
        for column in range(width):
            silu = gate[column] / (np.float32(1) + exp(-gate[column]))
            out[row, column] = silu * gate[width + column]


@kernel
def rotate(
    part: Part, qkv: np.ndarray, cos_sin: np.ndarray, num_heads: int, head_size: int
) -> None:
    half = cos_sin.shape[1] // 2
    for row in range(*share(len(qkv), part)):
        angles = pointer(cos_sin, 2 * row * half)
        for head in range(num_heads):
            values = pointer(qkv, row * qkv.shape[1] + head * head_size)
            for i in range(half):
                first, second, cos, sin = values[i], values[half + i], angles[i], angles[half + i]
                values[i] = first * cos - second * sin
                values[half + i] = second * cos + first * sin
