"""The only ways past an engine's public methods, for tests of a worker or of timing."""

from vllm_lora import LLMEngine


def core_of(engine):
    """The `LLMEngine` of an `LLM` or an `AsyncLLMEngine`."""
    return engine if isinstance(engine, LLMEngine) else engine.llm_engine


def worker_of(engine):
    return core_of(engine)._worker


def store_of(engine):
    return core_of(engine).cache


def step_loop_of(engine):
    return engine.steps


def num_queued_calls(engine):
    """Calls that wait for the current step to end."""
    return step_loop_of(engine)._calls.qsize()
