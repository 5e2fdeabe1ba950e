"""Which releases of NxDI the extra installs, and which the engine starts with on each chip."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT
from tests_neuron.support import check_traffic, start
from vllm_lora import LLM

NXDI = "neuronx-distributed-inference"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
ALLOWED = {one.name: one.specifier for one in map(Requirement, EXTRAS["neuron"])}
# As AWS numbered them in Neuron 2.27, 2.28, 2.29 and 2.31.
RELEASES = ["0.7.14366", "0.8.16251", "0.9.17334", "0.10.18399"]


def test_the_sdk_is_an_extra_that_no_placeholder_satisfies():
    assert list(ALLOWED[NXDI].filter(["0.1.0", "0.6.10598", *RELEASES])) == RELEASES
    assert list(ALLOWED["torch-neuronx"].filter(["1.0", "2.9.0.2.11"])) == ["2.9.0.2.11"]
    others = [listed for name, listed in EXTRAS.items() if name != "neuron"]
    assert "neuron" not in str([PROJECT["dependencies"], others])


@pytest.mark.parametrize("version", ["0.6.10598", *RELEASES, "0.10.0+abc", "0.11.0", "1.0.0"])
def test_the_extra_allows_the_releases_that_start_without_objection(nxdi, model, caplog, version):
    nxdi.__version__ = version
    try:
        start(model)
        objections = caplog.text
    except ValueError as error:
        objections = str(error)
    assert (f"{NXDI} {version}" not in objections) == (version in ALLOWED[NXDI])


def test_an_older_release_is_refused_and_a_newer_one_only_warned_of(nxdi, model, caplog):
    nxdi.__version__ = "0.6.10598"
    with pytest.raises(ValueError, match=r"0\.6\.10598 is too old.*number adapters differently"):
        start(model)
    nxdi.__version__ = "0.11.0"
    start(model)
    assert "newer than 0.10" in caplog.text


@pytest.mark.parametrize("chip", ["inf2", "trn1", "trn1n"])
@pytest.mark.parametrize("version", [*RELEASES[2:], "0.11.0"])
def test_inf2_and_trn1_are_told_what_to_install(nxdi, monkeypatch, model, oracle, chip, version):
    nxdi.__version__ = version
    monkeypatch.setattr("torch_neuronx.utils.CHIP", chip)
    with pytest.raises(ValueError, match=r"too new for Inf2 and Trn1.*Neuron 2\.28") as caught:
        LLM("/no/such/model", device="neuron")  # So the model was not looked for.
    advised = Requirement(re.search("Install '(.*?)'", str(caught.value))[1])
    [nxdi.__version__] = (advised.specifier & ALLOWED[advised.name]).filter(RELEASES)
    check_traffic(start(model), oracle, [])


def test_the_chip_compiled_for_counts_and_not_the_machine(nxdi, monkeypatch, model):
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "inf2")
    with pytest.raises(ValueError, match="too new for Inf2"):
        start(model)
    monkeypatch.setattr("torch_neuronx.utils.CHIP", "trn1")
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn3")
    start(model)


def test_transformers_neuronx_is_not_held_to_nxdis_release(nxdi, tnx, monkeypatch, model, oracle):
    monkeypatch.setattr("torch_neuronx.utils.CHIP", "inf2")
    monkeypatch.setenv("VLLM_NEURON_FRAMEWORK", "transformers-neuronx")
    check_traffic(start(model), oracle, [])


def test_auto_says_why_it_passes_over_a_device(built, monkeypatch, model, caplog):
    monkeypatch.setattr("vllm_lora_cuda.platform.CudaPlatform.why_unavailable", lambda _: "hidden")
    monkeypatch.setattr("vllm_lora_neuron.platform.has_device", lambda: True)
    monkeypatch.setattr("torch_neuronx.utils.CHIP", "inf2")
    start(model, device="auto")
    assert not built
    assert f"Install '{NXDI}==0.8.*'" in caplog.text
