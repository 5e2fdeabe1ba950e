"""Response bodies: completions and chats, whole or in chunks, and model cards."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_lora.engine.outputs.beam_state import spell_out
from vllm_lora.entrypoints import chat
from vllm_lora.entrypoints.server.protocol.json_parts import LargeItems
from vllm_lora.entrypoints.server.protocol.logprobs import LogprobWriter, prompt_logprobs
from vllm_lora.entrypoints.server.protocol.offsets import Echo, TextOffsets, echo_of
from vllm_lora.entrypoints.server.protocol.requests import ChatBody, GenerationBody
from vllm_lora.entrypoints.server.settings import ServerArgs
from vllm_lora.outputs import CompletionOutput, RequestOutput
from vllm_lora.request import Request

Json = dict[str, Any]

# For `Answer.costs`, in logprobs.
_CHOICE_COST, _POSITION_COST, _CHARACTERS_PER_COST = 8, 4, 256


class Answer:
    """Builds a response: the engine has a request for each prompt, with `n` choices each.

    What it returns is made as it is encoded (see `json_parts`), so encode it once and in order.
    """

    id_prefix: str
    kinds: tuple[str, str]  # Of the whole answer, and of a chunk.
    _num_echoed_characters = 0  # Of a chat's last message, which its prompt may have lost.

    def __init__(
        self, body: GenerationBody, settings: ServerArgs, num_logprobs: int | None
    ) -> None:
        self.body, self.num_logprobs, self._settings = body, num_logprobs, settings
        self.fingerprint = ""  # Set before `begin`.
        self._num_generated, self._num_cached = 0, 0
        self._counted: set[str] = set()  # The requests whose cached tokens are in that sum.
        self._begun: set[int] = set()  # The choices that a chunk has had.

    def begin(self, answer_id: str, model: str, requests: Sequence[Request]) -> None:
        """Set the response's id, model and requests. It may tokenise, so not on the event loop."""
        self._requests = {request.request_id: request for request in requests}
        self._head = {
            "id": answer_id,
            "object": self.kinds[self.body.stream],
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": self.fingerprint,
        }
        self._numbers = {request.request_id: number for number, request in enumerate(requests)}
        self._num_prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
        as_ids, self._writer = self.body.return_tokens_as_token_ids, None
        as_ids = self._settings.return_tokens_as_token_ids if as_ids is None else as_ids
        if self.num_logprobs is not None:
            self._writer = LogprobWriter(requests[0].tokenizer, self.num_logprobs, as_ids)

    def costs(self, outputs: Sequence[RequestOutput]) -> Iterator[float]:
        """Roughly how long each choice of these outputs takes to encode, counted in logprobs. A
        search's cannot be encoded before `spell_out_beams`, so it counts as infinite."""
        if (body := self.body).use_beam_search and outputs:
            yield math.inf
        per_token, per_prompt_token = _token_cost(self.num_logprobs), 0.0
        if body.echo or body.return_token_ids or body.prompt_logprobs is not None:
            per_prompt_token = _token_cost(body.prompt_logprobs) + (per_token if body.echo else 0)
        for output in outputs:
            first_index = self._numbers[output.request_id] * body.n
            for sample in output.outputs:
                cost = _CHOICE_COST + len(sample.text) / _CHARACTERS_PER_COST
                if sample.token_ids:
                    cost += per_token * len(sample.token_ids)
                if first_index + sample.index not in self._begun:
                    cost += per_prompt_token * len(output.prompt_token_ids)
                    cost += self._num_echoed_characters / _CHARACTERS_PER_COST
                yield cost

    def spell_out_beams(self, outputs: Sequence[RequestOutput]) -> Iterator[str]:
        """Finish the outputs of searches. It yields empty parts, at which its caller may pause."""
        for output in outputs if self.body.use_beam_search else ():
            request = self._requests[output.request_id]
            yield from ("" for _ in spell_out(request, output.outputs, self._writer is not None))

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        ordered = sorted(outputs, key=lambda output: self._numbers[output.request_id])
        choices = itertools.chain.from_iterable(map(self._choices, ordered))
        return self._head | {"choices": LargeItems(choices), "usage": self._usage}

    def chunks(self, outputs: Sequence[RequestOutput]) -> Iterator[Json]:
        """A chunk for each sample of these outputs. With no outputs, those that open the stream."""
        return (self._chunk(choice) for output in outputs for choice in self._choices(output))

    def last_chunks(self) -> Iterator[Json]:
        options = self.body.stream_options
        if self._settings.enable_force_include_usage or (options and options.include_usage):
            yield self._head | {"choices": [], "usage": self._usage()}

    def _chunk(self, choice: Json) -> Json:
        options, chunk = self.body.stream_options, self._head | {"choices": LargeItems([choice])}
        if self._settings.enable_force_include_usage or (
            options and options.include_usage and options.continuous_usage_stats
        ):
            chunk["usage"] = self._usage()
        return chunk

    def _choices(self, output: RequestOutput) -> Iterator[Json]:
        if output.request_id not in self._counted:
            self._counted.add(output.request_id)
            self._num_cached += output.num_cached_tokens or 0
        for sample in output.outputs:
            index = self._numbers[output.request_id] * self.body.n + sample.index
            content = self._content(output, sample, index)
            self._begun.add(index)
            self._num_generated += len(sample.token_ids)
            choice = {
                "index": index,
                **content,
                "finish_reason": sample.finish_reason,
                "stop_reason": sample.stop_reason,
            }
            yield choice | {"token_ids": sample.token_ids} if self.body.return_token_ids else choice

    def _content(self, output: RequestOutput, sample: CompletionOutput, index: int) -> Json:
        """The fields of a choice that differ between the routes."""
        raise NotImplementedError

    def _usage(self) -> Json:
        usage: Json = {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_generated,
            "total_tokens": self._num_prompt_tokens + self._num_generated,
        }
        if self._settings.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": self._num_cached}
        return usage


