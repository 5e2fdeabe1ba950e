"""Find platforms by name. Each is imported only when it is considered."""

import logging
from collections.abc import Iterator
from importlib.metadata import EntryPoint, entry_points
from typing import NamedTuple

from vllm_lora.config import EngineConfig
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.platforms.interface import Platform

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
    """Every platform, in the order that `device="auto"` tries them."""
    for name, entry in _entries().items():
        try:
            problem = entry.load()().why_unavailable()
        except Exception as error:  # One broken plug-in must not hide the others.
            problem = _load_failure(entry, error)
        yield Availability(name, problem)


def select_platform(config: EngineConfig) -> Platform:
    """The platform that `config.device` names, with its checks passed. Never a substitute."""
    name = config.device
    if name == "auto":
        name = next((name for name, problem in survey() if problem is None), "cpu")
        logger.info("device='auto' chose %s.", name)
    entry = _entries().get(name)
    if entry is None:
        raise _absent(name, "no platform has that name")
    try:
        platform: Platform = entry.load()()
    except Exception as error:
        raise _absent(name, _load_failure(entry, error)) from error
    platform.check_config(config)
    if problem := platform.why_unavailable():
        raise _absent(name, problem)
    return platform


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
