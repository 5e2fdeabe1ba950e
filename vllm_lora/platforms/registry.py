"""Find platforms by name. Each is imported only when it is considered."""

import logging
from collections.abc import Collection, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points
from typing import NamedTuple

from vllm_lora import checks
from vllm_lora.config import EngineConfig
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.platforms.interface import Platform, ResourceUser

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "vllm_lora.platforms"
_BUILT_IN = {
    "cuda": "vllm_lora_cuda.platform:CudaPlatform",
    "neuron": "vllm_lora_neuron.platform:NeuronPlatform",
    "cpu": "vllm_lora_cpu.platform:CpuPlatform",
}


class Availability(NamedTuple):
    name: str
    problem: str | None


def survey() -> Iterator[Availability]:
    """Every platform and why it is unavailable, in the order that `device="auto"` tries."""
    for name, entry in _entries().items():
        try:
            problem = entry.load()().why_unavailable()
        except Exception as error:  # One broken plug-in must not hide the others.
            problem = _load_failure(entry, error)
        yield Availability(name, problem)


def select_platform(config: EngineConfig) -> tuple[Platform, EngineConfig]:
    """Load and check the platform that `config.device` names, never a substitute. Returns it with
    the configuration as it applies there."""
    name = config.device
    if name == "auto":
        name = next((name for name, problem in survey() if problem is None), "cpu")
        logger.info("device='auto' chose %s.", name)
    platform = _load(name)
    config = _narrowed(config, name, getattr(platform, "accepts", ()))
    platform.check_config(config)
    if problem := platform.why_unavailable():
        raise _absent(name, problem)
    return platform, config


def resources_by_platform(config: EngineConfig) -> dict[str, dict[str, float]]:
    """The cluster resources, other than CPUs, that an engine needs on the platform that
    `config.device` names, or for "auto" on each that loads, in order."""
    found = {}
    for name in _entries() if config.device == "auto" else [config.device]:
        with suppress(VLLMValidationError) if config.device == "auto" else nullcontext():
            platform = _load(name)
            found[name] = platform.resources(config) if isinstance(platform, ResourceUser) else {}
    return found


def _load(name: str) -> Platform:
    entry = _entries().get(name)
    if entry is None:
        raise _absent(name, "no platform has that name")
    try:
        return entry.load()()
    except Exception as error:
        raise _absent(name, _load_failure(entry, error)) from error


def _narrowed(config: EngineConfig, device: str, accepts: Collection[str]) -> EngineConfig:
    """Drop settings that the platform lacks, so that a program written for Neuron runs anywhere.
    What would change results is refused."""
    if config.speculative and "speculative" not in accepts:
        advice = f"device={device!r} has no speculative decoding. Leave it unset."
        checks.unsupported(config.speculative.argument, advice)
    if config.tensor_parallel_size > 1 and "tensor_parallel_size" not in accepts:
        logger.warning("tensor_parallel_size is not used: device=%r runs on one rank.", device)
        config = replace(config, tensor_parallel_size=1)
    if config.neuron_overrides and "neuron_overrides" not in accepts:
        for key, value in config.neuron_overrides.items():
            if value and "quant" in key:
                advice = f"device={device!r} has no quantisation. Remove the key."
                checks.unsupported(f"override_neuron_config[{key!r}]", advice)
        unused = list(config.neuron_overrides)
        logger.warning("device=%r does not use %s of override_neuron_config.", device, unused)
        config = replace(config, neuron_overrides={})
    return config


def _entries() -> dict[str, EntryPoint]:
    entries = {name: EntryPoint(name, path, ENTRY_POINT_GROUP) for name, path in _BUILT_IN.items()}
    for plugin in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        if plugin.name in entries or plugin.name == "auto":
            logger.warning("Ignoring platform %s: the name %r is taken.", plugin.value, plugin.name)
        else:
            entries[plugin.name] = plugin
    entries["cpu"] = entries.pop("cpu")  # The last resort.
    return entries


def _load_failure(entry: EntryPoint, error: Exception) -> str:
    return f"{entry.value} failed to load ({type(error).__name__}: {error})"


def _absent(name: str, problem: str) -> VLLMValidationError:
    present = ", ".join(name for name, problem in survey() if problem is None) or "none"
    return VLLMValidationError(
        f"device={name!r} is not available: {problem}. Devices present here: {present}.",
        parameter="device",
    )
