"""Every architecture on `device="cuda"`, against PEFT. Runs are short, for the interpreter."""

import pytest
import torch

from tests.cuda.interpreter import BFLOAT16, CUDA
from tests.support import Oracle, greedy, random_prompts
from tests.support.families import (
    FAMILIES,
    check_phi_with_huge_scores,
    save_case,
    save_family,
)
from vllm_lora import LLM

pytestmark = [*CUDA, pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

# test_parity.py covers Llama.
OTHERS = [name for name in FAMILIES if name != "llama"]
WITH_OWN_KERNELS = ["qwen3", "phi", "gemma2", "gpt2"]


def start(model, **settings):
    small = {"kv_cache_memory_bytes": 2**22, "max_gpu_lora_bytes": 2**23, "max_num_seqs": 4}
    return LLM(model, device="cuda", enable_lora=True, **small | settings)


@pytest.mark.parametrize("name", OTHERS)
def test_a_mixed_batch_in_chunks_over_a_cached_prefix_and_replayed(
    tmp_path, name, real_graphs, replays
):
    """The first call also makes the adapters resident. In the second, one step takes the rest of
    every prompt, and a graph, with a row of padding, decodes."""
    case = save_case(name, tmp_path, **{"qk_layernorm": True} if name == "phi" else {})
    llm, prompts = (
        start(case.model, max_num_batched_tokens=24, block_size=4),
        random_prompts([19] * 3),
    )
    starts = [prompt[:13] for prompt in prompts]
    case.oracle.check(llm.generate(starts, greedy(1), lora_request=case.mixed), case.mixed)
    replays.clear()
    outputs = llm.generate(prompts, greedy(2), lora_request=case.mixed)
    case.oracle.check(outputs, case.mixed)
    assert [output.num_cached_tokens for output in outputs] == [12] * 3
    assert replays == [(4, True)]


@pytest.mark.parametrize("dtype", [torch.float16, BFLOAT16], ids=str)
@pytest.mark.parametrize("name", WITH_OWN_KERNELS)
def test_16_bit_models_are_as_close_to_float32_as_transformers_is(tmp_path, name, dtype):
    model, [prompt] = save_family(name, tmp_path, dtype), random_prompts([100])
    [output] = start(model).generate([prompt], greedy(1, prompt_logprobs=0))
    entries = zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
    ours = torch.tensor([at[token].logprob for token, at in entries])
    exact, theirs = (
        Oracle(model, kind).logits(prompt).log_softmax(-1)[range(99), prompt[1:]]
        for kind in (torch.float32, dtype)
    )
    assert (ours - exact).norm() <= 1.25 * (theirs - exact).norm()


def test_phis_attention_scores_may_pass_float16s_range(tmp_path):
    check_phi_with_huge_scores(tmp_path, start)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_model_reads_the_gpu_or_blocks_on_a_copy(h100, tmp_path, name):
    llm = start(save_family(name, tmp_path), load_format="dummy", enforce_eager=True)
    with h100.forbidding_blocking_copies():
        llm.generate([[5, 6]], greedy(2))
