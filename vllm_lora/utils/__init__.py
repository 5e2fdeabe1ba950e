"""Only the two names that vLLM programs import from `vllm.utils`. Add nothing here."""

import uuid

from vllm_lora.utils.argparse_utils import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser", "random_uuid"]


def random_uuid() -> str:
    return uuid.uuid4().hex
