"""Every failure as an HTTP status and a body in OpenAI's shape."""

import logging
from http import HTTPStatus
from typing import Any

from starlette.responses import Response

from vllm_lora.entrypoints.server.protocol.json_parts import to_json
from vllm_lora.exceptions import (
    EngineDeadError,
    GenerationError,
    LoRAAdapterNotFoundError,
    SourceUnavailableError,
    VLLMValidationError,
)

logger = logging.getLogger(__name__)

_MAX_MESSAGE_CHARACTERS = 4000
_TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
}
_STATUSES = {LoRAAdapterNotFoundError: 404, SourceUnavailableError: 503}
# The engine's names for what a body calls otherwise.
_FIELDS: dict[str | None, str] = {
    "lora_request": "model",
    "prompt_token_ids": "prompt",
    "beam_width": "n",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}}


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


class HttpError(Exception):
    def __init__(self, status: int, message: str, parameter: str | None = None) -> None:
        super().__init__(message[:_MAX_MESSAGE_CHARACTERS])
        self.status, self.parameter = status, parameter

    @classmethod
    def of(cls, error: Exception) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        if isinstance(error, VLLMValidationError):
            status = _STATUSES.get(type(error), 400)
            return cls(status, str(error), _FIELDS.get(error.parameter, error.parameter))
        if isinstance(error, GenerationError):  # This request's own values or adapter caused it.
            return cls(400, str(error))
        if isinstance(error, EngineDeadError):
            return cls(500 if error.__cause__ else 503, str(error))
        logger.error("A request met a fault of the server.", exc_info=error)
        return cls(500, "The server met a fault of its own, which is in its log.")

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status) or HTTPStatus(self.status).phrase.replace(" ", "") + "Error"
        fields = {"message": str(self), "type": kind, "param": self.parameter, "code": self.status}
        return {"error": fields}

    def response(self) -> Response:
        return JsonResponse(self.body(), self.status, _HEADERS.get(self.status))


class TooManyRequests(HttpError):
    """A 429. `reason` labels it in the metrics."""

    def __init__(self, reason: str, problem: str, seconds: int = 1) -> None:
        super().__init__(429, f"{problem} Try again in {seconds} s.")
        self.reason, self._seconds = reason, seconds

    def response(self) -> Response:
        return JsonResponse(self.body(), self.status, {"Retry-After": str(self._seconds)})
