"""The ranks' sums, on `torch.distributed`: NCCL between GPUs, and gloo between processors."""

import os
import socket
from datetime import timedelta

import torch
from torch import Tensor, distributed

from vllm_lora.layers.shard import Rank
from vllm_lora.parallel.messages import Seat

# Only for a rank that is alive and slow, as on a slow disk. The engine sees a dead one at once.
_PATIENCE = timedelta(hours=1)


class _GroupRank(Rank):
    def __init__(self, seat: Seat) -> None:
        self.index, self.count = seat.index, seat.count

    def add_up(self, tensor: Tensor) -> None:
        distributed.all_reduce(tensor)

    def add_up_on_first(self, tensor: Tensor) -> None:
        distributed.reduce(tensor, 0)

    def least(self, value: int) -> int:
        tensor = torch.tensor([value], dtype=torch.int64)
        distributed.all_reduce(tensor, distributed.ReduceOp.MIN)
        return int(tensor)


def join(seat: Seat, has_gpu: bool = False) -> Rank:
    """Wait for the other ranks. They meet in a file, and then listen on loopback only."""
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=f"={loopback}")
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if has_gpu else "gloo",
        store=distributed.FileStore(seat.meeting_file, seat.count),
        rank=seat.index,
        world_size=seat.count,
        timeout=_PATIENCE,
    )
    return _GroupRank(seat)
