from types import SimpleNamespace

import torch
from transformers import AutoConfig

from tests_neuron.sdk.decoder import (
    Decoder,
    check_batch,
    config_fields,
    read_checkpoint,
    require,
    snapshot,
)
from transformers_neuronx.constants import LAYOUT_BSH

_NOT_SIMULATED = "is_eagle_draft", "is_eagle_target", "on_device_generation", "output_all_logits"


def _largest(buckets):
    return max(buckets) if isinstance(buckets, list) else buckets


class NeuronModelBase:
    def __init__(
        self,
        config,
        *,
        n_positions=2048,
        batch_size=1,
        amp="f32",
        tp_degree=2,
        context_length_estimate=None,
        neuron_config=None,
        **ignored,
    ):
        batching = neuron_config and neuron_config.continuous_batching
        require(batching, "the stand-in only batches continuously", NotImplementedError)
        for name in _NOT_SIMULATED:
            require(not getattr(neuron_config, name), f"no {name} here", NotImplementedError)
        assert batching.batch_size_for_shared_caches == batch_size, "batch sizes differ"
        self.config = SimpleNamespace(**config_fields(config))
        self.neuron_config, self.calls = neuron_config, []
        self.batch_size, self.amp, self.tp_degree = batch_size, amp, tp_degree
        self._dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[amp]
        self._max_length = _largest(n_positions)
        self._max_prompt = _largest(context_length_estimate) or self._max_length // 2
        assert self._max_prompt <= self._max_length, "context_length_estimate is too large"
        self._architecture, self._decoder = self._read_architecture(self.config), None

    @classmethod
    def from_pretrained(cls, pretrained_model_path, **keywords):
        model = cls(AutoConfig.from_pretrained(pretrained_model_path), **keywords)
        model._tensors = read_checkpoint(pretrained_model_path)
        return model

    def to_neuron(self):
        window = self._architecture.window
        if window and window < self._max_length and self.batch_size > 1:
            # A decode cuts its window out of the cache as if slots were the outer axis.
            is_by_slot = self.neuron_config.cache_layout == LAYOUT_BSH
            require(is_by_slot, "a sliding window would read other slots' keys in this layout")
        # The head is tied when the checkpoint has none, whatever the config says.
        tensors = {"lm_head.weight": self._tensors["embed_tokens.weight"]} | self._tensors
        weights = self._architecture.select(tensors, self._dtype)
        self._decoder = Decoder(self._architecture, weights, self._max_length)

    def __call__(self, *args, **keywords):
        return self.forward(*args, **keywords)

    def forward(self, input_ids, cache_ids=None, start_ids=None):
        require(self._decoder, "forward was called before to_neuron", RuntimeError)
        self.calls.append(snapshot(input_ids=input_ids, cache_ids=cache_ids, start_ids=start_ids))
        limits = self.config.vocab_size, self._max_length, self.batch_size
        check_batch(input_ids, cache_ids, start_ids, *limits)
        slots = start_ids.tolist()
        rows = zip(slots, input_ids.tolist(), cache_ids.tolist(), strict=True)
        if input_ids.shape[1] > 1:
            require(not cache_ids[:, 0].any(), "a prompt must start at position 0")
            assert input_ids.shape[1] <= self._max_prompt, "the prompt exceeds the largest bucket"
            return torch.stack([self._prefill(*row) for row in rows])
        # The SDK scatters both into buffers of the dtype of input_ids.
        require(cache_ids.dtype == input_ids.dtype, "the dtypes differ", RuntimeError)
        for slot in self._decoder.caches.keys() - slots:
            self._decoder.decode(slot, 0, 0)
        return torch.stack([self._decoder.decode(slot, *ids, *at) for slot, ids, at in rows])

    def _prefill(self, slot, tokens, positions):
        stop, window = max(positions) + 1, self._architecture.window
        # The prompt's mask lets a token see one more token than the window allows.
        window = window and window + 1
        return self._decoder.prefill(slot, tokens[:stop], range(stop), window=window)
