"""The routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import sdjax
from sdjax.llm import LLM
from sdjax.serve import prometheus
from sdjax.serve.constraints import Constraints
from sdjax.serve.driver import Driver, Ticket
from sdjax.serve.errors import Refusal, json_response
from sdjax.serve.http import Generation, RequireKey, read_body, while_connected
from sdjax.serve.options import ServeOptions
from sdjax.serve.reading import Order, Reader
from sdjax.serve.writing import Chat, Completion, Reply


def make_app(llm: LLM, driver: Driver, options: ServeOptions) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        driver.start()
        yield
        await driver.stop()

    app, name = FastAPI(lifespan=lifespan, openapi_url=None), options.served_model_name or llm._name
    for kind in (Refusal, ValueError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    if options.api_key:
        app.add_middleware(RequireKey, key=options.api_key)
    _add_text_routes(app, llm, driver, options, name)
    _add_status_routes(app, llm, driver, name)
    if llm._intake.options.enable_sleep_mode:
        _add_sleep_routes(app, llm, driver)
    return app


def read_template(path: str | None) -> str | None:
    try:
        return path and Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read the chat template {path}: {error}") from error


def _add_text_routes(app: FastAPI, llm: LLM, driver: Driver, options: ServeOptions, name: str) -> None:
    reader = Reader(llm, name, read_template(options.chat_template), driver.check_room)
    intake = llm._intake
    constraints = Constraints(intake)

    async def read(request: Request, parse: Callable[[bytes], Any]) -> Any:
        return await asyncio.to_thread(parse, await read_body(request, options))

    async def generate(request: Request, parse: Callable[[bytes], Order], kind: type[Reply]) -> Response:
        driver.check_room()
        order = await read(request, parse)
        checked = order.checked
        if checked.source:
            checked = checked.with_grammar(await while_connected(request.receive, constraints.compile(checked.source)))
        jobs = await asyncio.to_thread(lambda: [intake.job(prompt, checked) for prompt in order.prompts])
        reply = kind(order, name, intake.vocabulary)
        return Generation(driver, Ticket(jobs, order.stream), reply, options.client_timeout)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, reader.completion, Completion)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, reader.chat, Chat)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return json_response(await read(request, reader.tokenize))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return json_response(await read(request, reader.detokenize))


def _add_status_routes(app: FastAPI, llm: LLM, driver: Driver, name: str) -> None:
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "sdjax"}
    card["max_model_len"] = llm._reader.max_model_len

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        driver.check_health()
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": sdjax.__version__})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        if model != name:
            raise Refusal(404, f"there is no such model; this server has {name!r}", "model")
        return json_response(card)

    @app.get("/metrics")
    async def metrics() -> Response:
        if not driver.ready.is_set():
            driver.check_health()
        found = await driver.call(llm.get_metrics)
        for one in found:
            one.labels["model_name"] = name
        return Response(prometheus.render(found), media_type=prometheus.CONTENT_TYPE)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        await driver.call(llm.reset_prefix_cache)
        return Response()


def _add_sleep_routes(app: FastAPI, llm: LLM, driver: Driver) -> None:
    def only(request: Request, name: str) -> list[str]:
        for other in request.query_params.keys() - {name}:
            raise Refusal(400, f"the parameter {other!r} is not supported", other)
        return request.query_params.getlist(name)

    @app.post("/sleep")
    async def sleep(request: Request) -> Response:
        if (level := only(request, "level") or ["1"]) not in (["1"], ["2"]):
            raise Refusal(400, "level must be 1 or 2", "level")
        await driver.sleep(int(level[0]))
        return Response()

    @app.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        await driver.wake_up([tag for tags in only(request, "tags") for tag in tags.split(",")] or None)
        return Response()

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": llm.is_sleeping()})


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, str(error.detail)).response()
    return (error if isinstance(error, Refusal) else Refusal(400, str(error))).response()
