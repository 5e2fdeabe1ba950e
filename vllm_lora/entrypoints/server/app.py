"""The routes."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from vllm_lora import checks
from vllm_lora.engine.async_llm_engine import AsyncLLMEngine
from vllm_lora.entrypoints.server import bodies, tokenization
from vllm_lora.entrypoints.server.errors import HttpError, JsonResponse
from vllm_lora.entrypoints.server.gate import Call, Gate
from vllm_lora.entrypoints.server.generation import Generation
from vllm_lora.entrypoints.server.intake import Intake
from vllm_lora.entrypoints.server.keys import Keys
from vllm_lora.entrypoints.server.metrics import Metrics
from vllm_lora.entrypoints.server.models import Models, unknown_model
from vllm_lora.entrypoints.server.sampling import Sampling
from vllm_lora.entrypoints.server.settings import UPDATING_VARIABLE, ServerArgs
from vllm_lora.entrypoints.server.templates import Templates
from vllm_lora.version import __version__

_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)


def build_app(
    engine: AsyncLLMEngine,
    models: Models,
    metrics: Metrics,
    sampling: Sampling,
    keys: Keys,
    settings: ServerArgs,
    allows_updating: bool,
) -> FastAPI:
    intake = Intake(engine, models, metrics, settings.max_num_queued_reqs)
    templates = Templates(settings)
    generation = Generation(engine, intake, sampling, templates, settings)
    app = FastAPI(
        openapi_url=None,
        telemetry=_NO_TELEMETRY,
        exception_handlers={HTTPException: _no_such_route},
    )
    app.add_middleware(Gate, keys=keys, settings=settings)
    if settings.allowed_origins:  # Outside the gate: a browser's preflight has no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods or (),
            allow_headers=settings.allowed_headers or (),
            allow_credentials=settings.allow_credentials,
        )

    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/ping", methods=["GET", "POST"])
    async def health() -> Response:
        return Response() if engine.is_running else HttpError(503, "The engine is down.").response()

    @app.get("/version")
    async def version() -> Response:
        return JsonResponse({"version": __version__})

    @app.get("/metrics")
    async def read_metrics(request: Request) -> Response:
        _require_administrator(request)
        return Response(await engine.helpers.run(metrics.render), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    @app.get("/v1/models/")
    @app.get("/models")
    async def list_models(request: Request) -> Response:
        return JsonResponse({"object": "list", "data": await models.cards(_call(request).caller)})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(request: Request, name: str) -> Response:
        for card in await models.cards(_call(request).caller, only=name):
            return JsonResponse(card)
        raise unknown_model(name)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await generation.complete(_call(request), _body(request, bodies.CompletionBody))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generation.chat(_call(request), _body(request, bodies.ChatBody))

    @app.post("/generate")
    async def generate(request: Request) -> Response:
        call = _call(request)
        if "origin" in request.headers:  # vLLM's examples, unlike web pages, send no content type.
            _require_json(request)
        return await generation.generate(call, bodies.read_body(bodies.CompletionBody, call.body))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = _body(request, bodies.TokenizeBody)
        prompts = await intake.vocabulary(_call(request), body.model)
        return JsonResponse(
            await engine.helpers.run(tokenization.tokenize, body, prompts, templates)
        )

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = _body(request, bodies.DetokenizeBody)
        prompts = await intake.vocabulary(_call(request), body.model)
        return JsonResponse(await engine.helpers.run(tokenization.detokenize, body, prompts))

    def require_updating(request: Request) -> None:
        _require_administrator(request)
        if not allows_updating:
            raise HttpError(404, f"This route is off. Start the server with {UPDATING_VARIABLE}=1.")
        if not engine.admission.has_lora:
            raise HttpError(400, "LoRA is not enabled. Start the server with --enable-lora.")

    @app.post("/v1/load_lora_adapter")
    async def load(request: Request) -> Response:
        require_updating(request)
        body = _body(request, bodies.LoadBody)
        if body.is_3d_lora_weight:
            checks.refuse("is_3d_lora_weight")
        await models.load(body.lora_name, body.lora_path, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload(request: Request) -> Response:
        require_updating(request)
        body = _body(request, bodies.UnloadBody)
        await models.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    return app


def _call(request: Request) -> Call:
    return request.scope["call"]


def _body(request: Request, kind: type[bodies.Body]) -> bodies.Body:
    _require_json(request)
    return bodies.read_body(kind, _call(request).body)


def _require_json(request: Request) -> None:
    # Any web page can make a browser send the other types here.
    given = request.headers.get("content-type", "")
    if given.partition(";")[0].strip().lower() != "application/json":
        checks.reject("The Content-Type header", given, "'application/json'")


def _require_administrator(request: Request) -> None:
    if not _call(request).caller.is_administrator:
        raise HttpError(403, "This route needs an administrator's key, one given with --api-key.")


async def _no_such_route(request: Request, error: Any) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']!r}."
    response = HttpError(error.status_code, message).response()
    response.headers.update(error.headers or {})
    return response
