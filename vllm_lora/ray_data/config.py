"""A processor's settings, in the spellings of every release of `ray.data.llm`."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from vllm_lora import checks

Bundle = dict[str, NonNegativeFloat]
Concurrency = PositiveInt | tuple[PositiveInt, PositiveInt]
Location = Annotated[
    str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)
]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_assignment=True, protected_namespaces=())


class StageConfig(_Settings):
    enabled: bool = True
    model_source: Location | None = None
    # No effect: every stage runs in the engine's actor.
    batch_size: PositiveInt | None = None
    concurrency: Concurrency | None = None
    runtime_env: dict[str, Any] | None = None
    num_cpus: float | None = None
    memory: float | None = None


class ChatTemplateStageConfig(StageConfig):
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class TokenizerStageConfig(StageConfig):
    pass


class DetokenizeStageConfig(StageConfig):
    pass


class _PlacementGroup(_Settings):
    bundle_per_worker: Bundle | None = None
    bundles: list[Bundle] | None = None
    strategy: Literal["PACK", "STRICT_PACK", "SPREAD", "STRICT_SPREAD"] = "PACK"


class vLLMEngineProcessorConfig(_Settings):
    """The settings of a `Processor`. docs/scaling.md describes each field."""

    model_source: Location
    engine_kwargs: dict[str, Any] = Field(default_factory=dict, repr=False)  # May hold a token.
    dynamic_lora_loading_path: Location | None = None
    should_continue_on_error: bool = False

    batch_size: PositiveInt = 32
    max_concurrent_batches: PositiveInt = 8
    max_tasks_in_flight_per_actor: PositiveInt | None = None
    max_pending_requests: int | None = None

    concurrency: Concurrency = 1
    accelerator_type: str | None = None
    runtime_env: dict[str, Any] | None = None
    placement_group_config: dict[str, Any] | None = None
    log_engine_metrics: bool = True  # No effect.

    chat_template_stage: bool | ChatTemplateStageConfig = True
    tokenize_stage: bool | TokenizerStageConfig = True
    detokenize_stage: bool | DetokenizeStageConfig = True

    # Older Ray's spellings. A stage runs unless either spelling turns it off.
    apply_chat_template: bool = True
    chat_template: str | None = None
    tokenize: bool = True
    detokenize: bool = True
    resources_per_bundle: Bundle | None = None

    # Refused unless they are as here.
    task_type: str = "generate"
    has_image: bool = False
    prepare_multimodal_stage: bool | dict[str, Any] = False

    def __init__(self, **fields: Any) -> None:
        if "model" in fields:  # The oldest spelling.
            model = fields.pop("model")
            if fields.setdefault("model_source", model) != model:
                checks.invalid("model", model, "unset, or equal to model_source")
        super().__init__(**fields)

    @property
    def model(self) -> str:
        return self.model_source

    @field_validator("concurrency")
    @classmethod
    def _check_order(cls, value: int | tuple[int, int]) -> int | tuple[int, int]:
        if isinstance(value, tuple) and value[0] > value[1]:
            checks.invalid("concurrency", value, "a number of engines, or (fewest, most)")
        return value

    @field_validator("placement_group_config")
    @classmethod
    def _check_group(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        if value is None:
            return None
        group = _PlacementGroup(**value)
        if (group.bundles is None) == (group.bundle_per_worker is None):
            checks.invalid("placement_group_config", value, "either bundles or bundle_per_worker")
        if group.strategy == "STRICT_SPREAD":
            checks.unsupported("strategy='STRICT_SPREAD'", "An engine's ranks share one node.")
        return group.model_dump()

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        if self.task_type != "generate":
            checks.unsupported(f"task_type={self.task_type!r}", "Only 'generate' is served.")
        stage = self.prepare_multimodal_stage
        if stage if isinstance(stage, bool) else stage.get("enabled", True):
            checks.unsupported("prepare_multimodal_stage", "Only text is served.")
        if self.has_image:
            checks.unsupported("has_image", "Only text is served.")
        if self.resources_per_bundle and self.placement_group_config:
            checks.unsupported("resources_per_bundle beside placement_group_config", "Give one.")
        return self
