"""From the engine's outputs to OpenAI's replies, whole or in chunks."""

import abc
import math
import secrets
import time
from collections.abc import Iterator
from typing import Any

from sdjax.outputs import CompletionOutput, Logprob, RequestOutput
from sdjax.params import SamplingParams
from sdjax.serve.driver import News
from sdjax.serve.reading import Order
from sdjax.text.detokenizer import Vocabulary
from sdjax.text.offsets import Offsets, offsets_in_text

_NEVER = -9999.0  # JSON has no infinity
_Json = dict[str, Any]


class Reply(abc.ABC):
    _PREFIX: str
    _OBJECTS: tuple[str, str]  # of a whole reply, and of a chunk

    def __init__(self, order: Order, model: str, vocabulary: Vocabulary | None) -> None:
        self._order, self._vocabulary = order, vocabulary
        self._params = order.checked.params
        self._head = {
            "id": f"{self._PREFIX}-{secrets.token_hex(12)}",
            "object": self._OBJECTS[order.stream],
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()  # choices
        self._prompt_logprobs: dict[int, Any] = {}  # by job, as are the cached tokens
        self._cached: dict[int, int] = {}
        self._written = 0

    def whole(self, news: News) -> _Json:
        choices = sorted(self._choices(news), key=lambda choice: choice["index"])
        return self._around(choices) | {"usage": self._usage()}

    def chunks(self, news: News) -> Iterator[_Json]:
        for choice in self._choices(news):
            usage = {"usage": self._usage() if self._order.running_usage else None} if self._order.usage else {}
            yield self._around([choice]) | usage

    def last_chunks(self) -> list[_Json]:
        return [self._head | {"choices": [], "usage": self._usage()}] * self._order.usage

    @abc.abstractmethod
    def _content(self, index: int, result: RequestOutput, output: CompletionOutput, scores: Any, first: bool) -> _Json:
        """`scores` are the prompt's logprobs, and `first` says that nothing of this choice has been sent."""

    def _around(self, choices: list[_Json]) -> _Json:
        return self._head | {"choices": choices}

    def _choices(self, news: News) -> Iterator[_Json]:
        for place, result in news:
            self._cached[place] = result.num_cached_tokens
            scores = self._prompt_logprobs[place] = result.prompt_logprobs or self._prompt_logprobs.get(place)
            for output in result.outputs:
                if self._order.scores_only:  # the engine always samples one token
                    reason = "abort" if output.finish_reason == "abort" else "length"
                    output = CompletionOutput(output.index, "", [], None, [], reason)
                index = place * self._params.n + output.index
                first, self._written = index not in self._begun, self._written + len(output.token_ids)
                self._begun.add(index)
                choice = {"index": index, **self._content(index, result, output, scores, first)}
                choice |= {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
                if self._order.token_ids:
                    choice["token_ids"] = output.token_ids
                    choice |= {"prompt_token_ids": result.prompt_token_ids} if first else {}
                if first and scores and self._order.prompt_logprobs:
                    choice["prompt_logprobs"] = [entry and _by_id(entry) for entry in scores]
                yield choice

    def _usage(self) -> _Json:
        prompts = sum(len(prompt.token_ids) for prompt in self._order.prompts)
        return {
            "prompt_tokens": prompts,
            "completion_tokens": self._written,
            "total_tokens": prompts + self._written,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
        }

    def _spell(self, token: int) -> str:
        return self._vocabulary.spell(token) if self._vocabulary else f"token_id:{token}"


class Completion(Reply):
    _PREFIX, _OBJECTS = "cmpl", ("text_completion", "text_completion")

    def __init__(self, order: Order, model: str, vocabulary: Vocabulary | None) -> None:
        super().__init__(order, model, vocabulary)
        self._offsets: dict[int, Offsets] = {}  # These three are by choice.
        self._echoed: dict[int, int] = {}
        self._sent: dict[int, int] = {}

    def _content(self, index: int, result: RequestOutput, output: CompletionOutput, scores: Any, first: bool) -> _Json:
        echoes = self._order.echo and first
        echo = self._prompt_text(result) if echoes else ""
        text = echo + output.text
        if self._params.logprobs is None:
            return {"text": text, "logprobs": None}
        pairs = list(zip(result.prompt_token_ids, scores or (), strict=False)) if echoes else []
        offsets = self._prompt_offsets(result)[: len(pairs)] if pairs else []
        pairs += zip(output.token_ids, output.logprobs or (), strict=False)
        start = self._echoed.setdefault(index, len(echo))
        offsets += [start + offset for offset in self._output_offsets(index, result, output)]
        self._sent[index] = self._sent.get(index, 0) + len(text)
        if output.finished():  # A stop string may have cut the last tokens off.
            offsets = [min(offset, self._sent[index]) for offset in offsets]
        logprobs = {
            "tokens": [self._spell(token) for token, _ in pairs],
            "token_logprobs": [entry and _finite(entry[token]) for token, entry in pairs],
            "top_logprobs": [entry and self._by_spelling(entry) for _, entry in pairs],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _prompt_text(self, result: RequestOutput) -> str:
        return result.prompt or (self._vocabulary.decode(result.prompt_token_ids) if self._vocabulary else "")

    def _prompt_offsets(self, result: RequestOutput) -> list[int]:
        tokens = result.prompt_token_ids
        if self._vocabulary is None:
            return [0] * len(tokens)
        offsets = offsets_in_text(self._vocabulary.tokenizer, result.prompt, tokens) if result.prompt else None
        return offsets or Offsets(self._vocabulary, [], SamplingParams(skip_special_tokens=False)).of(tokens)

    def _output_offsets(self, index: int, result: RequestOutput, output: CompletionOutput) -> list[int]:
        if self._vocabulary is None:
            return [0] * len(output.token_ids)
        if index not in self._offsets:
            self._offsets[index] = Offsets(self._vocabulary, result.prompt_token_ids, self._params)
        return self._offsets[index].of(output.token_ids)

    def _by_spelling(self, entry: dict[int, Logprob]) -> dict[str, float]:
        """Of tokens that are spelled alike, the likeliest."""
        found: dict[str, float] = {}
        for token in _ranked(entry):
            found.setdefault(self._spell(token), _finite(entry[token]))
        return found


class Chat(Reply):
    _PREFIX, _OBJECTS = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _content(self, index: int, result: RequestOutput, output: CompletionOutput, scores: Any, first: bool) -> _Json:
        message = ({"role": "assistant"} if first else {}) | {"content": output.text}
        logprobs = None
        if output.logprobs is not None:
            pairs = zip(output.token_ids, output.logprobs, strict=True)
            logprobs = {"content": [self._token(token, entry) | self._top(entry) for token, entry in pairs]}
        return {"delta" if self._order.stream else "message": message, "logprobs": logprobs}

    def _around(self, choices: list[_Json]) -> _Json:
        """There is one prompt, so what is said of it stands beside the choices."""
        names = ("prompt_token_ids", "prompt_logprobs")
        return {name: one.pop(name) for one in choices for name in names if name in one} | super()._around(choices)

    def _token(self, token: int, entry: dict[int, Logprob]) -> _Json:
        text = self._spell(token)
        data = self._vocabulary.bytes_of(token) if self._vocabulary else text.encode()
        return {"token": text, "logprob": _finite(entry[token]), "bytes": list(data)}

    def _top(self, entry: dict[int, Logprob]) -> _Json:
        return {"top_logprobs": [self._token(token, entry) for token in _ranked(entry)[: self._params.logprobs]]}


def _ranked(entry: dict[int, Logprob]) -> list[int]:
    return sorted(entry, key=lambda token: -_finite(entry[token]))


def _finite(value: Logprob) -> float:
    return value.logprob if math.isfinite(value.logprob) else _NEVER


def _by_id(entry: dict[int, Logprob]) -> _Json:
    return {
        str(token): {"logprob": _finite(one), "rank": one.rank, "decoded_token": one.decoded_token}
        for token, one in entry.items()
    }
