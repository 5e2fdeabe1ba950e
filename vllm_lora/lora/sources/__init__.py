"""The adapter paths that are not on this machine: Hub ids, and addresses such as `s3://`."""

from pathlib import Path

from vllm_lora.config import ModelConfig
from vllm_lora.lora.peft_format.files import SizeLimit
from vllm_lora.lora.sources import hub, remote
from vllm_lora.storage.remote import is_remote


def is_downloaded(path: str) -> bool:
    """Whether such a path is read by way of `download`, not whether that has happened."""
    return is_remote(path) or hub.is_hub_id(path)


def download(path: str, config: ModelConfig, limit: SizeLimit) -> Path:
    """The local folder of its latest version."""
    return (remote if is_remote(path) else hub).download(path, config, limit)
