"""The steps of `spec/step.py` with a recording in the target's place.

A step only ever yields the tokens of plain decoding. So a node is accepted if its path is how the recorded text goes
on, and `score` and the sampling in `accept` are not needed. `commit` and `propose` are the engine's own.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from sdjax.bench.recording import Answer, Recording
from sdjax.cache.paged import Paging
from sdjax.host_proposer import HostProposer, ask
from sdjax.ops.attention import FLOAT8
from sdjax.outputs import SpecStats
from sdjax.spec import Accepted, Proposer, Requests, Step, commit, make_batch, propose
from sdjax.spec.draft import Tree
from sdjax.spec.proposer import drafting_limit
from sdjax.spec.row_format import RowFormat
from sdjax.spec.step import Assignment

_PROMPT_CHUNK = 256  # A draft model reads this many tokens of prompts in a step.
_LENGTH_STEP = 256  # Rows are as wide as a multiple of this, so that similar recordings share programs.


def replay_on_host(recording: Recording, proposer: HostProposer, sizes: Proposer, bonus: bool) -> SpecStats:
    """Replays a proposer in plain Python over one answer after another. `sizes` is what stands for it in an engine."""
    stats = SpecStats()
    longest = drafting_limit(sizes, recording.target.max_model_len)
    bounds = recording.config.vocab_size, sizes.depth, sizes.nodes if sizes.branches else None
    for answer in recording.answers:
        text = answer.tokens.tolist()
        length = len(answer.prompt) + 1  # The step that ends the prompt has no draft.
        while length < answer.length:
            paths = set(ask(proposer, text[:length], *bounds) if length <= longest else ())
            path: tuple[int, ...] = ()
            while len(path) < sizes.depth and paths and (longer := (*path, text[length + len(path)])) in paths:
                path = longer
            is_leaf = not bonus and bool(path) and not any(other[:-1] == path for other in paths)
            emitted = len(path) if is_leaf else len(path) + 1
            stats.count_step(True, len(paths), len(path), emitted)
            length += emitted
    return stats


@dataclasses.dataclass
class DeviceReplay:
    """Replays a proposer in JAX over a recording, `rows` answers at a time."""

    recording: Recording
    proposer: Proposer
    weights: Any  # They are bound to what they borrow of the target's.
    rows: int
    feature_dtype: np.dtype
    bonus: bool = True
    shares: bool = True  # What the proposer learns from one answer may serve later ones.

    def __post_init__(self) -> None:
        recording, config = self.recording, self.recording.config
        longest = max(answer.length + len(answer.overrun) for answer in recording.answers)
        width = min(recording.target.max_model_len, longest + -longest % _LENGTH_STEP)
        form = RowFormat(width, Paging.page_size, config.vocab_size, self.proposer, suppressed=config.suppressed_tokens)
        kv_dtype = None if recording.target.kv_cache_dtype == "auto" else FLOAT8
        self._format = form
        self._paging = Paging(self.rows, self.rows * form.table_width, kv_dtype=kv_dtype)
        self._has_processors = any(answer.params.has_logits_processors for answer in recording.answers)
        self._is_filtered = self._has_processors or any(answer.params.is_filtered for answer in recording.answers)
        self._decode_size = self.rows * (1 + self.proposer.nodes)
        abstract = jax.eval_shape(lambda weights: weights, self.weights)
        self._init = functools.partial(self.proposer.init, abstract, self._paging)

    def run(self) -> SpecStats:
        stats = SpecStats()
        answers = self.recording.answers
        state = jax.jit(self._init)()
        renew = jax.jit(lambda state: self.proposer.begin_scope(state, self._init(), jnp.int32(0)))
        for first in range(0, len(answers), self.rows):
            if not self.shares and answers[first].choice == 0:  # A prompt's choices always share.
                state = renew(state)
            state = self._run_together(answers[first : first + self.rows], state, stats)
        return stats

    def reads_logits(self) -> bool:
        """Returns whether the proposer's `observe` uses the values of the logits that it is given."""
        if not self.proposer.observes:
            return False
        requests, texts = self._admit(self.recording.answers[:1])
        follow = functools.partial(_follow, size=self._decode_size, bonus=self.bonus)
        requests, accepted, _ = jax.eval_shape(follow, requests, texts)
        logits = jax.ShapeDtypeStruct((self._decode_size, self._format.vocab_size), np.float32)
        jaxpr = jax.make_jaxpr(self.proposer.observe)(jax.eval_shape(self._init), requests, accepted, logits).jaxpr
        used = [*jaxpr.outvars, *(value for equation in jaxpr.eqns for value in equation.invars)]
        return any(value is jaxpr.invars[-1] for value in used)

    def _run_together(self, answers: Sequence[Answer], state: Any, stats: SpecStats) -> Any:
        """Steps these answers to their ends, and counts the steps in `stats`. Returns the proposer's new state."""
        requests, texts = jax.device_put(self._admit(answers))
        state = _reset(self.proposer, state, len(answers))
        features = [self._features_of(answer) for answer in answers]
        lengths = np.array([len(answer.prompt) for answer in answers])
        prompt_lengths = lengths.copy()
        ends = np.array([answer.length for answer in answers])
        while (is_running := lengths < ends).any():
            # Rows are served in order, so those that decode come before any prompt, and their drafts stay whole.
            reads_prompts = self.proposer.absorbs and (lengths == prompt_lengths).any()
            size = self._decode_size + (_PROMPT_CHUNK if reads_prompts else 0)
            requests, accepted, places = _follow(requests, texts, size, self.bonus)
            gathered = self._gather(features, places, size)
            requests, state = _propose(self.proposer, self.weights, state, requests, accepted, gathered, texts.ends)

            nodes, depths, counts = jax.device_get((accepted.step.nodes, accepted.depth, accepted.count))
            for row in np.flatnonzero(is_running & (lengths > prompt_lengths)):
                stats.count_step(True, int(nodes[row]), int(depths[row]), int(counts[row]))
            lengths += counts[: len(answers)]
        return state

    def _admit(self, answers: Sequence[Answer]) -> tuple[Requests, "_Texts"]:
        """Returns these answers' requests as they start, and the texts that they are to write."""
        form, rows = self._format, self.rows
        eos_ids = set(self.recording.target.eos_ids)
        texts = _Texts(np.full((rows, form.max_model_len + 1), -1, np.int32), np.zeros(rows, np.int32))
        new, processors = [], []
        for row, answer in enumerate(answers):
            params, prompt = answer.params, answer.prompt.tolist()
            assert params.seed is not None
            limit = params.length_limit(len(prompt), self.recording.target.max_model_len)
            stop_ids = set(params.stop_token_ids or ()) | (set() if params.ignore_eos else eos_ids)
            new.append(form.row(prompt, len(prompt), limit, params, (params.seed, answer.choice), stop_ids))
            if self._has_processors:
                processors.append(form.processors(prompt, len(prompt), params, stop_ids | eos_ids, ()))
            texts.tokens[row, : len(answer.tokens)] = answer.tokens
            texts.ends[row] = answer.length

        spare = rows - len(answers)
        requests: Any = _joined([*new, form.unused(spare)])
        if not self.proposer.absorbs:  # It is as if the prefix cache had the prompts.
            requests = requests.replace(computed=requests.length - 1)
        return requests.with_filters(self._is_filtered).replace(
            row=np.arange(rows, dtype=np.int32),
            table=np.arange(rows * form.table_width, dtype=np.int32).reshape(rows, -1),
            capacity=np.full(rows, form.table_width * form.page_size, np.int32),
            processors=_joined([*processors, form.no_processors(spare)]) if processors else form.no_processors(1),
        ), texts

    def _features_of(self, answer: Answer) -> np.ndarray | None:
        """Returns the answer's hidden states of the proposer's layers, in its order."""
        if answer.features is None or not self.proposer.feature_layers:
            return None
        by_layer = answer.features.reshape(answer.length, len(self.recording.feature_layers), -1)
        chosen = [self.recording.feature_layers.index(layer) for layer in self.proposer.feature_layers]
        return by_layer[:, chosen].reshape(answer.length, -1)

    def _gather(self, features: list[np.ndarray | None], places: Array, size: int) -> np.ndarray:
        """Returns the features of a step's batch. They are longer by a token for each prompt that the step may end."""
        width = len(self.proposer.feature_layers) * self.recording.config.hidden_size
        gathered = np.zeros((size + self.rows, width), self.feature_dtype)
        if width:
            rows, positions = np.asarray(places)
            for row, own in enumerate(features):
                assert own is not None
                (index,) = np.nonzero(rows == row)
                gathered[index] = own.take(positions[index], axis=0, mode="clip")
        return gathered


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Texts:
    tokens: Any  # Each row has a prompt, its output and its overrun, and then -1.
    ends: Any  # An answer ends at this length. The device would not know of a stop string.


