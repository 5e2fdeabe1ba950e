"""Run a model's kernels as one native call, as a CUDA graph does on a GPU."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vllm_lora.layers.batch import Batch

if TYPE_CHECKING:
    from vllm_lora_kernels.cpu.program import Program

logger = logging.getLogger(__name__)

_MAX_PROGRAMS = 32  # A model that passes a new function in every step must not fill memory.


class Replayer:
    """Records a function's kernel calls once, and replays them for any number of rows and any mix
    of adapters. Python's work then does not grow with the layers, and the GIL is mostly free."""

    def __init__(self) -> None:
        from vllm_lora_kernels.cpu.program import Scratch

        self._programs: dict[Any, Program | None] = {}
        self._scratch = Scratch()

    def __call__(
        self, blocks: Callable[..., Tensor], inputs: Sequence[Tensor], batch: Batch
    ) -> Tensor:
        ops: Any = batch.ops
        num_rows = len(batch.token_ids)
        if not all(_is_activation(tensor, num_rows) for tensor in inputs):
            return blocks(*inputs, batch)
        tables = [*batch.attention_plan, *batch.lora_plan, *batch.vector_plan]
        # These decide which calls there are.
        lengths = batch.lora_plan.has_short_segments, batch.lora_plan.has_long_segments
        key = blocks, *lengths, batch.has_own_vectors, batch.has_own_matrices
        if key not in self._programs and len(self._programs) < _MAX_PROGRAMS:
            self._programs[key] = _record(blocks, inputs, tables, batch)
        if (program := self._programs.get(key)) is None:
            return blocks(*inputs, batch)
        others = _of_the_step(batch)
        return program.run(num_rows, inputs, tables, others, ops.num_threads, self._scratch)


def _is_activation(tensor: Tensor, num_rows: int) -> bool:
    is_dense = tensor.ndim == 2 and tensor.is_contiguous()
    return is_dense and tensor.dtype == torch.float32 and len(tensor) == num_rows


def _of_the_step(batch: Batch) -> list[Any]:
    return [batch, batch.token_ids, batch.positions]


def _record(
    blocks: Callable[..., Tensor], inputs: Sequence[Tensor], tables: list[Any], batch: Batch
) -> "Program | None":
    from vllm_lora_kernels.cpu.program import Placeholder, Recorder

    recorder = Recorder(inputs, tables)
    # The recording must not build on this step's values, or keep its adapters.
    unknown: dict[str, Any] = {name: Placeholder(recorder) for name in ("token_ids", "positions")}
    stand_in = dataclasses.replace(batch, ops=recorder, overridden=(), replayer=None, **unknown)
    try:
        return recorder.finish(blocks(*recorder.inputs, stand_in), _of_the_step(stand_in))
    except Exception as error:  # Torch refused a stand-in. A real fault shows again in the step.
        logger.debug("This model cannot be recorded: %s", error)
        return None
