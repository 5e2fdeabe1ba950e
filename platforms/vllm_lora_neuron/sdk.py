"""Which of the two Neuron frameworks to use, and whether it is installed and suits the chip."""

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
_OLDEST_NXDI, _NEWEST_NXDI = (0, 7), (0, 10)  # As in the `neuron` extra of pyproject.toml.
# NxDI 0.9 moved to kernels that these chips cannot run.
_OLDER_CHIPS, _NEWEST_ON_OLDER_CHIPS = ("inf2", "trn1"), (0, 8)
_CONFIG_MODULES = {NXDI: "models.config", TNX: "config"}
_FROM_AWS = "from AWS's own pip index, as the Neuron set-up guide describes"
_INSTALL = {
    NXDI: (
        f"Install vllm-lora[neuron], with torch-neuronx and {NXDI} 0.7 to 0.10 (on Inf2 and Trn1, "
        f"0.7 or 0.8) {_FROM_AWS}"
    ),
    TNX: f"Install {TNX} {_FROM_AWS}, or unset {FRAMEWORK_VARIABLE} to use {NXDI}",
}


def choose_framework() -> str:
    """The framework to use, found without importing it. NxDI if neither is installed."""
    if named := os.environ.get(FRAMEWORK_VARIABLE, "").strip():
        return checks.choice(FRAMEWORK_VARIABLE, named.lower(), (NXDI, TNX))
    return next(filter(is_installed, (NXDI, TNX)), NXDI)


def why_unusable(framework: str) -> str | None:
    if not is_installed(framework):
        return f"{framework} is not installed. {_INSTALL[framework]}"
    try:
        if framework == NXDI and (problem := _why_wrong_release()):
            return problem
        import_module(f"{_package(framework)}.{_CONFIG_MODULES[framework]}")
    except Exception as error:  # A placeholder, a missing dependency or a mismatched torch.
        cause = f"{type(error).__name__}: {error}"
        return f"{framework} cannot be imported ({cause}). {_INSTALL[framework]}"
    return None


def warn_if_newer(framework: str) -> None:
    if framework == NXDI and nxdi_version() > _NEWEST_NXDI:
        logger.warning("%s %s is newer than 0.10, the last supported.", NXDI, version_text(NXDI))


def version_text(framework: str) -> str:
    return str(import_module(_package(framework)).__version__)


def nxdi_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version_text(NXDI))[:2]))


def chip() -> str | None:
    """The chip that models are compiled for, such as "trn2"."""
    if target := os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE"):
        return target
    try:
        from torch_neuronx.utils import get_platform_target
    except ImportError:
        return None
    return str(get_platform_target())


def is_installed(framework: str) -> bool:
    name = _package(framework)
    return sys.modules.get(name) is not None or find_spec(name) is not None


def _why_wrong_release() -> str | None:
    installed = f"{NXDI} {version_text(NXDI)}"
    if nxdi_version() < _OLDEST_NXDI:
        return (
            f"{installed} is too old: releases before 0.7 number adapters differently. "
            f"{_INSTALL[NXDI]}"
        )
    if nxdi_version() > _NEWEST_ON_OLDER_CHIPS and (chip() or "").startswith(_OLDER_CHIPS):
        return (
            f"{installed} is too new for Inf2 and Trn1: from 0.9 it needs Trn2 or later. Install "
            f"'{NXDI}==0.8.*', with the compiler and the other packages of Neuron 2.28, {_FROM_AWS}"
        )
    return None


def _package(framework: str) -> str:
    return framework.replace("-", "_")
