"""Render a chat in this process if its template is the operator's, and else in a child."""

import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, NamedTuple

from vllm_lora import checks
from vllm_lora.engine.inputs.prompts import PromptEncoder
from vllm_lora.entrypoints import chat
from vllm_lora.entrypoints.sandbox.child import MEMORY_BYTES
from vllm_lora.entrypoints.sandbox.pool import MAX_CHILDREN, Children
from vllm_lora.entrypoints.turns import Turns
from vllm_lora.exceptions import VLLMValidationError

Run = Callable[..., Awaitable[Any]]  # Runs quick work on the shared text threads.

CPU_SECONDS = 1.0  # For a whole conversation.
PAUSE_SECONDS = 30.0  # How long a tenant's template is refused after it passed a limit.
_MAX_TEMPLATE_CHARACTERS = 2**20
_MAX_ADDED_CHARACTERS = 2**20  # Beyond four for each byte that the template is given.
_LARGE_BYTES = 2**16  # A conversation so large may itself be why a limit was passed.
_LONGEST_SPECIAL_TOKEN = 2**10
_CHILDREN_PER_TENANT = 2


class Chat(NamedTuple):
    """A conversation to render. `options` go to `apply_chat_template`."""

    prompts: PromptEncoder
    conversation: Any
    content_format: str
    options: dict[str, Any]
    own_template: str | None  # The operator's.
    needs_limits: bool = False  # Whoever wrote the template.


class ChatRenderer:
    """Renders chats, with limits on any template but the base model's and the operator's."""

    def __init__(self, is_shared: bool) -> None:
        """`is_shared` says that several tenants will use it at once."""
        self._probes: chat.Probes = {}
        self._children, self._turns = Children(is_shared), Turns(MAX_CHILDREN, "template")
        self._lock = threading.Lock()
        self._paused: dict[Hashable, tuple[float, str]] = {}  # Until when, and why.

    def render(self, given: Chat) -> str:
        """Render on this thread, for a caller that has one chat at a time."""
        template = _template_to_limit(given)
        return self._here(given) if template is None else self._in_child(given, template, None)

    async def render_in_turn(self, given: Chat, tenant: Hashable, run: Run) -> str:
        """Render beside other tenants. A template with limits holds none of `run`'s threads."""
        if (template := _template_to_limit(given)) is None:
            return await run(self._here, given)
        self._refuse_if_paused((tenant, hash(template), False))
        shares: dict[Hashable, int] = {(tenant, hash(template)): 1, (tenant,): _CHILDREN_PER_TENANT}
        return await self._turns.run(shares, self._in_child, given, template, tenant)

    def _here(self, given: Chat) -> str:
        arguments = given.conversation, given.content_format, given.options, self._probes
        return chat.render(given.prompts.tokenizer, *arguments)

    def _in_child(self, given: Chat, template: str, tenant: Hashable) -> str:
        lane = tenant, hash(template)
        self._refuse_if_paused((*lane, False))
        job = _job(given, template)
        self._refuse_if_paused(key := (*lane, len(job) - len(template) > _LARGE_BYTES))
        max_characters = _MAX_ADDED_CHARACTERS + 4 * len(job)
        answer = self._children.ask(job, CPU_SECONDS, max_characters)
        if "text" in answer:
            return answer["text"]
        if "error" in answer:
            raise VLLMValidationError(answer["error"], parameter=answer["parameter"])
        limit = {
            "time": f"took more than {CPU_SECONDS:g} s of CPU time",
            "memory": f"needed more than {MEMORY_BYTES >> 20} MiB of memory",
            "output": f"wrote more than {max_characters} characters",
        }[answer["exceeded"]]
        reason = f"The chat template {limit}. Fix the template, or shorten the conversation."
        with self._lock:
            now = time.monotonic()
            self._paused = {key: pause for key, pause in self._paused.items() if pause[0] > now}
            self._paused[key] = now + PAUSE_SECONDS, reason
        raise VLLMValidationError(reason, parameter="messages")

    def _refuse_if_paused(self, key: Hashable) -> None:
        until, reason = self._paused.get(key, (0.0, ""))
        if (left := until - time.monotonic()) > 0:
            raise VLLMValidationError(
                f"{reason} That was an earlier chat: the template is not run again for "
                f"{math.ceil(left)} s.",
                parameter="messages",
            )


def _template_to_limit(given: Chat) -> str | None:
    """The text of the chat's template, or None if it may run in this process."""
    tokenizer, base = given.prompts.require_tokenizer("chat"), given.prompts.base_tokenizer
    try:
        template = tokenizer.get_chat_template(*map(given.options.get, ("chat_template", "tools")))
    except (ValueError, TypeError):  # There is none, as rendering will say.
        return None
    named = base.chat_template if isinstance(base.chat_template, dict) else {"": base.chat_template}
    is_trusted = template in (given.own_template, *named.values())
    if is_trusted and tokenizer is not base:  # A template writes these for each message.
        tokens = tokenizer.special_tokens_map.values()
        is_trusted = all(len(one) <= _LONGEST_SPECIAL_TOKEN for one in tokens)
    if is_trusted and not given.needs_limits:
        return None
    from transformers import PreTrainedTokenizerBase

    if type(tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template:
        if is_trusted:
            return None
        advice = "It renders in a way of its own. Give the template as the engine's chat_template."
        checks.unsupported(f"Another chat template for {type(tokenizer).__name__}", advice)
    if not isinstance(template, str) or len(template) > _MAX_TEMPLATE_CHARACTERS:
        wanted = f"text of at most {_MAX_TEMPLATE_CHARACTERS} characters"
        checks.invalid("chat_template", template, wanted)
    return template


def _job(given: Chat, template: str) -> bytes:
    import cloudpickle
    from transformers.utils import get_json_schema  # Ray's driver needs no transformers.

    conversation = checks.items("messages", given.conversation)
    options = given.options | {"chat_template": template}
    try:
        if tools := options.get("tools"):  # The child need not import what a function does.
            options["tools"] = [get_json_schema(t) if inspect.isroutine(t) else t for t in tools]
        special_tokens = given.prompts.tokenizer.special_tokens_map
        return cloudpickle.dumps((special_tokens, conversation, given.content_format, options))
    except Exception as error:  # Pickling runs the objects' own code.
        raise VLLMValidationError(
            f"The chat template cannot be given these messages and variables: {error}",
            parameter="messages",
        ) from error
