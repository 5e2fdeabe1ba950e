"""Everything asked of the CUDA runtime."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_lora_kernels.transfers import Transfers


class Memory(NamedTuple):
    total: int
    free: int
    held: int  # By this process's tensors.


class Gpu(Transfers):
    """One CUDA device: its copies, streams, graphs and memory."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, is_remote=True)
        properties = torch.cuda.get_device_properties(device)
        self.name, self.num_processors = properties.name, properties.multi_processor_count
        self.capability = properties.major, properties.minor
        self._side_stream = torch.cuda.Stream(device, priority=-1)
        self._upload_stream = torch.cuda.Stream(device)
        self._capture_stream = torch.cuda.Stream(device)
        self._graph_memory = torch.cuda.graph_pool_handle()
        # torch cannot capture into a pool again once all the graphs in it are gone.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Make this the calling thread's current device, which Triton launches on."""
        with torch.cuda.device(self.device):
            yield

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def product_in_fp32(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.mm(a, b, out_dtype=torch.float32)

    @contextmanager
    def beside(self, queue_work: Callable[[], None]) -> Iterator[None]:
        """Run `queue_work` on a second CUDA stream during the block, and join it at the end."""
        main = torch.cuda.current_stream(self.device)
        self._side_stream.wait_stream(main)
        with torch.cuda.stream(self._side_stream):
            queue_work()
        yield
        main.wait_stream(self._side_stream)

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """Run the block's copies on the upload stream, beside any step, and wait for them."""
        with self.selected(), torch.cuda.stream(self._upload_stream):
            yield
            self.wait()

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Capture `forward` as a CUDA graph, and return the function that replays it. Graphs share
        their memory, so a result lasts until the next replay of any of them."""
        self._capture_stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._capture_stream):
            forward()  # Compiling, and cuBLAS's set-up for this stream, cannot be captured.
        graph = torch.cuda.CUDAGraph()
        with (
            _collection_paused(),
            torch.cuda.graph(
                graph, self._graph_memory, self._capture_stream, capture_error_mode="thread_local"
            ),
        ):
            output = forward()
        self._graphs.append(graph)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def memory(self) -> Memory:
        gc.collect()  # An engine that was dropped may still be waiting for it.
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        return Memory(total, free, torch.cuda.memory_allocated(self.device))

    def peak_bytes(self, work: Callable[[], None]) -> int:
        """The peak device memory that `work` takes, fragmentation included."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_reserved(self.device)
        work()
        return torch.cuda.max_memory_reserved(self.device) - before

    def _stage(self, source: Tensor) -> Tensor:
        # torch keeps pinned buffers for reuse, and hands one out again only after its copy ends.
        return source.pin_memory()


@contextmanager
def _collection_paused() -> Iterator[None]:
    """Pause garbage collection: freeing another engine's graph would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
