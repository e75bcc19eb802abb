"""One choice for one prompt, as the core knows it. Only the scheduler and its KV cache manager write it."""

import array
import hashlib

from sdjax.core.messages import Finish, NewSequence, TokenLogprobs
from sdjax.core.scheduler_output import ImageStretch, Needs
from sdjax.images import PromptImage, keys_between
from sdjax.text.stops import StopFinder


class Sequence:
    """`tokens` holds only what has been read back. The device may be up to `in_flight` tokens further on."""

    def __init__(self, given: NewSequence, stops: StopFinder | None = None, allows_drafts: bool = True) -> None:
        params = given.params
        self.given = given
        self.id = given.id
        self.limit = given.limit
        self.prompt_length = len(given.prompt)
        self.images_end = given.images[-1].end if given.images else 0
        constrained = any(one is not None for one in (given.grammar, given.thinking_budget, given.bad_words))
        filtered = params.is_filtered or params.has_logits_processors or constrained
        named = tuple(params.logprob_token_ids or ())
        self.needs = Needs(filtered, constrained, params.trace, params.logprobs, params.prompt_logprobs, named)
        self.speculates = params.speculate and allows_drafts and given.limit > self.prompt_length + 1

        self.tokens = [*given.prompt, *given.output]
        self.prompt_logprobs: list[TokenLogprobs | None] | None = [None] if given.scores_prompt else None
        self.finish: Finish | None = None
        self._stops = stops
        if stops:
            for token in given.output:
                stops.add(token, last=False)

        self.scheduled_time: float | None = None
        self.cached_tokens = 0  # The prefix cache had this many when it was first scheduled.
        self.has_reported = False

        # These hold while it has a row.
        self.row = -1
        self.adapter_slot = -1
        self.scope_index = 0
        self.prefill_left = 0  # No launched step has taken these tokens yet.
        self.in_flight = 0
        self.draft_prefilled = 0  # Launched steps give the draft model this many tokens. It is kept up to `images_end`.

        # These are the KV cache manager's.
        self.pages: list[int] = []
        self.slots = 0  # Those pages hold this many tokens.
        self.room = 0  # This many tokens have room in every group of layers.
        self.cached_pages = 0  # The prefix cache has been offered this many pages.
        self.drafted_pages = 0  # This many of those are filled in the drafter's pool too.
        self._page_hashes: list[bytes] = []

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length

    @property
    def prefilled(self) -> int:
        """The position at which its next chunk starts."""
        return len(self.tokens) - self.prefill_left

    @property
    def longest(self) -> int:
        """The greatest length that it can have on the device and still be running."""
        length = len(self.tokens) + self.in_flight
        return length if length < self.limit else self.limit - 1

    def stretch(self, start: int, end: int) -> ImageStretch:
        """Returns this part of its prompt. It shares embeddings with those with which it shares pages."""
        owner = self.id if self.given.salt is None else self.given.salt
        return ImageStretch(self.row, start, end, self.given.images, owner)

    def image_across(self, cut: int) -> PromptImage | None:
        """Returns the image that has tokens both before this position and from it on, if there is one."""
        return next((placed for placed in self.given.images if placed.start < cut < placed.end), None)

    def page_hashes(self, count: int, page_size: int) -> list[bytes]:
        """Returns the hashes of its first `count` pages. Each covers the salt, tokens and images up to its end."""
        hashes = self._page_hashes
        for index in range(len(hashes), count):
            previous = hashes[-1] if hashes else self.given.salt or b""
            start, end = index * page_size, (index + 1) * page_size
            content = array.array("i", self.tokens[start:end]).tobytes()
            if start < self.images_end:
                content += keys_between(self.given.images, start, end)
            hashes.append(hashlib.blake2b(previous + content, digest_size=20).digest())
        return hashes[: max(0, count)]

    def append(self, tokens: list[int]) -> list[int]:
        """Takes a step's tokens up to the first stop, as if each had come alone. Returns those that it took."""
        stop_ids = self.given.stop_ids
        if not self._stops and len(self.tokens) + len(tokens) < self.limit and stop_ids.isdisjoint(tokens):
            self.tokens += tokens
            return tokens
        for count, token in enumerate(tokens, 1):
            self.tokens.append(token)
            self.finish = self._finish_at(token)
            if self.finish:
                return tokens[:count]
        return tokens

    def _finish_at(self, token: int) -> Finish | None:
        """Returns why it ends with this token, if it does. A stop outranks the length limit."""
        given = self.given
        if token in given.stop_ids:
            is_eos = token in given.eos_ids and (given.grammar is not None or not given.params.ignore_eos)
            return Finish("stop", None if is_eos else token)
        is_last = len(self.tokens) >= self.limit
        if self._stops and (stop := self._stops.add(token, is_last)):
            return Finish("stop", stop.string, stop.text)
        return Finish("length") if is_last else None
