"""Turns the prompts and conversations that users pass into checked token ids."""

import dataclasses
import functools
import math
import reprlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sdjax._utils.checks import check_prompt
from sdjax.errors import PromptTooLongError
from sdjax.images import PromptImage
from sdjax.text import conversations
from sdjax.text.image_reader import Attachments, ImageReader, Piece, joined
from sdjax.text.templates import Placeholder
from sdjax.text.truncation import Side, Spared, cut

_MAX_SALT = 1024  # characters
_KEYS = frozenset({"prompt", "prompt_token_ids", "cache_salt", "multi_modal_data", "mm_processor_kwargs"})
_NO_IMAGES = Attachments()


class Client(NamedTuple):
    """Who has sent a prompt to a server."""

    key: str = ""  # A digest of the API key that it came with, if the server has keys.
    user: str = ""  # A digest of the user that it names.


@dataclasses.dataclass(frozen=True)
class Prompt:
    """A prompt that has been read and checked."""

    text: str | None
    token_ids: list[int]
    cache_salt: str | None = None  # Prompts share cached pages only if theirs are equal.
    client: Client | None = None  # None for the engine's owner.
    spared: Spared = dataclasses.field(default_factory=Spared)
    images: tuple[PromptImage, ...] = ()

    def salted(self, salt: Any) -> "Prompt":
        """Returns a copy with this `cache_salt`, which it checks."""
        if salt is not None and (not isinstance(salt, str) or not 0 < len(salt) <= _MAX_SALT):
            raise ValueError(f"cache_salt must be a string of 1 to {_MAX_SALT} characters")
        return dataclasses.replace(self, cache_salt=salt)


