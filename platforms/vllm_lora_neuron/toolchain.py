"""The Neuron compiler's environment: what its output depends on, and its scratch folder."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

from vllm_lora_neuron.sdk import NXDI, chip, version_text

_PACKAGES = (
    "neuronx-cc",
    "neuronx-distributed",
    "torch-neuronx",
    "libneuronxla",
    "nki",
    "torch",
    "torch-xla",
    "transformers",
)
# Those of the runtime, and the folders of caches, do not reach the graph.
_VARIABLES = re.compile(
    "NEURON_(?!RT_|COMPILE|ON_DEVICE_|SCRATCHPAD_|PLATFORM_TARGET_).*|(XLA|NXD)_.*|"
    "UNSAFE_FP8FNCAST|DISABLE_NUMERIC_CC_TOKEN"
)
_SCRATCH_VARIABLE = "BASE_COMPILE_WORK_DIR"


def describe() -> dict[str, Any]:
    return {
        "versions": {NXDI: version_text(NXDI)} | {name: _version(name) for name in _PACKAGES},
        "variables": {name: v for name, v in os.environ.items() if _VARIABLES.fullmatch(name)},
        "chip": chip(),
    }


@contextmanager
def private_scratch() -> Iterator[None]:
    """Compile in a new folder. In the default one, processes would mix each other's graphs."""
    if os.environ.get(_SCRATCH_VARIABLE):
        yield
        return
    folder = os.environ[_SCRATCH_VARIABLE] = tempfile.mkdtemp(prefix="vllm-lora-compiler-")
    try:
        yield
        shutil.rmtree(folder, ignore_errors=True)
    except BaseException as error:
        if os.path.isdir(folder) and os.listdir(folder):
            error.add_note(f"The compiler's files and logs are in {folder}.")
        else:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        del os.environ[_SCRATCH_VARIABLE]


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
