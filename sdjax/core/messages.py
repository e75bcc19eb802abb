"""The messages between the front end and a core. They are plain data, which can cross to another process."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from sdjax.images import PromptImage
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

    digest: bytes  # A hash of the values, so each version of an adapter has its own.
    factors: Mapping[str, tuple[np.ndarray, np.ndarray]]  # Each module's A, and its B times the scale.


class NewSequence(NamedTuple):
    """A sequence for a core to run: one choice for one prompt."""

    id: int
    prompt: Sequence[int]
    limit: int  # It ends at this length, the prompt included.
    params: SamplingParams
    seed: int
    choice: int = 0
    eos_ids: frozenset[int] = frozenset()
    stop_ids: frozenset[int] = frozenset()  # These include the EOS ids, unless those are ignored.
    bad_words: BadWords | None = None  # The words that the host keeps out of the text.
    bad_tokens: Sequence[Sequence[int]] = ()  # Their usual tokens, which the device bans in drafts too.
    salt: bytes | None = b""  # Sequences with the same salt share pages. None shares nothing.
    scope: Scope = b""
    grammar: GrammarSource | None = None
    scores_prompt: bool = False
    output: Sequence[int] = ()  # After a restart, it goes on from these tokens.
    thinking_budget: ThinkingBudget | None = None
    prediction: Sequence[int] = ()
    adapter: Adapter | None = None  # The salt includes its digest.
    images: Sequence[PromptImage] = ()  # They are in the order of their places.


class DraftRecord(NamedTuple):
    """A sequence's draft as a step found it, and what the step made of it. The default is no draft."""

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()  # The root is -1.
    probs: Sequence[float] = ()
    odds: Sequence[Sequence[float]] = ()  # Each proposer's probability for each node, or 0 if not its own.
    verified: int = 0  # How many nodes, from the first on, went through the target.
    path: Sequence[int] = ()  # The nodes that were accepted.


class Start(NamedTuple):
    """What became of a sequence's prompt."""

    scheduled_time: float
    cached_tokens: int
    prompt_logprobs: list[TokenLogprobs | None] | None = None


class Finish(NamedTuple):
    """How a sequence has ended."""

    reason: str  # One of "stop", "length" or "abort".
    stop_reason: int | str | None = None
    text: str | None = None  # After a stop string, this is the whole output, cut there.
    error: str | None = None  # If the engine itself has aborted it, this says why.
    exception: Exception | None = None  # If the caller's own code has failed, `LLM` raises this.


@dataclasses.dataclass(slots=True)
class SequenceUpdate:
    """What one step added to one sequence."""

    id: int
    tokens: list[int]
    decoded: bool = True  # False for the step that ends a prompt.
    nodes: int = 0  # The draft nodes that were verified.
    accepted: int = 0  # Those of them that were accepted.
    emitted: int = 1  # The tokens that the step yielded before a stop trimmed them.
    start: Start | None = None  # The first update has it.
    finish: Finish | None = None  # The last update has it.
    logprobs: list[TokenLogprobs] | None = None
    draft: DraftRecord | None = None  # A traced sequence gets it.
    accepted_predicted: int = 0  # These two count the verified nodes that came from its prediction.
    rejected_predicted: int = 0
    replica: int = 0
    corrected: bool = False  # A rejected node ended the accepted path, and not a lack of verified ones.


