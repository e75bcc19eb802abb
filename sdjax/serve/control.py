"""The routes by which a trainer controls the engine: sleeping and pausing."""

from fastapi import FastAPI, Request, Response

from sdjax.async_llm import AsyncLLM
from sdjax.serve.admission import AdmissionControl
from sdjax.serve.encoding import json_response
from sdjax.serve.errors import Refusal

_MODES = ("abort", "wait", "keep")
_SWITCH = {"true": True, "1": True, "false": False, "0": False}


def add_control_routes(app: FastAPI, llm: AsyncLLM, admission: AdmissionControl) -> None:
    """Adds the routes. They take their parameters from the query, as vLLM's do."""

    @app.post("/sleep")
    async def sleep(request: Request) -> Response:
        _refuse_others(request, "level", "mode")
        await admission.sleep(int(_one_of(request, "level", "1", "2")), _one_of(request, "mode", *_MODES))
        return Response()

    @app.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        _refuse_others(request, "tags")
        tags = [tag for given in request.query_params.getlist("tags") for tag in given.split(",")]
        await admission.wake_up(tags or None)
        return Response()

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": await llm.is_sleeping()})

    @app.post("/pause")
    async def pause(request: Request) -> Response:
        _refuse_others(request, "mode", "clear_cache")
        await admission.pause(_one_of(request, "mode", *_MODES), _SWITCH[_one_of(request, "clear_cache", *_SWITCH)])
        return json_response({"status": "paused"})

    @app.post("/resume")
    async def resume(request: Request) -> Response:
        _refuse_others(request)
        await admission.resume()
        return json_response({"status": "resumed"})

    @app.get("/is_paused")
    async def is_paused() -> Response:
        return json_response({"is_paused": await llm.is_paused()})


def _refuse_others(request: Request, *names: str) -> None:
    for other in request.query_params.keys() - names:
        raise Refusal(400, f"the parameter {other!r} is not supported", other[:100])


def _one_of(request: Request, name: str, *allowed: str) -> str:
    """Returns a parameter's value, which has to be among those that are allowed. The first is the default."""
    given = request.query_params.getlist(name) or [allowed[0]]
    if len(given) > 1 or given[0].lower() not in allowed:
        raise Refusal(400, f"{name} must be {', '.join(allowed[:-1])} or {allowed[-1]}", name)
    return given[0].lower()
