"""Dummy runs, which measure a step's peak memory and make Triton compile its kernels."""

from vllm_lora.request import BadWords, SamplingRules
from vllm_lora.runtime.kv_cache import KVSpec
from vllm_lora.sampling_params import SamplingParams
from vllm_lora.step import SequenceStep, Step

ADAPTER = "dummy"


def largest_step(
    kv: KVSpec, num_seqs: int, num_tokens: int, longest: int, context: int, has_adapter: bool
) -> Step:
    """The largest step allowed, under the costliest sampling. Each sequence has up to `longest` new
    tokens, ends at `context` or later, and uses block 0 throughout."""
    costly = SamplingParams(top_p=0.9, repetition_penalty=1.1, logprobs=1, prompt_logprobs=1)
    num_seqs, step = min(num_seqs, num_tokens), Step()
    for index in range(num_seqs):
        count = min(longest, num_tokens - (num_seqs - 1 - index))
        num_tokens -= count
        stop = max(count, context) if index == 0 else count
        # One plain row makes the sampler copy the others out.
        params = SamplingParams(temperature=0) if index == 1 else costly
        step.sequences.append(
            SequenceStep(
                sequence_id=index,
                token_ids=[0] * stop,
                start=stop - count,
                stop=stop,
                block_table=[0] * kv.blocks_for(stop),
                adapter=ADAPTER if has_adapter else None,
                lora_scale=1.0,
                rules=SamplingRules(params, stop, (), BadWords(), [0]),
                seed=0,
                scored_positions=range(stop - count, stop - 1) if index == 0 else range(0),
            )
        )
    return step
