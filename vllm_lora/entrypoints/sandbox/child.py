"""The child process: renders one conversation at a time with transformers, under limits.

It reads pickled jobs from its parent, and answers each with a line of JSON. Answers are not
pickled, because this process runs code that the parent does not trust.
"""

import json
import os
import pickle
import resource
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

import psutil

from vllm_lora.entrypoints import chat
from vllm_lora.exceptions import VLLMValidationError

MEMORY_BYTES = 2**28  # Beyond what the process starts with.
_MAX_ERROR_CHARACTERS = 2000


def main(descriptor: int, parent: int) -> None:
    # A signal to the whole service is the parent's to act on: it may still have chats to finish.
    for number in signal.SIGINT, signal.SIGHUP, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It ends the process, also inside C code.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    renderer, process = _renderer(), psutil.Process()
    os.nice(5)  # The engine's steps come first.
    size = process.memory_info().vms
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # A lower limit is in force.
        resource.setrlimit(resource.RLIMIT_AS, (size + MEMORY_BYTES,) * 2)
    probes: chat.Probes = {}
    stream, waiting = socket.socket(fileno=descriptor).makefile("rwb"), select.poll()
    waiting.register(descriptor, select.POLLIN)
    with suppress(EOFError, OSError, pickle.UnpicklingError):  # The parent has gone.
        while os.getppid() == parent:  # A fork of a dead parent may hold the socket open.
            if not waiting.poll(1000):
                continue
            answer = _answer(renderer, probes, *pickle.load(stream))
            # Compiled templates are cached, and must not use up the next tenant's memory.
            answer["is_last"] = process.memory_info().vms > size + MEMORY_BYTES // 4
            stream.write(json.dumps(answer, ensure_ascii=False).encode(errors="surrogatepass"))
            stream.write(b"\n")
            stream.flush()


def _renderer() -> Any:
    """As much of a tokenizer as `apply_chat_template` needs to give text."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then does without.
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase

    class Renderer:
        apply_chat_template = PreTrainedTokenizerBase.apply_chat_template
        get_chat_template = PreTrainedTokenizerBase.get_chat_template
        chat_template, sanitize_control_tokens = None, False

    return Renderer()


def _answer(
    renderer: Any, probes: chat.Probes, job: bytes, seconds: float, max_characters: int
) -> dict[str, Any]:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, which a busy machine does not use up.
    try:
        renderer.special_tokens_map, *arguments = pickle.loads(job)
        conversation, content_format, options = arguments
        text = chat.render(renderer, conversation, content_format, options, probes)
        return {"text": text} if len(text) <= max_characters else {"exceeded": "output"}
    except Exception as error:
        if isinstance(error.__cause__ or error, MemoryError):
            return {"exceeded": "memory"}
        parameter = error.parameter if isinstance(error, VLLMValidationError) else "messages"
        return {"error": str(error)[:_MAX_ERROR_CHARACTERS], "parameter": parameter}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
