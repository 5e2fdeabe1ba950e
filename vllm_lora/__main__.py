"""`python -m vllm_lora` is the `vllm-lora` command, for a tree that is not installed."""

from vllm_lora.entrypoints.cli import main

raise SystemExit(main())
