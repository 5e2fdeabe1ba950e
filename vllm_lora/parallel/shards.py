"""Send adapter shards to the ranks. The engine reads and checks each adapter once, and sends every
rank its shard on a separate channel, while steps go on."""

import itertools
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from vllm_lora.lora.packing.shard import Sharder
from vllm_lora.lora.store import AdapterStore
from vllm_lora.parallel.channel import Channel
from vllm_lora.parallel.messages import Arrival
from vllm_lora.request import Adapter
from vllm_lora.runtime.adapters import ResidentAdapters
from vllm_lora.step import StepResult
from vllm_lora_kernels.ops import LoraWeights


class ShardSender(ResidentAdapters):
    """Sends shards from the engine. An adapter is sent, then announced in a step message, and is
    ready once every rank has said so."""

    def __init__(
        self, store: AdapterStore, sharders: Sequence[Sharder], channels: Sequence[Channel]
    ) -> None:
        super().__init__()
        self._store, self._sharders, self._channels = store, sharders, channels
        self._tickets = itertools.count()
        self._unannounced: dict[str, Arrival] = {}
        self._awaited: dict[str, tuple[Adapter, set[int]]] = {}  # With the ranks yet to answer.
        self._evictions: list[str] = []

    def prepare(self, adapter: Adapter) -> bool:
        arrival = self._unannounced[adapter.digest] = Arrival(next(self._tickets), adapter)
        self._start_load(adapter, partial(self._send, arrival))
        return False

    def evict(self, digest: str) -> None:
        if digest in self._unannounced:
            self._loader.submit(self._withdraw, self._unannounced.pop(digest).ticket)
        elif digest in self.resident:
            self._evictions.append(digest)
        self._awaited.pop(digest, None)
        super().evict(digest)

    def announce(self, result: StepResult) -> tuple[list[str], list[Arrival]]:
        """The evictions and arrivals since the last step. Failures go into `result`."""
        sent, arrivals = StepResult(failed_adapters=result.failed_adapters), []
        self.report_loads(sent)
        for digest in sent.ready_adapters:
            ticket, adapter = self._unannounced.pop(digest)
            self._awaited[digest] = adapter, set(range(len(self._channels)))
            arrivals.append(Arrival(ticket, replace(adapter, tokenizer=None, source=None)))
        evictions, self._evictions = self._evictions, []
        return evictions, arrivals

    def record(self, answers: Sequence[StepResult], result: StepResult) -> None:
        for index, answer in enumerate(answers):
            for failed, cause in answer.failed_adapters.items():
                if failed.digest in self._awaited:
                    result.failed_adapters[self._awaited.pop(failed.digest)[0]] = cause
            for digest in filter(self._awaited.__contains__, answer.ready_adapters):
                pending_ranks = self._awaited[digest][1]
                pending_ranks.discard(index)
                if not pending_ranks:
                    del self._awaited[digest]
                    result.ready_adapters.append(digest)

    def _send(self, arrival: Arrival) -> None:
        whole = self._store.fetch(arrival.adapter)
        for sharder, channel in zip(self._sharders, self._channels, strict=True):
            shard = sharder.shard(whole)
            layout = shard.data.dtype, shard.offsets, shard.ranks, shard.scales, shard.overrides
            channel.send((arrival.ticket, layout))
            channel.send_bytes(shard.data.view(torch.uint8).numpy().data)

    def _withdraw(self, ticket: int) -> None:
        for channel in self._channels:
            with suppress(OSError):  # The next step reports a dead rank.
                channel.send((ticket, None))


class ShardInbox:
    """Receives a rank's adapter shards. Its worker uses it in place of the `AdapterStore`."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.setting = "max_cpu_lora_bytes"  # What bounds the worker's room for adapters.
        self._received: dict[int, LoraWeights] = {}  # By ticket.
        self._claimed: dict[str, LoraWeights] = {}
        self._arrived = threading.Condition()

    def claim(self, arrival: Arrival) -> Adapter:
        """Wait for an announced shard, which has been sent in full by now. The result has this
        shard's size, where the engine counts the largest."""
        with self._arrived:
            self._arrived.wait_for(lambda: arrival.ticket in self._received)
            shard = self._claimed[arrival.adapter.digest] = self._received.pop(arrival.ticket)
        return replace(arrival.adapter, num_bytes=shard.data.nbytes)

    def refuse_larger_than(self, num_bytes: int, setting: str) -> None:
        self.setting = setting

    def fetch(self, adapter: Adapter) -> LoraWeights:
        return self._claimed[adapter.digest]

    reload = fetch

    def pin(self, digest: str) -> LoraWeights:
        return self._claimed[digest]

    def unpin(self, digest: str) -> None:
        self._claimed.pop(digest, None)

    def receive(self, channel: Channel) -> None:
        ticket, layout = channel.receive()
        if layout is None:
            self._received.pop(ticket, None)
            return
        content = channel.receive_bytes()
        dtype, offsets, ranks, scales, overrides = layout
        data = (
            torch.from_numpy(content).view(dtype) if len(content) else torch.empty(0, dtype=dtype)
        )
        with self._arrived:
            self._received[ticket] = LoraWeights(data, offsets, ranks, scales, overrides)
            self._arrived.notify()
