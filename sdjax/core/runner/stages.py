"""A step as a list of stages, which call the functions of `sdjax.spec.step`.

The list is compiled in two ways. Separately, each stage is a program with sizes of its own, so that their variants
add up and do not multiply. Fused, a whole decode step is one program, since launches are dear on a GPU.

To add a stage, write a function over a `_Step` and give it an entry in `_stages`. The launches, both kinds of
program, their count and their precompilation all follow from that.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sdjax.cache.batch import NO_ROW, Runs, put_rows
from sdjax.core.limits import Limits
from sdjax.core.runner.programs import Arrays, Program, Programs
from sdjax.core.runner.rows import Rows
from sdjax.core.runner.step_io import StepInput, is_corrected, pack_report, pack_step, unpack_report, unpack_step
from sdjax.models.adapters import adapted_head, attach
from sdjax.spec import Draft, Requests
from sdjax.spec.logprobs import committed_logprobs
from sdjax.spec.proposers.given import unwrapped
from sdjax.spec.requests import DraftBudget
from sdjax.spec.step import Assignment, accept, commit, make_batch, propose, step_logits


class Shape(NamedTuple):
    """The static sizes and variants of a step's programs."""

    tokens: int
    logits: int
    draft_prefill: int  # The drafter takes in at most this many committed tokens. At 0 that stage is skipped.
    drafts: int  # At most this many requests are drafted for. At 0 that stage is skipped.
    filtered: bool  # Sampling has filters, logits processors and masks.
    depth: int | None = None  # Under the planner, the draft model goes at most this deep.
    fused_rows: int = 0  # Unless this is 0, the step is one program over this many rows.
    images: bool = False  # The target reads images.
    draft_images: bool = False  # The draft model does.


class LogprobShape(NamedTuple):
    size: int  # One launch takes this many positions.
    top: int
    launches: int = 1


class _Stage(NamedTuple):
    """A part of a step. `Program` describes the fields that the two share."""

    run: Callable[..., None]  # It takes a `_Step`, which it changes, and `static` as keywords.
    ladder: str
    static: Mapping[str, Any]  # At a size of 0 the step leaves it out.
    updates: tuple[str, ...]
    reads: tuple[str, ...]
    returns: tuple[str, ...] = ()  # These go to later stages or to the host.


def _stages(shape: Shape, limits: Limits) -> list[_Stage]:
    """Returns the stages of a step, in order."""
    drafter = limits.drafter
    features = ("features",) if drafter.reads_features else ()
    images = ("images",) if shape.images else ()
    draft_images = ("draft_images",) if shape.draft_images else ()
    commits_to_cache = drafter.branches or (drafter.nodes and limits.saved_states)
    # Model-free drafters have no logits to filter, so one separate program serves them in both variants.
    drafts_filtered = shape.filtered or (shape.depth == 0 and not shape.fused_rows)
    stages = [
        _Stage(
            _score,
            "tokens",
            {"size": shape.tokens} | dict.fromkeys(images, True),
            updates=("cache", "rows", "hidden", *features),
            reads=("target", "adapters", "table", *images),
            returns=("scored", "table"),  # The table is then on the device.
        ),
        _Stage(
            _accept,
            "logits",
            {"size": shape.logits, "filtered": shape.filtered},
            updates=("cache", "rows", "processors") if commits_to_cache else ("rows", "processors"),
            reads=("head", "adapters", "scored", "hidden", "masks"),
            returns=("report", "logits") if drafter.observes else ("report",),
        ),
        _Stage(
            _observe,
            "logits",
            {"size": shape.logits if shape.drafts and drafter.observes else 0},
            updates=("proposer",),
            reads=("rows", "processors", "report", "table", "logits"),
        ),
        _Stage(
            _draft_prefill,
            "draft_prefill",
            {"size": shape.draft_prefill} | dict.fromkeys(draft_images, True),
            updates=("proposer",),
            reads=("drafter", "shared", "rows", "processors", "report", "table", *features, *draft_images),
        ),
        _Stage(
            _draft,
            "drafts",
            {"size": shape.drafts, "filtered": drafts_filtered, "depth": shape.depth},
            updates=("proposer", "rows"),
            reads=("drafter", "shared", "processors", "report", "table", *(["cache"] if drafter.reads_cache else [])),
            returns=("forecast",),
        ),
    ]
    return [stage for stage in stages if stage.static["size"]]


