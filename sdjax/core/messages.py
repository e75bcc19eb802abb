"""All that passes between the front end and a core. It is plain data, which could cross to another process."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import numpy as np

from sdjax.outputs import Logprob
from sdjax.sampling_params import SamplingParams
from sdjax.text.bad_words import BadWords
from sdjax.text.grammar_compiler import GrammarSource
from sdjax.text.thinking import ThinkingBudget

PARTS = ("weights", "kv_cache")  # These sleep together, and can be woken apart.

TokenLogprobs = dict[int, Logprob]  # A core leaves `decoded_token` empty.
Scope = bytes | int  # Sequences with equal ones learn from each other's text. A number stands for a single request.


class Adapter(NamedTuple):
    """A LoRA adapter that fits the target."""

    digest: bytes  # It is of the values, so each version of an adapter has its own.
    factors: Mapping[str, tuple[np.ndarray, np.ndarray]]  # Each module has its A, and its B times the scale.


class NewSequence(NamedTuple):
    """One choice for one prompt."""

    id: int
    prompt: Sequence[int]
    limit: int  # It ends at this length, the prompt included.
    params: SamplingParams
    seed: int
    choice: int = 0
    eos_ids: frozenset[int] = frozenset()
    stop_ids: frozenset[int] = frozenset()  # These include the EOS ids, unless those are ignored.
    bad_words: BadWords | None = None  # The host keeps these out of the text.
    bad_tokens: Sequence[Sequence[int]] = ()  # These are their usual tokens, which the device bans in drafts too.
    salt: bytes | None = b""  # Sequences with the same salt share pages. None shares nothing.
    scope: Scope = b""
    grammar: GrammarSource | None = None
    scores_prompt: bool = False
    output: Sequence[int] = ()  # After a restart, it goes on from these tokens.
    thinking_budget: ThinkingBudget | None = None
    prediction: Sequence[int] = ()
    adapter: Adapter | None = None  # The salt includes its digest.
    call: int | None = None  # Sequences that share a number have one caller, who waits for the last of them.


class DraftRecord(NamedTuple):
    """A sequence's draft as a step found it, and what the step made of it. The default is no draft."""

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()  # The root is -1.
    probs: Sequence[float] = ()
    odds: Sequence[Sequence[float]] = ()  # Each proposer gave each node these, or 0 if it did not draft it.
    verified: int = 0  # The first so many nodes went through the target.
    path: Sequence[int] = ()  # These nodes were accepted.


class Start(NamedTuple):
    """What became of a sequence's prompt."""

    scheduled_time: float
    cached_tokens: int
    prompt_logprobs: list[TokenLogprobs | None] | None = None


class Finish(NamedTuple):
    reason: str  # It is "stop", "length" or "abort".
    stop_reason: int | str | None = None
    text: str | None = None  # After a stop string, this is the whole output, cut there.
    error: str | None = None  # If the engine itself has aborted it, this says why.


@dataclasses.dataclass(slots=True)
class SequenceUpdate:
    """What one step added to one sequence."""

    id: int
    tokens: list[int]
    decoded: bool = True  # This is false for the step that ends a prompt.
    nodes: int = 0  # This many draft nodes were verified.
    accepted: int = 0
    emitted: int = 1  # The step yielded this many tokens before a stop trimmed them.
    start: Start | None = None  # The first update has it.
    finish: Finish | None = None  # The last update has it.
    logprobs: list[TokenLogprobs] | None = None
    draft: DraftRecord | None = None  # A traced sequence gets it.
    accepted_predicted: int = 0  # These two count the verified nodes that came from its prediction.
    rejected_predicted: int = 0
    replica: int = 0


