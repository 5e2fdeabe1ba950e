"""Explains why `device="cuda"` is unavailable."""

from vllm_lora.config import EngineConfig


class CudaPlatform:
    def check_config(self, config: EngineConfig) -> None:
        pass

    def why_unavailable(self) -> str:
        import torch

        reason = "this release has no CUDA worker"
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} was built without CUDA, and {reason}"
        if not torch.cuda.is_available():
            return f"no NVIDIA GPU is visible, and {reason}"
        return reason
