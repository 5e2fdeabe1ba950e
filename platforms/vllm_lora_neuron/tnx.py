"""A base model on Transformers-NeuronX. It gives logits, and the host samples."""

from importlib import import_module

import torch

from vllm_lora_neuron.checkpoint import StagedModel
from vllm_lora_neuron.compiled import Output, Rows
from vllm_lora_neuron.sampling import SamplingRouter
from vllm_lora_neuron.settings import Settings, blaming_overrides

_AMP = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


class TnxModel:
    lone_token_width = 2  # A width of 1 means decode.

    def __init__(
        self, settings: Settings, staged: StagedModel, max_model_len: int, dtype: torch.dtype
    ) -> None:
        from transformers_neuronx.config import ContinuousBatchingConfig, NeuronConfig

        batching = ContinuousBatchingConfig(batch_size_for_shared_caches=settings.num_slots)
        keywords = {"fuse_qkv": True, "attention_layout": "BSH", "collectives_layout": "BSH"}
        with blaming_overrides(settings):
            config = NeuronConfig(
                **keywords | settings.overrides | {"continuous_batching": batching}
            )
        module = import_module(f"transformers_neuronx.{staged.family.lower()}.model")
        self._model = getattr(module, f"{staged.family}ForSampling").from_pretrained(
            str(staged.folder),
            tp_degree=settings.num_cores,
            amp=_AMP[dtype],
            batch_size=settings.num_slots,
            n_positions=[max_model_len],
            context_length_estimate=[max_model_len],
            neuron_config=config,
        )
        self._model.to_neuron()
        self.longest_prompt = max_model_len
        self.sampling = SamplingRouter(staged.vocabularies[None].stop, 0, has_logits=True)

    def run(self, rows: Rows) -> Output:
        logits = self._model(rows.token_ids, cache_ids=rows.positions, start_ids=rows.slots)
        return Output(None, logits)
