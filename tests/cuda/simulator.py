"""A stand-in for `torch.cuda`, so that the real `Gpu` class runs where there is none.

Graphs are recorded, and replayed with the addresses and numbers they had at capture. On the "cpu"
device, kernels run under the interpreter. On "meta" nothing is computed and a model of any size
fits; reading a device value, or mixing it with the host's, is an error there.
"""

import threading
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_lora_cuda import platform
from vllm_lora_kernels.cuda.gpu import Gpu


class Call(NamedTuple):
    name: str
    stream: object
    function: object = None
    arguments: tuple = ()
    options: dict = {}  # noqa: RUF012
    result: object = None


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class Stream:
    def __init__(self, cuda):
        self._cuda = cuda

    def wait_stream(self, other):
        self._cuda.note(Call("wait_stream", self, arguments=(other,)))

    def synchronize(self):
        assert self._cuda.local.capturing is None, "synchronised during a capture"
        self._cuda.note(Call("synchronize", self))
        if self is self._cuda.main_stream:
            while self._cuda.fetches:
                target, source = self._cuda.fetches.pop()
                target.copy_(source)


class Graph:
    def __init__(self, cuda):
        self._cuda, self.calls = cuda, []

    def replay(self):
        self._cuda.note(Call("replay", self._cuda.local.stream, arguments=(self,)))
        if self._cuda.device.type == "meta":
            return
        for name, _, function, arguments, options, recorded in self.calls:
            fresh = function and function(*arguments, **options)
            for target, source in zip(tensors_in(recorded), tensors_in(fresh), strict=True):
                if "empty" in name:
                    target.fill_(torch.nan)
                elif target.data_ptr() != source.data_ptr():
                    target.copy_(source)


