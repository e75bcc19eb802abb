"""The small programs that run between steps, each with the conditions under which it is needed."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sdjax.cache.batch import NO_ROW, put_rows
from sdjax.cache.paged import KVCache
from sdjax.core.limits import Limits
from sdjax.core.runner.programs import MASKS_PER_UPLOAD, Arrays, Program, Programs
from sdjax.core.runner.rows import Rows
from sdjax.core.runner.step_io import DraftSnapshot, pack_drafts, unpack_drafts
from sdjax.core.scheduler_output import FROM_DRAFTER, FROM_PREDICTION
from sdjax.core.sequence import Sequence
from sdjax.models.adapters import Bank, bank_of, fill_slot
from sdjax.sampling import LogitsProcessors
from sdjax.sampling.masks import Masks
from sdjax.spec import Requests
from sdjax.spec.draft import Tree
from sdjax.spec.proposer import ProposerState
from sdjax.spec.proposers.prediction import Predictions, merge

WINDOW_PAGES_PER_UPLOAD = 256
PREDICTIONS_PER_LAUNCH = 16


class Auxiliary(NamedTuple):
    program: Program
    dummy_inputs: Callable[[Programs], tuple]  # It returns inputs of the right shapes, to compile the program with.
    exists: Callable[[Limits], bool]  # It says whether such an engine has the program.
    is_needed_by: Callable[[Sequence], bool]  # It says whether the sequence has to wait for the program.

    @property
    def is_for_predictions(self) -> bool:
        """Such a program is compiled for the first prediction, so that an engine which gets none pays nothing."""
        return "predictions" in self.program.updates


AUXILIARY: dict[str, Auxiliary] = {}


def auxiliary_names(limits: Limits) -> list[str]:
    """Returns the names of the auxiliary programs that an engine with these limits has."""
    return [name for name, auxiliary in AUXILIARY.items() if auxiliary.exists(limits)]


def _auxiliary(
    *updates: str,
    dummy_inputs: Callable[[Programs], tuple] = lambda programs: (),
    exists: Callable[[Limits], bool] = lambda limits: True,
    is_needed_by: Callable[[Sequence], bool] = lambda sequence: True,
) -> Callable[[Callable[..., Arrays]], Program]:
    """Makes a function a program. Its parameters name the state that it takes, and then its inputs from the host."""

    def register(function: Callable[..., Arrays]) -> Program:
        _, *names = inspect.signature(function).parameters
        program = Program(function.__name__, function, updates, tuple(name for name in names if name not in updates))
        AUXILIARY[program.name] = Auxiliary(program, dummy_inputs, exists, is_needed_by)
        return program

    return register


@_auxiliary("rows", "proposer", dummy_inputs=lambda one: (one.row_format.unused(1), np.zeros(1, np.int32), np.int32(0)))
def admit(
    programs: Programs, rows: Rows, proposer: ProposerState, new: Requests, draft_computed: Array, new_scope: Array
) -> Arrays:
    """Gives a request its row. `new_scope` is NO_ROW if the request joins a scope that the drafter knows."""
    if programs.proposer:
        proposer = programs.proposer.begin_scope(proposer, programs.initial_proposer_state(), new_scope)
        proposer = programs.proposer.reset(proposer, new.row, draft_computed)
    return {"rows": put_rows(rows, new.row, Rows.pack(new)), "proposer": proposer}


@_auxiliary(
    "processors",
    dummy_inputs=lambda programs: (np.zeros(1, np.int32), programs.row_format.no_processors(1)),
    is_needed_by=lambda sequence: sequence.given.params.has_logits_processors,
)
def admit_processors(programs: Programs, processors: LogitsProcessors, row: Array, new: LogitsProcessors) -> Arrays:
    """Gives a row its logits processors."""
    return {"processors": put_rows(processors, row, new)}


@_auxiliary(
    "masks",
    dummy_inputs=lambda programs: (np.zeros((MASKS_PER_UPLOAD, programs.mask_words), np.uint32), np.int32(0)),
    is_needed_by=lambda sequence: sequence.needs.constrained,
)
def put_masks(programs: Programs, masks: Masks, bits: Array, start: Array) -> Arrays:
    """Writes some of a step's masks, from the place `start` on."""
    return {"masks": masks._replace(bits=jax.lax.dynamic_update_slice_in_dim(masks.bits, bits, start, 0))}


