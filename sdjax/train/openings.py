"""How the conversations that a target writes begin: with a user's prompts, or with an empty turn for it to fill."""

import functools
import hashlib
import itertools
import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sdjax._utils.prompt_files import Record, read_records
from sdjax.config import Name
from sdjax.text.prompts import PromptReader
from sdjax.train.tasks import random_task

logger = logging.getLogger(__name__)

_HELD_OUT = 24
_PLACEHOLDER = "<sdjax:message>"


class Opening(NamedTuple):
    number: int  # seeds its samples
    tokens: list[int]
    boilerplate: int  # how many of them are the template's, and not worth learning
    handover: list[int] | None = None  # if the target writes the user's turn first: what ends it and opens the answer
    turn_lengths: tuple[int, int] | None = None  # The conversation is at least and at most this long at the handover.


class Openings:
    """An endless, numbered sequence of openings. The first `held_out` never come again."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Collection[int], file: Name | None, room: int) -> None:
        self._reader = PromptReader(tokenizer, vocab_size, 2**24)
        self._file, self._room = file, room
        self._before, self._after = self._template(eos_ids)
        if max(len(self._before), len(self._after)) > room // 2:
            raise ValueError(f"the chat template takes {len(self._before + self._after)} tokens; raise max_length")
        self.held_out, self._count, self.source = _HELD_OUT, 0, "written by the target"
        if file is not None:
            self._survey(Path(file))

    def starting_at(self, number: int) -> Iterator[Opening]:
        if self._file is None:
            return map(self._empty_turn, itertools.count(number))
        return itertools.starmap(self._opening, enumerate(self._records(self._file, number), number))

    def _empty_turn(self, number: int) -> Opening:
        """Returns an opening whose user's turn the target writes.

        Left to itself a model asks much the same every time, so most turns begin with a random word. Every other turn
        is a task that comes with a text, if there is room for one.
        """
        words = self._first_words
        rng = np.random.default_rng(number)
        first = [words[int(len(words) * rng.random() ** 2)]] if words and number % 4 else []  # low ids are common
        if self._after and first and number % 2:
            task = random_task(rng, self._reader.tokenizer.decode(first).strip())
            tokens = self._before + self._reader.encode(task.lead, "a task", False)
            handover = self._reader.encode(task.tail, "a task", False) + self._after
            room = self._room - len(handover)
            if len(tokens) < room:
                lengths = min(len(tokens) + task.least_tokens, room), min(len(tokens) + task.most_tokens, room)
                return Opening(number, tokens, len(self._before), handover, lengths)
        return Opening(number, self._before + first, len(self._before), self._after)

    @functools.cached_property
    def _first_words(self) -> list[int]:
        tokenizer = self._reader.tokenizer
        spellings = tokenizer.convert_ids_to_tokens(range(min(len(tokenizer), self._reader.vocab_size)))
        return [token for token, text in enumerate(spellings) if re.fullmatch("▁?[A-Z][a-z]*", text or "")]

    def _records(self, file: Name, number: int) -> Iterator[Record]:
        """Yields the file's records from this number on, and goes round again without the held-out ones."""
        if number >= self._count:
            number = self.held_out + (number - self._count) % (self._count - self.held_out)
        while True:
            count = 0
            for count, record in enumerate(read_records(file), 1):
                if count > number:
                    yield record
            if count != self._count:
                raise ValueError(f"{file} has changed during the run; put it back, and run again to resume")
            number = self.held_out

    def _opening(self, number: int, record: Record) -> Opening:
        tokens = self._encode(record)
        if len(tokens) > self._room:  # the end holds the question, or at least the template's cue to answer
            tokens = tokens[: self._room // 2] + tokens[-(self._room // 2) :]
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(tokens, self._before, strict=False))
        return Opening(number, tokens, sum(1 for _ in shared))

    def _encode(self, record: Record) -> list[int]:
        try:
            if isinstance(record.prompt, str):
                return self._reader.read_turn(record.prompt).token_ids
            messages = list(record.prompt)
            while len(messages) > 1 and isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant":
                messages.pop()  # the target gives its own answer
            return self._reader.read_chat(messages, {"add_generation_prompt": True}).token_ids
        except ValueError as error:
            raise ValueError(f"{record.place}: {error}") from error

    def _survey(self, file: Path) -> None:
        """Counts and hashes the file's records, so that a bad one is found now and not an hour into the run."""
        if file.exists() and not file.is_file():
            raise ValueError(f"{file} must be an ordinary file, since it is read more than once")
        digest, long = hashlib.sha256(), 0
        for record in read_records(file):
            tokens = self._encode(record)
            digest.update(repr(record.prompt).encode())  # not its tokens: a template may hold the date
            self._count += 1
            long += len(tokens) > self._room
        if self._count < 2:
            raise ValueError(f"{file} holds one prompt; at least two are needed, since one is held out")
        if long:
            logger.warning("%d prompts lose their middle to fit in %d tokens; see max_length", long, self._room)
        self.held_out = min(_HELD_OUT, max(1, self._count // 10))
        self.source = f"{self._count} from a file ({digest.hexdigest()[:12]})"

    def _template(self, eos_ids: Collection[int]) -> tuple[list[int], list[int]]:
        """Returns the tokens before and after a user's message. With no template, a text just begins."""
        reader = self._reader
        if not reader.tokenizer.chat_template:
            start = reader.tokenizer.bos_token_id
            return [min(eos_ids, default=0) if start is None else start], []
        text = reader.read_turn(_PLACEHOLDER).text or ""
        before, _, after = text.partition(_PLACEHOLDER)
        return reader.encode(before, "the template", False) or [0], reader.encode(after, "the template", False)
