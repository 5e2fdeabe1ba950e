"""The tensor-parallel worker. Each rank runs the platform's own worker on its model shard."""

import logging
import pickle
from dataclasses import replace
from functools import partial

import torch

from vllm_lora.config import EngineConfig
from vllm_lora.exceptions import EngineDeadError
from vllm_lora.host.cores import usable_cores
from vllm_lora.layers.shard import TPGroup
from vllm_lora.lora.packing.shard import Sharder
from vllm_lora.lora.peft_format.files import SizeLimit
from vllm_lora.lora.store import AdapterStore
from vllm_lora.model_loader.info import ModelInfo
from vllm_lora.models.causal_lm import CausalLM
from vllm_lora.models.tensor_parallel import is_sharded, shard_model
from vllm_lora.parallel.messages import BuildRank, RankInfo, Start, StepEncoder, StepMessage
from vllm_lora.parallel.processes import RankProcesses
from vllm_lora.parallel.shards import ShardSender
from vllm_lora.request import Adapter
from vllm_lora.step import Capacity, Step, StepResult
from vllm_lora_kernels.ops import LoraWeights

logger = logging.getLogger(__name__)


def count_ranks(config: EngineConfig, info: ModelInfo) -> int:
    """The number of ranks to start: 1 if the model cannot be sharded. Reads no weights."""
    count = config.tensor_parallel_size
    if count > 1 and not is_sharded(_outline(info, 0, count)):
        name = info.model_class.__name__
        logger.warning("%s has no tensor_parallel layers to divide: using one rank.", name)
        return 1
    return count


class ParallelWorker:
    """A `Worker` that drives a process for each rank, in which `build` makes the real one."""

    def __init__(
        self, config: EngineConfig, info: ModelInfo, store: AdapterStore | None, build: BuildRank
    ) -> None:
        self._config, self._info, self._store, self._build = config, info, store, build
        self._count = config.tensor_parallel_size
        self._ranks, self._encoder = RankProcesses(), StepEncoder()
        self._shards: ShardSender | None = None

    def load(self) -> Capacity:
        try:
            answers = self._start_ranks()
        except EngineDeadError as error:
            if isinstance(error.__cause__, ValueError):  # As one rank alone would refuse it.
                raise error.__cause__ from None
            raise
        capacity, setting = answers[0]
        if any(other != capacity for other, _ in answers):
            raise EngineDeadError(f"The ranks disagree on their sizes: {answers}.")
        if self._store is None:
            return capacity
        assert capacity.adapter_bytes is not None
        room = SizeLimit(capacity.adapter_bytes, setting)
        sharders = [Sharder(_outline(self._info, i, self._count)) for i in range(self._count)]
        self._store.measure = partial(_measure, sharders, room)
        self._shards = ShardSender(self._store, sharders, self._ranks.shard_channels)
        return replace(capacity, keeps_idle_adapters=True)  # Bringing one back takes a transfer.

    def prepare(self, adapter: Adapter) -> bool:
        assert self._shards is not None
        return self._ranks.is_open and self._shards.prepare(adapter)  # If not, the step raises.

    def evict(self, digest: str) -> None:
        assert self._shards is not None
        if self._ranks.is_open:
            self._shards.evict(digest)

    def execute(self, step: Step) -> StepResult:
        ranks, shards, result = self._ranks, self._shards, StepResult()
        if not ranks.is_open:
            ranks.check_health()
        if shards and not step.sequences:
            shards.wait_briefly()
        try:
            ranks.collect()  # What an interrupted step left unread.
            evictions, arrivals = shards.announce(result) if shards else ([], [])
            message = StepMessage(evictions, arrivals, self._encoder.encode(step))
            ranks.send([pickle.dumps(message)] * self._count)
            answers = ranks.collect()
        except BaseException as error:
            if not ranks.is_waiting:
                cause = f"{type(error).__name__} broke off a message to the ranks"
                ranks.end(f"{cause}. Start a new engine.")
            raise
        result.sequences = answers[0].sequences
        if shards:
            shards.record(answers, result)
        return result

    def check_health(self) -> None:
        self._ranks.check_health()

    def close(self) -> None:
        self._ranks.end("The engine was shut down.")
        if self._shards:
            self._shards.close()

    def _start_ranks(self) -> list[tuple[Capacity, str]]:
        # Unlike pickle, it can send a model class or an override that a notebook defines.
        import cloudpickle

        config, count, build = self._config, self._count, self._build
        if not config.model.dummy_weights:
            self._info.files.tensors  # noqa: B018 (fetches the weights once, for all ranks)
        num_threads = max(min(torch.get_num_threads(), usable_cores()) // count, 1)
        rendezvous_file = self._ranks.start(count, num_threads)
        adapter_bytes = 0
        if self._store and config.lora:
            adapter_bytes = config.lora.max_cpu_bytes or self._store.max_bytes // count
        info, level = replace(self._info, tokenizer=None), logger.getEffectiveLevel()
        ranks = (RankInfo(index, count, rendezvous_file) for index in range(count))
        starts = (Start(build, config, info, r, num_threads, adapter_bytes, level) for r in ranks)
        self._ranks.send([cloudpickle.dumps(start) for start in starts])
        return self._ranks.collect()


def _outline(info: ModelInfo, index: int, count: int) -> CausalLM:
    """The model as sharded for one rank, with no weights."""
    group = TPGroup()
    group.rank, group.world_size = index, count
    return shard_model(info.build(), group)


def _measure(sharders: list[Sharder], room: SizeLimit, whole: LoraWeights) -> int:
    num_bytes = max(sharder.num_bytes(whole) for sharder in sharders)
    if num_bytes > room.num_bytes:
        raise ValueError(
            f"it takes {num_bytes} bytes of each rank, where adapters may take {room.num_bytes} in "
            f"all. Raise {room.setting}"
        )
    return num_bytes
