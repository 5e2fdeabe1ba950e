"""Temperature, min-p, top-k and top-p, with each row of logits under its own settings."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_lora.sampling_params import SamplingParams
from vllm_lora_kernels.transfers import Transfers

_SMALL_K, _GROUP = 512, 16
# Without its sign and these low bits, a float32 names one of 64 buckets in each power of two.
_BITS_IN_A_BUCKET = 17


def truncate(logits: Tensor, params: Sequence[SamplingParams], transfers: Transfers) -> Tensor:
    """Apply temperature, then min-p, top-k and top-p, masking with -inf. Tokens tied with the last
    one kept are kept too. Each row of the result is shifted so that its largest entry is 0."""
    settings = [(p.temperature, math.log(p.min_p) if p.min_p else -math.inf) for p in params]
    temperatures, floors = transfers.send(settings, np.float32).split(1, dim=1)
    scaled = (logits - logits.amax(dim=-1, keepdim=True)).div_(temperatures)
    if any(p.min_p for p in params):
        scaled.masked_fill_(scaled < floors, -torch.inf)
    if transfers.is_remote:
        _cut_on_device(scaled, params, transfers)
    else:
        for row, p in zip(scaled, params, strict=True):
            _cut_on_host(row, p)
    return scaled


def _cut_on_host(row: Tensor, params: SamplingParams) -> None:
    values, floor = row.numpy(), None
    if 0 < params.top_k < len(values):
        values = _top_k_values(values, params.top_k)
        floor = values.min()
    if params.top_p < 1:
        floor = _nucleus_floor(values, params.top_p)
    if floor is not None:
        # Much faster than a mask, but it cuts its own value too. A denormal one may count as 0.
        below = min(np.nextafter(floor, np.float32(-np.inf)), -np.finfo(np.float32).tiny)
        torch.threshold_(row, float(below), -torch.inf)


def _top_k_values(values: np.ndarray, count: int) -> np.ndarray:
    """The `count` largest values, with any ties and NaN."""
    groups = values[: len(values) - len(values) % _GROUP].reshape(_GROUP, -1)
    if count <= groups.shape[1]:  # The best of each group give a bound that rules out most.
        values = values[~(values < np.partition(groups.max(axis=0), -count)[-count])]
    return values[~(values < np.partition(values, -count)[-count])]


def _nucleus_floor(values: np.ndarray, top_p: float) -> np.float32:
    """The lowest logit that top-p keeps. Probability mass is summed in buckets, and only the bucket
    that reaches `top_p` is sorted."""
    weights = torch.from_numpy(values).exp().numpy()
    buckets = np.abs(values).view(np.int32) >> _BITS_IN_A_BUCKET
    masses = np.bincount(buckets, weights).cumsum()
    wanted = top_p * masses[-1]
    bucket = int(masses.searchsorted(wanted))
    members = np.flatnonzero(buckets == bucket)
    members = members[np.argsort(-values[members])]
    reached = weights[members].cumsum(dtype=np.float64) + (masses[bucket - 1] if bucket else 0)
    return values[members[np.count_nonzero(reached[:-1] < wanted)]]


def _cut_on_device(scaled: Tensor, params: Sequence[SamplingParams], transfers: Transfers) -> None:
    """Apply top-k and top-p on a GPU, where top-p alone sorts the vocabulary. No shape may depend
    on a value, because the host would have to wait for it."""
    # Rows are cut together, at the cost of the dearest, so like goes with like.
    groups: list[list[int]] = [[], [], []]
    small_k, large_k, only_p = groups
    for row, p in enumerate(params):
        if 0 < p.top_k < scaled.shape[1]:
            (small_k if p.top_k <= _SMALL_K else large_k).append(row)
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


def _cut_to_top_k_and_top_p(
    scaled: Tensor, params: Sequence[SamplingParams], transfers: Transfers
) -> None:
    likeliest = scaled.topk(max(p.top_k for p in params)).values
    floors = likeliest.gather(1, transfers.send([[p.top_k - 1] for p in params]))
    scaled.masked_fill_(scaled < floors, -torch.inf)
    if any(p.top_p < 1 for p in params):
        floors = _nucleus_floors(likeliest, _nucleus_masses(scaled, params, transfers))
        scaled.masked_fill_(scaled < floors, -torch.inf)


def _cut_to_top_p(scaled: Tensor, params: Sequence[SamplingParams], transfers: Transfers) -> None:
    masses = _nucleus_masses(scaled, params, transfers)
    floors = _nucleus_floors(scaled.sort(descending=True).values, masses)
    scaled.masked_fill_(scaled < floors, -torch.inf)


def _nucleus_masses(
    scaled: Tensor, params: Sequence[SamplingParams], transfers: Transfers
) -> Tensor:
    top_ps = transfers.send([[p.top_p if p.top_p < 1 else math.inf] for p in params], np.float64)
    return top_ps * scaled.exp().sum(dim=-1, keepdim=True, dtype=torch.float64)


def _nucleus_floors(likeliest: Tensor, masses: Tensor) -> Tensor:
    """The logit at which each descending row reaches its mass, or else the row's last."""
    is_short = likeliest.exp().cumsum(dim=-1, dtype=torch.float64) < masses
    return likeliest.gather(1, is_short[:, :-1].sum(dim=-1, keepdim=True))
