"""Finds where each token starts in a text, for the `text_offset` of a completion."""

from collections.abc import Sequence
from typing import Any

from sdjax.sampling_params import SamplingParams
from sdjax.text.detokenizer import Detokenizer, Vocabulary


class Offsets:
    """Finds the offsets of an output's tokens, by decoding them as the request itself does.

    The pieces of one character all start where that character does.
    """

    def __init__(self, vocabulary: Vocabulary, before: Sequence[int], params: SamplingParams) -> None:
        self._vocabulary = vocabulary
        self._length = 0
        self._detokenizer = Detokenizer(vocabulary, before, params)

    def of(self, tokens: Sequence[int]) -> list[int]:
        """Returns the offsets of the output's next tokens."""
        offsets = []
        for token in tokens:
            self._detokenizer.add([token], last=False)
            text = self._detokenizer.text
            spelling = self._vocabulary.spell(token)
            # Bytes that turn out to be no character are held back, and appear only now, before the token's own text.
            start = len(text) - len(spelling) if text.endswith(spelling) else 0
            offsets.append(max(self._length, start))
            self._length = len(text)
        return offsets


def offsets_in_text(tokenizer: Any, text: str, tokens: Sequence[int]) -> list[int] | None:
    """Returns the offsets of a prompt's tokens in its text, or None if the tokenizer cannot tell.

    The text may have been normalised or given a BOS.
    """
    if not tokenizer.is_fast:
        return None
    encoded = tokenizer(text, add_special_tokens=True, return_offsets_mapping=True, verbose=False)
    if encoded["input_ids"] != list(tokens):
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    offsets = []
    covered = 0
    for start, end in encoded["offset_mapping"]:
        # Some tokenizers leave a token's leading space out of its span, and an added BOS or EOS has none.
        offsets.append(min(start, covered) if start < end else covered)
        covered = max(covered, end)
    return offsets
