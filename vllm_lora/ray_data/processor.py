"""The Ray Data processor: `preprocess`, then the engine actors, then `postprocess`."""

import logging
import pickle
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from vllm_lora import checks
from vllm_lora.ray_data.actor import PACKED_COLUMN, LoraEngineActor
from vllm_lora.ray_data.config import vLLMEngineProcessorConfig
from vllm_lora.ray_data.placement import Placement, place
from vllm_lora.ray_data.plan import make_plan
from vllm_lora.ray_data.rows import ERROR_COLUMN, Row, has_failed

logger = logging.getLogger(__name__)

RowFunction = Callable[[Row], Mapping[str, Any]]


class Processor:
    """Batch inference as a Ray Data stage. Call it on a dataset for a lazy one of outputs."""

    def __init__(
        self,
        config: vLLMEngineProcessorConfig,
        preprocess: RowFunction | None = None,
        postprocess: RowFunction | None = None,
        preprocess_map_kwargs: Mapping[str, Any] | None = None,
        postprocess_map_kwargs: Mapping[str, Any] | None = None,
        builder_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(config, vLLMEngineProcessorConfig):
            checks.invalid("config", config, "a vllm_lora.ray_data.vLLMEngineProcessorConfig")
        builder_kwargs = dict(builder_kwargs or {})
        self._plan = make_plan(config, builder_kwargs.pop("chat_template_kwargs", None))
        for key in builder_kwargs:
            checks.unsupported(f"builder_kwargs[{key!r}]")
        self._engine_config = self._plan.engine_args.create_engine_config()
        self.config = config.model_copy()
        self._pack = partial(_pack, preprocess)
        self._unpack = partial(_unpack, postprocess, config.should_continue_on_error)
        self._pack_options = dict(preprocess_map_kwargs or {})
        self._unpack_options = dict(postprocess_map_kwargs or {})
        if not (ray := _import_ray()).is_initialized():
            ray.init(runtime_env=config.runtime_env)

    def __call__(self, dataset: Any) -> Any:
        config, placement = self.config, self._place(dataset)
        logger.info("Each engine: %s.", placement)
        resources = dict(placement.resources)
        options = {
            "num_gpus": resources.pop("GPU", None),
            "memory": resources.pop("memory", None),
            "resources": resources,
            "accelerator_type": config.accelerator_type,
            "runtime_env": config.runtime_env,
        }
        answers = (
            dataset.map(self._pack, **self._pack_options)
            # A task for each batch: then all engines get work, and a lost one repeats little.
            .repartition(target_num_rows_per_block=config.batch_size)
            .map_batches(
                LoraEngineActor,
                fn_constructor_args=(self._plan, placement.device, placement.num_threads),
                batch_size=config.batch_size,
                compute=_import_ray().data.ActorPoolStrategy(
                    min_size=placement.min_actors,
                    max_size=placement.max_actors,
                    max_concurrent_calls_per_actor=config.max_concurrent_batches,
                    max_tasks_in_flight_per_actor=config.max_tasks_in_flight_per_actor,
                ),
                num_cpus=placement.num_cpus,
                **{name: value for name, value in options.items() if value},
            )
        )
        return answers.map(self._unpack, **self._unpack_options)

    def list_stage_names(self) -> list[str]:
        """Ray's names for the enabled stages. Here all run in the engine's actor."""
        stages = {
            "ChatTemplateStage": self._plan.chat_options is not None,
            "TokenizeStage": self._plan.tokenizes,
            "vLLMEngineStage": True,
            "DetokenizeStage": self._plan.detokenizes,
        }
        return [name for name, is_on in stages.items() if is_on]

    def log_input_column_names(self) -> None:
        prompt = "prompt" if self._plan.tokenizes else "prompt or tokenized_prompt"
        logger.info(
            "Required columns: %s, and sampling_params. Optional: model, tokenization_kwargs.",
            prompt if self._plan.chat_options is None else "messages",
        )

    def _place(self, dataset: Any) -> Placement:
        nodes = [node["Resources"] for node in _import_ray().nodes() if node["Alive"]]
        maps = self._pack_options, self._unpack_options
        task_cpus = max(1, *(options.get("num_cpus") or 1 for options in maps))
        placement = place(self.config, self._engine_config, nodes, task_cpus)
        # Engines earlier in the pipeline hold the CPUs until these have taken their rows.
        follows_engines = LoraEngineActor.__name__ in _steps_of(dataset)
        return placement._replace(num_cpus=0) if follows_engines else placement


build_processor = build_llm_processor = Processor


def _import_ray() -> Any:
    try:
        import ray.data
    except ImportError as error:
        raise ImportError("vllm_lora.ray_data needs Ray: pip install 'vllm-lora[ray]'") from error
    return ray


def _steps_of(dataset: Any) -> str:
    try:
        return dataset._logical_plan.dag.dag_str
    except AttributeError:  # That is not public. This is, but omits them once the schema is known.
        return repr(dataset)


def _pack(preprocess: RowFunction | None, row: Row) -> Row:
    import cloudpickle

    row = dict(row)
    # A row that failed earlier lacks the columns which that processor's postprocess would make.
    with suppress(Exception) if has_failed(row) else nullcontext():
        row.update(_as_row("preprocess", preprocess(row)) if preprocess else {})
    return {PACKED_COLUMN: cloudpickle.dumps(row)}


def _unpack(postprocess: RowFunction | None, marks_good_rows: bool, packed: Row) -> Row:
    row = pickle.loads(packed[PACKED_COLUMN])
    if has_failed(row):
        return row
    if postprocess:
        row = _as_row("postprocess", postprocess(row))
    return row | {ERROR_COLUMN: ""} if marks_good_rows else row


def _as_row(function: str, result: Any) -> Row:
    if not isinstance(result, Mapping):
        checks.invalid(f"The result of {function}", result, "a dict")
    return dict(result)
