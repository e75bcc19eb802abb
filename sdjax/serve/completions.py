"""POST /v1/completions."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from sdjax.frontend.engine_thread import Placed
from sdjax.outputs import CompletionOutput, RequestOutput
from sdjax.sampling_params import SamplingParams
from sdjax.serve.errors import Refusal
from sdjax.serve.generation import Context, Entry, Generation, finite, likeliest_first
from sdjax.serve.protocol import CompletionRequest
from sdjax.serve.replies import Choice, CompletionChoice, CompletionLogprobs
from sdjax.text.offsets import Offsets, offsets_in_text
from sdjax.text.prompts import Prompt


@dataclasses.dataclass
class _Written:
    """What has been sent of one choice's text."""

    offsets: Offsets | None
    echoed: int  # The output begins after this many characters.
    characters: int = 0


class Completion(Generation):
    ID_PREFIX = "cmpl"
    WHOLE = CHUNK = "text_completion"

    def __init__(self, body: bytes, context: Context) -> None:
        self._request = request = CompletionRequest.parse(body, context.models)
        self._written: dict[int, _Written] = {}
        prompt = request.prompt
        if not isinstance(prompt, str | list):
            raise Refusal(400, "prompt must be a string, a list of token ids, or a list of either", "prompt")
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)

        own = {"logprobs": request.logprobs, "max_tokens": max(1, request.max_tokens)}
        if request.echo and request.logprobs is not None:
            if request.prompt_logprobs not in (None, request.logprobs):
                raise Refusal(400, "with echo, prompt_logprobs must equal logprobs", "prompt_logprobs")
            own["prompt_logprobs"] = request.logprobs
        super().__init__(request, context, list(prompt) if several else [prompt], own)

    def _read(self, given: Any, keep_last: int | None) -> Prompt:
        reader = self._context.inputs.reader
        if isinstance(given, str):
            return reader.read_text(given, self._request.add_special_tokens, keep_last)
        return reader.read({"prompt_token_ids": given}, keep_last)

    def _shows_prompt(self) -> bool:
        return self._request.echo or super()._shows_prompt()

    def _choices(self, outputs: Placed) -> Iterator[Choice]:
        if not self._request.max_tokens:  # The engine always samples one token.
            for _, result in outputs:
                result.outputs = list(map(_without_tokens, result.outputs))
        return super()._choices(outputs)

    def _choice(self, index: int, result: RequestOutput, output: CompletionOutput, is_first: bool) -> Choice:
        echoes = self._request.echo and is_first
        echo = self._prompt_text(result) if echoes else ""
        text = echo + output.text
        if self._params.logprobs is None:
            return CompletionChoice(index=index, text=text, logprobs=None)

        if is_first:
            decoder = Offsets(self._vocabulary, result.prompt_token_ids, self._params) if self._vocabulary else None
            self._written[index] = _Written(decoder, len(echo))
        written = self._written[index]
        written.characters += len(text)

        scores = self._scores.get(index // self._params.n, []) if echoes else []
        pairs = list(zip(result.prompt_token_ids, scores, strict=False))
        offsets = self._prompt_offsets(result)[: len(pairs)] if pairs else []
        pairs += zip(output.token_ids, output.logprobs or (), strict=False)
        in_output = written.offsets.of(output.token_ids) if written.offsets else [0] * len(output.token_ids)
        offsets += [written.echoed + offset for offset in in_output]
        if output.finished():  # A stop string may have cut the last tokens off.
            offsets = [min(offset, written.characters) for offset in offsets]
        logprobs = CompletionLogprobs(
            tokens=[self._spell(token) for token, _ in pairs],
            token_logprobs=[finite(entry[token]) if entry else None for token, entry in pairs],
            top_logprobs=[self._by_spelling(entry) if entry else None for _, entry in pairs],
            text_offset=offsets,
        )
        return CompletionChoice(index=index, text=text, logprobs=logprobs)

    def _prompt_text(self, result: RequestOutput) -> str:
        return result.prompt or (self._vocabulary.decode(result.prompt_token_ids) if self._vocabulary else "")

    def _prompt_offsets(self, result: RequestOutput) -> list[int]:
        tokens = result.prompt_token_ids
        if self._vocabulary is None:
            return [0] * len(tokens)
        offsets = offsets_in_text(self._vocabulary.tokenizer, result.prompt, tokens) if result.prompt else None
        return offsets or Offsets(self._vocabulary, [], SamplingParams(skip_special_tokens=False)).of(tokens)

    def _by_spelling(self, entry: Entry) -> dict[str, float]:
        """Of tokens that are spelled alike, it keeps the likeliest."""
        found: dict[str, float] = {}
        for token in likeliest_first(entry):
            found.setdefault(self._spell(token), finite(entry[token]))
        return found


def _without_tokens(output: CompletionOutput) -> CompletionOutput:
    reason = "abort" if output.finish_reason == "abort" else "length"
    return CompletionOutput(output.index, "", [], logprobs=[], finish_reason=reason, error=output.error)
