"""Copies of a caller's arguments, for work that reads them after the call has returned."""

import copy
from collections.abc import Mapping
from typing import Any

from vllm_lora.lora.request import LoRARequest
from vllm_lora.sampling_params import BeamSearchParams, SamplingParams


def snapshot(argument: Any) -> Any:
    """A copy of a prompt, parameters, a `LoRARequest` or a dict of options, with its lists too.
    Nothing is checked here: a bad value is passed on to be named."""
    if isinstance(argument, SamplingParams | BeamSearchParams | LoRARequest):
        own = copy.copy(argument)
        vars(own).update(snapshot(vars(argument)))
        return own
    if isinstance(argument, Mapping):
        return {key: _shallow(value) for key, value in argument.items()}
    return _shallow(argument)


def _shallow(value: Any) -> Any:
    if isinstance(value, list | dict | set):
        return value.copy()
    return value.tolist() if hasattr(value, "tolist") else value
