"""What a draft is expected to yield, as the merged proposer reports it with each draft."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

_PROB_BINS = (0.01, 0.03, 0.1, 0.2, 0.4, 0.6, 0.8)


class Forecast(NamedTuple):
    """Describes one draft. The arrays have an entry for each node, the likeliest first.

    After the draft's own nodes come any that were proposed but not chosen.
    """

    accept_probs: np.ndarray  # The node is accepted, with all its ancestors, with this probability.
    min_depths: np.ndarray  # The draft model has to go this deep to find it. It is 0 if a model-free drafter has it.
    model_free_probs: np.ndarray  # The model-free drafters alone give it this probability.
    depth: int  # The draft model went this deep. A tree's last level is missed if all its nodes were dropped.
    scope: Hashable = None
    guess: int = -1  # This is the draft model's likeliest first token, or -1 if it drafted none.

    @classmethod
    def unpack(cls, row: np.ndarray, scope: Hashable) -> "Forecast":
        accept_probs, min_depths, model_free_probs = row[:-2].reshape(3, -1)
        return cls(accept_probs, min_depths, model_free_probs, int(row[-1]), scope, int(row[-2]))

    def beside(self, predicted: Sequence[float]) -> "Forecast":
        """Returns the forecast with a prediction's nodes, which have these probabilities and need no draft model.

        The drafters' nodes are taken to count only where the prediction fails at once.
        """
        share = 1 - max(predicted, default=0)
        probs = np.concatenate([predicted, share * self.accept_probs])
        min_depths = np.concatenate([np.zeros(len(predicted)), self.min_depths])
        model_free_probs = np.concatenate([predicted, share * self.model_free_probs])
        best = np.argsort(-probs, kind="stable")[: len(self.accept_probs)]
        return self._replace(
            accept_probs=probs[best], min_depths=min_depths[best], model_free_probs=model_free_probs[best]
        )


def accept_probs_at(depth: int, forecasts: Sequence[Forecast]) -> np.ndarray:
    """Returns what the nodes of these drafts would have been worth if the draft model had stopped at this depth."""
    exists = np.stack([forecast.min_depths for forecast in forecasts]) <= depth
    probs = np.where(exists, np.stack([forecast.accept_probs for forecast in forecasts]), 0)
    if depth == 0:
        # The model-free drafters often have the right token among many, but only the draft model has told which.
        # Without it, nodes to which they give about the same probability look alike, and are worth their mean.
        had_draft_model = np.array([[forecast.depth > 0] for forecast in forecasts])
        informed = had_draft_model & (probs > 0)
        own_probs = np.stack([forecast.model_free_probs for forecast in forecasts])
        bins = np.digitize(own_probs[informed], _PROB_BINS)
        probs[informed] = np.bincount(bins, probs[informed])[bins] / np.bincount(bins)[bins]
    return probs
