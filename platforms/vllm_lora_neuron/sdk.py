"""Which of the two Neuron frameworks to use, and whether it is installed."""

import logging
import os
import re
import sys
from importlib import import_module
from importlib.util import find_spec

from vllm_lora import checks

logger = logging.getLogger(__name__)

NXDI, TNX = "neuronx-distributed-inference", "transformers-neuronx"
FRAMEWORK_VARIABLE = "VLLM_NEURON_FRAMEWORK"
_OLDEST_NXDI, _NEWEST_NXDI = (0, 7), (0, 9)
_CONFIG_MODULES = {NXDI: "models.config", TNX: "config"}
_FROM_AWS = "from AWS's own pip index, as the Neuron set-up guide describes"
_INSTALL = {
    NXDI: f"Install vllm-lora[neuron], with {NXDI} 0.7 to 0.9 and torch-neuronx {_FROM_AWS}",
    TNX: f"Install {TNX} {_FROM_AWS}, or unset {FRAMEWORK_VARIABLE} to use {NXDI}",
}


def choose_framework() -> str:
    """Imports neither. With neither installed it is NxDI, the one to ask for."""
    if named := os.environ.get(FRAMEWORK_VARIABLE, "").strip():
        return checks.choice(FRAMEWORK_VARIABLE, named.lower(), (NXDI, TNX))
    return next(filter(is_installed, (NXDI, TNX)), NXDI)


def why_unusable(framework: str) -> str | None:
    if not is_installed(framework):
        return f"{framework} is not installed. {_INSTALL[framework]}"
    try:
        if framework == NXDI and nxdi_version() < _OLDEST_NXDI:
            return (
                f"{NXDI} {version_text(NXDI)} is too old: releases before 0.7 number adapters "
                f"differently. {_INSTALL[NXDI]}"
            )
        import_module(f"{_package(framework)}.{_CONFIG_MODULES[framework]}")
    except Exception as error:  # A placeholder, a missing dependency or a mismatched torch.
        cause = f"{type(error).__name__}: {error}"
        return f"{framework} cannot be imported ({cause}). {_INSTALL[framework]}"
    return None


def warn_if_newer(framework: str) -> None:
    if framework == NXDI and nxdi_version() > _NEWEST_NXDI:
        logger.warning("%s %s is newer than 0.9, the last one checked.", NXDI, version_text(NXDI))


def version_text(framework: str) -> str:
    return str(import_module(_package(framework)).__version__)


def nxdi_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version_text(NXDI))[:2]))


def is_installed(framework: str) -> bool:
    name = _package(framework)
    return sys.modules.get(name) is not None or find_spec(name) is not None


def _package(framework: str) -> str:
    return framework.replace("-", "_")
