"""Run a model's blocks as one native call, as a CUDA graph does on a GPU."""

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

_MAX_PROGRAMS = 8  # A model that passes a new function in every step must not fill memory.


class Replayer:
    """Records the blocks' kernel calls once, and replays them for any number of rows and any mix of
    adapters. Python's work then does not grow with the layers, and the GIL is free throughout."""

    def __init__(self) -> None:
        self._programs: dict[Any, Program | None] = {}

    def __call__(
        self, blocks: Callable[..., Tensor], inputs: Sequence[Tensor], batch: Batch
    ) -> Tensor:
        if batch.overridden or not all(map(_is_activation, inputs)):
            return blocks(*inputs, batch)
        tables = [*batch.attention_plan, *batch.lora_plan]
        key = blocks, len(batch.lora_plan.spans) > 0  # With no adapter, there are fewer calls.
        if key not in self._programs and len(self._programs) < _MAX_PROGRAMS:
            self._programs[key] = _record(blocks, inputs, tables, batch)
        program = self._programs.get(key)
        return program.run(inputs, tables) if program else blocks(*inputs, batch)


def _is_activation(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and tensor.dtype == torch.float32 and tensor.is_contiguous()


def _record(
    blocks: Callable[..., Tensor], inputs: Sequence[Tensor], tables: list[Any], batch: Batch
) -> "Program | None":
    from vllm_lora_kernels.cpu.program import Recorder

    recorder = Recorder(batch.ops, inputs, tables)
    unknown: Any = object()  # The blocks must not build on this step's values.
    stand_in = dataclasses.replace(batch, ops=recorder, token_ids=unknown, positions=unknown)
    try:
        return recorder.finish(blocks(*recorder.inputs, stand_in))
    except Exception as error:  # Torch refused a stand-in. A real fault shows again in the step.
        logger.debug("This model's blocks cannot be recorded: %s", error)
        return None
