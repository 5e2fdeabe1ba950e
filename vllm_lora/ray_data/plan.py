"""An engine actor's settings, worked out and checked on the driver."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from vllm_lora import checks
from vllm_lora.engine.arg_utils import AsyncEngineArgs
from vllm_lora.entrypoints.chat import load_template
from vllm_lora.ray_data.config import (
    ChatTemplateStageConfig,
    DetokenizeStageConfig,
    StageConfig,
    TokenizerStageConfig,
    vLLMEngineProcessorConfig,
)


@dataclasses.dataclass(frozen=True)
class Plan:
    engine_args: AsyncEngineArgs
    chat_options: dict[str, Any] | None  # For `apply_chat_template`. None if that stage is off.
    tokenizes: bool
    detokenizes: bool
    adapter_root: str | None
    max_pending_requests: int | None
    continues_on_error: bool


def make_plan(
    config: vLLMEngineProcessorConfig, chat_template_kwargs: Mapping[str, Any] | None
) -> Plan:
    chat = _stage(config.chat_template_stage, config.apply_chat_template, ChatTemplateStageConfig)
    tokenize = _stage(config.tokenize_stage, config.tokenize, TokenizerStageConfig)
    detokenize = _stage(config.detokenize_stage, config.detokenize, DetokenizeStageConfig)
    chat_options = None
    if chat:
        own = chat.chat_template_kwargs
        chat_options = {
            "chat_template": load_template(chat.chat_template or config.chat_template),
            **((chat_template_kwargs or {}) if own is None else own),
        }
    return Plan(
        engine_args=_engine_args(config, [s for s in (chat, tokenize, detokenize) if s]),
        chat_options=chat_options,
        tokenizes=tokenize is not None,
        detokenizes=detokenize is not None,
        adapter_root=config.dynamic_lora_loading_path,
        max_pending_requests=config.max_pending_requests,
        continues_on_error=config.should_continue_on_error,
    )


def _stage[S: StageConfig](given: bool | S, older_switch: bool, kind: type[S]) -> S | None:
    stage = kind(enabled=given) if isinstance(given, bool) else given
    return stage if stage.enabled and older_switch else None


def _engine_args(config: vLLMEngineProcessorConfig, stages: list[StageConfig]) -> AsyncEngineArgs:
    keywords: dict[str, Any] = config.engine_kwargs | {"model": config.model_source}
    if (task := keywords.pop("task_type", "generate")) != "generate":
        checks.unsupported(f"engine_kwargs['task_type']={task!r}", "Only 'generate' is served.")
    if stages:  # In Ray each has a tokenizer of its own. Here they use the engine's.
        default = keywords.get("tokenizer") or config.model_source
        source, *others = {stage.model_source or default for stage in stages}
        if others:
            checks.unsupported("A different model_source for each stage", "Give all the same one.")
        own = None if source == config.model_source else source
        keywords |= {"tokenizer": own, "skip_tokenizer_init": False}
    return AsyncEngineArgs(**keywords)
