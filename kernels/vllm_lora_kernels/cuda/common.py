"""What the kernels share: their compiler options and their matrix product."""

import torch
import triton
import triton.language as tl


def options(warps: int, stages: int = 1) -> dict[str, int]:
    # Fused multiply-add is named because Triton's default for it is changing.
    return {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}


def uses_tensor_cores(first: torch.dtype, second: torch.dtype) -> bool:
    """Whether `add_product` uses tensor cores for these types. If not, tiles must be smaller."""
    return first == second != torch.float32


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """total + a b, in fp32. Operands of two types are both widened, so that neither is rounded."""
    if a.dtype == b.dtype and a.dtype != tl.float32:
        total = tl.dot(a, b, total)
    else:  # Triton's default, TF32, would keep only 10 bits of each.
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    return total
