"""The messages between the engine and its ranks."""

import dataclasses
import pickle
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from vllm_lora.config import EngineConfig
from vllm_lora.model_loader.info import ModelInfo
from vllm_lora.platforms.interface import Worker
from vllm_lora.request import Adapter, SamplingRules
from vllm_lora.runtime.adapters import AdapterSource
from vllm_lora.sampling_params import BeamSearchParams, SamplingParams
from vllm_lora.step import SequenceStep, Step

# No worker reads these, and they may hold objects of any type.
_ENGINE_ONLY = {"stop", "bad_words", "extra_args", "skip_clone", "stream_interval"}


class RankInfo(NamedTuple):
    """What a rank needs to join the process group."""

    rank: int
    world_size: int
    rendezvous_file: str


BuildRank = Callable[[EngineConfig, ModelInfo, AdapterSource | None, RankInfo], Worker]


class Start(NamedTuple):
    """The first message to a rank, which replies with its `Capacity`."""

    build: BuildRank
    config: EngineConfig
    model: ModelInfo
    rank_info: RankInfo
    num_threads: int
    adapter_bytes: int
    log_level: int


class Arrival(NamedTuple):
    """Announces an adapter whose shards were sent under `ticket`."""

    ticket: int
    adapter: Adapter


class StepMessage(NamedTuple):
    """One step's work for a rank, done in field order. The reply is a `StepResult`."""

    evictions: list[str]
    arrivals: list[Arrival]
    step: Any  # From a `StepEncoder`.


class Failure(NamedTuple):
    """The reply of a rank that cannot go on."""

    error: BaseException
    trace: str

    @classmethod
    def of(cls, error: BaseException, trace: str) -> "Failure":
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            error = RuntimeError(f"{type(error).__name__}: {error}")
        return cls(error, trace)


class StepEncoder:
    """Encodes steps as plain tuples for speed. A sequence that was in the previous step sends only
    its new tokens."""

    def __init__(self) -> None:
        self._known: set[int] = set()

    def encode(self, step: Step) -> Any:
        rows = []
        for s in step.sequences:
            is_known = s.sequence_id in self._known
            kept = s.start if is_known and not s.rules.beam_search else 0
            rules = None if is_known else _plain(s.rules)
            fields = s.start, s.stop, s.block_table, s.adapter, s.lora_scale
            rest = s.seed, s.scored_positions, s.num_guessed
            rows.append((s.sequence_id, kept, s.token_ids[kept:], fields, rules, rest))
        self._known = {sequence.sequence_id for sequence in step.sequences}
        return rows, step.copies


class StepDecoder:
    def __init__(self) -> None:
        self._known: dict[int, SequenceStep] = {}

    def decode(self, encoded: Any) -> Step:
        (rows, copies), sequences = encoded, []
        for sequence_id, kept, token_ids, fields, rules, rest in rows:
            if rules is None:
                before = self._known[sequence_id]
                before.token_ids[kept:] = token_ids
                token_ids, rules = before.token_ids, before.rules
            arguments = sequence_id, token_ids, *fields, rules, *rest  # By position, for speed.
            sequences.append(SequenceStep(*arguments))
        self._known = {sequence.sequence_id: sequence for sequence in sequences}
        return Step(sequences, copies)


def _plain(rules: SamplingRules) -> SamplingRules:
    """Copy `rules` without the program's own subclasses and enums, which no rank can import."""
    search = rules.beam_search and _copy_as(BeamSearchParams, rules.beam_search)
    return replace(rules, params=_copy_as(SamplingParams, rules.params), beam_search=search)


def _copy_as[T: (SamplingParams, BeamSearchParams)](kind: type[T], given: T) -> T:
    copy = object.__new__(kind)  # It has been checked, which is slow for a long list of tokens.
    for name in (field.name for field in dataclasses.fields(kind)):
        if name not in _ENGINE_ONLY:  # Those keep the class's defaults.
            setattr(copy, name, getattr(given, name))
    return copy
