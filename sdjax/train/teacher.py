"""The target writes conversations, and its hidden states are kept as it goes: a second pass would double the cost."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Generator, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sdjax.cache.batch import Runs, TokenBatch
from sdjax.cache.paged import KVCache, Paging
from sdjax.cache.pages import pages_for
from sdjax.models import Decoder
from sdjax.models.adapters import Bank, attach
from sdjax.platform import claims, memory
from sdjax.platform.devices import default_device
from sdjax.sampling_params import SamplingParams
from sdjax.spec import Requests, accept, commit, make_batch, score
from sdjax.spec.row_format import RowFormat
from sdjax.train.openings import Opening

_PAGE = 16
_READ_AT_ONCE = 256
_ASKING = SamplingParams(temperature=1, min_p=0.01)  # prompts should vary more than answers


class Conversation(NamedTuple):
    tokens: np.ndarray
    states: np.ndarray  # for each token, the teacher's layers joined, in bfloat16
    boilerplate: int
    answer: int  # where the answer starts


@dataclasses.dataclass
class _Writing:
    opening: Opening
    states: np.ndarray
    answer: int | None = None  # None while the target writes the user's turn


@dataclasses.dataclass(frozen=True)
class Teacher:
    """The target, as the writer of training text. It keeps the inputs of `layers` for each token."""

    model: Decoder
    layers: tuple[int, ...]
    eos_ids: Collection[int]
    max_length: int
    seed: int

    def write(
        self, openings: Iterator[Opening], temperature: float, stop: Callable[[int], bool]
    ) -> Generator[Conversation, None, None]:
        """Yields a conversation for each opening as it ends.

        `stop` is told each step's tokens. Once it returns True, the conversations that have begun are cut short.
        """
        model, config = self.model, self.model.config
        form = RowFormat(self.max_length, _PAGE, config.vocab_size, None, suppressed=config.suppressed_tokens)
        rows, size = self._sizes()
        cache = model.make_cache(self._paging(rows))
        requests = form.unused(rows, jnp).replace(processors=form.no_processors(1, jnp))
        running: dict[int, _Writing] = {}
        eos_ids = tuple(sorted(token for token in self.eos_ids if token < config.vocab_size))
        shortest = np.zeros(rows, np.int32)  # No row ends before it is this long.

        def put(requests: Requests, row: int, tokens: list[int], computed: int) -> Requests:
            lengths = running[row].opening.turn_lengths
            shortest[row] = lengths[0] if lengths and running[row].answer is None else 0
            return _put(requests, self._row(form, row, running[row], tokens, computed, temperature))

        width = len(self.layers) * config.hidden_size
        stopping = False
        while not stopping:
            for row, opening in zip([row for row in range(rows) if row not in running], openings, strict=False):
                answer = None if opening.handover else len(opening.tokens)
                running[row] = _Writing(opening, np.empty((self.max_length, width), jnp.bfloat16), answer)
                requests = put(requests, row, opening.tokens, 0)
            if not running:
                return
            cache, requests, report = _step(model, cache, requests, shortest.copy(), size, self.layers, eos_ids)
            states, first, start, known, done, broken = jax.device_get(report)
            if broken.any():
                raise ValueError("the target's logits are not finite; try dtype='bfloat16'")
            stopping = stop(int(known.sum()))
            for row, writing in list(running.items()):
                end = start[row] + known[row]
                writing.states[start[row] : end] = states[first[row] : first[row] + known[row]]
                if not (done[row] or stopping):
                    continue
                tokens = np.asarray(requests.tokens)[row, :end].copy()
                opening = writing.opening
                if writing.answer is None and opening.handover and not stopping:
                    writing.answer = end + len(opening.handover)
                    requests = put(requests, row, tokens.tolist() + opening.handover, end)
                    continue
                del running[row]
                if end > opening.boilerplate:
                    yield Conversation(tokens, writing.states[:end], opening.boilerplate, writing.answer or end)

    def _row(
        self, form: RowFormat, row: int, writing: _Writing, tokens: list[int], computed: int, temperature: float
    ) -> Requests:
        """Returns the row of a conversation's next turn, which is the user's or the answer."""
        asking = writing.answer is None
        params = _ASKING if asking else SamplingParams(temperature=temperature)
        longest_turn = writing.opening.turn_lengths[1] if writing.opening.turn_lengths else self.max_length // 2
        limit = max(longest_turn, len(tokens) + 1) if asking else self.max_length + 1
        new: Any = form.row(tokens, len(tokens), limit, params, (self.seed, writing.opening.number), self.eos_ids)
        new.row[0] = row
        new.computed[0] = computed
        new.capacity[0] = form.table_width * _PAGE
        new.table[0] = row * form.table_width + np.arange(form.table_width)
        return new

    def _paging(self, rows: int) -> Paging:
        """Returns the cache's sizes. The teacher never drafts, so recurrent layers need no room for pending nodes."""
        return Paging(rows, rows * pages_for(self.max_length, _PAGE), _PAGE, nodes=0)

    def _sizes(self) -> tuple[int, int]:
        """Returns how many conversations it writes at once, and the tokens in a step."""
        model = self.model
        with claims.taking_turns():
            room = memory.room([default_device()], 0.8, memory.bytes_of(model))
        if room is None:
            raise ValueError(f"cannot tell how much memory {default_device()} has")
        budget = room.bytes if model.backend.on_cpu else memory.steady(room.bytes - 2**31)
        affordable = budget // memory.bytes_of(jax.eval_shape(lambda: model.make_cache(self._paging(1))))
        most, prompt_tokens = (64, 8) if model.backend.on_cpu else (256, 256)
        rows = max(1, min(most, affordable))
        return rows, max(most, rows) + prompt_tokens


