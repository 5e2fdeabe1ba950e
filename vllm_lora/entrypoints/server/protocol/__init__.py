"""OpenAI's wire format, with vLLM's additions."""
