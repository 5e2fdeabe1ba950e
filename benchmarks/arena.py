"""What the workloads of one run share. Each part is made when it is first needed."""

import random
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoConfig

from benchmarks.contenders import Engine, Peft, Remote, load_pretrained
from benchmarks.limit import Machine, measure_machine
from benchmarks.report import processor
from benchmarks.workloads import MODEL, NUM_ADAPTERS, RANK, SETTINGS, Job, fresh_job, write_adapters

if TYPE_CHECKING:
    from benchmarks.peers.lineup import Peer


class Arena(ExitStack):
    def __init__(
        self,
        rounds: int,
        peers: Sequence["Peer"] = (),
        model: str = MODEL,
        num_adapters: int = NUM_ADAPTERS,
    ) -> None:
        super().__init__()
        self.rounds, self.peers, self.rng = rounds, peers, random.Random(0)
        self.model, self._num_adapters = model, num_adapters
        self.config = AutoConfig.from_pretrained(model)

    @cached_property
    def folders(self) -> list[str]:
        root = Path(self.enter_context(tempfile.TemporaryDirectory()))
        return write_adapters(self.config, root, ranks=[RANK] * self._num_adapters)

    @cached_property
    def reference(self) -> Remote:
        return self.enter_context(closing(start_peft(self.folders, "float32", self.model)))

    @cached_property
    def machine(self) -> Machine:
        return measure_machine()

    def describe(self) -> str:
        versions = ", ".join(f"{n} {version(n)}" for n in ("torch", "numba", "transformers"))
        rates = f"F = {self.machine.flops / 1e9:.0f} GFLOP/s"
        rates += f", B = {self.machine.bandwidth / 1e9:.0f} GB/s"
        return f"{processor()}, {torch.get_num_threads()} threads; {versions}; {rates}"

    def start_engine(
        self,
        folders: list[str] | None = None,
        environment: dict[str, str] | None = None,
        **settings: Any,
    ) -> closing[Remote]:
        folders = folders or self.folders
        settings = SETTINGS | {"model": self.model} | settings
        return closing(Remote(Engine, folders, settings, environment=environment))

    def fresh_job(self, workload: str) -> Job:
        return fresh_job(workload, self.config.vocab_size, self.rng)

    def small_job(self, adapters: list[int | None]) -> Job:
        """A short job, for an accuracy check that takes seconds."""
        return Job(self.fresh_job("distinct").prompts[: len(adapters)], adapters, output_tokens=16)


def start_peft(folders: list[str], dtype: str, model: str = MODEL) -> Remote:
    return Remote(Peft, folders, partial(load_pretrained, dtype, model))