@dataclasses.dataclass
class _Step:
    """The values that stages work on while a program is traced. Whatever the program does not take is None."""

    programs: Programs
    requests: Requests
    table: Any = None  # It is a packed `StepInput`.
    images: Any = None  # These two are `ImageInputs`.
    draft_images: Any = None
    # These two are flat tuples of weights: to flatten a model at every launch would cost milliseconds.
    target: Any = None
    drafter: Any = None
    head: Any = None  # These two are the parts of the target that later stages need.
    shared: Any = None
    # These are parts of `DeviceState`.
    cache: Any = None
    proposer: Any = None
    hidden: Any = None
    features: Any = None
    masks: Any = None
    adapters: Any = None
    # These are the stages' results.
    scored: Any = None
    accepted: Any = None
    corrected: Any = None
    logits: Any = None
    forecast: Array | None = None
    paused_draft: Draft | None = None  # While speculation is paused, `requests` lacks this until it is committed.

    @property
    def asked(self) -> StepInput:
        return StepInput.unpack(self.table)


def _score(step: _Step, size: int, images: bool = False) -> None:
    """Runs the target. The logits are left to `_accept`, whose size is that of the roots and nodes alone."""
    programs = step.programs
    model = _with_weights(programs.target, step.target)
    step.requests = _add_pages(step.requests, step.asked.new_pages, programs.limits.page_size)
    batch = make_batch(step.requests, size, step.asked.tokens)
    if step.requests.adapter is not None:
        attach(model, step.adapters, step.requests.adapter[batch.tokens.runs.row])
    tokens = step.images.into(batch.tokens) if images else batch.tokens
    step.hidden, step.features, step.cache = model.extend(step.cache, tokens, programs.feature_layers)
    step.scored = batch.step
    step.head, step.shared = model.head, model.shared


def _accept(step: _Step, size: int, filtered: bool) -> None:
    """Verifies the drafts, samples, and commits the new tokens."""
    head = adapted_head(step.programs.target, step.head, step.adapters, step.requests.adapter)
    step.logits = step_logits(head, step.hidden, step.scored, size)
    if filtered and step.masks is not None:
        runs = Runs.of(step.scored.num_logits, size)
        step.logits = step.masks.apply(step.logits, runs.row, runs.index)
    requests = step.requests.with_filters(filtered)
    step.accepted = accept(step.logits, step.scored, requests, step.programs.bonus, step.programs.rule)
    step.corrected = is_corrected(step.accepted, step.requests.draft)
    step.cache, step.requests = commit(step.cache, step.requests, step.accepted, size)
    if step.paused_draft is not None:  # The rows and the report have room for a draft even so.
        step.requests = step.requests.replace(draft=step.paused_draft.replace(count=step.requests.draft.count))
        padding = ((0, 0), (0, step.programs.limits.drafter.nodes))
        tokens, path = jnp.pad(step.accepted.tokens, padding), jnp.pad(step.accepted.path, padding)
        step.accepted = step.accepted.replace(tokens=tokens, path=path)


def _observe(step: _Step, size: int) -> None:
    """Lets the drafter learn from the target's logits."""
    _propose(step, None, step.logits[:size], observes=True)


def _draft_prefill(step: _Step, size: int, draft_images: bool = False) -> None:
    """Lets the drafter take in committed tokens. The features tell it how many it can, even if they have no width."""
    features = step.features[:size] if step.programs.feature_layers else jnp.zeros((size, 0))
    _propose(step, features, None, absorbs=True, images=step.draft_images if draft_images else None)


def _draft(step: _Step, size: int, filtered: bool, depth: int | None) -> None:
    """Makes the drafts that the next step verifies, and under the planner their forecast."""
    assert step.programs.proposer
    step.requests = step.requests.with_filters(filtered)
    if depth is not None:
        nobody = jnp.zeros(step.programs.limits.rows, bool)
        use_draft_model = put_rows(nobody, step.requests.row, step.asked.use_draft_model)
        budget = DraftBudget(use_draft_model, step.asked.p_min[0], step.asked.p_cut[0], depth)
        step.requests = step.requests.replace(budget=budget)
    _propose(step, None, None, max_drafts=size)
    if depth is not None:
        step.forecast = step.programs.proposer.planner_forecast(step.proposer)


def _propose(step: _Step, features: Array | None, logits: Array | None, **part: Any) -> None:
    """Runs the part of `propose` that the keywords of an `Assignment` name."""
    proposer = step.programs.proposer
    assert proposer
    weights = None
    if step.drafter is not None:
        weights = proposer.bind(unwrapped(_with_weights(step.programs.drafter, step.drafter)), *step.shared)
    assignment = Assignment(step.asked.drafts, step.asked.token_budget, **part)
    step.requests, step.proposer = propose(
        proposer, weights, step.proposer, step.requests, step.accepted, features, logits, assignment, step.cache
    )


def _add_pages(requests: Requests, pages: Array, page_size: int) -> Requests:
    """Appends each row's new pages to its page table. They are padded with -1."""
    is_new = pages >= 0
    columns = requests.capacity[:, None] // page_size + jnp.arange(pages.shape[1])[None, :]
    row = jnp.arange(requests.num_rows)[:, None]
    table = requests.table.at[row, jnp.where(is_new, columns, NO_ROW)].set(pages, mode="drop")
    return requests.replace(table=table, capacity=requests.capacity + is_new.sum(1) * page_size)


