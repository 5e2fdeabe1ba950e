"""Bring adapters from host memory into the GPU's pool."""

from functools import partial

from vllm_lora.request import Adapter
from vllm_lora.runtime.adapters import AdapterSource, ResidentAdapters
from vllm_lora_kernels.cuda.gpu import Gpu
from vllm_lora_kernels.cuda.pool import AdapterPool, Place, PooledAdapter


class DeviceAdapters(ResidentAdapters):
    """The adapters in the GPU's pool. Evicted pages can be reused at once: no step is running when
    `evict` is called, and an abandoned upload to them ends before the next one starts."""

    def __init__(self, store: AdapterSource, pool: AdapterPool, gpu: Gpu) -> None:
        shape, room = pool.shape, pool.shape.num_pages * pool.shape.page_bytes
        super().__init__(
            max_adapters=shape.num_slots, adapter_bytes=room, adapter_page_bytes=shape.page_bytes
        )
        store.refuse_larger_than(room, "max_gpu_lora_bytes")
        self._store, self._pool, self._gpu = store, pool, gpu
        self._places: dict[str, Place] = {}

    def prepare(self, adapter: Adapter) -> bool:
        place = self._places[adapter.digest] = self._pool.reserve(adapter.num_bytes)
        self._start_load(adapter, partial(self._upload, adapter, place))
        return False

    def evict(self, digest: str) -> None:
        super().evict(digest)
        if digest in self._places:
            self._pool.release(self._places.pop(digest))

    def _upload(self, adapter: Adapter, place: Place) -> PooledAdapter:
        weights = self._store.fetch(adapter)
        with self._gpu.uploading():
            return self._pool.upload(weights, place)
