"""Decoders as Flax NNX modules. `families/` reads configs, `layers/` has the modules, and `loading/` the files."""

from sdjax.models.config import DecoderConfig
from sdjax.models.decoder import Decoder
from sdjax.models.loading.checkpoint import Checkpoint
from sdjax.models.loading.loader import load_model

__all__ = ["Checkpoint", "Decoder", "DecoderConfig", "load_model"]
