import copy
import math
import os
from pathlib import Path
from types import SimpleNamespace

import neuronx_distributed_inference as sdk
import torch
import torch.nn.functional as F
from neuronx_distributed_inference.models.config import InferenceConfig, _to_json
from neuronx_distributed_inference.modules import lora_serving
from neuronx_distributed_inference.modules.generation import sampling
from safetensors.torch import load_file, save_file
from torch_neuronx.utils import get_platform_target

from tests_neuron.sdk.decoder import (
    Decoder,
    check_batch,
    check_integers,
    read_checkpoint,
    require,
    snapshot,
)

_NOT_SIMULATED = """
    allow_input_truncation async_mode enable_eagle_speculation is_block_kv_layout is_medusa
    is_prefix_caching qk_layernorm quantized token_generation_batches
"""
_STORED_WEIGHTS = "weights/tp0_sharded_checkpoint.safetensors"


def _buckets(neuron_config, chosen, longest):
    if not neuron_config.enable_bucketing:
        return [longest]
    return chosen or [2**power for power in range(7, round(math.log2(longest)))] + [longest]


class NeuronBaseModel:
    """Says what a family's graph reads from the config."""

    @staticmethod
    def architecture(config):
        raise NotImplementedError

    @staticmethod
    def modules_without_adapter_ids():
        return ()


