"""vLLM's engine arguments, translated into `EngineConfig`."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from vllm_lora import checks
from vllm_lora.config import (
    CacheConfig,
    EngineConfig,
    GpuConfig,
    LoraConfig,
    LoraModule,
    ModelConfig,
    SamplingConfig,
    SchedulerConfig,
)
from vllm_lora.engine.args.compat import InertArgs, RefusedArgs
from vllm_lora.engine.args.flags import add_flags, from_flags, option
from vllm_lora.engine.args.lora_modules import parse_lora_modules
from vllm_lora.engine.args.speculative import SpeculativeArgs

_DTYPES = {
    "auto": "auto",
    "half": "float16",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "float32": "float32",
}
_LOGPROBS_MODES = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")
# vLLM arguments that do nothing here, under names that a script may well have flags of its own for.
_SCRIPTS_OWN = """
    convert device_ids log_level logging_config model_weights nnodes node_rank shutdown_timeout
    watermark"""


@dataclass
class EngineArgs(InertArgs, RefusedArgs, SpeculativeArgs):
    """The engine's arguments. Each field is also a keyword of `LLM` and a command-line flag."""

    model: str = option("", "A folder or a Hugging Face Hub id.")
    _: KW_ONLY
    revision: str | None = option(None, "The model's branch, tag or commit on the Hub.")
    download_dir: str | None = option(None, "Where downloaded files are cached.")
    hf_token: str | bool | None = option(
        None, "A Hub token (default: the saved login).", repr=False
    )
    hf_overrides: Mapping[str, Any] | Callable[[Any], Any] | None = option(
        None, "Values laid over config.json."
    )
    load_format: str = option("auto", "auto or safetensors; dummy for random weights.")
    dtype: str = option("auto", "The weights' type. auto keeps the checkpoint's.")
    max_model_len: int | None = option(None, "Most tokens in a prompt plus its output.")
    seed: int | None = option(0, "Seeds the requests that have no seed of their own.")

    tokenizer: str | None = option(None, "A folder or Hub id (default: the model's).")
    tokenizer_revision: str | None = option(None, "The tokenizer's branch, tag or commit.")
    tokenizer_mode: str = option("auto", "auto, hf or slow.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer; work in token ids.")
    trust_remote_code: bool = option(False, "Allow a tokenizer that comes with its own code.")

    device: str = option("auto", "auto, cpu, cuda, neuron or a plug-in platform's name.")
    kernels: str = option("auto", "auto for the tuned kernels; reference for plain torch.")
    gpu_memory_utilization: float | None = option(None, "The share of a GPU's memory to take.")
    enforce_eager: bool | None = option(False, "Use no CUDA graphs.")
    tensor_parallel_size: int = option(1, "GPUs, NeuronCores or CPU processes for the model.")
    override_neuron_config: Mapping[str, Any] | None = option(
        None, "Keywords for the Neuron SDK's NeuronConfig, and lora_modules."
    )

    max_num_seqs: int | None = option(None, "Most sequences in a step.")
    max_num_batched_tokens: int | None = option(None, "Most tokens in a step.")
    scheduling_policy: str = option("fcfs", "fcfs, or priority (lowest first).")
    block_size: int | None = option(None, "Tokens in a KV block.")
    num_gpu_blocks_override: int | None = option(None, "The number of KV blocks, on any device.")
    kv_cache_memory_bytes: int | None = option(None, "The size of the KV cache.")
    kv_cache_dtype: str = option("auto", "auto, float16, bfloat16 or float32.")
    enable_prefix_caching: bool | None = option(True, "Reuse the KV blocks of equal prefixes.")

    enable_lora: bool = option(False, "Accept requests that name an adapter.")
    lora_modules: list[Any] | None = option(None, "Adapters to preregister, each as NAME=PATH.")
    max_loras: int | None = option(None, "Most adapters in a step (default: no limit).")
    max_lora_rank: int | None = option(None, "Refuse higher ranks (default: no limit).")
    max_cpu_loras: int | None = option(None, "Most adapters in host memory (default: no limit).")
    max_cpu_lora_bytes: int | None = option(None, "Most host memory for adapters.")
    max_gpu_lora_bytes: int | None = option(None, "GPU memory for adapters.")
    max_download_bytes: int | None = option(None, "Most disk for adapters from remote stores.")
    lora_dtype: str | None = option("auto", "The adapters' type (default: the device's choice).")

    max_logprobs: int = option(20, "Most alternatives per position; -1 for no limit.")
    logprobs_mode: str = option("raw_logprobs", ", ".join(_LOGPROBS_MODES) + ".")
    generation_config: str = option("auto", "Default sampling: auto, vllm or a folder.")
    override_generation_config: Mapping[str, Any] | None = option(
        None, "Values laid over the default sampling."
    )

    @classmethod
    def add_cli_args(cls, parser: Any) -> Any:
        add_flags(parser, cls, skip=_SCRIPTS_OWN.split())
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return from_flags(cls, vars(args), skip=_SCRIPTS_OWN.split())

    def create_engine_config(self) -> EngineConfig:
        self._refuse_unsupported()
        policy = checks.choice("scheduling_policy", self.scheduling_policy, ("fcfs", "priority"))
        overrides = self._mapping("override_neuron_config")
        for key in overrides:
            checks.text("A key of override_neuron_config", key)
        modules = parse_lora_modules(self.lora_modules, overrides.pop("lora_modules", None))
        lora_setting = "enable_lora" if self.enable_lora else "lora_modules" if modules else None
        speculative = self._speculative_config(lora_setting, overrides)
        if modules and not self.enable_lora:
            checks.invalid("enable_lora", self.enable_lora, "True when lora_modules is given")
        return EngineConfig(
            device=str(self.device or "auto"),
            kernels=checks.choice("kernels", self.kernels, ("auto", "reference")),
            model=self._model_config(),
            cache=CacheConfig(
                block_size=self._count("block_size"),
                num_blocks=self._count("num_gpu_blocks_override"),
                memory_bytes=self._count("kv_cache_memory_bytes"),
                dtype=self._dtype("kv_cache_dtype"),
                prefix_caching=self.enable_prefix_caching is None or self.enable_prefix_caching,
            ),
            scheduler=SchedulerConfig(
                max_num_seqs=self._count("max_num_seqs"),
                max_num_batched_tokens=self._count("max_num_batched_tokens"),
                use_priority=policy == "priority",
            ),
            sampling=SamplingConfig(
                max_logprobs=checks.integer("max_logprobs", self.max_logprobs, -1),
                logprobs_mode=checks.choice("logprobs_mode", self.logprobs_mode, _LOGPROBS_MODES),
                generation_config=checks.path_or_name("generation_config", self.generation_config),
                override_generation_config=self._mapping("override_generation_config"),
            ),
            lora=self._lora_config(modules) if self.enable_lora else None,
            gpu=GpuConfig(
                memory_utilization=self.gpu_memory_utilization,
                adapter_bytes=self._count("max_gpu_lora_bytes"),
                enforce_eager=bool(self.enforce_eager),
            ),
            tensor_parallel_size=self._ranks(),
            speculative=speculative,
            neuron_overrides=overrides,
        )

    def _model_config(self) -> ModelConfig:
        model = checks.path_or_name("model", self.model)
        tokenizer = checks.path_or_name("tokenizer", self.tokenizer or model)
        mode = checks.choice("tokenizer_mode", self.tokenizer_mode, ("auto", "hf", "slow"))
        formats, overrides = ("auto", "hf", "safetensors", "dummy"), self.hf_overrides
        return ModelConfig(
            model=model,
            revision=self.revision,
            download_dir=self.download_dir,
            max_download_bytes=self._count("max_download_bytes"),
            hf_token=self.hf_token,
            hf_overrides=overrides if callable(overrides) else self._mapping("hf_overrides"),
            tokenizer=None if self.skip_tokenizer_init else tokenizer,
            tokenizer_revision=self.tokenizer_revision
            or (self.revision if tokenizer == model else None),
            slow_tokenizer=mode == "slow",
            trust_remote_code=self.trust_remote_code,
            dtype=self._dtype("dtype"),
            dummy_weights=checks.choice("load_format", self.load_format, formats) == "dummy",
            max_model_len=None if self.max_model_len == -1 else self._count("max_model_len"),
            seed=checks.optional_integer("seed", self.seed) or 0,
        )

    def _lora_config(self, modules: tuple[LoraModule, ...]) -> LoraConfig:
        max_loras, max_cpu_loras = self._count("max_loras"), self._count("max_cpu_loras")
        if max_loras and max_cpu_loras and max_cpu_loras < max_loras:
            checks.invalid("max_cpu_loras", max_cpu_loras, f"at least max_loras ({max_loras})")
        return LoraConfig(
            max_loras=max_loras or max_cpu_loras,
            max_rank=self._count("max_lora_rank"),
            max_cpu_loras=max_cpu_loras,
            max_cpu_bytes=self._count("max_cpu_lora_bytes"),
            dtype=self._dtype("lora_dtype"),
            modules=modules,
        )

    def _ranks(self) -> int:
        is_unset = self.tensor_parallel_size == "auto"
        return 1 if is_unset else self._count("tensor_parallel_size") or 1

    def _count(self, name: str) -> int | None:
        value = getattr(self, name)
        is_whole = isinstance(value, float) and value.is_integer()  # As in 2e9 bytes.
        return checks.optional_integer(name, int(value) if is_whole else value, 1)

    def _dtype(self, name: str) -> str:
        spelling = str(getattr(self, name) or "auto").removeprefix("torch.").lower()
        return _DTYPES[checks.choice(name, spelling, _DTYPES)]

    def _mapping(self, name: str) -> dict[str, Any]:
        value = getattr(self, name) or {}
        if not isinstance(value, Mapping):
            checks.invalid(name, value, "a dict")
        return dict(value)


@dataclass(kw_only=True)
class AsyncEngineArgs(EngineArgs):
    enable_log_requests: bool = option(False, "Log each request's id, adapter and parameters.")
    disable_log_requests: bool | None = None  # Older vLLM's spelling.

    @property
    def logs_requests(self) -> bool:
        return self.enable_log_requests or self.disable_log_requests is False
