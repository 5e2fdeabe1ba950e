"""`python -m vllm_lora.entrypoints.openai.api_server` is `vllm-lora serve`."""

import sys

from vllm_lora.entrypoints.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