def _token_cost(num_logprobs: int | None) -> float:
    if num_logprobs is None:
        return 1 / 16
    return math.inf if num_logprobs < 0 else _POSITION_COST + num_logprobs


class CompletionAnswer(Answer):
    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def begin(self, answer_id: str, model: str, requests: Sequence[Request]) -> None:
        super().begin(answer_id, model, requests)
        self._echoes = {
            request.request_id: echo_of(request, self.body, has_offsets=self._writer is not None)
            for request in requests
            if self.body.echo
        }
        self._prompt_places: dict[str, Sequence[Any]] = {}
        self._num_echoed = Counter[str]()  # Choices, by request.
        self._offsets: dict[int, TextOffsets] = {}  # By choice.

    def _content(self, output: RequestOutput, sample: CompletionOutput, index: int) -> Json:
        body, is_first = self.body, index not in self._begun
        if body.max_tokens == 0:  # Only the prompt is wanted, but the engine makes a token.
            sample.text, sample.token_ids, sample.logprobs = "", [], []
            sample.finish_reason, sample.stop_reason = "length", None
        if output.prompt_logprobs:  # A stream has them once, for all of a prompt's choices.
            self._prompt_places[output.request_id] = output.prompt_logprobs
        token_ids, places = sample.token_ids, list[Any](sample.logprobs or ())
        echo = self._echoes[output.request_id] if body.echo and is_first else Echo()
        content: Json = {"text": echo.text + sample.text, "logprobs": None}
        if self._writer:
            if is_first:
                self._offsets[index] = TextOffsets(self._requests[output.request_id], echo.text)
            if echo.offsets:
                token_ids = output.prompt_token_ids + token_ids
                places[:0] = self._prompt_places.get(output.request_id, ())
                self._num_echoed[output.request_id] += 1
                if self._num_echoed[output.request_id] == body.n:
                    self._prompt_places.pop(output.request_id, None)
            content["logprobs"] = self._writer.for_completion(token_ids, places, echo.first_piece)
            offsets = self._offsets.pop(index) if sample.finish_reason else self._offsets[index]
            content["logprobs"]["text_offset"] = itertools.chain(echo.offsets, offsets.of(sample))
        if not body.stream:
            asked_for = None if body.prompt_logprobs is None else output.prompt_logprobs
            content["prompt_logprobs"] = prompt_logprobs(asked_for)
        if body.return_token_ids and is_first:
            content["prompt_token_ids"] = output.prompt_token_ids
        return content


class ChatAnswer(Answer):
    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    body: ChatBody

    def begin(self, answer_id: str, model: str, requests: Sequence[Request]) -> None:
        super().begin(answer_id, model, requests)
        body, last = self.body, chat.as_message(self.body.messages[-1], "string")
        is_new_turn = body.adds_generation_prompt
        self._role = self._settings.response_role if is_new_turn else last["role"]
        self._echo = last["content"] if body.echo and last["role"] == self._role else ""
        self._num_echoed_characters = len(self._echo)
        self._prompt = {"prompt_token_ids": requests[0].prompt_token_ids}
        self._prompt = self._prompt if body.return_token_ids else {}

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        places = prompt_logprobs(outputs[0].prompt_logprobs)
        return super().whole(outputs) | self._prompt | {"prompt_logprobs": places}

    def costs(self, outputs: Sequence[RequestOutput]) -> Iterator[float]:
        if outputs:
            return super().costs(outputs)
        num_token_ids = len(self._prompt.get("prompt_token_ids", ()))
        return iter([_token_cost(None) * num_token_ids, *[_CHOICE_COST] * self.body.n])

    def _first_chunks(self) -> Iterator[Json]:
        # A search may end with fewer than n beams, so each is opened when it comes.
        for index in range(0 if self.body.use_beam_search else self.body.n):
            delta = {"role": self._role, "content": ""}
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            yield self._chunk(choice) | ({} if index else self._prompt)

    def chunks(self, outputs: Sequence[RequestOutput]) -> Iterator[Json]:
        if not outputs:
            yield from self._first_chunks()
        for number, chunk in enumerate(super().chunks(outputs)):
            yield chunk | self._prompt if self.body.use_beam_search and not number else chunk

    def _content(self, output: RequestOutput, sample: CompletionOutput, index: int) -> Json:
        text = sample.text if index in self._begun else self._echo + sample.text
        logprobs = self._writer and self._writer.for_chat(sample.token_ids, sample.logprobs or [])
        message = {"role": self._role, "content": text}
        if not self.body.stream:
            return {"message": message, "logprobs": logprobs}
        delta = message if self.body.use_beam_search else {"content": text}
        return {"delta": delta, "logprobs": logprobs}


def card_of(
    name: str, root: str, parent: str | None, created: int, max_model_len: int | None = None
) -> dict[str, Any]:
    allowed = "allow_sampling", "allow_logprobs", "allow_view"
    denied = "allow_create_engine", "allow_search_indices", "allow_fine_tuning", "is_blocking"
    permission = {"id": f"modelperm-{name}", "object": "model_permission", "created": created}
    permission |= dict.fromkeys(allowed, True) | dict.fromkeys(denied, False)
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "vllm",
        "root": root,
        "parent": parent,
        "max_model_len": max_model_len,
        "permission": [permission | {"organization": "*", "group": None}],
    }
