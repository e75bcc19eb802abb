"""OpenAI's batch files, run through the server's routes with no HTTP."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sdjax._utils.prompt_files import JsonLine
from sdjax.frontend.engine_thread import Placed
from sdjax.frontend.llm_engine import LLMEngine
from sdjax.frontend.outputs import Inbox, RequestState
from sdjax.sampling_params import RequestOutputKind
from sdjax.serve.api import APIS, Writer
from sdjax.serve.encoding import Json, encode
from sdjax.serve.errors import Refusal
from sdjax.serve.generation import Generation, check_not_aborted
from sdjax.serve.options import ServeOptions
from sdjax.serve.preparation import ServerContext

ID_PREFIX = "batch_req_"
_MAX_CHOICES = 2**14  # One line asks for at most this many.
_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")


class Job(NamedTuple):
    """One line of a batch file."""

    id: str  # It is a digest of the line, by which a later run knows that line's result.
    line: int
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    model: str | None = None
    problem: str | None = None  # This says why the line is no request.


class _Running(NamedTuple):
    job: Job
    generation: Generation
    writer: Writer
    outputs: Placed


def read_jobs(lines: Iterable[JsonLine]) -> list[Job]:
    """Returns a job for each line. A request's id does not depend on its place, so lines may move before a resume."""
    jobs = []
    first_lines: dict[str | None, int] = {}
    for number, value, problem in lines:
        custom_id = _string(value, "custom_id")
        problem = problem or _problem(value)
        if not problem and first_lines.setdefault(custom_id, number) != number:
            problem = f"its custom_id is that of line {first_lines[custom_id]}"
        identity = json.dumps([value, number if problem else None], sort_keys=True)
        job_id = ID_PREFIX + hashlib.sha256(identity.encode()).hexdigest()[:24]
        if problem:
            jobs.append(Job(job_id, number, custom_id, problem=problem))
        else:
            model = _string(value["body"], "model")
            jobs.append(Job(job_id, number, custom_id, value["url"], encode(value["body"]), model))
    return jobs


def run(engine: LLMEngine, options: ServeOptions, jobs: Iterable[Job]) -> Iterator[Json]:
    """Yields a record for each job as it finishes. The engine holds only a few more requests than can run."""
    context = ServerContext.of(engine, options, _check_choices)
    inbox = Inbox()
    running: dict[RequestState, tuple[int, _Running]] = {}
    choices = 0  # The running requests have this many.
    waiting = iter(jobs)
    while True:
        while choices < 2 * engine.info.max_num_seqs and (job := next(waiting, None)):
            try:
                started, requests = _start(job, engine, context, inbox)
            except (Refusal, ValueError) as error:
                yield _failure(job, Refusal.of(error))
            else:
                running |= {request: (place, started) for place, request in enumerate(requests)}
                choices += sum(len(request.choices) for request in requests)
        if not running:
            return
        for request, output in engine.collect(inbox):
            place, owner = running.pop(request)
            choices -= len(request.choices)
            owner.outputs.append((place, output))
            if len(owner.outputs) == len(owner.generation.prompts):
                yield _result(owner)


def has_aborted_choice(record: Json) -> bool:
    """Returns whether a stored result has an aborted choice. Version 0.1 wrote such a reply as a success."""
    match record:
        case {"response": {"body": {"choices": list(choices)}}}:
            return any(isinstance(choice, dict) and choice.get("finish_reason") == "abort" for choice in choices)
    return False


def _check_choices(choices: int) -> None:
    if choices > _MAX_CHOICES:
        raise Refusal(400, f"prompts times n is {choices}, but a line may ask for at most {_MAX_CHOICES}", "n")


def _string(fields: Any, name: str) -> str | None:
    value = fields.get(name) if isinstance(fields, dict) else None
    return value if isinstance(value, str) else None


def _problem(value: Any) -> str | None:
    """Returns why the line is no request, or None if it is one."""
    if not isinstance(value, dict):
        return "it must be an object with custom_id, method, url and body"
    if not isinstance(value.get("custom_id"), str):
        return "its custom_id must be a string"
    if str(value.get("method", "POST")).upper() != "POST":
        return "its method must be POST"
    if value.get("url") not in _URLS:
        return f"its url must be one of {', '.join(_URLS)}"
    if not isinstance(value.get("body"), dict):
        return "its body must be an object"
    return "a batch cannot stream; leave stream out" if value["body"].get("stream") else None


def _start(job: Job, engine: LLMEngine, context: ServerContext, inbox: Inbox) -> tuple[_Running, list[RequestState]]:
    if job.problem:
        raise ValueError(job.problem)
    generation, writer = APIS[job.url](job.body, context)
    params = engine.inputs.resolve(generation.resolved)
    kind = RequestOutputKind.FINAL_ONLY
    requests = [engine.prepare(generation.id, prompt, params, inbox, kind) for prompt in generation.prompts]
    engine.submit(requests)
    return _Running(job, generation, writer, []), requests


def _result(finished: _Running) -> Json:
    job, generation, writer, outputs = finished
    try:
        check_not_aborted(outputs)
    except Refusal as refusal:
        return _failure(job, refusal)
    response = {"status_code": 200, "request_id": generation.id, "body": writer.whole(generation.events(outputs))}
    return {"id": job.id, "custom_id": job.custom_id, "response": response, "error": None}


def _failure(job: Job, refusal: Refusal) -> Json:
    body = refusal.body()
    error = {"code": body["error"]["type"], "message": f"line {job.line}: {body['error']['message']}", "line": job.line}
    response = {"status_code": refusal.status, "request_id": job.id, "body": body}
    return {"id": job.id, "custom_id": job.custom_id, "response": response, "error": error}
