"""The sampling parameters that a model's generation_config.json suggests."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_lora import checks
from vllm_lora.config import SamplingConfig
from vllm_lora.sampling_params import SamplingParams
from vllm_lora.storage.text import read_json_object

_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "skip_special_tokens",
    "max_tokens",
)


def default_sampling(config: SamplingConfig, from_model: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `SamplingParams` that apply when a request gives none."""
    settings = from_model if config.generation_config == "auto" else {}
    if config.generation_config not in ("auto", "vllm"):
        path = Path(os.path.expanduser(config.generation_config), "generation_config.json")
        if not os.path.isfile(path):
            wanted = "'auto', 'vllm' or a folder with a generation_config.json"
            checks.invalid("generation_config", config.generation_config, wanted)
        settings = read_json_object(path)
    for key in config.override_generation_config.keys() - {*_FIELDS, "max_new_tokens"}:
        checks.unsupported(f"override_generation_config[{key!r}]", f"Use {', '.join(_FIELDS)}.")
    renamed = {
        "max_tokens" if key == "max_new_tokens" else key: value
        for source in (settings, config.override_generation_config)
        for key, value in source.items()
    }
    # A fault in the model's own values waits until they are used; the user's shows at once.
    overrides = config.override_generation_config
    SamplingParams.from_optional(**{name: overrides[name] for name in _FIELDS if name in overrides})
    return {name: renamed[name] for name in _FIELDS if renamed.get(name) is not None}
