"""Notices a drafter that is almost never right. A wrongly loaded one still gives the right text, only no sooner."""

import logging

logger = logging.getLogger(__name__)

NO_GUESS = -1  # The drafter made an empty draft, as it does when its logits are not finite.
# A drafter is reported once it has made the least number of drafts, and so many more for each that was right.
_LEAST_DRAFTS = 64
_DRAFTS_PER_HIT = 16
_HITS_TO_PASS = 16  # So the verdict comes within 304 drafts.
_MOST_CLAIMED_STEPS = 400  # Steps may yield no draft to judge, as when replies are one token long.


class AcceptanceWatch:
    """Counts how many of a drafter's first drafts begin with the target's token, until it has a verdict.

    Args:
        name: The drafter's checkpoint. With none there is nothing to watch.
        causes: What to suspect if the drafter fails, in words.
    """

    def __init__(self, name: str | None = None, causes: str = "") -> None:
        self._name = name
        self._causes = causes
        self.restart()

    def restart(self) -> None:
        """Starts afresh, as for new weights."""
        self.is_open = self._name is not None
        self._drafts = 0
        self._hits = 0
        self._claimed_steps = 0
        self._guesses: dict[int, tuple[int, int]] = {}  # By row, these are a sequence's id and its guessed next token.

    def claim_step(self) -> bool:
        """Returns whether a paused drafter is to run for one more step, because it is heading for a report."""
        is_suspicious = self.is_open and self._drafts > _DRAFTS_PER_HIT * self._hits
        if not is_suspicious or self._claimed_steps == _MOST_CLAIMED_STEPS:
            return False
        self._claimed_steps += 1
        return True

    def note_guess(self, row: int, sequence_id: int, token: int) -> None:
        """Takes the first token of a new draft. `note_token` judges it, whether or not the draft is verified."""
        self._guesses[row] = sequence_id, token

    def note_token(self, row: int, sequence_id: int, token: int) -> None:
        """Takes the first token that a step has added to a sequence."""
        owner, guess = self._guesses.pop(row, (None, NO_GUESS))
        if owner == sequence_id:
            self.record(guess == token)

    def record(self, is_hit: bool) -> None:
        """Takes whether a draft began with the target's token."""
        if not self.is_open:
            return
        self._drafts += 1
        self._hits += is_hit
        has_failed = self._drafts >= _LEAST_DRAFTS + _DRAFTS_PER_HIT * self._hits
        self.is_open = not has_failed and self._hits < _HITS_TO_PASS
        if has_failed:
            logger.warning(
                "The drafter %s began only %d of its first %d drafts with the target's token. "
                "The text is right, but comes no sooner. Likely causes: %s.",
                *(self._name, self._hits, self._drafts, self._causes),
            )


def likely_causes(reads_features: bool, dtype: str, rounding: str | None) -> str:
    """Returns in words why such a drafter may fail, the likeliest cause first."""
    causes = ["its activations overflow in float16"] if dtype == "float16" else []
    if reads_features:
        causes.append("it was trained for another target or fine-tune")
        causes.append("its config names other layers of the target, or another rope, than it was trained with")
    else:
        causes.append("it is of another family or has another tokenizer than the target")
    causes.append("the text, its language or its chat template is unlike what it was trained on")
    if rounding:
        causes.append(
            f'rounding to {rounding} has spoilt it, which "quantization": "none" in speculative_config avoids'
        )
    return "; ".join(causes)