def _joined(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *fields: np.concatenate(fields), *trees)


@functools.partial(jax.jit, static_argnums=(0, 2), donate_argnums=1)
def _reset(proposer: Proposer, state: Any, rows: int) -> Any:
    def reset_one(row: Array, state: Any) -> Any:  # The engine admits one request at a time too.
        return proposer.reset(state, row[None], jnp.zeros(1, jnp.int32))

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(rows), reset_one, state)


@functools.partial(jax.jit, static_argnames=("size", "bonus"), donate_argnums=0)
def _follow(requests: Requests, texts: _Texts, size: int, bonus: bool) -> tuple[Requests, Accepted, Array]:
    """Verifies the drafts and commits the new tokens. Also returns the row and position of each token in the batch."""
    batch = make_batch(requests, size)
    accepted = _accept(texts.tokens, batch.step, requests, bonus)
    _, requests = commit(_NoCache(), requests, accepted)  # type: ignore[arg-type]
    runs = batch.tokens.runs
    return requests, accepted, jnp.stack([jnp.where(runs.live, runs.row, -1), batch.tokens.positions])


class _NoCache:
    """Stands for the target's cache, of which a replay has none."""

    is_recurrent = False

    def keep_paths(self, *paths: Any) -> "_NoCache":
        return self


def _accept(texts: Int[Array, "rows width"], step: Step, requests: Requests, bonus: bool) -> Accepted:
    """Follows each draft for as long as it equals the recorded text."""
    tree = Tree.of(requests.draft)
    row = jnp.arange(requests.num_rows)
    node = jnp.arange(tree.parents.shape[1])[None, :]
    following = jnp.take_along_axis(texts, requests.length[:, None] + node, 1, mode="clip")

    verified = node <= step.nodes[:, None]
    drafted = jnp.pad(requests.draft.tokens, ((0, 0), (1, 0)))
    matches = verified & (drafted == jnp.take_along_axis(following, tree.depths - 1, 1))
    is_accepted = tree.holds_from_root(matches | (node == 0))
    last = jnp.argmax(jnp.where(is_accepted, tree.depths, -1), axis=1)
    depth = tree.depths[row, last]
    count = jnp.where(step.samples, depth + 1, 0)
    if not bonus:
        has_child = (verified & (tree.parents == last[:, None])).any(1)
        count = jnp.where((depth > 0) & ~has_child, count - 1, count)
    return Accepted(step, tree.paths(row, last), depth, following, count, broken=jnp.zeros_like(step.samples))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(2, 3))
def _propose(
    proposer: Proposer, weights: Any, state: Any, requests: Requests, accepted: Accepted, features: Array, ends: Array
) -> tuple[Requests, Any]:
    step = accepted.step
    was_short_enough = step.start + step.known <= drafting_limit(proposer, requests.tokens.shape[1] - 1)
    speculates = requests.limit > requests.prompt_length + 1  # The engine shows a drafter no request for one token.
    drafts = step.samples & was_short_enough & speculates
    assignment = Assignment.everything(step, len(features))._replace(drafts=drafts)
    # A proposer that would read their values has been refused.
    logits = jnp.zeros((len(features) - requests.num_rows, requests.processors.bias.shape[1]))
    requests, state = propose(proposer, weights, state, requests, accepted, features, logits, assignment)
    return requests.replace(done=requests.done | (requests.length >= ends)), state
