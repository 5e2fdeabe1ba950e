"""A request's edits to one row of logits, before a token is chosen."""

import math

import torch
from torch import Tensor

from vllm_lora.request import SamplingRules
from vllm_lora.sampling_params import SamplingParams

# Top-p usually ends within this many tokens, which saves sorting the vocabulary.
_LIKELY_NUCLEUS = 512


def has_edits(rules: SamplingRules, token_ids: list[int]) -> bool:
    params = rules.params
    return bool(
        params.allowed_token_ids
        or rules.bad_words
        or params.logit_bias
        or len(token_ids) - rules.num_prompt_tokens < params.min_tokens
        or params.repetition_penalty != 1
        or params.frequency_penalty
        or params.presence_penalty
    )


def apply_edits(logits: Tensor, rules: SamplingRules, token_ids: list[int]) -> None:
    """In place and in vLLM's order: masks and bias, then penalties."""
    params, generated = rules.params, token_ids[rules.num_prompt_tokens :]
    if params.allowed_token_ids:
        allowed = logits[params.allowed_token_ids]
        logits.fill_(-torch.inf)
        logits[params.allowed_token_ids] = allowed
    banned = [word[-1] for word in rules.bad_words if _ends_with(generated, word[:-1])]
    if len(generated) < params.min_tokens:
        banned += rules.ending_token_ids
    if banned:
        logits[banned] = -torch.inf
    if params.logit_bias:
        logits[list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
    if params.repetition_penalty != 1:
        seen = torch.tensor(token_ids, device=logits.device)
        values, penalty = logits[seen], params.repetition_penalty
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    if generated and (params.frequency_penalty or params.presence_penalty):
        seen, counts = torch.tensor(generated, device=logits.device).unique(return_counts=True)
        logits[seen] -= counts * params.frequency_penalty + params.presence_penalty


def truncate(logits: Tensor, params: SamplingParams) -> Tensor:
    """Temperature, then min-p, top-k and top-p, each on what the last one left. Tokens tied
    with the last one kept are kept too. The result is shifted so that its largest entry is 0."""
    scaled = (logits - logits.amax()).div_(params.temperature)
    if params.min_p:
        scaled.masked_fill_(scaled < math.log(params.min_p), -torch.inf)
    likeliest = None
    if 0 < params.top_k < len(scaled):
        likeliest = scaled.topk(params.top_k).values
        scaled.masked_fill_(scaled < likeliest[-1], -torch.inf)
    if params.top_p < 1:
        mass = params.top_p * scaled.exp().sum(dtype=torch.float64)
        if likeliest is None:
            likeliest = scaled.topk(min(_LIKELY_NUCLEUS, len(scaled))).values
        if likeliest.exp().sum(dtype=torch.float64) < mass:
            likeliest = scaled.sort(descending=True).values
        num_before_last = (likeliest.exp().cumsum(0, dtype=torch.float64)[:-1] < mass).sum()
        scaled.masked_fill_(scaled < likeliest[num_before_last], -torch.inf)
    return scaled


def _ends_with(token_ids: list[int], ending: tuple[int, ...]) -> bool:
    return not ending or tuple(token_ids[-len(ending) :]) == ending
