"""The server's routes."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

import sdjax
from sdjax.async_llm import AsyncLLM
from sdjax.frontend.engine_thread import OutputStream
from sdjax.sampling_params import RequestOutputKind
from sdjax.serve import prometheus
from sdjax.serve.access import client_of, guard
from sdjax.serve.admission import AdmissionControl
from sdjax.serve.api import APIS, Api, tokens
from sdjax.serve.api.responses.stored import StoredResponses
from sdjax.serve.constraints import ConstraintQueue
from sdjax.serve.encoding import Json, json_response
from sdjax.serve.errors import REFUSED, Refusal
from sdjax.serve.http import Answer, parse_body, while_connected
from sdjax.serve.options import ServeOptions
from sdjax.serve.preparation import ServerContext

_Result = TypeVar("_Result")


def make_app(llm: AsyncLLM, admission: AdmissionControl, options: ServeOptions) -> FastAPI:
    """Returns the application. Starting it warms the engine up, and stopping it closes `llm`."""

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        running = asyncio.create_task(admission.run())
        yield
        running.cancel()
        await asyncio.to_thread(llm.close)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for kind in REFUSED:
        app.add_exception_handler(kind, _refuse)
    app.add_exception_handler(ClientDisconnect, lambda request, error: Response(status_code=400))  # Nobody reads it.
    guard(app, options)

    context = ServerContext.of(llm.llm_engine, options, admission.check_room)
    _add_text_routes(app, llm, admission, context)
    _add_store_routes(app, context)
    _add_status_routes(app, llm, admission, context)
    if llm.llm_engine.options.enable_sleep_mode:
        _add_sleep_routes(app, llm, admission)
    return app


def _add_text_routes(app: FastAPI, llm: AsyncLLM, admission: AdmissionControl, context: ServerContext) -> None:
    constraints = ConstraintQueue(context.inputs.grammars)

    async def read(request: Request, parse: Callable[[bytes, ServerContext], _Result]) -> _Result:
        own = context._replace(client=client_of(request.scope))
        return await parse_body(request, context.options, lambda body: parse(body, own))

    async def generate(api: Api, request: Request) -> Any:
        admission.check_room()
        generation, writer = await read(request, api)
        params = generation.resolved
        if params.source:
            grammar = await while_connected(request.receive, constraints.compile(params.source))
            params = params._replace(grammar=grammar)
        kind = RequestOutputKind.DELTA if generation.request.body.stream else RequestOutputKind.FINAL_ONLY
        requests = await asyncio.to_thread(
            lambda: [llm.prepare(generation.id, prompt, params, kind) for prompt in generation.prompts]
        )
        return Answer(generation, writer, OutputStream(requests), admission, context.options.client_timeout)

    async def use_tokenizer(route: Callable[[bytes, ServerContext], Json], request: Request) -> Response:
        return json_response(await read(request, route))

    for path, api in APIS.items():
        app.add_route(path, functools.partial(generate, api), ["POST"])
    for path, route in tokens.ROUTES.items():
        app.add_route(path, functools.partial(use_tokenizer, route), ["POST"])


def _add_store_routes(app: FastAPI, context: ServerContext) -> None:
    def stored(request: Request) -> StoredResponses:
        return StoredResponses(context.store, client_of(request.scope).key)

    @app.get("/v1/responses/{response_id}")
    def retrieve(response_id: str, request: Request) -> Response:
        return json_response(stored(request).response(response_id))

    @app.delete("/v1/responses/{response_id}")
    def delete(response_id: str, request: Request) -> Response:
        stored(request).delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})


def _add_status_routes(app: FastAPI, llm: AsyncLLM, admission: AdmissionControl, context: ServerContext) -> None:
    name = context.model_name
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "sdjax"}
    card |= {"root": name, "max_model_len": llm.model_config.max_model_len}
    cards = {own: card | {"id": own, "parent": name if lora else None} for own, lora in context.models.items()}

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        admission.check_health()
        await llm.check_health()
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": sdjax.__version__})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(cards.values())})

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        if model not in cards:
            raise Refusal(404, f"there is no such model; this server has {', '.join(map(repr, cards))}", "model")
        return json_response(cards[model])

    @app.get("/metrics")
    async def metrics() -> Response:
        if not admission.ready.is_set():
            admission.check_health()
        found = await llm.get_metrics()
        for one in found:
            one.labels["model_name"] = name
        return Response(prometheus.render(found), media_type=prometheus.CONTENT_TYPE)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        await llm.reset_prefix_cache()
        return Response()


def _add_sleep_routes(app: FastAPI, llm: AsyncLLM, admission: AdmissionControl) -> None:
    def refuse_others(request: Request, *names: str) -> None:
        for other in request.query_params.keys() - names:
            raise Refusal(400, f"the parameter {other!r} is not supported", other[:100])

    @app.post("/sleep")
    async def sleep(request: Request) -> Response:
        refuse_others(request, "level", "mode")
        levels = request.query_params.getlist("level") or ["1"]
        if levels not in (["1"], ["2"]):
            raise Refusal(400, "level must be 1 or 2", "level")
        await admission.sleep(int(levels[0]), request.query_params.get("mode", "abort"))
        return Response()

    @app.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        refuse_others(request, "tags")
        tags = [tag for given in request.query_params.getlist("tags") for tag in given.split(",")]
        await admission.wake_up(tags or None)
        return Response()

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": await llm.is_sleeping()})


async def _refuse(request: Request, error: Exception) -> Response:
    return Refusal.of(error).response(request.scope)
