"""Temperature, min-p, top-k and top-p, with each row of logits under its own settings."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_lora.sampling_params import SamplingParams
from vllm_lora_kernels.transfers import Transfers

# Top-p usually ends within this many tokens. Where the host can look, that saves a sort.
_LIKELY_NUCLEUS = 512


def truncate(logits: Tensor, params: Sequence[SamplingParams], transfers: Transfers) -> Tensor:
    """Each rule acts on what the last one left. Tokens tied with the last one kept are kept too.
    Each row of the result is shifted so that its largest entry is 0."""
    vocab_size = logits.shape[1]
    settings = [(p.temperature, math.log(p.min_p) if p.min_p else -math.inf) for p in params]
    temperatures, floors = transfers.send(settings, np.float32).split(1, dim=1)
    scaled = (logits - logits.amax(dim=-1, keepdim=True)).div_(temperatures)
    if any(p.min_p for p in params):
        scaled.masked_fill_(scaled < floors, -torch.inf)

    # Rows are cut together, at the cost of the dearest, so like goes with like.
    groups: list[list[int]] = [[], [], []]
    small_k, large_k, only_p = groups
    for row, p in enumerate(params):
        if 0 < p.top_k < vocab_size:
            (small_k if p.top_k <= _LIKELY_NUCLEUS else large_k).append(row)
        elif p.top_p < 1:
            only_p.append(row)
    for rows in groups:
        cut = _cut_to_top_p if rows is only_p else _cut_to_top_k_and_top_p
        if len(rows) == len(params):
            cut(scaled, params, transfers)
        elif rows:
            index = transfers.send(rows)
            part = scaled[index]
            cut(part, [params[row] for row in rows], transfers)
            scaled[index] = part
    return scaled


def _cut_to_top_k_and_top_p(
    scaled: Tensor, params: Sequence[SamplingParams], transfers: Transfers
) -> None:
    likeliest = scaled.topk(max(p.top_k for p in params)).values
    floors = likeliest.gather(1, transfers.send([[p.top_k - 1] for p in params]))
    scaled.masked_fill_(scaled < floors, -torch.inf)
    if any(p.top_p < 1 for p in params):
        floors, _ = _nucleus_floors(likeliest, _nucleus_masses(scaled, params, transfers))
        scaled.masked_fill_(scaled < floors, -torch.inf)


def _cut_to_top_p(scaled: Tensor, params: Sequence[SamplingParams], transfers: Transfers) -> None:
    masses = _nucleus_masses(scaled, params, transfers)
    if transfers.is_remote:
        floors, _ = _nucleus_floors(scaled.sort(descending=True).values, masses)
    else:
        likeliest = scaled.topk(min(_LIKELY_NUCLEUS, scaled.shape[1])).values
        floors, falls_short = _nucleus_floors(likeliest, masses)
        if falls_short.any():
            ordered = scaled[falls_short].sort(descending=True).values
            floors[falls_short], _ = _nucleus_floors(ordered, masses[falls_short])
    scaled.masked_fill_(scaled < floors, -torch.inf)


def _nucleus_masses(
    scaled: Tensor, params: Sequence[SamplingParams], transfers: Transfers
) -> Tensor:
    shares = transfers.send([[p.top_p if p.top_p < 1 else math.inf] for p in params], np.float64)
    return shares * scaled.exp().sum(dim=-1, keepdim=True, dtype=torch.float64)


def _nucleus_floors(likeliest: Tensor, masses: Tensor) -> tuple[Tensor, Tensor]:
    """The value at which each descending row reaches its mass, or its last value if it falls
    short; and whether it does."""
    is_short = likeliest.exp().cumsum(dim=-1, dtype=torch.float64) < masses
    return likeliest.gather(1, is_short[:, :-1].sum(dim=-1, keepdim=True)), is_short[:, -1]
