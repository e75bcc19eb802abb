"""Rotary position embeddings, with the scalings that stretch a model's context."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sdjax.platform.control import once

Settings = Mapping[str, Any]
Positions = Int[Array, "*axes tokens"]  # Only a multimodal rope takes three axes.


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    magnitude: float  # It scales queries and keys alike.
    max_length: int
    fields: Settings = dataclasses.field(default_factory=dict, compare=False)  # These say it in a config.json.
    axes: tuple[int, ...] = ()  # In a multimodal rope, each pair follows the time (0), the row (1) or the column (2).

    @classmethod
    def from_settings(cls, settings: Settings, head_size: int, max_positions: int) -> "Rope":
        """Builds the rope that a config's `rope_parameters` describe."""
        kind = settings.get("rope_type", "default")
        if kind not in _SCALINGS:
            raise ValueError(f"rope type {kind!r} is not supported; the supported types are {', '.join(_SCALINGS)}")
        if settings.get("partial_rotary_factor", 1.0) != 1.0 and kind != "proportional":
            raise ValueError(f"partial_rotary_factor={settings['partial_rotary_factor']} is not supported")
        plain = float(settings["rope_theta"]) ** (-np.arange(0, head_size, 2) / head_size)
        frequencies, magnitude, max_length = _SCALINGS[kind](plain, settings, max_positions)
        if not np.isfinite(frequencies).all():
            raise ValueError(f"the rope settings {dict(settings)} give frequencies that are not finite")
        fields: dict[str, Any] = {"max_position_embeddings": max_positions, "rope_parameters": dict(settings)}
        # Programs that are older than `rope_parameters` read these two.
        fields["rope_theta"] = settings["rope_theta"]
        if kind != "default":
            fields["rope_scaling"] = dict(settings)
        return cls(tuple(frequencies.tolist()), magnitude, int(max_length), fields)

    def switched_off(self) -> "Rope":
        """Returns the rope of a layer that has none. It turns nothing."""
        settings = {"rope_type": "proportional", "rope_theta": 1.0, "partial_rotary_factor": 0.0}
        return Rope.from_settings(settings, 2 * len(self.frequencies), self.max_length)

    def interleaving(self, sections: Sequence[int]) -> "Rope":
        """Returns a multimodal rope whose pairs take the axes in turn. Row and column stop after their sections."""
        pairs = range(len(self.frequencies))
        return dataclasses.replace(self, axes=tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in pairs))

    def angles(self, positions: Positions, head_size: int | None = None) -> Float[Array, "2 tokens 1 half"]:
        """Returns the cosines and sines for these positions. A larger head's other pairs do not turn."""
        by_pair = positions[:, None] if positions.ndim == 1 else positions[np.array(self.axes)].T
        angle = by_pair.astype(jnp.float32)[:, None, :] * np.array([[self.frequencies]], np.float32)
        cos, sin = jnp.cos(angle) * self.magnitude, jnp.sin(angle) * self.magnitude
        still = head_size // 2 - len(self.frequencies) if head_size else 0
        if still:
            padding = ((0, 0), (0, 0), (0, still))
            cos, sin = jnp.pad(cos, padding, constant_values=1), jnp.pad(sin, padding)
        return jnp.stack([cos, sin])

    def shared_angles(self, positions: Positions, head_size: int) -> Float[Array, "2 tokens 1 half"]:
        """Returns `angles` in a form that XLA cannot compute again in each layer."""
        return once(lambda flat: self.angles(flat.reshape(positions.shape), head_size), positions.reshape(-1))


_Scaled = tuple[np.ndarray, float, float]  # These are the frequencies, the magnitude and the context's length.


def _default(plain: np.ndarray, settings: Settings, max_positions: int) -> _Scaled:
    return plain, 1.0, max_positions


def _linear(plain: np.ndarray, settings: Settings, max_positions: int) -> _Scaled:
    return plain / settings["factor"], 1.0, max_positions * settings["factor"]


def _proportional(plain: np.ndarray, settings: Settings, max_positions: int) -> _Scaled:
    """Turns only the fastest pairs, each as it would if all did."""
    turning = int(settings.get("partial_rotary_factor", 1.0) * len(plain))
    return np.where(np.arange(len(plain)) < turning, plain, 0) / settings.get("factor", 1.0), 1.0, max_positions


def _llama3(plain: np.ndarray, settings: Settings, max_positions: int) -> _Scaled:
    """Slows the pairs that turn few times over the original context, and keeps those that turn often."""
    turns = settings["original_max_position_embeddings"] * plain / (2 * math.pi)
    kept = np.interp(turns, [settings["low_freq_factor"], settings["high_freq_factor"]], [0, 1])
    return plain * (kept + (1 - kept) / settings["factor"]), 1.0, max_positions


def _yarn(plain: np.ndarray, settings: Settings, max_positions: int) -> _Scaled:
    """Scales as llama3 does, but blends by the pair's index, and sharpens attention (Peng et al. 2023)."""
    original, pairs = settings["original_max_position_embeddings"], len(plain)
    factor = settings.get("factor") or max_positions / original

    def pair_with(turns: float) -> float:
        return pairs * math.log(original / (2 * math.pi * turns), settings["rope_theta"])

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    fast, slow = pair_with(settings.get("beta_fast") or 32), pair_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - fast) / (slow - fast or 1e-3), 0, 1)

    magnitude = settings.get("attention_factor")
    if magnitude is None:
        over, under = settings.get("mscale"), settings.get("mscale_all_dim")
        magnitude = sharpening(over) / sharpening(under) if over and under else sharpening(1)
    return plain * (1 - slowed + slowed / factor), float(magnitude), max(max_positions, original * factor)


_SCALINGS: dict[str, Callable[[np.ndarray, Settings, int], _Scaled]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "proportional": _proportional,
}