class PromptReader:
    """Checks and tokenizes prompts for one model.

    A method's `limit` is `truncate_prompt_tokens`, and its `side` is `truncation_side`.
    """

    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int,
        max_model_len: int,
        chat_template: str | None = None,
        images: ImageReader | None = None,
    ) -> None:
        self.images = images or ImageReader.blind()
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self._tokenizer = tokenizer
        self._chat_template = chat_template

    def read(self, prompt: Any, limit: int | None = None, side: Side | None = None) -> Prompt:
        """Reads a prompt in any form that `LLM.generate` takes."""
        if isinstance(prompt, Prompt):
            return prompt
        if isinstance(prompt, str):
            return self.read_text(prompt, add_special_tokens=True, limit=limit, side=side)
        if isinstance(prompt, Mapping):
            given = {key: value for key, value in prompt.items() if value is not None}
            if unknown := given.keys() - _KEYS:
                raise ValueError(f"prompt keys {sorted(map(str, unknown))} are not supported")
            salt = given.get("cache_salt")
            attached = Attachments.of(given.get("multi_modal_data", {}), given.get("mm_processor_kwargs"), str(salt))
            if attached.images:
                self.images.check_count(len(attached.images), "multi_modal_data")
            if "prompt_token_ids" in given:
                return self._checked(given.get("prompt"), given["prompt_token_ids"], limit, side, attached).salted(salt)
            if isinstance(given.get("prompt"), str):
                return self.read_text(given["prompt"], True, limit, side, attached).salted(salt)
        raise ValueError(
            f"a prompt is a string, {{'prompt': ...}} or {{'prompt_token_ids': [...]}}, not {reprlib.repr(prompt)}"
        )

    def read_chat(self, messages: Any, template_options: Mapping[str, Any], limit: int | None = None) -> Prompt:
        """Reads a conversation through the chat template."""
        text = self.render(messages, template_options)
        return self.read_text(text, add_special_tokens=False, limit=limit)  # The template writes any BOS.

    def read_turn(self, text: str, earlier: Sequence[str] = ()) -> Prompt:
        """Reads the text as a user's turn, if the model has a chat template. `earlier` has questions and answers."""
        texts = [*earlier, text]
        if not (self._chat_template or self.tokenizer.chat_template):
            return self.read("\n\n".join(texts))
        messages = [{"role": "assistant" if index % 2 else "user", "content": one} for index, one in enumerate(texts)]
        return self.read_chat(messages, {"add_generation_prompt": True})

    def render(
        self,
        messages: Any,
        template_options: Mapping[str, Any],
        complete: conversations.Complete | None = None,
        placeholder: Placeholder | None = None,
    ) -> str:
        """Returns a conversation's text, by the options' chat template, or else the engine's or the tokenizer's."""
        template = template_options.get("chat_template") or self._chat_template
        options = {**template_options, "chat_template": template}
        return conversations.render(self.tokenizer, messages, complete, placeholder, **options)

    def chat_template(self, template_options: Mapping[str, Any]) -> str:
        """Returns the text of the template that `render` would use, which is empty if there is none."""
        given = template_options.get("chat_template") or self._chat_template
        if not (given or self.tokenizer.chat_template):
            return ""
        return str(self.tokenizer.get_chat_template(given, template_options.get("tools")))

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise ValueError("there is no tokenizer (skip_tokenizer_init=True); pass {'prompt_token_ids': [...]}")
        return self._tokenizer

    @property
    def placeholder(self) -> Placeholder:
        """The text that stands for an image. The model must take images."""
        processor = self.images.processor
        token = self.tokenizer.convert_ids_to_tokens(processor.image_token_id)
        if not token or token not in processor.placeholder:
            raise ValueError(f"the tokenizer lacks the model's token for an image, as in {processor.placeholder}")
        return Placeholder(token, processor.placeholder)

    def encode(self, text: str, noun: str, add_special_tokens: bool) -> list[int]:
        """Returns the text's tokens. `noun` names the text in the error for invalid Unicode."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{noun} is not valid Unicode: character {error.start} is a lone surrogate") from None
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_with_images(self, text: str, add_special_tokens: bool, attached: Attachments) -> list[int]:
        """Returns a prompt's tokens with those of its images, however many they are."""
        ids = self.encode(text, "the prompt", add_special_tokens)
        if not attached.images:
            return ids
        return [token for piece in self._pieces(ids, attached, "right") for token in piece.token_ids]

    def read_text(
        self,
        text: str,
        add_special_tokens: bool,
        limit: int | None = None,
        side: Side | None = None,
        attached: Attachments = _NO_IMAGES,
    ) -> Prompt:
        """Reads a text. One that is far too long is refused, or cut, before time is spent on tokenizing it."""
        if not text:
            raise ValueError("the prompt is empty; give at least one token")
        kept = text
        # The first test spares usual prompts the search for the longest token.
        if len(text) > 8 * self.max_model_len and len(text) > self._most_characters:
            if limit is None:
                message = f"the prompt's {len(text)} characters cannot fit in max_model_len={self.max_model_len} tokens"
                fewest_tokens = math.ceil(len(text) * self.max_model_len / self._most_characters)
                raise PromptTooLongError(message, fewest_tokens, self.max_model_len)
            # The cut may change the tokens beside it, and those are dropped.
            kept = cut(text, 2 * self._most_characters, side)
            if attached.images:
                placeholder = self.placeholder.token
                self.images.check_placeholders(text.count(placeholder), attached)
                attached = attached._replace(images=cut(attached.images, kept.count(placeholder), side))
        added = self.encode("", "the prompt", add_special_tokens) if side else []
        return self._checked(text, self.encode(kept, "the prompt", add_special_tokens), limit, side, attached, added)

    def _checked(
        self,
        text: str | None,
        ids: Any,
        limit: int | None,
        side: Side | None,
        attached: Attachments,
        added: Sequence[int] = (),
    ) -> Prompt:
        """Returns the prompt, cut to its limit. That spares the `added` special tokens, if they fit."""
        count = self.max_model_len if limit == -1 else limit
        is_sequence = isinstance(ids, list | tuple) or getattr(ids, "ndim", 0) > 0
        if attached.images:
            return self._with_images(text, ids, count, side, attached, added)
        spared = Spared()
        if count and is_sequence and len(ids) > count:
            spared = Spared.of(ids, added if len(added) <= count else ())
            ids = spared.cut(ids, count, side) if any(spared) else cut(ids, count, side)
            text = None  # It is no longer the text of the tokens.
        return Prompt(text, check_prompt(ids, self.vocab_size, self.max_model_len), spared=spared)

    def _with_images(
        self,
        text: str | None,
        given: Any,
        count: int | None,
        side: Side | None,
        attached: Attachments,
        added: Sequence[int],
    ) -> Prompt:
        """Returns the prompt with its images' tokens, cut to `count`. An image that the cut would divide goes whole.

        No image is read once the prompt is full, so a long conversation costs no more than one that fits.
        """
        ids = check_prompt(given, self.vocab_size, sys.maxsize if count else self.max_model_len)
        ids = self.images.collapsed(ids, attached)
        spared = Spared.of(ids, added if count and len(added) <= count else ())
        own = spared.between(len(ids))
        kept: list[Piece] = []
        length = sum(spared)
        for piece in self._pieces(ids[own], attached, side):
            length += len(piece.token_ids)
            if count and length > count:
                if not kept:
                    raise ValueError(f"truncate_prompt_tokens={count} leaves no room for the prompt's image")
                text = None
                break
            kept.append(piece)
            if length > self.max_model_len:
                length += len(ids[own]) - len(kept)
                message = f"with its images, the prompt has at least {length} tokens, more than max_model_len="
                raise PromptTooLongError(f"{message}{self.max_model_len}; shorten it", length, self.max_model_len)
        in_order = kept if side == "right" else kept[::-1]
        tokens, images = joined([Piece(ids[: own.start]), *in_order, Piece(ids[own.stop :])])
        return Prompt(text, check_prompt(tokens, self.vocab_size, self.max_model_len), images=images)

    def _pieces(self, ids: list[int], attached: Attachments, side: Side | None) -> Iterator[Piece]:
        token = self.placeholder.token
        as_text = [one for half in (token[:1], token[1:]) for one in self.encode(half, "the prompt", False)]
        return self.images.pieces(ids, attached, as_text, side)

    @functools.cached_property
    def _most_characters(self) -> int:
        """The length of the longest text that could fit the context."""
        return self.max_model_len * max(map(len, self.tokenizer.get_vocab()))
