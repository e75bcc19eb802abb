"""One prompt with its choices, and the outputs that a caller sees of it."""

import copy

from sdjax.core.scheduling.sequence import Request
from sdjax.outputs import CompletionOutput, RequestMetrics, RequestOutput
from sdjax.text.prompts import Prompt


class Job:
    def __init__(self, request_id: str, prompt: Prompt, requests: list[Request]) -> None:
        self.request_id, self.prompt, self.requests = request_id, prompt, requests
        self._readers = [_Reader(request) for request in requests]
        self._prompt_reported = False

    @property
    def finished(self) -> bool:
        return all(request.finished for request in self.requests)

    def news(self) -> RequestOutput | None:
        """What has come since the last call, if anything. So a first call after the end returns it all."""
        outputs = [output for reader in self._readers if (output := reader.news())]
        if not outputs:
            return None
        first, prompt_logprobs = self.requests[0], None
        if not self._prompt_reported and (first.finished or not first.scores_prompt):
            self._prompt_reported, prompt_logprobs = True, first.prompt_logprobs
        return RequestOutput(
            self.request_id,
            self.prompt.text,
            self.prompt.token_ids,
            prompt_logprobs,
            outputs,
            self.finished,
            self._metrics(),
            first.num_cached_tokens,
        )

    def _metrics(self) -> RequestMetrics:
        """The first choice's start, the last one's end, and the acceptance counts of all."""
        merged, every = copy.copy(self.requests[0].metrics), [request.metrics for request in self.requests]
        merged.last_token_time = max((one.last_token_time for one in every if one.last_token_time), default=None)
        merged.finished_time = max(one.finished_time or 0 for one in every) if self.finished else None
        if merged.spec_token_acceptance_counts is not None:
            counts = (one.spec_token_acceptance_counts for one in every if one.spec_token_acceptance_counts)
            merged.spec_token_acceptance_counts = [sum(level) for level in zip(*counts, strict=True)]
        return merged


class _Reader:
    """How much of a choice has been handed out."""

    def __init__(self, request: Request) -> None:
        self._request, self._tokens, self._characters, self._logprob, self._ended = request, 0, 0, 0.0, False
        self._steps = 0

    def news(self) -> CompletionOutput | None:
        request, start = self._request, self._tokens
        ids = request.tokens[request.prompt_length + start :]
        if self._ended or not (ids or request.finished):
            return None
        text = request.text()
        output = CompletionOutput(request.choice, text[self._characters :], ids)
        if request.logprobs is not None:
            output.logprobs = request.logprobs[start : start + len(ids)]
            for token, entry in zip(ids, output.logprobs, strict=True):
                self._logprob += entry[token].logprob
            output.cumulative_logprob = self._logprob
        if request.tracer:
            output.trace, self._steps = request.tracer.since(self._steps), len(request.tracer.steps)
        output.finish_reason, output.stop_reason = request.finish_reason, request.stop_reason
        self._tokens, self._characters, self._ended = start + len(ids), len(text), request.finished
        return output