class NeuronBaseForCausalLM:
    _model_cls, _config_cls = NeuronBaseModel, InferenceConfig
    _FUSED_PREFIX = ""

    def __init__(self, model_path, config=None):
        self.model_path = model_path
        self.config = config or self.get_config_cls().load(model_path)
        self.neuron_config = nc = self.config.neuron_config
        self.calls, self.compiled_to, self.loaded_from = [], [], None
        require(isinstance(nc, self.get_neuron_config_cls()), "wrong NeuronConfig class", TypeError)
        require(not nc.chunked_prefill_config, "no chunked prefill", NotImplementedError)
        if nc.lora_config:
            self.lora_model_manager = lora_serving.LoraModelManager(nc.lora_config)
        # The graphs take a copy, so later changes to the config do not reach them.
        self._config = copy.deepcopy(self.config)
        self._nc = nc = self._config.neuron_config
        self._spec = self._config.fused_spec_config if nc.enable_fused_speculation else None
        require(self._spec or not nc.enable_fused_speculation, "fused_spec_config is missing")
        self._prefill_buckets = _buckets(nc, nc.context_encoding_buckets, nc.max_context_length)
        self._decode_buckets = _buckets(nc, nc.token_generation_buckets, nc.max_length)
        self._target = self._draft = None

    @classmethod
    def get_config_cls(cls):
        return cls._config_cls

    @classmethod
    def get_neuron_config_cls(cls):
        return cls.get_config_cls().get_neuron_config_cls()

    def compile(self, compiled_model_path):
        self.compiled_to.append(compiled_model_path)
        self.config.save(compiled_model_path)
        graph = self._trace()
        if scratch := os.environ.get("BASE_COMPILE_WORK_DIR"):
            self.config.save(scratch)
        Path(compiled_model_path, "model.pt").write_text(graph)
        if self._nc.save_sharded_checkpoint and not self._nc.skip_sharding:
            stored = Path(compiled_model_path, _STORED_WEIGHTS)
            stored.parent.mkdir(exist_ok=True)
            save_file(self._read_weights(), stored)

    def load(
        self, compiled_model_path, start_rank_id=None, local_ranks_size=None, skip_warmup=False
    ):
        graph = Path(compiled_model_path, "model.pt")
        require(graph.is_file(), f"{graph} does not exist")
        require(graph.read_text() == self._trace(), f"{graph} is another graph", RuntimeError)
        if self._nc.save_sharded_checkpoint:
            self._start(load_file(Path(compiled_model_path, _STORED_WEIGHTS)))
        else:
            self._start(self._read_weights())
        self.loaded_from = compiled_model_path

    def _architectures(self):
        if not (spec := self._spec):
            return {"target": self._model_cls.architecture(self._config)}
        draft_cls = spec.draft_model_cls._model_cls if spec.draft_model_cls else spec.worker_cls
        return {
            "target": spec.worker_cls.architecture(self._config),
            "draft": draft_cls.architecture(spec.draft_config),
        }

    def _trace(self):
        """Fails where tracing would, and else describes all that the graph depends on."""
        nc, architectures = self._nc, self._architectures()
        for name in _NOT_SIMULATED.split():
            require(not getattr(nc, name), f"the stand-in has no {name}", NotImplementedError)
        if not nc.is_continuous_batching or nc.padding_side != "right":
            raise NotImplementedError("the stand-in only batches continuously, padded on the right")
        assert nc.ctx_batch_size == 1, "ctx_batch_size must be 1"
        require(
            nc.on_device_sampling_config or not nc.output_logits, "output_logits needs a sampler"
        )
        if nc.sequence_parallel_enabled:
            uneven = [size for size in self._prefill_buckets if size % nc.tp_degree]
            require(not uneven, f"tp_degree does not divide the buckets {uneven}")
        has_window = any(architecture.window for architecture in architectures.values())
        if has_window and self._prefill_buckets[-1] >= 4096 and nc.attn_kernel_enabled is not False:
            assert get_platform_target() != "trn1", "trn1's attention kernel has no sliding window"
        window = architectures["target"].window or 0
        require(self._prefill_buckets[0] >= window - 1, "a bucket is narrower than the window")
        if self._spec or nc.speculation_length:
            self._check_speculation(has_window)
        settings = dict(vars(nc))
        for name in "given", "skip_warmup", "save_sharded_checkpoint", "skip_sharding":
            del settings[name]
        if lora := nc.lora_config:
            modules = self._lora_modules(architectures["target"])
            settings["lora_config"] = lora.max_loras, lora.max_lora_rank, lora.batch_size, modules
        return _to_json([sdk.__version__, get_platform_target(), architectures, settings])

    def _check_speculation(self, has_window):
        nc = self._nc
        require(self._spec, "the stand-in's speculation is fused", NotImplementedError)
        require(not nc.lora_config, "the fused graph passes no adapter_ids", TypeError)
        sampler, draft = nc.on_device_sampling_config, self._spec.draft_config.neuron_config
        assert sampler and not sampler.do_sample, "speculation needs a greedy on-device sampler"
        require(nc.speculation_length > 1, "speculation_length must be at least 2")
        require(nc.speculation_length not in self._prefill_buckets, "a bucket looks like a decode")
        require(
            not (draft.enable_fused_speculation or draft.speculation_length), "draft speculates"
        )
        draft_cls = self._spec.draft_model_cls or type(self)
        require(type(draft) is draft_cls.get_neuron_config_cls(), "the draft has another attn_cls")
        require(draft.torch_dtype == nc.torch_dtype, "the draft has another dtype")
        has_kernel = nc.attn_block_tkg_nki_kernel_cascaded_attention
        assert has_kernel or not has_window, "speculation with a sliding window needs a kernel"

    def _lora_modules(self, architecture):
        nc = self._nc
        require(architecture.num_attention_heads % nc.tp_degree == 0, "LoRA on padded heads")
        require(nc.lora_config.batch_size in (1, nc.batch_size), "the LoRA buffer fits no batch")
        modules = lora_serving._wrapped_modules(architecture, nc)
        unwired = [m for m in modules if m.endswith(self._model_cls.modules_without_adapter_ids())]
        require(not unwired, f"no adapter_ids reach {unwired}", TypeError)
        if nc.sequence_parallel_enabled and nc.tp_degree > 1:
            require(not any(m.endswith(("o_proj", "down_proj")) for m in modules), "rows differ")
        return modules

    def _read_weights(self):
        named = getattr(self.config, "_name_or_path", "")
        sources = {"target": (self.config, named if os.path.exists(named) else self.model_path)}
        require(self._spec or not self._FUSED_PREFIX, "every weight has a prefix", KeyError)
        if self._spec:
            type(self)._FUSED_PREFIX = "target_model"  # On the class, as in the SDK.
            sources["draft"] = self._spec.draft_config, self._spec.draft_model_path
        weights, dtype, lora = {}, self._nc.torch_dtype, self._nc.lora_config
        for role, architecture in self._architectures().items():
            config, folder = sources[role]
            tensors = read_checkpoint(folder)
            if getattr(config, "tie_word_embeddings", False):
                tensors["lm_head.weight"] = tensors["embed_tokens.weight"]
            tensors = architecture.select(tensors, dtype)
            if lora:
                modules = self._lora_modules(architecture)
                tensors |= lora_serving._stack_adapters(lora, modules, tensors, dtype)
            weights |= {f"{role}.{name}": tensor for name, tensor in tensors.items()}
        return weights

    def _start(self, weights):
        decoders = {}
        for role, architecture in self._architectures().items():
            own = {n.partition(".")[2]: t for n, t in weights.items() if n.startswith(role)}
            decoders[role] = Decoder(architecture, own, self._nc.max_length)
        self._target, self._draft = decoders["target"], decoders.get("draft")
        self._latched = {}  # Adapter indices, by row of the LoRA buffer.
        self._lengths = {}  # By slot.

    def __call__(self, *args, **keywords):
        return self.forward(*args, **keywords)

    def forward(
        self,
        input_ids=None,
        seq_ids=None,
        attention_mask=None,
        position_ids=None,
        *,
        sampling_params=None,
        adapter_ids=None,
    ):
        require(self._target, "forward was called before load", RuntimeError)
        require(attention_mask is None, "the stand-in derives the mask", NotImplementedError)
        self.calls.append(
            snapshot(
                input_ids=input_ids,
                seq_ids=seq_ids,
                position_ids=position_ids,
                sampling_params=sampling_params,
                adapter_ids=adapter_ids,
            )
        )
        nc, num_rows = self._nc, len(input_ids)
        seq_ids = torch.arange(num_rows) if seq_ids is None else seq_ids
        adapter_ids = torch.zeros_like(seq_ids) if adapter_ids is None else adapter_ids
        params = sampling_params
        if params is None:
            params = sampling.prepare_sampling_params(nc.batch_size)
        vocab_size = self._target.architecture.vocab_size
        check_batch(input_ids, position_ids, seq_ids, vocab_size, nc.max_length, nc.batch_size)
        num_adapters = nc.lora_config.max_loras if nc.lora_config else math.inf
        check_integers("adapter_ids", adapter_ids, seq_ids.shape, num_adapters)
        is_valid = params.shape == (num_rows, 3) and params.dtype == torch.float32
        require(is_valid, f"sampling_params must be float32 of shape ({num_rows}, 3)")
        if nc.on_device_sampling_config:
            sampling.validate_sampling_params(params, nc.on_device_sampling_config)

        rows = list(zip(seq_ids.tolist(), input_ids.tolist(), position_ids.tolist(), strict=True))
        if position_ids.min() > 0:
            results = self._decode(rows)
            if self._draft:
                counts = torch.tensor([[len(tokens)] for tokens in results])
                return self._fused_output(results, position_ids + counts)
            return self._output(results, params)
        logits = [
            self._prefill(*row, adapter, is_alone=num_rows == 1)
            for row, adapter in zip(rows, adapter_ids.tolist(), strict=True)
        ]
        output = self._output(logits, params)
        if self._draft:
            lengths = (position_ids >= torch.arange(position_ids.shape[1])).sum(1, keepdim=True)
            return self._fused_output(output.tokens[:, None].tolist(), lengths)
        return output

    def _pad(self, tokens, positions):
        width, largest = len(tokens), self._prefill_buckets[-1]
        require(width <= largest, f"{width} tokens exceed the largest bucket, {largest}")
        extra = next((size for size in self._prefill_buckets if size > width), largest) - width
        require((self._config.pad_token_id or 0) >= 0, "the pad token has no row", IndexError)
        return tokens + [self._config.pad_token_id or 0] * extra, positions + [1] * extra

    def _prefill(self, slot, tokens, positions, adapter, is_alone):
        tokens, positions = self._pad(tokens, positions)
        if not is_alone:
            kept = max(positions) + 1
            tokens, positions = self._pad(tokens[:kept], positions[:kept])
        # Logits are read at the first largest position, which later columns cannot affect.
        self._lengths[slot] = stop = positions.index(max(positions)) + 1
        self._latched[self._buffer_row(slot)] = adapter
        if self._draft:
            self._draft.prefill(slot, tokens[:stop], positions[:stop])
        return self._target.prefill(slot, tokens[:stop], positions[:stop], adapter)

    def _buffer_row(self, slot):
        return min(slot, self._nc.lora_config.batch_size - 1) if self._nc.lora_config else slot

    def _decode(self, rows):
        nc, largest = self._nc, self._decode_buckets[-1]
        require(len(rows[0][1]) == 1, "a decode takes one token per row")
        rows = [(slot, token, position) for slot, (token,), (position,) in rows]
        needed = max(position for *_, position in rows) + (nc.speculation_length or 1)
        require(needed <= largest, f"{needed} positions exceed the largest bucket, {largest}")
        if len(rows) == nc.batch_size:  # A full batch reaches the graph unsorted.
            rows = [(index, token, position) for index, (_, token, position) in enumerate(rows)]
        if self._target.architecture.window or not nc.apply_seq_ids_mask:
            for slot in self._lengths.keys() - {slot for slot, *_ in rows}:
                self._write_padding(slot, *rows[0][1:])
        self._lengths |= {slot: position + 1 for slot, _, position in rows}
        return [self._step(*row) for row in rows]

    def _write_padding(self, slot, token, position):
        if not (window := self._target.architecture.window):
            self._step(slot, token, position)
            return
        # A windowed cache is a ring, so even a position beyond the sequence's end can spoil it.
        last = self._lengths[slot] - 1
        if (column := last - (last - position) % (window - 1)) >= 0:
            self._target.decode(slot, token, position, column=column)

    def _step(self, slot, token, position):
        """The next logits, or with a draft the accepted tokens."""
        if not self._draft:
            adapter = self._latched.get(self._buffer_row(slot))
            return self._target.decode(slot, token, position, adapter)
        accepted = []
        for offset in range(self._nc.speculation_length):
            drafted = self._draft.decode(slot, token, position + offset).argmax().item()
            token = self._target.decode(slot, token, position + offset).argmax().item()
            accepted.append(token)
            if drafted != token:  # What the graph caches past a miss is overwritten before use.
                break
        return accepted

    def _output(self, rows, params):
        nc, logits = self._nc, torch.stack(rows)
        padding = -logits.shape[1] % nc.tp_degree
        if not nc.on_device_sampling_config:
            # The head strips its own padding here, so the mask falls on the last real tokens.
            logits = logits[:, : logits.shape[1] - padding]
        logits = F.pad(logits, (0, padding), value=torch.finfo(torch.float32).min)[:, None]
        if not nc.on_device_sampling_config:
            return SimpleNamespace(logits=logits, tokens=logits, hidden_states=logits)
        tokens = sampling._sample(logits[:, 0], params, nc.on_device_sampling_config)
        if nc.output_logits:
            return SimpleNamespace(logits=logits, tokens=tokens, hidden_states=[])
        return SimpleNamespace(logits=None, tokens=tokens, hidden_states=tokens)

    def _fused_output(self, rows, next_positions):
        width, filler = self._nc.speculation_length, 0 if sdk._is_before(0, 8) else -1
        accepted = torch.tensor([row + [filler] * (width - len(row)) for row in rows])
        # The graph finds the last token by counting, which goes wrong if the filler is accepted.
        next_ids = accepted.gather(1, ((accepted != filler).sum(1, keepdim=True) - 1) % width)
        mask = torch.arange(self._nc.seq_len) < next_positions
        outputs = [tensor.int() for tensor in (accepted, next_ids, mask, next_positions)]
        return SimpleNamespace(logits=None, hidden_states=outputs, fused_outputs=outputs)
