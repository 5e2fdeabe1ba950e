"""Serve one language model with any number of LoRA adapters, mixed in one batch."""

import importlib
from typing import TYPE_CHECKING, Any

from vllm_lora.host.imports import quick_imports
from vllm_lora.inputs import PromptType, TextPrompt, TokensPrompt
from vllm_lora.outputs import CompletionOutput, RequestOutput
from vllm_lora.sampling_params import SamplingParams
from vllm_lora.version import __version__

if TYPE_CHECKING:
    from vllm_lora.engine.arg_utils import AsyncEngineArgs, EngineArgs
    from vllm_lora.engine.async_llm_engine import AsyncLLMEngine
    from vllm_lora.engine.llm_engine import LLMEngine
    from vllm_lora.entrypoints.llm import LLM
    from vllm_lora.models import register_model

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EngineArgs",
    "LLMEngine",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
    "register_model",
]

# Imported on first use: torch and transformers take seconds, and `--help` needs neither.
_LAZY_MODULES = {
    "AsyncEngineArgs": "vllm_lora.engine.arg_utils",
    "AsyncLLMEngine": "vllm_lora.engine.async_llm_engine",
    "EngineArgs": "vllm_lora.engine.arg_utils",
    "LLMEngine": "vllm_lora.engine.llm_engine",
    "LLM": "vllm_lora.entrypoints.llm",
    "register_model": "vllm_lora.models",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'vllm_lora' has no attribute {name!r}")
    with quick_imports():
        return getattr(importlib.import_module(_LAZY_MODULES[name]), name)