def _with_weights(abstract: Any, weights: tuple[Array, ...]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(abstract), weights)


@functools.lru_cache(maxsize=4096)
def step_programs(shape: Shape, limits: Limits) -> tuple[Program, ...]:
    """Returns the programs of a step, in order. The first runs the target, and one returns the "report"."""
    stages = _stages(shape, limits)
    return (_fused(stages, shape),) if shape.fused_rows else tuple(map(_separate, stages))


def _separate(stage: _Stage) -> Program:
    """Returns the program that runs one stage on all the rows."""

    def run(programs: Programs, rows: Rows, processors: Any = None, report: Any = None, **arrays: Any) -> Arrays:
        step = _Step(programs, rows.unpack(programs.row_format).replace(processors=processors), **arrays)
        if step.scored is not None:
            step.scored = unpack_step(step.scored)
        if report is not None:
            step.accepted = unpack_report(report)
        stage.run(step, **stage.static)
        return _results(step, stage.updates + stage.returns, arrays)

    return Program(stage.run.__name__.lstrip("_"), run, stage.updates, stage.reads, stage.static, stage.ladder)


def _fused(stages: list[_Stage], shape: Shape) -> Program:
    """Returns the program that runs every stage on the scheduled rows alone, so that attention's grid is no larger."""
    # What one stage leaves for the next stays within the program. A step with masks is never fused.
    skipped = {"head", "shared", "features", "scored", "report", "logits", "masks"}
    if not shape.filtered:
        skipped.add("processors")
    updates = {name for stage in stages for name in stage.updates} - skipped
    reads = {name for stage in stages for name in stage.reads} - skipped - updates

    def run(programs: Programs, rows: Rows, table: Array, processors: Any = None, **arrays: Any) -> Arrays:
        limits = programs.limits
        index = StepInput.unpack(table).scheduled[: shape.fused_rows]
        if processors is None:  # A proposer may still read them. XLA drops what nothing reads.
            processors = programs.row_format.no_processors(limits.rows, jnp)
        requests = rows.take(index, programs.row_format).replace(processors=processors)
        step = _Step(programs, requests.with_filters(shape.filtered), table.at[index].get(mode="clip"), **arrays)
        if limits.drafter.nodes and not shape.drafts:
            # Speculation is paused. With drafts of no width, this is the very step of an engine without a drafter.
            step.paused_draft = requests.draft
            step.requests = step.requests.replace(draft=Draft.empty(shape.fused_rows, 0, branches=False))
        for stage in stages:
            stage.run(step, **stage.static)

        results = _results(step, [*updates, "report", "forecast"], arrays)
        results["rows"] = put_rows(rows, index, results["rows"])
        blank = jnp.zeros((limits.rows, results["report"].shape[1]), results["report"].dtype)
        results["report"] = put_rows(blank, index, results["report"])
        return results

    return Program("fused", run, tuple(sorted(updates)), tuple(sorted(reads)), {"shape": shape})


def _results(step: _Step, names: Iterable[str], given: Arrays) -> Arrays:
    """Returns these values of the step in the form that they have between programs."""

    def packed(name: str) -> Any:
        match name:
            case "rows":
                return Rows.pack(step.requests)
            case "processors":
                return step.requests.processors
            case "scored":
                return pack_step(step.scored)
            case "report":
                return pack_report(step.accepted, step.corrected)
            case "hidden" | "features":
                new = getattr(step, name)
                return given[name].at[: len(new)].set(new)
        return getattr(step, name)

    return {name: packed(name) for name in sorted(names)}  # In a fixed order, every process traces the same code.


@functools.cache
def logprobs_program(size: int, top: int) -> Program:
    """Returns the program that scores `size` of the tokens which a step has committed, after the first `skip`."""

    def run(programs: Programs, rows: Rows, head: Any, hidden: Array, skip: Array, masks: Any, **arrays: Any) -> Arrays:
        requests = rows.unpack(programs.row_format).replace(processors=arrays["processors"])
        accepted = unpack_report(arrays["report"])
        asked = StepInput.unpack(arrays["table"])
        wanted = asked.prompt_logprobs, asked.output_logprobs, arrays["named_ids"]
        head = adapted_head(programs.target, head, arrays["adapters"], requests.adapter)
        logprobs = committed_logprobs(
            head, hidden, requests, accepted, *wanted, skip, size, top, programs.processed_logprobs, masks
        )
        return {"logprobs": logprobs}

    reads = "head", "adapters", "rows", "processors", "report", "table", "hidden", "masks", "named_ids", "skip"
    return Program("logprobs", run, (), reads, {"size": size, "top": top})
