"""OpenAI's batch files, run through the server's routes with no HTTP."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sdjax._utils.prompt_files import JsonLine
from sdjax.frontend.llm_engine import LLMEngine
from sdjax.frontend.outputs import Inbox, RequestState
from sdjax.outputs import RequestOutput
from sdjax.sampling_params import RequestOutputKind
from sdjax.serve.chat import Chat
from sdjax.serve.completions import Completion
from sdjax.serve.encoding import encode
from sdjax.serve.errors import Refusal
from sdjax.serve.generation import Context, Generation, check_not_aborted
from sdjax.serve.options import ServeOptions
from sdjax.serve.responses import Responses

ID_PREFIX = "batch_req_"
_MAX_CHOICES = 2**14  # One line asks for at most this many.
_ROUTES: dict[str, Any] = {"/v1/chat/completions": Chat, "/v1/completions": Completion, "/v1/responses": Responses}


class Job(NamedTuple):
    id: str  # It is a digest of the line, by which a later run knows that line's result.
    line: int
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    model: str | None = None
    problem: str | None = None  # The line is no request.


class _Running(NamedTuple):
    job: Job
    generation: Generation
    outputs: list[tuple[int, RequestOutput]]


def read_jobs(lines: Iterable[JsonLine]) -> list[Job]:
    """A request's id does not depend on its place, so lines may be added or moved before a run is resumed."""
    jobs = []
    first_lines: dict[str, int] = {}
    for number, value, problem in lines:
        custom_id = value.get("custom_id") if isinstance(value, dict) else None
        custom_id = custom_id if isinstance(custom_id, str) else None
        problem = problem or _problem(value)
        if not problem and first_lines.setdefault(value["custom_id"], number) != number:
            problem = f"its custom_id is that of line {first_lines[value['custom_id']]}"
        digest = hashlib.sha256(json.dumps([value, number if problem else None], sort_keys=True).encode()).hexdigest()
        job = Job(ID_PREFIX + digest[:24], number, custom_id, problem=problem)
        if not problem:
            model = value["body"].get("model")
            job = job._replace(
                url=value["url"], body=encode(value["body"]), model=model if isinstance(model, str) else None
            )
        jobs.append(job)
    return jobs


def run(engine: LLMEngine, options: ServeOptions, jobs: Iterable[Job]) -> Iterator[dict[str, Any]]:
    """Yields a record for each job as it finishes. The engine holds only a few more requests than can run."""
    context = Context.of(engine, options, _check_choices)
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


def has_aborted_choice(record: dict[str, Any]) -> bool:
    """Version 0.1 wrote such a reply as a success."""
    match record:
        case {"response": {"body": {"choices": list(choices)}}}:
            return any(isinstance(choice, dict) and choice.get("finish_reason") == "abort" for choice in choices)
    return False


def _check_choices(choices: int) -> None:
    if choices > _MAX_CHOICES:
        raise Refusal(400, f"prompts times n is {choices}, but a line may ask for at most {_MAX_CHOICES}", "n")


def _problem(value: Any) -> str | None:
    if not isinstance(value, dict):
        return "it must be an object with custom_id, method, url and body"
    if not isinstance(value.get("custom_id"), str):
        return "its custom_id must be a string"
    if str(value.get("method", "POST")).upper() != "POST":
        return "its method must be POST"
    if value.get("url") not in list(_ROUTES):
        return f"its url must be one of {', '.join(_ROUTES)}"
    if not isinstance(value.get("body"), dict):
        return "its body must be an object"
    return "a batch cannot stream; leave stream out" if value["body"].get("stream") else None


def _start(job: Job, engine: LLMEngine, context: Context, inbox: Inbox) -> tuple[_Running, list[RequestState]]:
    if job.problem:
        raise ValueError(job.problem)
    generation = _ROUTES[job.url](job.body, context)
    params = engine.inputs.resolve(generation.resolved)
    kind = RequestOutputKind.FINAL_ONLY
    requests = [engine.prepare(generation.id, prompt, params, inbox, kind) for prompt in generation.prompts]
    engine.submit(requests)
    return _Running(job, generation, []), requests


def _result(finished: _Running) -> dict[str, Any]:
    try:
        check_not_aborted(finished.outputs)
        body = json.loads(encode(finished.generation.whole(finished.outputs)))
    except Refusal as refusal:
        return _failure(finished.job, refusal)
    response = {"status_code": 200, "request_id": finished.generation.id, "body": body}
    return {"id": finished.job.id, "custom_id": finished.job.custom_id, "response": response, "error": None}


def _failure(job: Job, refusal: Refusal) -> dict[str, Any]:
    body = refusal.body()
    error = {"code": body["error"]["type"], "message": f"line {job.line}: {body['error']['message']}", "line": job.line}
    response = {"status_code": refusal.status, "request_id": job.id, "body": body}
    return {"id": job.id, "custom_id": job.custom_id, "response": response, "error": error}
