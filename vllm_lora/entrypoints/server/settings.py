"""The server's own flags, and the environment variables that stand for some."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm_lora import checks
from vllm_lora.engine.args.flags import option
from vllm_lora.entrypoints import chat

UPDATING_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_FOLDER_VARIABLE = "VLLM_LORA_RESOLVER_CACHE_DIR"
_LOG_LEVELS = "critical", "error", "warning", "info", "debug", "trace"
_SWITCH = {"1": True, "true": True, "0": False, "false": False, "": False}


@dataclass(frozen=True, kw_only=True)
class ServerArgs:
    host: str = option("127.0.0.1", "The address to listen on. Default: 127.0.0.1.")
    port: int = option(8000, "Default: 8000. With 0, a free one is chosen and logged.")
    uds: str | None = option(None, "A Unix socket to listen on instead.")
    root_path: str = option("", "The path prefix under which a proxy serves this.")
    ssl_keyfile: str | None = option(None, "The TLS private key.")
    ssl_certfile: str | None = option(None, "The TLS certificate.")
    ssl_ca_certs: str | None = option(None, "Authorities for clients' certificates.")
    ssl_cert_reqs: int = option(0, "Clients' certificates: 0 unused, 1 optional, 2 required.")

    served_model_name: list[str] | None = option(None, "The base model's names (default: MODEL).")
    lora_dir: str | None = option(None, "Serve each subfolder as an adapter of that name.")
    state_dir: str | None = option(
        None, "Where loaded adapters are kept for restarts, or none. Default: under XDG_STATE_HOME."
    )
    max_state_bytes: int | None = option(
        None, "Disk for copies of adapters. Default: half of what is free at start."
    )
    api_key: list[str] | None = option(None, "Administrators' keys.", repr=False)
    api_keys_file: str | None = option(None, "A TOML file of keys, each with its limits.")
    allowed_origins: list[str] | None = option(None, "Web origins that may call (default: none).")
    allowed_methods: list[str] | None = option(None, "Methods that they may use (default: all).")
    allowed_headers: list[str] | None = option(None, "Headers that they may send (default: all).")
    allow_credentials: bool = option(False, "Let them send cookies.")

    max_body_bytes: int = option(8 * 2**20, "Larger requests get a 413. Default: 8 MiB.")
    max_num_queued_reqs: int = option(2048, "Unfinished choices before a 429. Default: 2048.")
    max_queued_bytes: int | None = option(None, "Their memory (default: a quarter of the free).")
    max_answer_logprobs: int = option(2**22, "Most logprobs in an answer. Default: 4194304.")
    max_step_seconds: float = option(60, "A longer step fails /health. Default: 60.")
    shutdown_timeout: float = option(120, "Seconds that requests get after SIGTERM. Default: 120.")

    chat_template: str | None = option(None, "A Jinja template or its file, for every model.")
    chat_template_content_format: str = option("auto", "auto, string or openai.")
    default_chat_template_kwargs: Mapping[str, Any] | None = option(None, "Template variables.")
    trust_request_chat_template: bool = option(False, "Let a request bring its own template.")
    response_role: str = option("assistant", "The role of a chat's answer.")

    return_tokens_as_token_ids: bool = option(False, "Write logprobs' tokens as token_id:N.")
    enable_prompt_tokens_details: bool = option(False, "Report cached tokens in usage.")
    enable_force_include_usage: bool = option(False, "Put usage in every streamed chunk.")
    enable_request_id_headers: bool = option(False, "Answer with an X-Request-Id header.")
    uvicorn_log_level: str = option("info", ", ".join(_LOG_LEVELS) + ".")
    disable_uvicorn_access_log: bool = option(False, "Log no line for each request.")
    disable_access_log_for_endpoints: str = option("", "Nor for these paths, joined by commas.")

    # Accepted and unused: there are no API pages and no second process, and prompts are not logged.
    disable_fastapi_docs: bool = False
    disable_frontend_multiprocessing: bool = False
    max_log_len: int | None = None
    enable_tokenizer_info_endpoint: bool = False  # The route is always on.

    def checked(self, has_lora: bool) -> "ServerArgs":
        """A checked copy, with the environment's values and the template's text for its file."""
        checks.text("--host", self.host)
        checks.integer("--port", self.port, 0, 65535)
        checks.integer("--ssl-cert-reqs", self.ssl_cert_reqs, 0, 2)
        checks.integer("--max-body-bytes", self.max_body_bytes, 1)
        checks.integer("--max-num-queued-reqs", self.max_num_queued_reqs, 1)
        checks.optional_integer("--max-state-bytes", self.max_state_bytes, 0)
        if self.state_dir is not None:
            checks.text("--state-dir", self.state_dir)
        checks.optional_integer("--max-queued-bytes", self.max_queued_bytes, 1)
        checks.integer("--max-answer-logprobs", self.max_answer_logprobs, 1)
        checks.positive("--max-step-seconds", self.max_step_seconds)
        checks.number("--shutdown-timeout", self.shutdown_timeout, 0)
        checks.choice("--uvicorn-log-level", self.uvicorn_log_level, _LOG_LEVELS)
        content_format = self.chat_template_content_format
        checks.choice("--chat-template-content-format", content_format, chat.CONTENT_FORMATS)
        if not isinstance(variables := self.default_chat_template_kwargs or {}, Mapping):
            checks.invalid("--default-chat-template-kwargs", variables, "a JSON object")
        from_environment = os.environ.get("VLLM_API_KEY")
        return dataclasses.replace(
            self,
            root_path=self.root_path.rstrip("/"),
            lora_dir=self._lora_dir(has_lora),
            api_key=self.api_key or ([from_environment] if from_environment else []),
            chat_template=chat.load_template(self.chat_template),
            allowed_origins=_words("--allowed-origins", self.allowed_origins or []),
            allowed_methods=_words("--allowed-methods", self.allowed_methods or ["*"]),
            allowed_headers=_words("--allowed-headers", self.allowed_headers or ["*"]),
        )

    def _lora_dir(self, has_lora: bool) -> str | None:
        name, given = "--lora-dir", self.lora_dir
        if given is None:
            name, given = _FOLDER_VARIABLE, os.environ.get(_FOLDER_VARIABLE) or None
        if given is None:
            return None
        if not has_lora:
            raise ValueError(f"{name} needs --enable-lora.")
        if not os.path.isdir(folder := os.path.expanduser(given)):
            checks.invalid(name, given, "a folder that exists")
        return os.path.abspath(folder)


def allows_updating() -> bool:
    given = os.environ.get(UPDATING_VARIABLE, "").strip().lower()
    return _SWITCH[checks.choice(UPDATING_VARIABLE, given, _SWITCH)]


def _words(flag: str, given: list[str]) -> list[str]:
    """The words of a list flag, which vLLM takes as one JSON list."""
    words: list[Any] = []
    for word in given:
        try:
            words += json.loads(word) if word.lstrip().startswith("[") else [word]
        except ValueError:
            checks.invalid(flag, word, "words, or a JSON list of strings")
    return [checks.text(flag, word) for word in words]
