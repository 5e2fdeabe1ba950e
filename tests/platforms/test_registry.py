"""Platform choice, with a third-party platform installed the way pip would."""

import re
from dataclasses import replace

import pytest

from tests.support import ROOT, greedy, random_prompts
from tests.support.beams import check_beams
from vllm_lora import LLM, SamplingParams
from vllm_lora.platforms.registry import survey
from vllm_lora.sampling_params import BeamSearchParams
from vllm_lora_cpu.worker import CpuWorker

FAULTY = """
class Absent:
    def check_config(self, config):
        if config.lora:
            raise ValueError("no LoRA on this device")

    def why_unavailable(self):
        return "no such chip"
"""


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """The example of docs/platforms.md, a platform whose hardware is absent, and a broken one."""
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/platforms.md").read_text(), re.DOTALL)
    (tmp_path / "slotted_platform.py").write_text(example[1])
    (tmp_path / "faulty_platform.py").write_text(FAULTY)
    metadata = tmp_path / "plugins-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[vllm_lora.platforms]\n"
        "slotted = slotted_platform:SlottedPlatform\n"
        "absent = faulty_platform:Absent\n"
        "broken = no_such_module:Platform\n"
        "cpu = faulty_platform:Absent\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("device", ["slotted", "auto"])
def test_a_plugin_serves_adapters_under_its_own_rules(
    plugins, make_llm, oracle, adapters, steps, device
):
    llm, chosen = make_llm(device=device, max_num_seqs=2), [None, *adapters]
    params = [greedy(3), greedy(9), greedy(5), SamplingParams(n=3, top_k=1, logprobs=0)]
    oracle.check(llm.generate(random_prompts([5, 9, 30, 7]), params, lora_request=chosen), chosen)
    assert all(len({count == 1 for _, count in step}) == 1 for step in steps)


def test_a_plugin_that_cannot_fork_recomputes_beams(plugins, make_llm, oracle, adapters):
    llm, params = make_llm(device="slotted"), BeamSearchParams(3, 6)
    prompts, chosen = random_prompts([5, 1, 9]), [adapters[0], None, adapters[1]]
    check_beams(oracle, llm.beam_search(prompts, params, chosen), prompts, chosen, params)


def test_a_worker_that_does_not_claim_beams_refuses_them(make_llm, monkeypatch):
    load = CpuWorker.load
    monkeypatch.setattr(CpuWorker, "load", lambda own: replace(load(own), searches_beams=False))
    with pytest.raises(ValueError, match="Beam search on this device is not supported"):
        make_llm().beam_search("a", BeamSearchParams(2, 2))


def test_a_worker_that_cannot_mix_steps_refuses_drafts(plugins, make_llm, monkeypatch):
    settings = {"device": "slotted", "enable_lora": False, "spec_method": "ngram", "spec_tokens": 2}
    with pytest.raises(ValueError, match="spec_method is not supported"):
        make_llm(**settings)
    monkeypatch.delattr("slotted_platform.SlottedPlatform.accepts")  # It inherits the CPU's.
    with pytest.raises(ValueError, match="speculative_config is not supported"):
        make_llm(**settings)


def test_a_bad_plugin_hides_no_other_platform(plugins):
    problems = dict(survey())
    assert problems["cpu"] is problems["slotted"] is None
    assert problems["absent"] == "no such chip"
    assert "no_such_module" in problems["broken"]


@pytest.mark.parametrize("device", ["neuron", "absent", "broken", "tpu"])
def test_an_absent_device_lists_those_present_before_any_download(plugins, device):
    with pytest.raises(ValueError, match=rf"'{device}' is not available: .* here: slotted, cpu"):
        LLM("/no/such/model", device=device)


def test_the_configuration_is_checked_before_the_hardware(plugins):
    with pytest.raises(ValueError, match="no LoRA on this device"):
        LLM("/no/such/model", device="absent", enable_lora=True)
