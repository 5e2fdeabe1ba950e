"""A short cut for plain LoRA whose config and safetensors header have been seen before.

Those two decide every check on names and shapes, and where each value goes. What is left is to
check, hash and copy the values. The short cut reports no fault: it leaves the file to the reader.
"""

import json
import threading
from collections import OrderedDict
from io import BufferedReader
from typing import NamedTuple

import numpy as np
import torch

from vllm_lora.lora.buffer import allocate
from vllm_lora.lora.contents import Contents, digest_of
from vllm_lora.lora.folder import AdapterFiles, SizeLimit
from vllm_lora.lora.keys import canonical
from vllm_lora.lora.pacing import Pace
from vllm_lora.lora.peft_config import meaning_of, read_settings
from vllm_lora.lora.tensor_file import bits, fits, is_zero, read_header
from vllm_lora_kernels.ops import LoraWeights

_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_MOST_KEPT = 64
_CHUNK_VALUES = 2**17  # Small enough to be checked while they are in the processor's cache.


class _Module(NamedTuple):
    description: bytes
    rank: int
    a: slice  # Of the file's values.
    b: slice
    offset: int  # In the packed buffer.


class _Layout(NamedTuple):
    modules: list[_Module]
    vocab_size: int
    dtype: torch.dtype
    num_values: int
    num_packed_bytes: int
    tables: tuple[np.ndarray, np.ndarray, np.ndarray]  # The offsets, ranks and scales.


class PlainContents:
    """Stands for the `Contents` of the same file: the digest and the packed weights are equal."""

    def __init__(self, layout: _Layout, values: np.ndarray, pace: Pace) -> None:
        self._layout, self._values, self.vocab_size = layout, values, layout.vocab_size
        parts = ((m.description, (values[m.a], values[m.b])) for m in pace(layout.modules))
        self.digest = digest_of(self.vocab_size, parts)

    def pack(self, pace: Pace) -> LoraWeights:
        data = allocate(self._layout.num_packed_bytes).view(self._layout.dtype)
        packed = bits(data)
        for module in pace(self._layout.modules):
            a, b = self._values[module.a], self._values[module.b].reshape(-1, module.rank)
            middle = module.offset + a.size
            packed[module.offset : middle] = a
            packed[middle : middle + b.size].reshape(module.rank, -1)[...] = b.T
        return LoraWeights(data, *self._layout.tables)


class Layouts:
    """Safe to use from several threads. `kernel_modules` gives each linear module's index."""

    def __init__(self, kernel_modules: dict[str, int]) -> None:
        self._kernel_modules, self._lock = kernel_modules, threading.Lock()
        self._known: OrderedDict[tuple[str, bytes], _Layout] = OrderedDict()

    def read(self, files: AdapterFiles, limit: SizeLimit, pace: Pace) -> PlainContents | None:
        meaning = meaning_of(read_settings(files.config))
        if files.weights.suffix != ".safetensors" or files.new_embeddings():
            return None
        limit.check(files.weights.name, files.weights.stat().st_size)
        with files.weights.open("rb") as file:
            key = meaning, read_header(file)
            with self._lock:
                if (layout := self._known.get(key)) is None:
                    return None
                self._known.move_to_end(key)
            values = _read_values(file, layout, pace)
        if values is None:
            return None
        if all(is_zero(values[m.a]) or is_zero(values[m.b]) for m in layout.modules):
            return None  # The reader warns of it.
        return PlainContents(layout, values, pace)

    def learn(self, contents: Contents, weights: LoraWeights, pace: Pace) -> None:
        """From an adapter that has passed every check, if its file holds just the packed values."""
        if not contents.header or weights.changes or contents.config.trains_biases:
            return
        entries, dtype, modules = json.loads(contents.header), weights.data.dtype, []
        entries.pop("__metadata__", None)
        for name, update in pace(contents.updates.items()):
            spans = [entries.pop(canonical(name, role), None) for role in "ab"]
            types = [tensor.dtype for tensor in update.tensors() if tensor is not None]
            is_plain = types == [dtype, dtype] and len(update.pieces) == 1 and not update.subtracts
            saved_as = [span["dtype"] for span in spans if isinstance(span, dict)]
            if not is_plain or saved_as != [_NAMES[dtype]] * 2:
                return
            a, b = (slice(*(end // dtype.itemsize for end in s["data_offsets"])) for s in spans)
            offset = int(weights.offsets[self._kernel_modules[update.pieces[0]]])
            modules.append(_Module(update.description(), update.rank, a, b, offset))
        if entries:
            return
        count = max(max(module.a.stop, module.b.stop) for module in modules)
        tables = weights.offsets, weights.ranks, weights.scales
        layout = _Layout(modules, contents.vocab_size, dtype, count, weights.data.nbytes, tables)
        with self._lock:
            self._known[contents.config.meaning, contents.header] = layout
            if len(self._known) > _MOST_KEPT:
                self._known.popitem(last=False)


def _read_values(file: BufferedReader, layout: _Layout, pace: Pace) -> np.ndarray | None:
    """The rest of the file, if it has the right length and is finite."""
    values = bits(allocate(layout.num_values * layout.dtype.itemsize).view(layout.dtype))
    for start in pace(range(0, len(values), _CHUNK_VALUES)):
        chunk = values[start : start + _CHUNK_VALUES]
        if file.readinto(chunk.data) != chunk.nbytes or not fits(chunk, layout.dtype, layout.dtype):
            return None
    return None if file.read(1) else values
