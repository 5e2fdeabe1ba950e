"""`TPGroup` on `torch.distributed`: NCCL between GPUs, and gloo between CPUs."""

import os
import socket
from datetime import timedelta

import torch
from torch import Tensor, distributed

from vllm_lora.layers.shard import TPGroup
from vllm_lora.parallel.messages import RankInfo

# Only for a rank that is alive and slow, as on a slow disk. The engine sees a dead one at once.
_TIMEOUT = timedelta(hours=1)


class _DistributedGroup(TPGroup):
    def __init__(self, rank_info: RankInfo) -> None:
        self.rank, self.world_size = rank_info.rank, rank_info.world_size

    def all_reduce(self, tensor: Tensor) -> None:
        distributed.all_reduce(tensor)

    def reduce_to_first(self, tensor: Tensor) -> None:
        distributed.reduce(tensor, 0)

    def all_reduce_min(self, value: int) -> int:
        tensor = torch.tensor([value], dtype=torch.int64)
        distributed.all_reduce(tensor, distributed.ReduceOp.MIN)
        return int(tensor)


def join(rank_info: RankInfo, has_gpu: bool = False) -> TPGroup:
    """Join the process group. Ranks rendezvous in a file, and listen on loopback only."""
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=f"={loopback}")
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if has_gpu else "gloo",
        store=distributed.FileStore(rank_info.rendezvous_file, rank_info.world_size),
        rank=rank_info.rank,
        world_size=rank_info.world_size,
        timeout=_TIMEOUT,
    )
    return _DistributedGroup(rank_info)
