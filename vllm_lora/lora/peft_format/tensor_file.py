"""Read the tensors of an untrusted safetensors or torch file."""

import functools
import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from vllm_lora.lora.pacing import paced
from vllm_lora.lora.peft_format.files import SizeLimit
from vllm_lora.model_loader.files import explain_bad_weights

# The types that kernels read, and an integer type of each one's size.
KERNEL_TYPES = {torch.float32: torch.int32, torch.float16: torch.int16, torch.bfloat16: torch.int16}


def read_tensors(path: Path, dtype: torch.dtype | None, limit: SizeLimit) -> dict[str, Tensor]:
    """Read a file's tensors in the kernels' types. All must be finite, matrices also as `dtype`."""
    limit.check(path.name, path.stat().st_size)
    # Read, not mapped: a trainer that rewrites a mapped file would crash this process.
    content = path.read_bytes()
    if path.suffix == ".safetensors":
        try:
            tensors = safetensors.torch.load(content)
        except (safetensors.SafetensorError, KeyError) as error:
            raise ValueError(explain_bad_weights(path, error)) from error
    else:
        limit.check(path.name, _unzipped_size(content))
        tensors = _unpickle(path, content)
        # Views can repeat their values any number of times.
        limit.check(path.name, sum(tensor.nbytes for tensor in tensors.values()))
    if not tensors:
        raise ValueError(
            f"{path.name} holds no tensors. Save the adapter again; under ZeRO-3 or FSDP, gather "
            "the shards first"
        )
    return {key: _checked(key, t, dtype) for key, t in paced(tensors.items())}


def bits(tensor: Tensor) -> np.ndarray:
    """The tensor's memory as integers. Plain adapters are handled by NumPy alone: on a loading
    thread, torch would start a second pool of threads and slow the one that runs the model."""
    return tensor.view(KERNEL_TYPES[tensor.dtype]).numpy()


def is_zero(tensor: Tensor) -> bool:
    return not (bits(tensor) << 1).any()  # Without the sign bit.


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first == second).all())


def _checked(key: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if key.endswith(".attn.bias"):  # An older GPT-2's causal mask, which is dropped.
        return tensor
    if not tensor.is_floating_point():
        raise ValueError(f"tensor {key!r} is {tensor.dtype}, not floating-point")
    if tensor.dtype not in KERNEL_TYPES:
        tensor = tensor.float()
    served_as = dtype if dtype and tensor.ndim == 2 else tensor.dtype
    # Without the sign bit, floats sort as their bits do, with infinity and NaN last.
    magnitudes = bits(tensor) & (2 ** (8 * tensor.dtype.itemsize - 1) - 1)
    if magnitudes.max(initial=0) > _largest_bits(tensor.dtype, served_as):
        raise ValueError(
            f"tensor {key!r} holds NaN or infinity as {served_as}. Training diverged, or the type "
            "is too narrow"
        )
    return tensor


@functools.cache
def _largest_bits(dtype: torch.dtype, served_as: torch.dtype) -> int:
    """The `bits` of the largest `dtype` value that `served_as` can hold."""
    limit = min(torch.finfo(dtype).max, torch.finfo(served_as).max)
    nearest = torch.tensor(limit, dtype=dtype, device="cpu")
    return int(bits(nearest)) - (nearest.item() > limit)


def _unzipped_size(content: bytes) -> int:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return sum(member.file_size for member in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError):  # torch's older format, or a broken file.
        return len(content)


def _unpickle(path: Path, content: bytes) -> dict[str, Tensor]:
    advice = "Save the adapter again as safetensors"
    try:
        loaded = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # A broken archive raises many kinds.
        if "not in the zipfile format" in str(error) and content.startswith(b"\x80"):
            cause = f"{path.name} is in torch's older format, which this torch cannot read safely"
            raise ValueError(f"{cause}. {advice}") from error
        if isinstance(error, pickle.UnpicklingError) and content.startswith((b"PK", b"\x80")):
            cause = f"{path.name} holds more than tensors, and its code will not be run. {advice}"
            raise ValueError(cause) from error
        # torch's own message suggests loading the file unsafely.
        raise ValueError(explain_bad_weights(path, type(error).__name__)) from error
    if not isinstance(loaded, dict):
        raise ValueError(f"{path.name} holds a {type(loaded).__name__}, not tensors. {advice}")
    for key, value in loaded.items():
        if not isinstance(key, str) or not _is_dense(value):
            raise ValueError(f"{key!r} in {path.name} is not a plain tensor. {advice}")
    return {key: tensor.detach().resolve_neg() for key, tensor in loaded.items()}


def _is_dense(value: Any) -> bool:
    is_tensor = type(value) in (Tensor, torch.nn.Parameter)
    return is_tensor and value.layout == torch.strided and value.is_cpu and not value.is_nested
