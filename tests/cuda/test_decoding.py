"""Beam search and n-gram speculation on `device="cuda"`."""

import pytest

from tests.cuda.interpreter import CUDA, HAS_GPU
from tests.support import check_idle, greedy, random_prompts, tokens_of
from tests.support.beams import check_beams
from vllm_lora import SamplingParams
from vllm_lora.sampling_params import BeamSearchParams

pytestmark = [*CUDA, pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.parametrize("width", [2, 5, 12] if HAS_GPU else [2])
def test_beams_equal_a_plain_search(real_graphs, cuda_llm, oracle, adapters, replays, width):
    llm = cuda_llm(block_size=4, max_num_seqs=40 if HAS_GPU else 4)
    prompts, chosen = random_prompts([6, 3, 9]), [adapters[0], None, adapters[1]]
    params = BeamSearchParams(width, 12 if HAS_GPU else 4)
    check_beams(oracle, llm.beam_search(prompts, params, chosen), prompts, chosen, params)
    assert replays
    check_idle(llm.llm_engine)


@pytest.mark.parametrize("is_eager", [False, True])
def test_drafts_change_no_token(real_graphs, cuda_llm, make_llm, oracle, replays, steps, is_eager):
    few = {"allowed_token_ids": [5, 6], "ignore_eos": True, "logprobs": 0}
    count = 60 if HAS_GPU else 8
    params = [greedy(count, **few), SamplingParams(seed=3, max_tokens=count, **few)]
    prompts = [[5, 6, 6, 5, 5, 6], [6, 5, 5, 6, 6, 5, 6]]
    drafting = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}
    llm = cuda_llm(
        enable_lora=False, speculative_config=drafting, max_num_seqs=2, enforce_eager=is_eager
    )
    outputs = llm.generate(prompts, params)
    assert len(steps) < count
    assert len(replays) == (0 if is_eager else len(steps) - 1)
    oracle.check(outputs, [None, None], is_greedy=False)
    assert tokens_of(outputs) == tokens_of(make_llm().generate(prompts, params))
