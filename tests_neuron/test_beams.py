"""Beam search where a cache cannot be forked."""

import pytest

from tests.support import random_prompts
from tests.support.beams import END_TOKENS, check_beams, copy_with_end_tokens
from tests_neuron.support import DEVICE, HOST, by_name, check_tokens, start, unscored
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.sampling_params import BeamSearchParams

PROMPTS = random_prompts([7, 1, 12])


@pytest.mark.parametrize(("overrides", "slots"), [(None, 3), (None, 4), (HOST, 7)])
def test_beams_are_recomputed(nxdi, model, oracle, adapters, tmp_path, overrides, slots):
    folder = copy_with_end_tokens(model, tmp_path / "model")
    llm, params = start(folder, adapters, overrides, max_num_seqs=slots), BeamSearchParams(3, 8)
    chosen = [adapters[0], None, adapters[1]]
    llm.enqueue(PROMPTS[0], unscored(30), by_name(adapters[2:]))
    outputs = llm.beam_search(PROMPTS, params, by_name(chosen))
    check_beams(oracle, outputs, PROMPTS, chosen, params, END_TOKENS)
    check_tokens(oracle, llm.wait_for_completion(), adapters[2:])
    assert llm.llm_engine.stats().num_preemptions == 0


def test_transformers_neuronx(tnx, model, oracle):
    params = BeamSearchParams(2, 6)
    check_beams(oracle, start(model).beam_search(PROMPTS, params), PROMPTS, [None] * 3, params)


@pytest.mark.parametrize(
    ("cause", "overrides", "params"),
    [
        ("cannot follow this request's beam search.*output_logits", DEVICE, BeamSearchParams(2, 4)),
        (r"beam_width must be at most max_num_seqs \(3\)", None, BeamSearchParams(4, 4)),
        ("beam search.*max_context_length", {"max_context_length": 16}, BeamSearchParams(2, 11)),
    ],
)
def test_refusals(nxdi, model, cause, overrides, params):
    with pytest.raises(VLLMValidationError, match=cause):
        start(model, overrides=overrides).beam_search(PROMPTS[:1], params)
