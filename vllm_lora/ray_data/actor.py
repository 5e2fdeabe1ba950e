"""The Ray actor: one engine, which is handed several batches at a time."""

import asyncio
import dataclasses
import itertools
import logging
import math
import pickle
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from vllm_lora.engine.lora_manager import Lease
from vllm_lora.entrypoints.sandbox.renderer import ChatRenderer
from vllm_lora.exceptions import EngineDeadError
from vllm_lora.ray_data import rows
from vllm_lora.ray_data.plan import Plan
from vllm_lora.ray_data.rows import Row
from vllm_lora.request import Request
from vllm_lora.sampling_params import RequestOutputKind, SamplingParams
from vllm_lora.storage.remote import download_model, is_remote

logger = logging.getLogger(__name__)

# Rows travel pickled in this one column, because Arrow would change their values: it gives all
# dicts the same keys, and has no type for a column that mixes kinds.
PACKED_COLUMN = "__row"
_PENDING_PER_SLOT = 1.1


class LoraEngineActor:
    def __init__(self, plan: Plan, device: str, num_threads: int) -> None:
        # Here, because each of Ray's map workers imports this module too.
        import torch

        from vllm_lora.engine.async_llm_engine import AsyncLLMEngine

        torch.set_num_threads(num_threads)
        arguments = dataclasses.replace(plan.engine_args, device=device)
        if is_remote(arguments.model):
            arguments.model = str(download_model(arguments.model, arguments.download_dir))
        self._plan, self._engine = plan, AsyncLLMEngine.from_engine_args(arguments)
        limit = plan.max_pending_requests
        if limit is None:
            limit = math.ceil(_PENDING_PER_SLOT * self._engine.capacity.max_num_seqs)
        self._turn: AbstractAsyncContextManager[Any]
        self._turn = asyncio.Semaphore(limit) if limit > 0 else nullcontext()
        self._request_ids = itertools.count()
        self._renderer = ChatRenderer(is_shared=True)

    async def __call__(self, batch: Mapping[str, Any]) -> AsyncIterator[dict[str, list[bytes]]]:
        import cloudpickle

        shared = {"batch_uuid": uuid.uuid4().hex}
        packed = batch.get(PACKED_COLUMN, ())
        tasks = [asyncio.create_task(self._finish(pickle.loads(row))) for row in packed]
        try:
            finished = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        yield {PACKED_COLUMN: [cloudpickle.dumps(row | shared) for row in finished]}

    async def _finish(self, row: Row) -> Row:
        if rows.has_failed(row):  # In an earlier processor.
            return row
        try:
            async with self._turn:
                return await self._answer(row)
        except Exception as error:
            if isinstance(error, EngineDeadError) or not self._plan.continues_on_error:
                raise
            await self._engine.check_health()
            logger.warning("A row failed: %r", error)
            return rows.failed(row, error)

    async def _answer(self, row: Row) -> Row:
        engine, began = self._engine, time.perf_counter()
        request_id, params = next(self._request_ids), rows.params_of(row)
        named = rows.adapter_of(row, self._plan)
        async with engine.lease_name(*named) if named else engine.lease(None) as lease:
            run, rendered = engine.run_in_thread, None
            if (options := self._plan.chat_options) is not None:
                given = await run(rows.chat_of, row, options, engine.encoder_for(lease.adapter))
                rendered = await self._renderer.render_in_turn(given, named, run)
            request = await run(self._check, str(request_id), row, rendered, params, lease)
            async with engine.running([request]) as stream:
                [output] = [output async for output in stream]
        sample = output.outputs[0]
        text = sample.text
        if self._plan.detokenizes:
            tokenizer = engine.encoder_for(lease.adapter).tokenizer
            text = tokenizer.decode(sample.token_ids, skip_special_tokens=True)
        return rows.answered(row, output, text) | {
            "request_id": request_id,
            "time_taken_llm": time.perf_counter() - began,
            "params": str(params),
        }

    def _check(
        self, request_id: str, row: Row, rendered: str | None, params: SamplingParams, lease: Lease
    ) -> Request:
        prompt, options = rows.prompt_of(row, self._plan, rendered)
        params = dataclasses.replace(params, output_kind=RequestOutputKind.FINAL_ONLY)
        has_logprobs = (params.logprobs, params.prompt_logprobs) != (None, None)
        if self._plan.detokenizes and not (params.stop or has_logprobs):
            params.detokenize = False  # The engine's text, made token by token, would go unused.
        return self._engine.process_input(
            request_id, prompt, params, lease, tokenization_kwargs=options
        )
