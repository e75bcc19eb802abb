"""The sizes that the scheduler and the runner work within."""

import dataclasses
import functools

from sdjax.cache.pages import pages_for

_IDLE_SCOPES = 64  # Beside those that run, this many scopes keep what the drafter has learned for them.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DrafterLimits:
    """What the host needs to know of the drafter. The default is no drafter."""

    nodes: int = 0  # A draft has at most this many nodes.
    depth: int = 0
    branches: bool = False  # Its drafts are trees. Otherwise they are chains.
    takes_host_drafts: bool = False  # The standard rejection sampler can verify only what the drafter itself drew.
    scratch: int = 0  # It writes this many slots past a sequence's length.
    drafting_limit: int = 0  # A longer sequence gets no draft.
    prefill_limit: int = 2**30  # A longer sequence gets no draft prefill, and so only model-free drafts.
    pause_at: int | None = None  # Nothing is drafted while this many sequences run.
    absorbs: bool = False  # It needs a draft prefill of every committed token before it can draft.
    reads_features: bool = False  # It can take in a token only in the step that commits it.
    reads_cache: bool = False  # It attends to the target's KV cache.
    shares_prefixes: bool = True  # Otherwise it takes in every prompt from its start.
    sees_images: bool = False  # It has a vision tower of its own.
    observes: bool = False  # It learns from the target's logits.
    serves_one_scope: bool = False  # A part of it cannot keep scopes apart, and works only for that at index 0.
    planned_depth: int | None = None  # Under the planner, the draft model goes at most this deep.

    @functools.cached_property
    def prefills_below(self) -> int:
        """The length from which a sequence gets no draft prefill."""
        return min(self.drafting_limit, self.prefill_limit) if self.absorbs else 0

    def may_prefill(self, length: int) -> bool:
        """Returns whether a sequence of this length can get a draft prefill."""
        return length < self.prefills_below


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """An engine's sizes, which are fixed when it is built."""

    rows: int  # At most this many sequences run at once.
    tokens: int  # A step has at most this many.
    num_pages: int
    page_size: int
    max_model_len: int
    chunked: bool = True  # A prompt may be read over several steps.
    decode_tokens: int | None = None  # Decoding sequences take at most this many of a step's tokens.
    logprob_tokens: int = 256  # One launch on a GPU computes the logprobs of at most this many.
    drafter: DrafterLimits = DrafterLimits()
    window: int | None = None  # If the sliding layers free their pages, this is their widest window.
    window_pages: int = 0  # Their pools then have this many.
    saved_states: int = 0  # If the target has recurrent layers, the prefix cache has this many states of theirs.
    adapter_slots: int = 0  # This many LoRA adapters can run at once.
    adapter_rank: int = 0
    takes_images: bool = False
    whole_images: bool = False  # An image's tokens see each other, so no chunk may end among them.

    def window_pages_for(self, length: int, step_tokens: int) -> int:
        """Returns the most window pages that a sequence of this length holds, if steps in flight add `step_tokens`."""
        if not self.window:
            return 0
        return min(pages_for(length, self.page_size), 1 + pages_for(self.window + step_tokens, self.page_size))

    @property
    def longest_chunk(self) -> int:
        """The most tokens that a step can take of any prompt, if that is alone."""
        if self.window and self.window_pages < self.window_pages_for(self.max_model_len, self.tokens):
            return max(1, min(self.tokens, (self.window_pages - 1) * self.page_size - self.window))
        return self.tokens

    @property
    def scopes(self) -> int:
        """The number of scopes for which the drafter has room."""
        return self.rows + _IDLE_SCOPES

    @property
    def longest_held(self) -> int:
        """The longest sequence that the pools can hold, if it is alone."""
        length = self.num_pages * self.page_size
        return length if self.window_pages >= self.window_pages_for(length, 1) else self.window_pages * self.page_size

    @property
    def longest_requests_at_once(self) -> int:
        """The number of decoding sequences of max_model_len that the pools can hold."""
        count = self.num_pages // pages_for(self.max_model_len, self.page_size)
        if not self.window:
            return count
        return min(count, self.window_pages // self.decoding_window_pages(self.max_model_len))

    def decoding_window_pages(self, length: int) -> int:
        """Returns the most window pages that a decoding sequence holds, with two steps' drafts in flight."""
        return self.window_pages_for(length, 2 * (1 + self.drafter.nodes))

    @functools.cached_property
    def max_new_pages(self) -> int:
        """The most pages that a sequence gets in a step: for the tokens in flight, this step's, and a draft."""
        return pages_for(2 * (1 + self.drafter.nodes) + self.drafter.scratch, self.page_size)

    @functools.cached_property
    def max_decode_tokens(self) -> int:
        """The most tokens that decoding sequences have in a step. Drafts count among them, and shrink to fit."""
        return min(self.tokens, self.decode_tokens or self.tokens)

    @functools.cached_property
    def max_logits(self) -> int:
        """The most rows of logits in a step: one for each decoded token, and one at the end of each prompt."""
        return min(self.tokens, self.rows * (1 + self.drafter.nodes), self.max_decode_tokens + self.rows)

    @functools.cached_property
    def draft_prefill_tokens(self) -> int:
        """The most tokens of draft prefill in a step: its own, and the one sampled after each prompt."""
        return self.tokens + self.rows
