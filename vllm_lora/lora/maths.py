"""What DoRA, PiSSA and OLoRA compute from a module's whole weight, W as [out, in]."""

import torch
from torch import Tensor

_BLOCK_VALUES = 2**24  # Of W, widened at a time.


def initial_update(method: str, weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """A₀ and B₀ in fp32. Both methods take out of W its projection on `rank` orthonormal columns:
    OLoRA's come from the QR factors, and PiSSA's are the leading singular vectors."""
    if method == "olora":
        b = torch.linalg.qr(weight[:, :rank].float()).Q
    elif len(weight) > weight.shape[1]:
        a, b = initial_update(method, weight.T, rank)
        return b.T, a.T
    else:  # The eigenvectors of the smaller Gram matrix take a fraction of a full SVD's time.
        wide = weight.double()
        b = torch.linalg.eigh(wide @ wide.T).eigenvectors[:, -rank:].float()
    return b.T @ weight.float(), b


def dora_gain(
    weight: Tensor, a: Tensor, b: Tensor, scale: float, magnitude: Tensor
) -> tuple[Tensor, Tensor]:
    """g = m / ‖V‖ by rows, for V = W + scale B A. With it, p and q such that a request's λ makes
    the squared norm ‖V‖² (1 + p (λ - 1) + q (λ - 1)²)."""
    a, b = a.float(), b.double() * scale
    squares, projections = [], []
    for block in weight.split(max(_BLOCK_VALUES // weight.shape[1], 1)):
        block = block.float()
        squares.append(block.square().sum(dim=1))
        projections.append(block @ a.T)
    gram = a.double() @ a.double().T
    w_on_a = torch.cat(projections).double()
    v_on_a = w_on_a + b @ gram
    norms = torch.cat(squares) + ((w_on_a + v_on_a) * b).sum(dim=1)
    p, q = 2 * (v_on_a * b).sum(dim=1), (b @ gram * b).sum(dim=1)
    return (magnitude / norms.sqrt()).float(), (torch.stack([p, q]) / norms).float()
