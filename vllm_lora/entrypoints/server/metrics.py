"""Prometheus metrics, under vLLM's names where it has them."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vllm_lora.engine.async_llm_engine import AsyncLLMEngine
from vllm_lora.engine.observer import State
from vllm_lora.entrypoints.server.auth import Caller, Keys, Tenant
from vllm_lora.entrypoints.server.rates import Rate
from vllm_lora.request import Request
from vllm_lora.step import Step, StepResult

MAX_ADAPTER_LABELS, OTHER_ADAPTERS = 512, "(others)"
MAX_KEY_LABELS = 4096  # Pairs of a key and an adapter. Past it, each key has one more.

_SHORT_SECONDS = 0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75
_SECONDS = *_SHORT_SECONDS, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560
_COUNTS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))

_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached ones included.",
    "generation_tokens": "Generated tokens.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found there.",
    "spec_decode_num_drafts": "Runs of draft tokens.",
    "spec_decode_num_draft_tokens": "Draft tokens.",
    "spec_decode_num_accepted_tokens": "Draft tokens that were accepted.",
    "lora_cache_queries": "Requests that named an adapter.",
    "lora_cache_hits": "Requests whose adapter was in memory when they came.",
}
_KEY_COUNTERS = {
    "requests": "Completions and chats that were accepted.",
    "prompt_tokens": "Their prompt tokens.",
    "generation_tokens": "Their generated tokens.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between a request's steps.",
    "request_time_per_output_token_seconds": "A request's mean time for each token but the first.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "From the first step to the last token.",
    "request_prompt_tokens": "A request's prompt tokens.",
    "request_generation_tokens": "A request's generated tokens.",
    "request_params_n": "A request's samples or beams.",
    "request_params_max_tokens": "The most tokens that a request allowed.",
    "iteration_tokens_total": "Tokens in a step.",
}


@dataclass(slots=True)
class _Counted:
    """How far a request has been counted."""

    counters: list[Counter]  # Of generated tokens.
    rate: Rate | None  # Its key's tokens a minute.
    num_tokens: int
    last_token_time: float


class Metrics:
    """The engine's `Observer`. Its gauges are read when they are asked for."""

    def __init__(
        self, engine: AsyncLLMEngine, model_name: str, caches_prefixes: bool, keys: Keys
    ) -> None:
        self._keys = keys
        self._engine, self._labels = engine, {"model_name": model_name, "engine": "0"}
        self._caches_prefixes = caches_prefixes and engine.capacity.shares_blocks
        self._families: list[Any] = []
        self._count = {
            name: self._family(Counter, name, text)() for name, text in _COUNTERS.items()
        }
        self._observe = {
            name: self._histogram(name, text)().observe for name, text in _HISTOGRAMS.items()
        }
        self._ended = self._family(Counter, "request_success", "Ended samples.", "finished_reason")
        for reason in "stop", "length", "abort", "error":
            self._ended(reason)
        self._loads = self._histogram("lora_load_time_seconds", "Adapters' loads.", "stage")
        self._adapter_counters = [
            self._family(Counter, f"lora_{name}", f"By adapter: {_COUNTERS[name]}", "lora_name")
            for name in ("prompt_tokens", "generation_tokens")
        ]
        self._by_key = {
            name: self._family(Counter, f"key_{name}", f"By key: {text}", "key_name", "lora_name")
            for name, text in _KEY_COUNTERS.items()
        }
        self._refusals = self._family(Counter, "key_refusals", "429s.", "key_name", "reason")
        self._adapter_labels: set[str] = set()
        self._key_labels: set[tuple[str, str]] = set()
        self._counted: dict[Request, _Counted] = {}
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        prometheus_client.ProcessCollector(registry=self._registry)

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def accepted(self, requests: Sequence[Request], caller: Caller) -> None:
        """Count one call, whose prompts these are."""
        labels = self._labels_of(caller, requests[0])
        self._by_key["requests"](*labels).inc()
        self._by_key["prompt_tokens"](*labels).inc(sum(len(r.prompt_token_ids) for r in requests))

    def refused(self, caller: Caller, reason: str) -> None:
        self._refusals(caller.name, reason).inc()

    def adapter_wanted(self, was_in_memory: bool) -> None:
        self._count["lora_cache_queries"].inc()
        self._count["lora_cache_hits"].inc(was_in_memory)

    def adapter_read(self, seconds: float) -> None:
        self._loads("read").observe(seconds)

    def adapter_arrived(self, seconds: float) -> None:
        self._loads("activate").observe(seconds)

    def stepped(self, step: Step, result: StepResult) -> None:
        if step.sequences:
            self._observe["iteration_tokens_total"](sum(s.stop - s.start for s in step.sequences))
        if drafted := [sequence for sequence in step.sequences if sequence.num_guessed]:
            outcomes = (result.sequences[sequence.sequence_id] for sequence in drafted)
            num_accepted = sum(len(outcome.token_ids[1:]) for outcome in outcomes)
            self._count["spec_decode_num_drafts"].inc(len(drafted))
            self._count["spec_decode_num_draft_tokens"].inc(sum(s.num_guessed for s in drafted))
            self._count["spec_decode_num_accepted_tokens"].inc(num_accepted)

    def advanced(self, state: State) -> None:
        metrics, counted = state.metrics, self._counted.get(state.request)
        if (now := metrics.last_token_time) is None:
            return
        if counted is None:
            counted = self._counted[state.request] = self._count_prompt(state, now)
        elif now > counted.last_token_time:
            self._observe["inter_token_latency_seconds"](now - counted.last_token_time)
        num_new = metrics.num_generation_tokens - counted.num_tokens
        counted.num_tokens, counted.last_token_time = metrics.num_generation_tokens, now
        for counter in counted.counters:
            counter.inc(num_new)
        if counted.rate:
            counted.rate.use(num_new)

    def ended(self, state: State) -> None:
        request, metrics, reasons = state.request, state.metrics, state.finish_reasons()
        self._counted.pop(request, None)
        for reason in reasons:
            self._ended(reason or "abort").inc()
        began, first = metrics.first_scheduled_time, metrics.first_token_time
        if not (began and first and (last := metrics.last_token_time)):
            return
        num_each = metrics.num_generation_tokens / len(state.sequences)
        for name, value in {
            "e2e_request_latency_seconds": last - metrics.arrival_time,
            "request_queue_time_seconds": began - metrics.arrival_time,
            "request_prefill_time_seconds": first - began,
            "request_decode_time_seconds": last - first,
            "request_inference_time_seconds": last - began,
            "request_time_per_output_token_seconds": (last - first) / max(num_each - 1, 1),
            "request_prompt_tokens": len(request.prompt_token_ids),
            "request_generation_tokens": metrics.num_generation_tokens,
            "request_params_n": len(state.sequences),
            "request_params_max_tokens": request.max_tokens,
        }.items():
            self._observe[name](value)

    def collect(self) -> Iterator[Metric]:
        kept = (metric for family in self._families for metric in family.collect())
        for metric in *self._read_now(), *kept:
            metric.samples = [s for s in metric.samples if not s.name.endswith("_created")]
            yield metric

    def _read_now(self) -> Iterator[Metric]:
        now, capacity = self._engine.stats(), self._engine.capacity
        gauge, usage = GaugeMetricFamily, now.num_used_blocks / capacity.num_blocks
        for kind, name, text, value in (
            (gauge, "num_requests_running", "Requests that hold KV blocks.", len(now.running)),
            (gauge, "num_requests_waiting", "Requests that wait for them.", len(now.waiting)),
            (gauge, "num_sequences_running", "Their samples and beams.", now.num_running_sequences),
            (gauge, "num_sequences_waiting", "Those that wait.", now.num_waiting_sequences),
            (gauge, "kv_cache_usage_perc", "The share of KV blocks in use, up to 1.", usage),
            (CounterMetricFamily, "num_preemptions", "Preemptions.", now.num_preemptions),
        ):
            yield _single(kind, name, text, self._labels, value)
        if self._keys.path is not None:
            text = "1, or 0 while the keys file is broken and its last good keys are in force."
            yield _single(gauge, "keys_file_ok", text, self._labels, self._keys.problem is None)
        settings = {
            "block_size": capacity.block_size,
            "num_gpu_blocks": capacity.num_blocks,
            "enable_prefix_caching": self._caches_prefixes,
        }
        yield _single(gauge, "cache_config_info", "The KV cache.", self._labels | settings, 1)
        if self._engine.has_lora:
            labels = {
                "max_lora": capacity.max_adapters or capacity.max_num_seqs,
                "running_lora_adapters": _adapter_names(now.running),
                "waiting_lora_adapters": _adapter_names(now.waiting),
            }
            yield _single(gauge, "lora_requests_info", "Adapters in use now.", labels, time.time())

    def _count_prompt(self, state: State, now: float) -> _Counted:
        request, num_tokens = state.request, len(state.request.prompt_token_ids)
        self._observe["time_to_first_token_seconds"](now - request.arrival_time)
        self._count["prompt_tokens"].inc(num_tokens)
        if self._caches_prefixes:
            self._count["prefix_cache_queries"].inc(num_tokens)
            self._count["prefix_cache_hits"].inc(state.sequences[0].num_cached_tokens or 0)
        counted = _Counted([self._count["generation_tokens"]], None, 0, now)
        if request.lora_request:
            label = self._adapter_label(request)
            prompt_tokens, generated = (counter(label) for counter in self._adapter_counters)
            prompt_tokens.inc(num_tokens)
            counted.counters.append(generated)
        if isinstance(request.tenant, Tenant):
            labels = self._labels_of(caller := request.tenant.caller, request)
            counted.counters.append(self._by_key["generation_tokens"](*labels))
            counted.rate = caller.tokens
        return counted

    def _adapter_label(self, request: Request) -> str:
        if request.lora_request is None:
            return ""
        name = request.lora_request.name
        if len(self._adapter_labels) < MAX_ADAPTER_LABELS:
            self._adapter_labels.add(name)
        return name if name in self._adapter_labels else OTHER_ADAPTERS

    def _labels_of(self, caller: Caller, request: Request) -> tuple[str, str]:
        labels = caller.name, self._adapter_label(request)
        if len(self._key_labels) < MAX_KEY_LABELS:
            self._key_labels.add(labels)
        return labels if labels in self._key_labels else (caller.name, OTHER_ADAPTERS)

    def _histogram(self, name: str, text: str, *label: str) -> Any:
        buckets: Sequence[float] = _SECONDS if name.endswith("_seconds") else _COUNTS
        return self._family(Histogram, name, text, *label, buckets=buckets)

    def _family(self, kind: Any, name: str, text: str, *label: str, **options: Any) -> Any:
        """Register a metric, and return a function from any further label's value to its series."""
        family = kind(f"vllm:{name}", text, [*self._labels, *label], registry=None, **options)
        self._families.append(family)
        return lambda *value: family.labels(*self._labels.values(), *value)


def _single(kind: Any, name: str, text: str, labels: dict[str, Any], value: float) -> Metric:
    family = kind(f"vllm:{name}", text, labels=list(labels))
    family.add_metric([str(label) for label in labels.values()], value)
    return family


def _adapter_names(requests: set[Request]) -> str:
    """The requests' adapter names, joined by commas. A name's own commas are escaped."""
    names = {request.lora_request.name for request in requests if request.lora_request}
    return ",".join(sorted(name.replace(",", "%2C") for name in names))