class CoreInfo(NamedTuple):
    """The limits and sizes that a core has settled on, and what its model and drafter are."""

    max_model_len: int
    max_num_seqs: int
    kv_cache_tokens: int = 0
    longest_requests_at_once: int = 0  # The cache holds this many of max_model_len.
    proposers: tuple[str, ...] = ()  # The names of their classes.
    draft_depth: int = 0
    remembers: bool = False  # The drafter learns from earlier requests.
    kernels: str = ""
    disabled_kernels: frozenset[str] = frozenset()  # These operations of the target failed their check.
    on_cpu: bool = True
    tensors: frozenset[str] = frozenset()  # The names of the target's tensors.
    weight_bytes: int = 0  # Of the target and the drafter together.
    step_bytes: int = 0  # On each device, a plain step reads this much of the weights.
    kv_layers: tuple[tuple[int, int | None], ...] = ()  # Each layer's bytes for a token on a device, and its window.
    drafter_class: str = ""  # The class name of the drafter's model.
    takes_predictions: bool = False
    takes_images: bool = False
    max_image_tokens: int | None = None  # If a step has to take an image whole, none may have more tokens.
    adaptable_modules: Mapping[str, tuple[int, int]] = {}  # The outputs and inputs of each.

    def kv_bytes_read(self, context: int) -> int:
        """Returns how much of the cache a plain step reads on each device, for a request of this length."""
        return sum(size * min(context, window or context) for size, window in self.kv_layers)


class CoreLoad(NamedTuple):
    """A core's gauges and counters at one moment."""

    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0.0
    preemptions: int = 0  # Since the core was built, as are the programs.
    programs: int = 0
    is_alive: bool = True
    restarts: int = 0
    replicas: tuple["CoreLoad", ...] = ()  # Each replica's own load, if there are replicas.


class MemoryUse(NamedTuple):
    """The memory that a core takes on a device."""

    state_bytes: int  # What the pools and rows take.
    peak_bytes: int


class Core(Protocol):
    """What the front end needs of a core to run sequences. Only one thread calls it at a time.

    All else is a control call, which goes by name through `LLMEngine._rpc` to a method of `EngineCore`, in this
    process or in every replica. A new one needs only that method and its caller.

    Control calls:
        warmup(use_tqdm): Compiles every program that later steps can need.
        finish_compiling(): Waits for the programs that earlier steps lacked.
        reset_prefix_cache(recompute_running), reset_draft_history(): Empty what earlier sequences have left.
        sleep(level), wake_up(parts): Unfinished sequences keep their tokens, and are recomputed after waking.
        check_weights(weights, draft): Returns what `update_weights` takes, or raises.
        update_weights(tensors, draft), reload_weights(): Unfinished sequences keep their tokens, and are recomputed
            with the new weights.
        lend_models(borrower): Returns `borrower(target, drafter, proposer)`, for which it frees its caches.
            Sequences are recomputed.
        enter_baseline(): Returns a core with the same weights and no drafter, which takes all calls until
            `leave_baseline`. A router returns None, and takes them itself. There must be no sequences. A GPU has
            room for one KV cache, so this core frees its own meanwhile. Its drafter keeps what it has learned.
        leave_baseline(): Frees the baseline's state, and gives this core an empty KV cache again.
        run_largest_dummy_step(): Runs the step that needs the most memory.
        memory_use(): Returns a `MemoryUse`.
    """

    info: CoreInfo

    def add(self, sequence: NewSequence) -> None:
        """Queues a sequence."""

    def abort(self, ids: Collection[int]) -> None:
        """Ends these sequences. No update follows for them."""

    def step(self, show_compiling: bool) -> list[SequenceUpdate]:
        """Runs a step, and returns the updates that are ready."""

    def take_lost(self) -> list[int]:
        """Returns the sequences that it has dropped since the last call. Each is to be added again, with its output."""

    def restart(self) -> None:
        """Drops every sequence, and whatever an interrupted call may have left half done."""

    def load(self) -> CoreLoad:
        """Returns how busy it is."""

    def is_sleeping(self) -> bool:
        """Returns whether any of `PARTS` is asleep."""

    def check_ready(self) -> None:
        """Raises `EngineNotReadyError` unless a step can run."""

    def check_health(self) -> None:
        """Raises if it has nothing to run steps on, for now or for good. Any thread may call it: it never waits."""

    def shutdown(self) -> None:
        """Frees all that it holds."""
