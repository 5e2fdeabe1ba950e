"""The tensor-parallel group, and one rank's shard of a layer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class TPGroup:
    """A rank's view of its tensor-parallel group. This base class is a group of one."""

    rank, world_size = 0, 1

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum `tensor` across the ranks, in place."""

    def reduce_to_first(self, tensor: Tensor) -> None:
        """Sum `tensor` across the ranks, into rank 0's copy only."""

    def all_reduce_min(self, value: int) -> int:
        return value

    def own_range(self, size: int, start: int = 0) -> range:
        each = size // self.world_size
        return range(start + self.rank * each, start + (self.rank + 1) * each)


SINGLE_RANK = TPGroup()


class Shard(NamedTuple):
    """The outputs (column-parallel) or inputs (row-parallel) that a rank holds. None is all.

    A row-parallel layer gives one term of an all-reduce, so only rank 0 holds its bias.
    """

    group: TPGroup = SINGLE_RANK
    outputs: tuple[range, ...] | None = None  # Ascending. A KV head may be there more than once.
    inputs: range | None = None

    @property
    def holds_bias(self) -> bool:
        return self.inputs is None or self.group.rank == 0

    def within(self, first: int, width: int) -> "Shard":
        """The shard of one module of a fused layer, whose outputs start at `first`."""
        if self.outputs is None:
            return self
        own = (run for run in self.outputs if first <= run.start < first + width)
        return self._replace(outputs=tuple(range(r.start - first, r.stop - first) for r in own))

    def count_outputs(self, below: int) -> int:
        runs = self.outputs
        return below if runs is None else sum(len(run) for run in runs if run.start < below)

    def count_inputs(self, total: int) -> int:
        return total if self.inputs is None else len(self.inputs)

    def of_outputs(self, tensor: Tensor, axis: int = -1) -> Tensor:
        return tensor if self.outputs is None else _select(tensor, axis, self.outputs)

    def of_inputs(self, tensor: Tensor, axis: int = -1) -> Tensor:
        return tensor if self.inputs is None else _select(tensor, axis, [self.inputs])

    def of_matrix(self, matrix: Tensor, is_transposed: bool) -> Tensor:
        """This shard of an [out, in] matrix or, if transposed, of an [in, out] one."""
        return self.of_inputs(self.of_outputs(matrix, int(is_transposed)), 1 - is_transposed)


WHOLE = Shard()


def _select(tensor: Tensor, axis: int, runs: Sequence[range]) -> Tensor:
    views = [tensor.narrow(axis, run.start, len(run)) for run in runs]
    return views[0] if len(views) == 1 else torch.cat(views, axis)