@_auxiliary(
    "window_table",
    dummy_inputs=lambda programs: (np.zeros((WINDOW_PAGES_PER_UPLOAD, 2), np.int32),),
    exists=lambda limits: limits.window is not None,
)
def put_window_pages(programs: Programs, window_table: Array, pairs: Array) -> Arrays:
    """Gives each page its window page. The padding's pages are NO_ROW."""
    return {"window_table": window_table.at[pairs[:, 0]].set(pairs[:, 1], mode="drop")}


@_auxiliary(
    "adapters",
    dummy_inputs=lambda programs: (np.int32(0), bank_of(programs.target, {}, programs.limits.adapter_rank)),
    exists=lambda limits: limits.adapter_slots > 0,
    is_needed_by=lambda sequence: sequence.given.adapter is not None,
)
def put_adapter(programs: Programs, adapters: Bank, slot: Array, single: Bank) -> Arrays:
    """Loads a LoRA adapter into a slot."""
    return {"adapters": fill_slot(adapters, slot, single)}


@_auxiliary("cache", dummy_inputs=lambda _: (np.zeros(2, np.int32),), exists=lambda limits: limits.saved_states > 0)
def copy_state(programs: Programs, cache: KVCache, pair: Array) -> Arrays:
    """Copies the recurrent layers' state from the first row of the pair to the second."""
    return {"cache": cache.copy_state(pair[0], pair[1])}


@_auxiliary(
    exists=lambda limits: limits.drafter.nodes > 0,
    is_needed_by=lambda sequence: sequence.needs.constrained or sequence.needs.traced,
)
def snapshot(programs: Programs, rows: Rows, proposer: ProposerState, processors: LogitsProcessors) -> Arrays:
    """Copies the drafts, which the next step overwrites. Being apart, it leaves a traced step's programs the same."""
    assert programs.proposer
    requests = rows.unpack(programs.row_format).replace(processors=processors)
    draft = requests.draft
    parents = Tree.of(draft).parents[:, 1:] - 1
    odds = programs.proposer.odds_by_source(proposer, requests)
    return {"drafts": DraftSnapshot(*map(jnp.copy, (draft.count, draft.tokens, parents, draft.probs, odds)))}


@_auxiliary(
    "rows",
    dummy_inputs=lambda programs: (pack_drafts({}, programs.limits),),
    exists=lambda limits: limits.drafter.takes_host_drafts,
    is_needed_by=lambda sequence: sequence.needs.constrained,
)
def put_drafts(programs: Programs, rows: Rows, table: Array) -> Arrays:
    """Replaces some rows' drafts with those of the host."""
    requests = rows.unpack(programs.row_format)
    drafts = unpack_drafts(table, programs.limits.drafter.branches)
    index = jnp.where(drafts.count < 0, NO_ROW, requests.row)
    return {"rows": Rows.pack(requests.replace(draft=put_rows(requests.draft, index, drafts)))}


_for_predictions = functools.partial(
    _auxiliary,
    "predictions",
    exists=lambda limits: limits.drafter.takes_host_drafts,
    is_needed_by=lambda sequence: bool(sequence.given.prediction),
)


@_for_predictions(dummy_inputs=lambda one: (np.zeros(1, np.int32), np.zeros((1, one.prediction.width), np.int32)))
def admit_prediction(programs: Programs, predictions: Predictions, row: Array, tokens: Array) -> Arrays:
    """Gives a row its prediction."""
    return {"predictions": programs.prediction.put(predictions, row, tokens)}


@_for_predictions("rows", dummy_inputs=lambda _: (np.zeros(PREDICTIONS_PER_LAUNCH, np.int32),))
def predict(programs: Programs, rows: Rows, predictions: Predictions, index: Array) -> Arrays:
    """Merges these rows' predictions into their drafts. Being apart, it leaves the step's own programs the same."""
    requests = rows.unpack(programs.row_format)
    predicted = requests.take(index)
    guess, predictions = programs.prediction.propose(None, predictions, predicted)
    draft, sources = merge(predicted.draft, guess)
    origins = FROM_DRAFTER * sources[:, :, 0] + FROM_PREDICTION * sources[:, :, 1]
    rows = Rows.pack(requests.replace(draft=put_rows(requests.draft, index, draft)))
    return {"rows": rows, "predictions": predictions, "drafts": (draft, origins)}


@_auxiliary("proposer", exists=lambda limits: limits.drafter.observes, is_needed_by=lambda sequence: False)
def forget(programs: Programs, proposer: ProposerState) -> Arrays:
    """Empties what the drafter has kept of earlier text."""
    assert programs.proposer
    return {"proposer": programs.proposer.forget(proposer)}
