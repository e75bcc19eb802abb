"""What each sequence's accepted tokens are worth in a closed batch. No JAX.

A batch is closed if all of it comes from one call that waits for the whole, and nothing is queued. It needs as many
steps as its slowest sequence does, so drafts for the others cost time and save no step.
"""

import numpy as np

from sdjax.core.sequence import Sequence

_USUAL_OUTPUT = 128
# Two sequences are level if the tokens that they have left differ by less than some square roots of those tokens.
_LEVEL = 0.3  # It is this many where drafts gain nothing,
_LEVEL_PER_SPEEDUP = 4  # and more where they do, since long accepted runs soon change the order.
_OVERSHOOT = 0.25  # Among sequences that are level, this share of the accepted tokens only changes their order.


def tokens_to_a_stop(sequence: Sequence) -> int:
    """Returns how many more tokens it is expected to write if it has no limit: the usual, or as many again."""
    return max(_USUAL_OUTPUT, len(sequence.tokens) - sequence.prompt_length)


def is_one_call(sequences: list[Sequence]) -> bool:
    call = sequences[0].given.call
    return call is not None and all(sequence.given.call == call for sequence in sequences)


def worth_by_id(sequences: list[Sequence], shared: float, speedup: float) -> dict[int, float]:
    """Returns how much the tokens of each that takes drafts count. In an open batch they count 1.

    A token saves its sequence's own part of a step. It saves the `shared` part only if that sequence ends last.
    """
    last = chances_of_ending_last(sequences, speedup)
    saves_a_step = last * (1 - _OVERSHOOT * (1 - last))
    worth = 1 - shared + shared * len(sequences) * saves_a_step
    pairs = zip(sequences, worth.tolist(), strict=True)
    return {one.id: max(own, 1) if _is_guided(one) else own for one, own in pairs if one.speculates}


def _is_guided(sequence: Sequence) -> bool:
    """A prediction's tokens and those that a grammar forces are so sure that verifying them costs what it saves."""
    return bool(sequence.given.prediction) or sequence.given.grammar is not None


def chances_of_ending_last(sequences: list[Sequence], speedup: float) -> np.ndarray:
    left = np.array([sequence.limit - len(sequence.tokens) for sequence in sequences])
    can_stop = any(sequence.given.stop_ids or sequence.given.params.stop for sequence in sequences)
    to_a_stop = max(map(tokens_to_a_stop, sequences)) if can_stop else np.inf
    ascending = np.sort(left)
    running_total = np.cumsum([0, *_chances_in_order(ascending, to_a_stop)])

    # Sequences that are level share their chances.
    margin = (_LEVEL + _LEVEL_PER_SPEEDUP * (speedup - 1)) * np.sqrt(left)
    first = np.searchsorted(ascending, left - margin, side="left")
    end = np.searchsorted(ascending, left + margin, side="right")
    chances = (running_total[end] - running_total[first]) / (end - first)
    return chances / chances.sum()


def _chances_in_order(left: np.ndarray, to_a_stop: float) -> np.ndarray:
    """Takes the tokens left in ascending order. Any token may be a stop, with a chance of 1 in `to_a_stop`."""
    stopped = 1 - np.exp(-left / to_a_stop)  # A sequence has stopped by each of the limits with this chance.
    stopped_before = np.concatenate([[0], stopped[:-1]])
    eligible = np.arange(len(left), 0, -1)  # This many have at least as much left.

    # The batch ends at a sequence's limit if all the longer ones have stopped by then.
    at_its_limit = (1 - stopped) * stopped ** (eligible - 1)
    # Or else it ends with a stop between two limits, and that is as likely to be one eligible sequence's as another's.
    between_limits = stopped**eligible - stopped_before**eligible
    return at_its_limit + np.cumsum(between_limits / eligible)
