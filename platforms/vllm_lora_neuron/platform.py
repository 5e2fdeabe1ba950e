"""Serve from the NeuronCores of an Inferentia2 or Trainium machine."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_lora import checks
from vllm_lora.config import EngineConfig
from vllm_lora.platforms import Worker
from vllm_lora_neuron import sdk
from vllm_lora_neuron.settings import read_settings

if TYPE_CHECKING:
    from vllm_lora.model_loader.info import ModelInfo
    from vllm_lora_neuron.adapters import RegisteredAdapters
    from vllm_lora_neuron.loading import Loader

logger = logging.getLogger(__name__)

_NO_DEVICE = "no Neuron device is visible (/dev/neuron*). Check the driver with neuron-ls"


class NeuronPlatform:
    accepts = "tensor_parallel_size", "speculative", "neuron_overrides"
    _is_named = False  # By the user, rather than chosen by device="auto".
    _loader: "Loader | None" = None

    def resources(self, config: EngineConfig) -> dict[str, float]:
        cores = config.neuron_overrides.get("tp_degree") or config.tensor_parallel_size
        return {"neuron_cores": checks.integer("tp_degree", cores, 1)}

    def check_config(self, config: EngineConfig) -> None:
        self._settings = read_settings(config, sdk.choose_framework())
        self._is_named = config.device == "neuron"

    def why_unavailable(self) -> str | None:
        try:
            framework = sdk.choose_framework()
        except ValueError as error:
            return str(error).rstrip(".")
        # Before the SDK is imported, which takes long and loads XLA into the process.
        if sdk.is_installed(framework) and not (self._is_named or has_device()):
            return _NO_DEVICE
        problem = sdk.why_unusable(framework)
        if problem and not self._is_named and has_device():  # device="auto" would say nothing.
            logger.warning("This machine's Neuron device cannot be used: %s.", problem)
        return problem

    def build_resolver(self, config: EngineConfig, model: "ModelInfo") -> "RegisteredAdapters":
        adapters = self._checked(config, model).adapters
        assert adapters is not None
        return adapters

    def build_worker(self, config: EngineConfig, model: "ModelInfo", resolver: object) -> Worker:
        from vllm_lora_neuron.worker import NeuronWorker

        return NeuronWorker(self._checked(config, model), config.sampling.logprobs_mode)

    def _checked(self, config: EngineConfig, model: "ModelInfo") -> "Loader":
        from vllm_lora_neuron.loading import Loader

        if self._loader is None:
            sdk.warn_if_newer(self._settings.framework)
            if not has_device():  # Such a machine can still fill the cache for others.
                logger.warning("The model can be compiled, but not loaded: %s.", _NO_DEVICE)
            self._loader = Loader(config, self._settings, model)
        return self._loader


def has_device() -> bool:
    return any(Path("/dev").glob("neuron*"))
