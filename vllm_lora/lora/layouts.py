"""A short cut for plain LoRA whose config and safetensors header have been seen before.

Those two decide every check on names and shapes, and where each value goes. What is left is to
check, hash and copy the values. A file whose values need an error or a warning is left to the
reader.
"""

import json
import os
import threading
from collections import OrderedDict
from collections.abc import Mapping
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_lora.lora.pacing import Pace
from vllm_lora.lora.peft_format.checked import CheckedAdapter, digest_of
from vllm_lora.lora.peft_format.files import AdapterFiles, SizeLimit
from vllm_lora.lora.peft_format.keys import canonical
from vllm_lora.lora.peft_format.peft_config import meaning_of
from vllm_lora.lora.peft_format.tensor_file import bits, fits, is_zero, read_header
from vllm_lora_kernels.memory import allocate
from vllm_lora_kernels.ops import LoraWeights

_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_MAX_KEPT = 64
_CHUNK_VALUES = 2**17


class PlainAdapter(NamedTuple):
    """Stands for the `CheckedAdapter` of the same file."""

    digest: str
    vocab_size: int
    weights: LoraWeights
    absent_targets: list[str]


class _Module(NamedTuple):
    description: bytes
    rank: int
    starts: tuple[int, ...]  # Of A and B, in bytes after the file's header.
    a: slice  # Of the packed values.
    b: slice


class _Layout(NamedTuple):
    modules: list[_Module]
    vocab_size: int
    dtype: torch.dtype
    num_values: int
    num_packed_bytes: int
    tables: tuple[np.ndarray, np.ndarray, np.ndarray]  # The offsets, ranks and scales.
    absent_targets: list[str]


class Layouts:
    """Safe to use from several threads. `kernel_modules` gives each linear module's index."""

    def __init__(self, kernel_modules: dict[str, int]) -> None:
        self._kernel_modules, self._lock = kernel_modules, threading.Lock()
        self._known: OrderedDict[tuple[str, bytes], _Layout] = OrderedDict()

    def read(
        self, files: AdapterFiles, settings: Mapping[str, Any], limit: SizeLimit, pace: Pace
    ) -> PlainAdapter | None:
        if files.weights.suffix != ".safetensors" or files.new_embeddings():
            return None
        limit.check(files.weights.name, files.weights.stat().st_size)
        with files.weights.open("rb") as file:
            key = meaning_of(settings), read_header(file)
            with self._lock:
                if (layout := self._known.get(key)) is None:
                    return None
                self._known.move_to_end(key)
            return _read_values(file, layout, pace)

    def learn(self, checked: CheckedAdapter, weights: LoraWeights, pace: Pace) -> None:
        """From an adapter that has passed every check, if its file holds just the packed values."""
        if not checked.header or weights.overrides or checked.config.trains_biases:
            return
        entries, dtype, modules = json.loads(checked.header), weights.data.dtype, []
        entries.pop("__metadata__", None)
        for name, update in pace(checked.updates.items()):
            spans = [entries.pop(canonical(name, role), None) for role in "ab"]
            types = [tensor.dtype for tensor in update.tensors() if tensor is not None]
            is_plain = types == [dtype, dtype] and len(update.pieces) == 1 and not update.subtracts
            saved_as = [span["dtype"] for span in spans if isinstance(span, dict)]
            if not is_plain or saved_as != [_NAMES[dtype]] * 2:
                return
            offset = int(weights.offsets[self._kernel_modules[update.pieces[0]]])
            a = slice(offset, offset + update.rank * update.spec.in_features)
            b = slice(a.stop, a.stop + update.rank * update.spec.out_features)
            starts = tuple(span["data_offsets"][0] for span in spans)
            modules.append(_Module(update.description(), update.rank, starts, a, b))
        if entries:
            return
        count = max(module.b.stop for module in modules)
        tables = weights.offsets, weights.ranks, weights.scales
        layout = _Layout(
            modules,
            checked.vocab_size,
            dtype,
            count,
            weights.data.nbytes,
            tables,
            checked.absent_targets,
        )
        with self._lock:
            self._known[checked.config.meaning, checked.header] = layout
            if len(self._known) > _MAX_KEPT:
                self._known.popitem(last=False)


def _read_values(file: BufferedReader, layout: _Layout, pace: Pace) -> PlainAdapter | None:
    """From the end of the header straight into the packed buffer."""
    first, dtype = file.tell(), layout.dtype
    if file.seek(0, os.SEEK_END) != first + layout.num_values * dtype.itemsize:
        return None
    data = allocate(layout.num_packed_bytes).view(dtype)
    packed = bits(data)[: layout.num_values]

    def copy(module: _Module) -> tuple[bytes, tuple[np.ndarray, ...]]:
        a, b = packed[module.a], np.empty_like(packed[module.b])
        for start, values in zip(module.starts, (a, b), strict=True):
            file.seek(first + start)
            if file.readinto(values.data) != values.nbytes:
                raise EOFError
        packed[module.b].reshape(module.rank, -1)[...] = b.reshape(-1, module.rank).T
        return module.description, (a, b)

    try:
        digest = digest_of(layout.vocab_size, map(copy, pace(layout.modules)))
    except EOFError:  # It is being rewritten.
        return None
    chunks = (packed[i : i + _CHUNK_VALUES] for i in pace(range(0, len(packed), _CHUNK_VALUES)))
    is_untrained = all(is_zero(packed[m.a]) or is_zero(packed[m.b]) for m in layout.modules)
    if is_untrained or not all(fits(chunk, dtype, dtype) for chunk in chunks):
        return None
    weights = LoraWeights(data, *layout.tables)
    return PlainAdapter(digest, layout.vocab_size, weights, layout.absent_targets)
