"""The GPU's adapter pool: each at its own ranks, in scattered pages, so it cannot fragment."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_lora_kernels.ops import LoraWeights, Stored
from vllm_lora_kernels.transfers import Transfers

# A page is at least this many of the widest rows, which bounds the overlap to about 3%.
_MIN_PAGE_ROWS = 32
# Every slot has room to list every page, so larger pools get larger pages.
_MAX_PAGES = 16384
# For each module: where the slot lists its first page, its offset in that page, its rank, and the
# bits of its fp32 scale.
MODULE_FIELDS = 4


class PoolShape(NamedTuple):
    """The pool's sizes. An adapter's flat buffer is cut into pages of `page_size` values. Each also
    repeats the next `overlap` values, so a row of A or Bᵀ lies whole in the page where it starts: a
    kernel looks a page up once for a row, and then reads along it with wide loads."""

    dtype: torch.dtype
    num_modules: int
    num_slots: int
    num_pages: int
    page_size: int  # A power of two.
    overlap: int
    align: int  # Every row starts at a multiple of this.

    @classmethod
    def within(
        cls,
        max_bytes: int,
        dtype: torch.dtype,
        modules: Collection[tuple[int, int]],
        max_slots: int,
    ) -> "PoolShape":
        """The largest pool in `max_bytes`, of at least one page. `modules` lists (in, out)."""
        widths = {width for shape in modules for width in shape}
        overlap = -(-max(widths) // 64) * 64
        min_size = max(_MIN_PAGE_ROWS * overlap, max_bytes // dtype.itemsize // _MAX_PAGES)
        page_size = 1 << (min_size - 1).bit_length()
        page_bytes = (page_size + overlap) * dtype.itemsize
        num_slots = max(1, min(max_slots, max_bytes // page_bytes))
        room = max_bytes - 4 * num_slots * MODULE_FIELDS * len(modules)
        num_pages = max(1, room // (page_bytes + 4 * num_slots))
        align = math.gcd(8, *widths)
        return cls(dtype, len(modules), num_slots, num_pages, page_size, overlap, align)

    @property
    def page_bytes(self) -> int:
        """The bytes of an adapter that one page holds, not counting the overlap."""
        return self.page_size * self.dtype.itemsize

    @property
    def page_stride(self) -> int:
        return self.page_size + self.overlap

    @property
    def slot_size(self) -> int:
        """The int32 fields of a slot, which lists one adapter's modules and then its pages."""
        return MODULE_FIELDS * self.num_modules + self.num_pages

    @property
    def total_bytes(self) -> int:
        pages = self.num_pages * self.page_stride * self.dtype.itemsize
        return pages + 4 * self.num_slots * self.slot_size

    def pages_for(self, num_bytes: int) -> int:
        return -(-num_bytes // self.page_bytes)


class Place(NamedTuple):
    slot: int
    pages: list[int]


@dataclass(frozen=True, eq=False)
class PooledAdapter:
    """An adapter in the pool: `Segment.weights` for the CUDA kernels and for overrides."""

    slot: int
    max_rank: int
    adapted: int  # Bit m is set if module m has a rank.
    overrides: Any = None
    _pool: Any = None
    _pages: Any = None
    _views: dict[Stored, Tensor] = field(default_factory=dict, init=False)

    def read(self, stored: Stored) -> Tensor:
        """A stored tensor: a view if it lies in one page, and otherwise a copy."""
        if (view := self._views.get(stored)) is not None:
            return view
        pages, size = self._pool.pages.view(torch.uint8), self._pool.shape.page_bytes
        first, offset = divmod(stored.start, size)
        end = stored.stop - first * size
        if is_view := end <= pages.shape[1]:
            raw = pages[self._pages[first]]
        else:
            listed = self._page_list()[first : first - (-end // size)]
            words = pages[:, :size].view(torch.int64)  # Copied faster than single bytes.
            raw = words.index_select(0, listed).view(-1).view(torch.uint8)
        tensor = raw[offset:end].view(stored.dtype).view(stored.shape)
        if is_view:
            self._views[stored] = tensor
        return tensor

    def gather(self, matrix: Stored, rows: Tensor) -> Tensor:
        """Copy rows of a stored matrix, in units so small that none crosses a page boundary."""
        pages, size = self._pool.pages.view(torch.uint8), self._pool.shape.page_bytes
        row_bytes = matrix.rows(0, 1).stop - matrix.start
        unit = math.gcd(matrix.start, row_bytes, size, pages.shape[1])
        within = torch.arange(matrix.start, matrix.start + row_bytes, unit, device=rows.device)
        offsets = (rows[:, None] * row_bytes + within).view(-1)
        places = self._page_list().index_select(0, offsets // size).long() * pages.shape[1]
        units = pages.view(-1, unit).index_select(0, (places + offsets % size) // unit)
        return units.view(len(rows), row_bytes).view(matrix.dtype)

    def _page_list(self) -> Tensor:
        return self._pool.slots[self.slot, MODULE_FIELDS * self._pool.shape.num_modules :]


class AdapterPool:
    """Pages and slots on the device. One thread reserves and releases; another may upload."""

    def __init__(self, shape: PoolShape, transfers: Transfers) -> None:
        self.shape, self._transfers, device = shape, transfers, transfers.device
        pages, slots = (shape.num_pages, shape.page_stride), (shape.num_slots, shape.slot_size)
        self.pages = torch.empty(pages, dtype=shape.dtype, device=device)
        self.slots = torch.zeros(slots, dtype=torch.int32, device=device)
        self._free_slots = list(range(shape.num_slots))
        self._free_pages = list(range(shape.num_pages))

    def reserve(self, num_bytes: int) -> Place:
        """Take a slot and whole pages for `num_bytes`. The caller has made room."""
        count = self.shape.pages_for(num_bytes)
        assert self._free_slots and count <= len(self._free_pages), "the adapter pool is full"
        return Place(self._free_slots.pop(), [self._free_pages.pop() for _ in range(count)])

    def release(self, place: Place) -> None:
        self._free_slots.append(place.slot)
        self._free_pages += place.pages

    @torch.inference_mode()
    def upload(self, weights: LoraWeights, place: Place) -> PooledAdapter:
        """Queue an adapter's copy to its reserved place, on the current stream."""
        size, send_into = self.shape.page_size, self._transfers.send_into
        assert weights.data.dtype == self.shape.dtype
        for start, page in zip(range(0, len(weights.data), size), place.pages, strict=True):
            send_into(self.pages[page], weights.data[start : start + self.shape.page_stride])
        first_pages = MODULE_FIELDS * self.shape.num_modules + weights.offsets // size
        fields = first_pages, weights.offsets % size, weights.ranks, weights.scales.view(np.int32)
        slot = np.concatenate([np.stack(fields, axis=1).ravel(), place.pages]).astype(np.int32)
        send_into(self.slots[place.slot], torch.from_numpy(slot))
        adapted = sum(1 << module for module in np.flatnonzero(weights.ranks).tolist())
        max_rank = int(weights.ranks.max())
        return PooledAdapter(place.slot, max_rank, adapted, weights.overrides, self, place.pages)
