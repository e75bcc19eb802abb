"""What a step costs on this machine, learned from the steps that it runs.

The time is linear in a few counts, and piecewise linear in the batch's tokens. A Kalman filter tracks the coefficients.
Its prior holds no constants of any machine: only that neighbouring sizes cost alike, and that speed drifts.
"""

from typing import Any, NamedTuple

import numpy as np

_KNOTS = np.array([1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 2**24], float)
_SPANS = np.diff(_KNOTS)
# The coefficients are a step of one token, a slope between each two knots, a row of logits, and each of `_counts`.
_SLOPES = slice(1, len(_KNOTS))
_LOGITS = len(_KNOTS)
_COUNTS = slice(_LOGITS + 1, _LOGITS + 6)

_NOISE = 0.08  # One step's time is off by this share.
_DRIFT = 0.01  # The machine's speed changes by this share from step to step.
_OUTLIER = 2.0  # A time counts less if it is off by more than this many standard deviations.


class StepLoad(NamedTuple):
    """A step's work. To ask for many steps' costs at once, the first two may be arrays."""

    tokens: Any  # The target pays for these, which on a GPU includes padding.
    logits: Any
    context: float = 0  # It reads this many cached tokens.
    drafts: float = 0  # This many requests are drafted for.
    passes: float = 0  # The draft model runs this many times,
    drafter_tokens: float = 0  # over this many tokens in all.


class CostModel:
    def __init__(self) -> None:
        self.steps = 0
        self._mean = np.zeros(_COUNTS.stop)
        self._covariance = self._prior = np.zeros((_COUNTS.stop, _COUNTS.stop))
        self._rates = self._mean  # These are the coefficients that predictions use.
        self._at_knots = np.zeros(len(_KNOTS))

    def seconds(self, load: StepLoad) -> Any:
        """Returns the time that a step is expected to take."""
        tokens = np.interp(load.tokens, _KNOTS, self._at_knots)
        others = self._rates[_LOGITS] * load.logits + self._rates[_COUNTS] @ _counts(load)
        return np.maximum(tokens + others, 1e-9)

    def record(self, load: StepLoad, seconds: float) -> None:
        """Updates the coefficients with a step's measured time."""
        if not self.steps:
            self._covariance = self._prior = _prior(load, seconds)
        self.steps += 1
        spans = np.clip(load.tokens - _KNOTS[:-1], 0, _SPANS)
        features = np.concatenate([[1], spans, [load.logits], _counts(load)])
        covariance = self._covariance + _DRIFT**2 * np.outer(self._mean, self._mean) + 1e-7 * self._prior

        expected = features @ self._mean
        error = seconds - expected
        leverage = covariance @ features
        noise = _NOISE * (min(seconds, expected) if expected > 0 else seconds)
        variance = features @ leverage + noise**2
        variance *= max(1, abs(error) / (_OUTLIER * np.sqrt(variance)))
        self._mean = self._mean + leverage * error / variance
        self._covariance = covariance - np.outer(leverage, leverage) / variance

        self._rates = self._non_negative()
        self._at_knots = self._rates[0] + np.concatenate([[0], np.cumsum(self._rates[_SLOPES] * _SPANS)])

    def _non_negative(self) -> np.ndarray:
        """Returns the likeliest coefficients of which none is negative. Clipping would forget what was measured."""
        held = np.zeros(len(self._mean), bool)  # These are held at zero.
        rates = self._mean
        while (negative := (rates < 0) & ~held).any():
            held |= negative
            among = self._covariance[np.ix_(held, held)]
            pull = np.linalg.solve(among + 1e-9 * np.diag(among.diagonal()), self._mean[held])
            rates = self._mean - self._covariance[:, held] @ pull
        return np.maximum(rates, 0)


def _counts(load: StepLoad) -> np.ndarray:
    return np.array([load.context / 1000, load.drafts > 0, load.drafts, load.passes, load.drafter_tokens], float)


def _prior(first: StepLoad, seconds: float) -> np.ndarray:
    """Returns the first covariance, in units of a first step that may have been all reading, or all arithmetic."""
    token = seconds / first.tokens
    lone = np.sqrt(seconds * token)  # This lies between the least and the most that a step of one token can take.
    octaves = np.log2(_KNOTS[:-1])
    deviations = [seconds, *[token] * len(octaves), token / 5, lone / 20, lone / 10, token / 3, seconds / 4, token / 2]
    correlation = np.eye(len(deviations))
    correlation[_SLOPES, _SLOPES] = np.exp(-np.abs(octaves[:, None] - octaves[None, :]) / 8)
    return correlation * np.outer(deviations, deviations)
