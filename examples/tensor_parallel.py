"""Divide a model and its adapters among three processes. It needs no `__main__` guard."""

from pathlib import Path

from vllm_lora import LLM, SamplingParams
from vllm_lora.lora.request import LoRARequest

ADAPTERS = Path(__file__).parent / "adapters"

llm = LLM(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    enable_lora=True,
    device="cpu",
    tensor_parallel_size=3,  # It must divide the model's 9 attention heads.
)
message = [{"role": "user", "content": "I was charged 49 dollars twice for order 1042."}]
adapters = [LoRARequest("sql", 1, ADAPTERS / "sql"), LoRARequest("route", 2, ADAPTERS / "route")]
params = SamplingParams(temperature=0, max_tokens=48)
for output in llm.chat([message] * 2, params, lora_request=adapters):
    print(output.outputs[0].text)
