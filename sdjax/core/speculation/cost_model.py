"""What a step costs on this machine, learned from the steps that it runs. No JAX.

The time is linear in a few counts, and piecewise linear in the batch's tokens. A Kalman filter tracks the coefficients.
Its prior holds no constants of any machine: only that neighbouring sizes cost alike, and that speed drifts.
"""

from typing import Any, NamedTuple

import numpy as np

_KNOTS = np.array([1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 2**24], float)
_SPANS = np.diff(_KNOTS)
_SLOPES = slice(1, len(_KNOTS))
_NOISE = 0.08  # of one step's time
_DRIFT = 0.01  # of the machine's speed, from step to step
_OUTLIER = 2.0  # standard deviations, beyond which a time counts less


class StepLoad(NamedTuple):
    """A step's work. To ask for many steps' costs at once, the first two may be arrays."""

    tokens: Any  # that the target pays for, which on a GPU includes padding
    logits: Any
    context: float = 0  # cached tokens that it reads
    drafts: float = 0  # requests that are drafted for
    passes: float = 0  # through the drafter's network
    drafter_tokens: float = 0  # in those


class CostModel:
    def __init__(self) -> None:
        self.steps, self._at_knots = 0, np.zeros(len(_KNOTS))
        self._mean = self._rates = np.zeros(len(_KNOTS) + 6)
        self._covariance = self._prior = np.zeros((len(self._mean),) * 2)

    def seconds(self, load: StepLoad) -> Any:
        rates = self._rates
        rest = rates[-5:] @ _counts(load)
        return np.maximum(np.interp(load.tokens, _KNOTS, self._at_knots) + rates[-6] * load.logits + rest, 1e-9)

    def record(self, load: StepLoad, seconds: float) -> None:
        if not self.steps:
            self._covariance = self._prior = _prior(load, seconds)
        features = np.concatenate([[1], np.clip(load.tokens - _KNOTS[:-1], 0, _SPANS), [load.logits], _counts(load)])
        covariance = self._covariance + _DRIFT**2 * np.outer(self._mean, self._mean) + 1e-7 * self._prior
        expected, leverage = features @ self._mean, covariance @ features
        variance = features @ leverage + (_NOISE * (min(seconds, expected) if expected > 0 else seconds)) ** 2
        error = seconds - expected
        variance *= max(1, abs(error) / (_OUTLIER * np.sqrt(variance)))
        self._mean = self._mean + leverage * error / variance
        self._covariance = covariance - np.outer(leverage, leverage) / variance
        self._rates, self.steps = self._possible(), self.steps + 1
        self._at_knots = self._rates[0] + np.concatenate([[0], np.cumsum(self._rates[_SLOPES] * _SPANS)])

    def _possible(self) -> np.ndarray:
        """The likeliest coefficients of which none is negative. Clipping alone would forget what has been measured."""
        held = np.zeros(len(self._mean), bool)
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
    """In units of the first step, which may have been all reading of weights, or all arithmetic."""
    token, octaves = seconds / first.tokens, np.log2(_KNOTS[:-1])
    lone = np.sqrt(seconds * token)  # between the least and the most that a step of one token can take
    deviations = [seconds, *[token] * len(octaves), token / 5, lone / 20, lone / 10, token / 3, seconds / 4, token / 2]
    correlation = np.eye(len(deviations))
    correlation[_SLOPES, _SLOPES] = np.exp(-np.abs(octaves[:, None] - octaves[None, :]) / 8)
    return correlation * np.outer(deviations, deviations)
