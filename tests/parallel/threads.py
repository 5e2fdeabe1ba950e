"""Ranks as threads, which start in no time. All but the process and the sums is the real code."""

import os
import socket
import threading
from collections import Counter, defaultdict
from contextlib import suppress

from vllm_lora.layers.shard import TPGroup
from vllm_lora.parallel import collectives, processes, rank
from vllm_lora.parallel.channel import Channel


class ThreadRanks:
    def __init__(self, monkeypatch):
        self.sums = Counter()  # How many rank 0 has taken, by kind.
        self.workers = []
        self._tables = defaultdict(dict)
        monkeypatch.setattr(processes, "launch", lambda folder, ends, _: _Process(ends))
        monkeypatch.setattr(rank, "_set_up_process", lambda start: None)
        monkeypatch.setattr(collectives, "join", self._join)
        execute = rank._execute

        def noting_the_worker(message, decoder, worker, inbox):
            if (worker, inbox) not in self.workers:
                self.workers.append((worker, inbox))
            return execute(message, decoder, worker, inbox)

        monkeypatch.setattr(rank, "_execute", noting_the_worker)

    def _join(self, rank_info):
        table = self._tables.setdefault(rank_info.rendezvous_file, {})
        table.setdefault("barrier", threading.Barrier(rank_info.world_size, timeout=120))
        return _ThreadGroup(rank_info, table, self.sums if rank_info.rank == 0 else Counter())


class _ThreadGroup(TPGroup):
    def __init__(self, rank_info, table, sums):
        self.rank, self.world_size, self._table, self._sums = (
            rank_info.rank,
            rank_info.world_size,
            table,
            sums,
        )

    def all_reduce(self, tensor):
        self._sums["all"] += 1
        tensor.copy_(self._total(tensor))

    def reduce_to_first(self, tensor):
        self._sums["first"] += 1
        total = self._total(tensor)
        tensor.copy_(total) if self.rank == 0 else tensor.fill_(float("nan"))

    def all_reduce_min(self, value):
        return min(self._gather(value))

    def _total(self, tensor):
        terms = self._gather(tensor.clone())
        assert tensor.is_contiguous() and {term.shape for term in terms} == {tensor.shape}
        return sum(terms)

    def _gather(self, value):
        self._table[self.rank] = value
        self._table["barrier"].wait()
        values = [self._table[index] for index in range(self.world_size)]
        self._table["barrier"].wait()
        return values


class _Process:
    def __init__(self, descriptors):
        self._ends = [socket.socket(fileno=os.dup(number)) for number in descriptors]
        channels = map(Channel, self._ends)
        self._thread = threading.Thread(target=rank.serve, args=tuple(channels), daemon=True)
        self._thread.start()

    def poll(self):
        return None if self._thread.is_alive() else 1

    def kill(self):
        for end in self._ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def wait(self, seconds):
        pass
