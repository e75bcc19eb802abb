"""What the scheduler works within, and what it decides."""

import dataclasses
from typing import NamedTuple

from sdjax.cache.allocator import pages_for
from sdjax.core.scheduling.planner import Choice
from sdjax.core.scheduling.sequence import Request

_FIXED = Choice(lookups=False)


@dataclasses.dataclass(frozen=True)
class Limits:
    rows: int
    tokens: int  # in one step
    num_pages: int
    page_size: int
    max_model_len: int
    chunked: bool = True
    decode_tokens: int | None = None  # of a step's tokens, the most that decoding requests take, if not all
    nodes: int = 0  # in one draft; 0 with no speculation
    scratch: int = 0  # slots past a request's length that its drafter writes
    drafting_limit: int = 0  # the longest request that gets a draft
    absorbing_limit: int = 2**30  # and whose tokens are absorbed, if that is less
    rest_at: int | None = None  # no drafting while this many requests run
    absorbs: bool = False  # the drafter has to take in every committed token before it can draft
    reads_features: bool = False  # and can do so only in the step that commits it
    observes: bool = False  # it learns from the logits
    planned_depth: int | None = None  # under the planner: how deep the drafter that absorbs can go, or 0

    @property
    def max_new_pages(self) -> int:
        """What a request can gain in one step: room for the unread step's tokens, this one's, and the next draft."""
        return pages_for(2 * (1 + self.nodes) + self.scratch, self.page_size)

    @property
    def max_decode_tokens(self) -> int:
        """In one step, drafts included. They shrink to fit."""
        return min(self.tokens, self.decode_tokens or self.tokens)

    @property
    def max_logits(self) -> int:
        """In one step: one for each decoded token, and one at the end of each prompt."""
        return min(self.tokens, self.rows * (1 + self.nodes), self.max_decode_tokens + self.rows)

    @property
    def absorb_tokens(self) -> int:
        """In one step. A drafter also takes in the token that is sampled after each prompt."""
        return self.tokens + self.rows

    def may_absorb(self, request: Request) -> bool:
        return self.absorbs and len(request.tokens) < min(self.drafting_limit, self.absorbing_limit)


class Admission(NamedTuple):
    request: Request
    cached: int  # tokens whose pages it shares
    absorbed: int  # how many of those are in the drafter's pool too


@dataclasses.dataclass(slots=True)
class Work:
    request: Request
    count: int  # the most tokens it has in the batch
    logits: int  # how many of them are sampled from, which also bounds the tokens it gains
    decodes: bool
    new_pages: list[int]
    scores_prompt: bool = False
    allowance: int = 0  # the most tokens that its drafter absorbs
    lag: int = 0  # the most that this leaves unabsorbed
    drafts: bool = False  # whether the step ends by drafting for it
    deep: bool = False  # also with the drafter that absorbs
    gained: int = 0  # tokens, once the step has been read


@dataclasses.dataclass
class Plan:
    admitted: list[Admission]
    work: list[Work]
    choice: Choice = _FIXED  # the planner's
