"""Two ranks on `device="cuda"`: on two GPUs with NCCL, or under the interpreter with gloo."""

import pytest
import torch

from tests.cuda.interpreter import CUDA, HAS_GPU
from tests.support import Oracle, greedy, save_adapter
from tests.support.features import save_group, whole_batch
from vllm_lora import LLM

pytestmark = [
    *CUDA,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs"),
]


def test_two_ranks_match_peft_in_graphs_and_outside_them(tmp_path):
    model, plain, features = save_group("untied", tmp_path)
    llm = LLM(
        model,
        device="cuda",
        enable_lora=True,
        tensor_parallel_size=2,
        max_num_seqs=4,
        kv_cache_memory_bytes=2**22,
        max_gpu_lora_bytes=2**24,
    )
    for name in "head alone", "more tokens, lora":  # Only the second leaves the graphs.
        prompts, chosen = whole_batch("untied", plain, {name: features[name]}, 1)
        Oracle(model).check(llm.generate(prompts, greedy(2), lora_request=chosen), chosen)
    # Rank 0 holds all these rows, so its shard takes more of the pool's pages than the other.
    rows = {"up_proj": list(range(50))}
    uneven = save_adapter(
        model, tmp_path / "uneven", target_modules=["q_proj"], trainable_token_indices=rows
    )
    Oracle(model).check(llm.generate([[5, 6]], greedy(1), lora_request=uneven), [uneven])
