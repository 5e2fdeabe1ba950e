"""Which device the engines run on, and what each reserves of the cluster."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vllm_lora.config import EngineConfig
from vllm_lora.platforms.registry import resources_by_platform
from vllm_lora.ray_data.config import vLLMEngineProcessorConfig

logger = logging.getLogger(__name__)

Resources = Mapping[str, float]

_SMALL_NODE = 8  # A node of up to so many cores cannot idle one, so engines compute on all.
_RESERVED_FRACTION = 0.75  # Of the CPUs that tasks leave, or a user's actor would take the last.
_RAY_PRECISION = 10_000


class Placement(NamedTuple):
    device: str
    min_actors: int
    max_actors: int
    num_cpus: float
    num_threads: int
    resources: dict[str, float]  # Other than CPUs, under Ray's names.


def place(
    config: vLLMEngineProcessorConfig,
    engine: EngineConfig,
    nodes: Sequence[Resources],
    task_cpus: float = 1,
) -> Placement:
    """Choose the device, the number of actors and what each reserves. `task_cpus` stay free on
    every node: without them no row is read, and the job hangs."""
    asked = _asked(config, engine.tensor_parallel_size)
    asked_cpus = asked.pop("CPU", 0)
    device, needs = _choose_device(config, engine, nodes, asked)
    resources = {**needs, **asked}
    hosts = [n for n in nodes if all(n.get(name, 0) >= count for name, count in resources.items())]

    wanted = config.concurrency
    min_actors, max_actors = wanted if isinstance(wanted, tuple) else (wanted, wanted)
    if resources and isinstance(wanted, int):  # As in Ray, the rest start if room appears.
        room = sum(min(n[name] // count for name, count in resources.items()) for n in hosts)
        min_actors = max(1, min(max_actors, int(room)))

    ranks = engine.tensor_parallel_size
    cores = max((host.get("CPU", 0) for host in hosts), default=0)
    if not cores or asked_cpus > cores:  # The node is one that an autoscaler has yet to start.
        cpus = asked_cpus or (0 if hosts and needs else ranks)
        if cpus:
            logger.warning(
                "No node has what an engine needs, %s. The job waits until one joins; to run now, "
                "ask for less, or put device='cpu' in engine_kwargs.",
                resources | {"CPU": cpus},
            )
        return Placement(device, min_actors, max_actors, cpus, math.ceil(cpus or ranks), resources)
    per_node = math.ceil(max_actors / sum(host.get("CPU", 0) == cores for host in hosts))
    cpus = threads = max(cores - task_cpus, 0) / per_node
    if cores <= _SMALL_NODE:
        threads = cores / per_node
    if not asked_cpus:  # With several nodes, an actor that reserves none could land on any.
        cpus = 0 if cores <= _SMALL_NODE and len(nodes) == 1 else cpus * _RESERVED_FRACTION
    if limit := asked_cpus or (ranks if needs else 0):
        cpus, threads = min(cpus, limit), math.ceil(limit)
    # Ray takes fractions below one only.
    cpus = math.floor(cpus) or math.floor(cpus * _RAY_PRECISION) / _RAY_PRECISION
    return Placement(device, min_actors, max_actors, cpus, max(int(threads), 1), resources)


def _asked(config: vLLMEngineProcessorConfig, num_ranks: int) -> dict[str, float]:
    """The sum of the user's bundles: an engine's ranks are processes of its one actor."""
    group = config.placement_group_config or {"bundle_per_worker": config.resources_per_bundle}
    total: Counter[str] = Counter()
    for bundle in group.get("bundles") or [group["bundle_per_worker"] or {}] * num_ranks:
        total.update(bundle)
    return dict(+total)


def _choose_device(
    config: vLLMEngineProcessorConfig,
    engine: EngineConfig,
    nodes: Sequence[Resources],
    asked: Resources,
) -> tuple[str, Resources]:
    """Pick a device from the cluster's resources: the driver may have no accelerator."""
    platforms = resources_by_platform(engine)
    if engine.device != "auto":
        return engine.device, platforms[engine.device]
    named = set(asked)
    if config.accelerator_type:
        named.add("neuron_cores" if "neuron" in config.accelerator_type.lower() else "GPU")
    present = {name for node in nodes for name, count in node.items() if count}
    for offered in named, present:
        for device, needs in platforms.items():
            if needs and needs.keys() <= offered:
                return device, needs
    return "cpu", {}