class CoreInfo(NamedTuple):
    """What a core has settled on."""

    max_model_len: int
    max_num_seqs: int
    kv_cache_tokens: int = 0
    longest_requests_at_once: int = 0  # The cache holds this many of max_model_len.
    proposers: tuple[str, ...] = ()  # These are their classes' names.
    draft_depth: int = 0
    remembers: bool = False  # The drafter learns from earlier requests.
    kernels: str = ""
    on_cpu: bool = True
    tensors: frozenset[str] = frozenset()  # These are the names of the target's.
    weight_bytes: int = 0  # These are the target's and the drafter's.
    step_bytes: int = 0  # On each device, a plain step reads this much of the weights.
    kv_layers: tuple[tuple[int, int | None], ...] = ()  # Each layer's bytes for a token on a device, and its window.
    drafter_class: str = ""  # This is the name of its weights' class.
    takes_predictions: bool = False
    adaptable_modules: Mapping[str, tuple[int, int]] = {}  # Each has its outputs and inputs.

    def kv_bytes_read(self, context: int) -> int:
        """On each device, a plain step reads this much of the cache for a request of this length."""
        return sum(size * min(context, window or context) for size, window in self.kv_layers)


class CoreLoad(NamedTuple):
    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0.0
    preemptions: int = 0  # These are counted since the core was built, as are the programs.
    programs: int = 0
    is_alive: bool = True
    restarts: int = 0
    replicas: tuple["CoreLoad", ...] = ()  # Where there are several, these are each one's own.


class MemoryUse(NamedTuple):
    state_bytes: int  # The pools and rows take these.
    peak_bytes: int


class Core(Protocol):
    """What the front end needs of a core. Only one thread calls it at a time."""

    info: CoreInfo

    def add(self, sequence: NewSequence) -> None: ...

    def abort(self, ids: Collection[int]) -> None:
        """No update follows for these sequences."""

    def step(self, show_compiling: bool) -> list[SequenceUpdate]: ...

    def take_lost(self) -> list[int]:
        """Returns the sequences that it has dropped since the last call. Each is to be added again, with its output."""

    def restart(self) -> None:
        """Drops every sequence, and whatever an interrupted call may have left half done."""

    def load(self) -> CoreLoad: ...

    def warmup(self, use_tqdm: bool) -> None: ...

    def finish_compiling(self) -> None:
        """Returns when the programs that earlier steps lacked are ready."""

    def reset_prefix_cache(self, recompute_running: bool) -> None: ...

    def reset_draft_history(self) -> None: ...

    def sleep(self, level: int) -> None:
        """Unfinished sequences keep their tokens, and are recomputed after waking."""

    def wake_up(self, parts: Collection[str]) -> None: ...

    def is_sleeping(self) -> bool: ...

    def check_ready(self) -> None:
        """Raises `EngineNotReadyError` unless a step can run."""

    def check_health(self) -> None:
        """Raises if it has nothing to run steps on, for now or for good. Any thread may call it: it never waits."""

    def check_weights(self, weights: Any, draft: bool) -> Mapping[str, Any]:
        """Returns what `update_weights` takes, or raises."""

    def update_weights(self, tensors: Mapping[str, Any], draft: bool) -> None:
        """Unfinished sequences keep their tokens, and are recomputed with the new weights."""

    def reload_weights(self) -> None: ...

    def lend_models(self, borrower: Callable[..., Any]) -> Any:
        """Returns `borrower(target, drafter, proposer)`, for which it frees its caches. Sequences are recomputed."""

    def enter_baseline(self) -> "Core":
        """Returns a core with the same weights and no drafter, which takes all calls until `leave_baseline`.

        There must be no sequences. A GPU has room for one KV cache, so this core frees its own meanwhile. Its drafter
        keeps what it has learned.
        """

    def leave_baseline(self) -> None:
        """Frees the baseline's state, and gives this core an empty KV cache again."""

    def run_largest_dummy_step(self) -> None: ...

    def memory_use(self) -> MemoryUse: ...

    def shutdown(self) -> None: ...


class LocalCore(Core, Protocol):
    """A core that runs in the caller's own process."""

    target_is_updated: bool  # Its weights are not the checkpoint's.

    def enter_baseline(self) -> "LocalCore": ...

    def compile_grammar(self, source: GrammarSource) -> Future[Any]:
        """While the result is held, `add` does not wait for this grammar."""
