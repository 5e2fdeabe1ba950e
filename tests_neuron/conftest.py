"""The SDK comes only from AWS, so these tests put a stand-in from sdk/ in its place."""

import importlib
import os
import sys
from pathlib import Path

import pytest

from tests.conftest import adapters, model, oracle, state_home  # noqa: F401 (fixtures)

PACKAGES = {
    "nxdi": ("neuronx_distributed_inference", "torch_neuronx"),
    "tnx": ("transformers_neuronx",),
}


def _modules_of(packages):
    return [name for name in sys.modules if name.partition(".")[0] in packages]


@pytest.fixture(autouse=True)
def no_sdk(request, monkeypatch, tmp_path):
    """Every machine looks the same: no SDK, no device, no settings and an empty cache."""
    if request.node.get_closest_marker("neuron_hardware"):
        return
    for packages in PACKAGES.values():
        for name in _modules_of(packages):
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.setitem(sys.modules, packages[0], None)
    for name in [name for name in os.environ if "NEURON" in name or "COMPILE_WORK" in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NEURON_COMPILED_ARTIFACTS", str(tmp_path / "cache"))
    monkeypatch.setattr("vllm_lora_neuron.platform.has_device", lambda: False)


def _install(monkeypatch, folder):
    packages = PACKAGES[folder]
    del sys.modules[packages[0]]
    monkeypatch.syspath_prepend(Path(__file__).parent / "sdk" / folder)
    yield importlib.import_module(packages[0])
    for name in _modules_of(packages):
        del sys.modules[name]
    sys.modules[packages[0]] = None


@pytest.fixture
def nxdi(no_sdk, monkeypatch):
    yield from _install(monkeypatch, "nxdi")


@pytest.fixture
def tnx(no_sdk, monkeypatch):
    yield from _install(monkeypatch, "tnx")


@pytest.fixture
def built(nxdi, monkeypatch):
    """The NxDI models that the test makes, in order."""
    from neuronx_distributed_inference.models.model_base import NeuronBaseForCausalLM

    models, init = [], NeuronBaseForCausalLM.__init__

    def record(self, *arguments, **keywords):
        init(self, *arguments, **keywords)
        models.append(self)

    monkeypatch.setattr(NeuronBaseForCausalLM, "__init__", record)
    return models
