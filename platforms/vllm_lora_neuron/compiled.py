"""What the worker needs of a compiled model, whichever framework made it."""

from typing import NamedTuple, Protocol

from torch import Tensor

from vllm_lora_neuron.sampling import SamplingRouter


class Rows(NamedTuple):
    """A call's input: one prompt, or every running sequence's last token in slot order."""

    token_ids: Tensor  # [rows, width]
    positions: Tensor  # [rows, width]
    slots: Tensor  # [rows]
    adapters: list[str | None]  # Digests.
    sampling: Tensor  # [rows, 3]


class Output(NamedTuple):
    """A call's output: the tokens if the device sampled, and else logits for the host."""

    token_ids: list[list[int]] | None  # Several for a row, if a draft's were accepted.
    logits: Tensor | None  # [rows, all the SDK's tokens]


class CompiledModel(Protocol):
    longest_prompt: int
    lone_token_width: int  # What a prompt of one token must be widened to.
    sampling: SamplingRouter

    def run(self, rows: Rows) -> Output: ...
