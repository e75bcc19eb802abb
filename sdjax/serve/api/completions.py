"""POST /v1/completions."""

import dataclasses
from typing import Any

from pydantic import Field

from sdjax.sampling_params import SamplingParams
from sdjax.serve.api.choices import ChoicesBody, ChoicesWriter, finite, likeliest_first, speller
from sdjax.serve.encoding import Json
from sdjax.serve.errors import Refusal
from sdjax.serve.events import Delta, Logprobs
from sdjax.serve.generation import Generation, ParsedRequest
from sdjax.text.offsets import Offsets, offsets_in_text


class CompletionBody(ChoicesBody):
    """The body of a request to /v1/completions."""

    prompt: str | list[Any]  # It is text, token ids, or a list of either. The library checks the items.
    max_tokens: int = Field(16, ge=0)  # With 0, the prompt is only scored.
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True


def parse(body: CompletionBody) -> ParsedRequest:
    """Returns the request. With `echo`, its logprobs also cover the prompt."""
    sampling = {"logprobs": body.logprobs, "max_tokens": max(1, body.max_tokens)}
    if body.echo and body.logprobs is not None:
        if body.sampling.get("prompt_logprobs") not in (None, body.logprobs):
            raise Refusal(400, "with echo, prompt_logprobs must equal logprobs", "prompt_logprobs")
        sampling["prompt_logprobs"] = body.logprobs
    has_several = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
    prompts = list(body.prompt) if has_several else [body.prompt]
    returns_prompt = body.echo or body.return_token_ids
    scores_only = body.max_tokens == 0
    return ParsedRequest(
        body, prompts, sampling, body.response_format, body.add_special_tokens, returns_prompt, scores_only
    )


def writer(body: CompletionBody, generation: Generation) -> ChoicesWriter:
    """Returns the writer for the request's reply."""
    return ChoicesWriter(body, generation, "text_completion", _Texts(body, generation).describe, has_one_prompt=False)


@dataclasses.dataclass
class _Sent:
    """What has been sent of one choice's text."""

    offsets: Offsets | None
    echoed: int  # The output begins after this many characters.
    characters: int = 0


class _Texts:
    """Describes each delta as text, with the logprobs and offsets of its tokens."""

    def __init__(self, body: CompletionBody, generation: Generation) -> None:
        self._echoes = body.echo
        self._prompts = generation.prompts
        self._params = generation.params
        self._vocabulary = generation.vocabulary
        self._spell = speller(body, generation)
        self._sent: dict[int, _Sent] = {}  # This is by choice.

    def describe(self, delta: Delta) -> Json:
        echo = self._prompt_text(delta) if self._echoes and delta.is_first else ""
        logprobs = None if self._params.logprobs is None else self._logprobs(delta, len(echo))
        return {"text": echo + delta.output.text, "logprobs": logprobs}

    def _logprobs(self, delta: Delta, echoed: int) -> Json:
        output, prompt = delta.output, delta.result.prompt_token_ids
        if delta.is_first:
            decoder = Offsets(self._vocabulary, prompt, self._params) if self._vocabulary else None
            self._sent[delta.choice] = _Sent(decoder, echoed)
        sent = self._sent[delta.choice]
        sent.characters += echoed + len(output.text)

        scores = delta.prompt_logprobs if self._echoes and delta.is_first else []
        pairs = list(zip(prompt, scores, strict=False))[self._echoed(delta)]
        offsets = self._prompt_offsets(delta)[: len(pairs)] if pairs else []
        pairs += zip(output.token_ids, output.logprobs or (), strict=False)
        in_output = sent.offsets.of(output.token_ids) if sent.offsets else [0] * len(output.token_ids)
        offsets += [sent.echoed + offset for offset in in_output]
        if output.finished():  # A stop string may have cut the last tokens off.
            offsets = [min(offset, sent.characters) for offset in offsets]
        return {
            "tokens": [self._spell(token) for token, _ in pairs],
            "token_logprobs": [finite(logprobs[token]) if logprobs else None for token, logprobs in pairs],
            "top_logprobs": [self._by_spelling(token, logprobs) if logprobs else None for token, logprobs in pairs],
            "text_offset": offsets,
        }

    def _echoed(self, delta: Delta) -> slice:
        """Returns the place of the prompt's tokens that are echoed, which are all but those that a cut has spared."""
        prompt = self._prompts[delta.choice // self._params.n]
        return prompt.spared.between(len(prompt.token_ids))

    def _prompt_text(self, delta: Delta) -> str:
        tokens = delta.result.prompt_token_ids[self._echoed(delta)]
        return delta.result.prompt or (self._vocabulary.decode(tokens) if self._vocabulary else "")

    def _prompt_offsets(self, delta: Delta) -> list[int]:
        """Returns where each of the prompt's tokens begins in its echo."""
        result = delta.result
        tokens = result.prompt_token_ids[self._echoed(delta)]
        if self._vocabulary is None:
            return [0] * len(tokens)
        offsets = offsets_in_text(self._vocabulary.tokenizer, result.prompt, tokens) if result.prompt else None
        return offsets or Offsets(self._vocabulary, [], SamplingParams(skip_special_tokens=False)).of(tokens)

    def _by_spelling(self, chosen: int, logprobs: Logprobs) -> dict[str, float]:
        """Returns the logprobs by their tokens' text, with the chosen token's first.

        Of tokens that are spelled alike, the likeliest stays.
        """
        found: dict[str, float] = {}
        for token in likeliest_first(logprobs):
            found.setdefault(self._spell(token), finite(logprobs[token]))
        spelling = self._spell(chosen)
        return {spelling: found[spelling]} | found
