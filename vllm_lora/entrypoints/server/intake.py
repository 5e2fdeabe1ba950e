"""Give a call its place in the queue and its model, both until it ends."""

from vllm_lora.engine.async_llm_engine import AsyncLLMEngine
from vllm_lora.engine.prompts import PromptEncoder
from vllm_lora.entrypoints.server.errors import HttpError
from vllm_lora.entrypoints.server.gate import Call
from vllm_lora.entrypoints.server.metrics import Metrics
from vllm_lora.entrypoints.server.models import Model, Models


class Intake:
    def __init__(
        self, engine: AsyncLLMEngine, models: Models, metrics: Metrics, depth: int
    ) -> None:
        self._engine, self._models, self._metrics = engine, models, metrics
        self._depth, self._num_taken = depth, 0

    async def admit(self, call: Call, name: str, num_choices: int) -> Model:
        """For a call that generates."""
        await self._engine.check_health()
        model = await self._admit(call, name, num_choices)
        if model.adapter:
            self._metrics.adapter_wanted(model.was_in_memory)
        return model

    async def vocabulary(self, call: Call, name: str) -> PromptEncoder:
        """For a call that only tokenises."""
        return self._engine.admission.prompts_for((await self._admit(call, name, 1)).adapter)

    async def _admit(self, call: Call, name: str, num_choices: int) -> Model:
        if num_choices > self._depth:  # Not a 429, since trying again would never help.
            raise HttpError(
                400,
                f"The request has {num_choices} choices (prompts times n), and the server takes "
                f"{self._depth} at a time. Split it, or raise --max-num-queued-reqs.",
                "n",
            )
        if self._num_taken + num_choices > self._depth:
            raise HttpError(
                429,
                f"The server's queue of {self._depth} (--max-num-queued-reqs) is full. Try again "
                "shortly.",
            )
        self._take(num_choices)
        call.held.callback(self._take, -num_choices)
        return await call.held.enter_async_context(self._models.use(name, call.caller))

    def _take(self, num_choices: int) -> None:
        self._num_taken += num_choices
