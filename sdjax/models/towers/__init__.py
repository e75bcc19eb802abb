"""Vision towers, which turn an image's tiles into embeddings for a text model. There is one file for each."""

from sdjax.models.towers.loader import TowerBytes, load_tower, tower_bytes
from sdjax.models.towers.tower import Tower
from sdjax.models.vision_spec import VisionSpec

__all__ = ["Tower", "TowerBytes", "VisionSpec", "load_tower", "tower_bytes"]