@functools.partial(jax.jit, donate_argnums=0)
def _put(requests: Requests, new: Requests) -> Requests:
    return requests.put(new.row, new)


@functools.partial(jax.jit, donate_argnums=(1, 2), static_argnums=(4, 5, 6))
def _step(
    model: Decoder,
    cache: KVCache,
    requests: Requests,
    shortest: Array,
    size: int,
    layers: tuple[int, ...],
    eos_ids: tuple[int, ...],
) -> tuple[KVCache, Requests, tuple[Array, ...]]:
    """Runs one step of plain decoding, and also returns each token's states. EOS is masked below `shortest`."""
    batch = make_batch(requests, size)
    step = batch.step
    logits, states, cache = score(model, cache, batch, layers, max_logits=requests.num_rows)
    goes_on = (requests.length < shortest)[Runs.of(step.num_logits, len(logits)).row]
    logits = logits.at[:, np.array(eos_ids, np.int32)].add(jnp.where(goes_on, -jnp.inf, 0)[:, None])
    accepted = accept(logits, step, requests)
    cache, requests = commit(cache, requests, accepted)
    report = states.astype(jnp.bfloat16), step.first, step.start, step.known, requests.done, accepted.broken
    return cache, requests, report


def read_states(model: Decoder, tokens: np.ndarray, layers: tuple[int, ...], adapter: Bank, longest: int) -> np.ndarray:
    """Returns a `Conversation`'s states for a text that is there already. Its shapes depend only on `longest`."""
    pages = max(_READ_AT_ONCE, 1 << (longest - 1).bit_length()) // _PAGE
    cache = model.make_cache(Paging(1, pages, _PAGE))
    table = np.arange(pages, dtype=np.int32)[None]
    states = []
    for start in range(0, len(tokens), _READ_AT_ONCE):
        chunk = tokens[start : start + _READ_AT_ONCE]
        padded = np.pad(chunk, (0, _READ_AT_ONCE - len(chunk)))
        cache, new = _read(model, cache, adapter, table, padded, np.array([start, len(chunk)], np.int32), layers)
        states.append(np.asarray(new)[: len(chunk)])
    return np.concatenate(states)


@functools.partial(jax.jit, donate_argnums=1, static_argnums=6)
def _read(
    model: Decoder, cache: KVCache, adapter: Bank, table: Array, tokens: Array, span: Array, layers: tuple[int, ...]
) -> tuple[KVCache, Array]:
    if adapter:
        attach(model, adapter, jnp.zeros_like(tokens))
    start, count = jnp.split(span, 2)
    _, states, cache = model.extend(cache, TokenBatch.causal(Runs.of(count, len(tokens)), table, start, tokens), layers)
    return cache, states.astype(jnp.bfloat16)
