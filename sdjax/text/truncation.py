"""Cuts a prompt down to `truncate_prompt_tokens`."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

Side = Literal["left", "right"]  # This end is cut off.


class Spared(NamedTuple):
    """How many special tokens at each end of a prompt are kept when its text is cut."""

    before: int = 0
    after: int = 0

    @classmethod
    def of(cls, ids: Sequence[int], added: Sequence[int]) -> "Spared":
        """Returns where the tokens that a tokenizer has `added` to a text stand among its `ids`."""
        before = next((place for place, token in enumerate(added) if token != ids[place]), len(added))
        return cls(before, len(added) - before)

    def between(self, length: int) -> slice:
        """Returns the place of the text's own tokens, in a prompt of this length."""
        return slice(self.before, length - self.after)

    def cut(self, ids: Any, count: int, side: Side | None) -> list[int]:
        """Returns `count` of the tokens, the spared ones included."""
        text = self.between(len(ids))
        return [*ids[: text.start], *cut(ids[text], count - sum(self), side), *ids[text.stop :]]


def cut(items: Any, count: int, side: Side | None) -> Any:
    """Returns `count` of the tokens or characters. With no side, they are the last."""
    return items[:count] if side == "right" else items[max(0, len(items) - count) :]
