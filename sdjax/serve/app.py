"""The server's routes."""

import asyncio
import contextlib
import functools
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
from sdjax.serve.api.responses.writer import ResponsesWriter
from sdjax.serve.background import BackgroundResponses
from sdjax.serve.constraints import ConstraintQueue
from sdjax.serve.control import add_control_routes
from sdjax.serve.encoding import Json, json_response
from sdjax.serve.errors import REFUSED, Refusal
from sdjax.serve.http import Answer, parse_body, while_connected
from sdjax.serve.models import ServedModels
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
    served = ServedModels(context.models, llm.llm_engine.adapters, llm.model_config.max_model_len)
    background = BackgroundResponses()
    _add_text_routes(app, llm, admission, context, served, background)
    _add_model_routes(app, served, options)
    _add_store_routes(app, context, background)
    _add_status_routes(app, llm, admission, context.model_name)
    if llm.llm_engine.options.enable_sleep_mode:
        add_control_routes(app, llm, admission)
    return app


def _add_text_routes(
    app: FastAPI,
    llm: AsyncLLM,
    admission: AdmissionControl,
    context: ServerContext,
    served: ServedModels,
    background: BackgroundResponses,
) -> None:
    constraints = ConstraintQueue(context.inputs.grammars)

    async def read(request: Request, parse: Callable[[bytes, ServerContext], _Result]) -> _Result:
        client = client_of(request.scope)
        own = context._replace(client=client, models=served.of(client.key))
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
        answer = Answer(generation, writer, OutputStream(requests), admission, context.options.client_timeout)
        if isinstance(writer, ResponsesWriter) and writer.is_background:
            return json_response(await background.start(_stored(context, request), answer, writer))
        return answer

    async def use_tokenizer(route: Callable[[bytes, ServerContext], Json], request: Request) -> Response:
        return json_response(await read(request, route))

    for path, api in APIS.items():
        app.add_route(path, functools.partial(generate, api), ["POST"])
    for path, route in tokens.ROUTES.items():
        app.add_route(path, functools.partial(use_tokenizer, route), ["POST"])


def _add_store_routes(app: FastAPI, context: ServerContext, background: BackgroundResponses) -> None:
    @app.get("/v1/responses/{response_id}")
    def retrieve(response_id: str, request: Request) -> Response:
        return json_response(_stored(context, request).response(response_id))

    @app.post("/v1/responses/{response_id}/cancel")
    async def cancel(response_id: str, request: Request) -> Response:
        stored = _stored(context, request)
        await background.cancel(stored, response_id)
        response = await asyncio.to_thread(stored.response, response_id)
        if not response["background"]:
            raise Refusal(400, "only a response in the background can be cancelled")
        return json_response(response)

    @app.delete("/v1/responses/{response_id}")
    async def delete(response_id: str, request: Request) -> Response:
        stored = _stored(context, request)
        await background.cancel(stored, response_id)  # Otherwise its end would store it again.
        await asyncio.to_thread(stored.delete, response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})


def _add_model_routes(app: FastAPI, served: ServedModels, options: ServeOptions) -> None:
    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": list(served.cards(client_of(request.scope).key).values())})

    @app.get("/v1/models/{model:path}")
    async def model(model: str, request: Request) -> Response:
        cards = served.cards(client_of(request.scope).key)
        if model not in cards:
            raise Refusal(404, f"there is no such model; this server has {', '.join(map(repr, cards))}", "model")
        return json_response(cards[model])

    async def change(how: Callable[[str, bytes], str], request: Request) -> Response:
        reply = await parse_body(request, options, functools.partial(how, client_of(request.scope).key))
        return Response(reply, media_type="text/plain")

    if options.allow_runtime_lora_updating:
        app.add_route("/v1/load_lora_adapter", functools.partial(change, served.load), ["POST"])
        app.add_route("/v1/unload_lora_adapter", functools.partial(change, served.unload), ["POST"])


def _add_status_routes(app: FastAPI, llm: AsyncLLM, admission: AdmissionControl, model_name: str) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        admission.check_health()
        await llm.check_health()
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": sdjax.__version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        if not admission.ready.is_set():
            admission.check_health()
        found = await llm.get_metrics()
        for one in found:
            one.labels["model_name"] = model_name
        return Response(prometheus.render(found), media_type=prometheus.CONTENT_TYPE)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        await llm.reset_prefix_cache()
        return Response()


def _stored(context: ServerContext, request: Request) -> StoredResponses:
    return StoredResponses(context.store, client_of(request.scope).key)


async def _refuse(request: Request, error: Exception) -> Response:
    return Refusal.of(error).response(request.scope)
