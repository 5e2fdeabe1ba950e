"""How the engine reaches hardware: the protocols and the registry. No device code lives here."""

from vllm_lora.platforms.interface import AdapterResolver, Platform, Worker

__all__ = ["AdapterResolver", "Platform", "Worker"]
