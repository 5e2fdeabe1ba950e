"""The only ways past an engine's public methods, for tests of a worker or of timing."""

from vllm_lora import AsyncLLMEngine


def core_of(engine):
    """The `LLMEngine` of an `LLM` or an `AsyncLLMEngine`."""
    if isinstance(engine, AsyncLLMEngine):
        return engine._engine
    return getattr(engine, "llm_engine", engine)


def worker_of(engine):
    return core_of(engine)._worker


def store_of(engine):
    return core_of(engine).lora_manager.cache


def step_loop_of(engine):
    return engine._steps


def num_queued_calls(engine):
    """Calls that wait for the current step to end."""
    return step_loop_of(engine)._calls.qsize()
