"""The FastAPI application: its engine, its served models, its metrics and its routes."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from vllm_lora import checks
from vllm_lora.config import LoraModule
from vllm_lora.engine.arg_utils import AsyncEngineArgs
from vllm_lora.engine.args.lora_modules import parse_lora_module
from vllm_lora.engine.async_llm_engine import AsyncLLMEngine
from vllm_lora.engine.inputs.prompts import PromptEncoder
from vllm_lora.engine.thread_pools import current_tenant
from vllm_lora.entrypoints.server.auth import Keys
from vllm_lora.entrypoints.server.chat import Templates, tokenize
from vllm_lora.entrypoints.server.fingerprint import base_fingerprint
from vllm_lora.entrypoints.server.generation import Generation
from vllm_lora.entrypoints.server.limits import RequestQueue
from vllm_lora.entrypoints.server.metrics import Metrics
from vllm_lora.entrypoints.server.middleware import Call, RequestMiddleware
from vllm_lora.entrypoints.server.names.loaded import Stored
from vllm_lora.entrypoints.server.protocol.errors import HttpError, JsonResponse
from vllm_lora.entrypoints.server.protocol.requests import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    JsonBody,
    LoadBody,
    Sampling,
    TokenizeBody,
    UnloadBody,
    read_body,
)
from vllm_lora.entrypoints.server.served_models import ServedBase, ServedModels, unknown_model
from vllm_lora.entrypoints.server.settings import UPDATING_VARIABLE, ServerArgs, allows_updating
from vllm_lora.entrypoints.server.state.folder import StateFolder, open_state
from vllm_lora.entrypoints.server.tokenization import detokenize, tokenizer_info
from vllm_lora.host.memory import available_host_bytes
from vllm_lora.lora.request import LoRARequest
from vllm_lora.sampling_params import SamplingParams
from vllm_lora.version import __version__

_MIN_QUEUED_BYTES = 2**28
_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)


class Service(NamedTuple):
    engine: AsyncLLMEngine
    app: FastAPI
    models: ServedModels  # Close it last, to unlock the state folder.


def assemble(engine_args: AsyncEngineArgs, settings: ServerArgs, keys: Keys) -> Service:
    config, is_updating = engine_args.create_engine_config(), allows_updating()
    names = list(dict.fromkeys(settings.served_model_name or [config.model.model]))
    for name, _ in config.lora.modules if config.lora else ():
        if name in names:
            raise ValueError(f"The adapter {name!r} has the base model's name. Rename one of them.")
    modules = map(parse_lora_module, engine_args.lora_modules or ())
    parents = {name: parent for name, _, parent in modules}

    with ExitStack() as undo:
        state = StateFolder(None, config.model.model, 0)
        if config.lora:
            state = open_state(settings, config.model.model, is_updating)
        undo.callback(state.close)
        stored = Stored(state.names, config.lora.modules if config.lora else ())
        if config.lora:
            config = replace(config, lora=replace(config.lora, modules=stored.preregistered))
        engine = AsyncLLMEngine(config, engine_args.logs_requests)
        undo.callback(engine.shutdown)
        fingerprint = base_fingerprint(engine.model_info, config.model)
        base = ServedBase(names, config.model.model, fingerprint)
        models = ServedModels(engine, base, parents, settings.lora_dir, state, stored)
        undo.callback(models.close)
        asyncio.run(_warm_up(engine, stored.preregistered))
        asyncio.run(models.start(stored))
        undo.pop_all()
    metrics = Metrics(engine, names[0], config.cache.prefix_caching, keys)
    engine.observe(metrics)
    sampling = Sampling(config.sampling, engine.default_sampling, engine.max_model_len)
    max_bytes = settings.max_queued_bytes or max(available_host_bytes() // 4, _MIN_QUEUED_BYTES)
    queue, templates = RequestQueue(settings.max_num_queued_reqs, max_bytes), Templates(settings)
    generation = Generation(
        engine, models, queue, metrics, sampling, templates, settings, bool(keys)
    )
    return Service(engine, build_app(generation, keys, is_updating), models)


async def _warm_up(engine: AsyncLLMEngine, modules: Sequence[LoraModule]) -> None:
    """Warm up, since kernels compile at their first use."""
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
    for lora_request in None, *(LoRARequest(name, 1, " ") for name, _ in modules[:1]):
        async for _ in engine.generate([0], params, "warm-up", lora_request):
            pass


def build_app(generation: Generation, keys: Keys, allows_updating: bool) -> FastAPI:
    engine, models, settings = generation.engine, generation.models, generation.settings
    app = FastAPI(
        openapi_url=None,
        telemetry=_NO_TELEMETRY,
        exception_handlers={HTTPException: _no_such_route},
    )
    app.state.is_draining = False
    on_refusal = generation.metrics.refused
    app.add_middleware(RequestMiddleware, keys=keys, settings=settings, on_refusal=on_refusal)
    if settings.allowed_origins:  # Outermost: a browser's preflight has no key.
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
        if not engine.is_running:
            raise HttpError(503, "The engine is down.")
        if (seconds := engine.busy_seconds) > settings.max_step_seconds:
            advice = "If steps are that slow here, raise --max-step-seconds."
            raise HttpError(503, f"The engine has been in one step for {seconds:.0f} s. {advice}")
        return Response()

    @app.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> Response:
        if app.state.is_draining:
            raise HttpError(503, "The server is stopping.")
        return await health()

    @app.get("/version")
    async def version() -> Response:
        return JsonResponse({"version": __version__})

    @app.get("/metrics")
    async def read_metrics(request: Request) -> Response:
        if not _call(request).caller.is_metrics_only:
            _require_administrator(request)
        return Response(
            await engine.run_in_thread(generation.metrics.render), media_type=CONTENT_TYPE_LATEST
        )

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
        return await generation.complete(_call(request), _body(request, CompletionBody))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generation.chat(_call(request), _body(request, ChatBody))

    async def encoder_for(request: Request, name: str) -> PromptEncoder:
        generation.admit(call := _call(request), name, 1)
        async with models.use(name, call.caller) as model:
            return engine.encoder_for(model.lease.adapter)

    @app.post("/tokenize")
    async def tokenize_route(request: Request) -> Response:
        body = _body(request, TokenizeBody)
        encoder, templates = await encoder_for(request, body.model), generation.templates
        tenant = current_tenant.get()
        return JsonResponse(await tokenize(body, encoder, templates, tenant, engine.run_in_thread))

    @app.post("/detokenize")
    async def detokenize_route(request: Request) -> Response:
        body = _body(request, DetokenizeBody)
        encoder = await encoder_for(request, body.model)
        tenant, long_texts = current_tenant.get(), generation.templates.long_texts
        run = long_texts.runner([body.tokens], tenant, engine.run_in_thread)
        return JsonResponse(await run(detokenize, body, encoder))

    @app.get("/tokenizer_info")
    async def tokenizer_info_route(request: Request) -> Response:
        encoder = await encoder_for(request, request.query_params.get("model", ""))
        info = await engine.run_in_thread(tokenizer_info, encoder, settings.chat_template)
        return JsonResponse(info)

    def require_updating(request: Request) -> None:
        _require_administrator(request)
        if not allows_updating:
            raise HttpError(404, f"This route is off. Start the server with {UPDATING_VARIABLE}=1.")
        if not engine.has_lora:
            raise HttpError(400, "LoRA is not enabled. Start the server with --enable-lora.")

    @app.post("/v1/load_lora_adapter")
    async def load(request: Request) -> Response:
        require_updating(request)
        body = _body(request, LoadBody)
        if body.is_3d_lora_weight:
            checks.unsupported("is_3d_lora_weight")
        await models.load(body.lora_name, body.lora_path, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload(request: Request) -> Response:
        require_updating(request)
        body = _body(request, UnloadBody)
        await models.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    return app


def _call(request: Request) -> Call:
    return request.scope["call"]


def _body[Body: JsonBody](request: Request, kind: type[Body]) -> Body:
    # Any web page can make a browser send the other types here.
    given = request.headers.get("content-type", "")
    if given.partition(";")[0].strip().lower() != "application/json":
        checks.invalid("The Content-Type header", given, "'application/json'")
    content, _call(request).body = _call(request).body, b""
    return _call(request).timed(read_body, kind, content)


def _require_administrator(request: Request) -> None:
    if not _call(request).caller.is_administrator:
        raise HttpError(403, "This route needs an administrator's key, one given with --api-key.")


async def _no_such_route(request: Request, error: Any) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']!r}."
    response = HttpError(error.status_code, message).response()
    response.headers.update(error.headers or {})
    return response
