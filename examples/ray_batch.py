"""Answer a dataset on Ray, with a different adapter from row to row."""

from pathlib import Path

import ray

from vllm_lora.ray_data import build_processor, vLLMEngineProcessorConfig

config = vLLMEngineProcessorConfig(
    model_source="HuggingFaceTB/SmolLM2-135M-Instruct",
    engine_kwargs={"enable_lora": True},
    dynamic_lora_loading_path=Path(__file__).resolve().parent / "adapters",  # Or "s3://...".
    concurrency=2,
    batch_size=16,
)
processor = build_processor(
    config,
    preprocess=lambda row: {
        "model": row["task"],
        "messages": [{"role": "user", "content": row["text"]}],
        "sampling_params": {"temperature": 0, "max_tokens": 48},
    },
    postprocess=lambda row: {"task": row["task"], "answer": row["generated_text"]},
)
text = "Show the orders that Maria Lopez placed in Berlin over 200 dollars"
dataset = ray.data.from_items([{"task": task, "text": text} for task in ("sql", "json", "route")])
for row in processor(dataset).take_all():
    print(f"[{row['task']}] {row['answer']}")