class SimulatedCuda:
    def __init__(self, monkeypatch, device, processors=4, total_bytes=2**31, capability=(9, 0)):
        from triton.runtime import KernelInterface

        self.device, self.calls, self.fetches = torch.device(device), [], []
        self.main_stream = Stream(self)
        self.allocated = self.peak = self.used_by_others = 0
        self.run_kernel = device == "cpu" and (lambda kernel, *a, **k: kernel.run(*a, **k))
        self._storages = weakref.WeakSet()

        class Local(threading.local):
            stream, capturing, recording = self.main_stream, None, None

        self.local = Local()
        properties = SimpleNamespace(
            name="A simulated GPU",
            multi_processor_count=processors,
            major=capability[0],
            minor=capability[1],
        )
        for name, stand_in in {
            "get_device_properties": lambda device: properties,
            "device": lambda device: nullcontext(),
            "Stream": lambda device, priority=0: Stream(self),
            "stream": self._on_stream,
            "current_stream": lambda device: self.local.stream,
            "CUDAGraph": lambda: Graph(self),
            "graph": self._capture,
            "graph_pool_handle": object,
            "empty_cache": lambda: None,
            "mem_get_info": lambda device: (
                total_bytes - self.allocated - self.used_by_others,
                total_bytes,
            ),
            "memory_allocated": lambda device: self.allocated,
            "memory_reserved": lambda device: self.allocated,
            "max_memory_reserved": lambda device: self.peak,
            "reset_peak_memory_stats": lambda device: setattr(self, "peak", self.allocated),
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(torch.Tensor, "pin_memory", _pin)
        monkeypatch.setattr(KernelInterface, "__getitem__", lambda k, grid: self._launcher(k, grid))
        monkeypatch.setattr(Gpu, "fetch", lambda _, tensor: self._fetch(tensor))
        monkeypatch.setattr(platform, "open_gpu", lambda: Gpu(self.device))
        monkeypatch.setattr(platform.CudaPlatform, "why_unavailable", lambda _: None)
        # What torch offers on CUDA, but not on the device that stands in.
        if device == "cpu":
            monkeypatch.setattr(Gpu, "product_in_fp32", lambda _, a, b: a.float() @ b.float())
        else:
            generator = torch.Generator
            monkeypatch.setattr(torch, "Generator", lambda device="cpu": generator())
            monkeypatch.setattr(torch, "autocast", lambda device, enabled: nullcontext())

    def note(self, call):
        if self.local.recording is not None:
            self.local.recording.append(call)
        self.calls.append(Call(call.name, call.stream))

    @contextmanager
    def recording(self):
        """Gives the list of the block's operations, launches and stream calls."""
        self.local.recording = calls = []
        try:
            with _Watcher(self._record_operation):
                yield calls
        finally:
            self.local.recording = None

    @contextmanager
    def counting_memory(self):
        with _Watcher(self._count_memory):
            yield

    @contextmanager
    def forbidding_blocking_copies(self):
        with _NoHostIndices(), _Watcher(_check_copy):
            yield

    def _record_operation(self, function, arguments, options, result):
        self.note(Call(str(function), self.local.stream, function, arguments, options, result))

    def _count_memory(self, function, arguments, options, result):
        for tensor in tensors_in(result):
            storage = tensor.untyped_storage()
            if tensor.is_meta and storage not in self._storages:
                self._storages.add(storage)
                self._add_memory(storage.nbytes())
                weakref.finalize(storage, self._add_memory, -storage.nbytes())

    def _add_memory(self, num_bytes):
        self.allocated += num_bytes
        self.peak = max(self.peak, self.allocated)

    @contextmanager
    def _on_stream(self, stream):
        previous, self.local.stream = self.local.stream, stream
        try:
            yield
        finally:
            self.local.stream = previous

    @contextmanager
    def _capture(self, graph, pool, stream, capture_error_mode):
        self.local.capturing = graph
        with self._on_stream(stream), self.recording() as calls:
            yield
        self.local.capturing = None
        if self.device.type == "cpu":
            graph.calls = calls

    def _launcher(self, kernel, grid):
        def run(*arguments, **options):
            self.run_kernel(kernel, *arguments, warmup=False, **options)

        def launch(*arguments, **options):
            assert all(tensor.device == self.device for tensor in tensors_in(arguments))
            assert all(size > 0 for size in grid)
            options["grid"] = grid
            self.note(Call(kernel.fn.__name__, self.local.stream, run, arguments, options))
            if self.run_kernel and self.local.capturing is None:
                run(*arguments, **options)

        return launch

    def _fetch(self, tensor):
        """The values arrive only at the next synchronisation."""
        target = torch.zeros(tensor.shape, dtype=tensor.dtype)
        self.fetches.append((target, torch.ones_like(target) if tensor.is_meta else tensor.clone()))
        return target


def describe(calls):
    """All that a graph would freeze. Tensors that the calls make are named by their order, and
    the others by their storage."""
    made = {}

    def place(tensor):
        storage = tensor.untyped_storage()._cdata
        return made.get(storage, storage), tensor.storage_offset(), tensor.shape, tensor.stride()

    described = []
    for call in calls:
        inputs = call.arguments, call.options
        described.append((call.name, call.stream, tree_map_only(torch.Tensor, place, inputs)))
        for storage in {t.untyped_storage()._cdata for t in tensors_in(call.result)} - {
            t.untyped_storage()._cdata for t in tensors_in(inputs)
        }:
            made[storage] = f"made by call {len(described)}"
    return described


def _pin(tensor):
    pinned = tensor.clone()
    pinned.is_staged = True
    return pinned


def _check_copy(function, arguments, options, result):
    on_host = [t for t in tensors_in(arguments, options) if t.is_cpu and t.ndim]
    if on_host and any(tensor.is_meta for tensor in tensors_in(arguments, options, result)):
        names = (argument.name for argument in function._schema.arguments)
        is_non_blocking = (dict(zip(names, arguments, strict=False)) | options).get("non_blocking")
        assert is_non_blocking and hasattr(on_host[0], "is_staged"), f"{function} would block"


class _Watcher(TorchDispatchMode):
    def __init__(self, watch):
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        self._watch(function, arguments, options or {}, result)
        return result


class _NoHostIndices(TorchFunctionMode):
    """Python values that become a device tensor, which the dispatcher does not show as a copy."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, result = function.__name__, function(*arguments, **(options or {}))
        if name in ("__getitem__", "__setitem__") and arguments[0].is_meta:
            indices = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            assert not any(isinstance(index, list) for index in indices), f"{name} would block"
        elif name in ("tensor", "as_tensor", "new_tensor"):
            assert not result.is_meta, f"{name} would block"
        return result
