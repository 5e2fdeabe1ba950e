"""Batch inference on Ray Data, under the names of `ray.data.llm`. See docs/scaling.md."""

from vllm_lora.ray_data.config import (
    ChatTemplateStageConfig,
    DetokenizeStageConfig,
    TokenizerStageConfig,
    vLLMEngineProcessorConfig,
)
from vllm_lora.ray_data.processor import Processor, build_llm_processor, build_processor

__all__ = [
    "ChatTemplateStageConfig",
    "DetokenizeStageConfig",
    "Processor",
    "TokenizerStageConfig",
    "build_llm_processor",
    "build_processor",
    "vLLMEngineProcessorConfig",
]
