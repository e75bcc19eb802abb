"""Tells quickly whether a checkpoint's files are still the same, by samples of their contents."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

_PATTERNS = (
    *("config.json", "generation_config.json", "tokenizer*", "vocab.json", "merges.txt", "chat_template.*"),
    *("*.safetensors", "pytorch_model*.bin"),
)
_SAMPLES = 256  # Training changes nearly every weight, so this many places of a large file show it.
_SAMPLE_BYTES = 2**14


def model_files_in(folder: Path) -> list[Path]:
    """Returns a folder's files of settings, tokenizer and weights."""
    return sorted(file for pattern in _PATTERNS for file in folder.glob(pattern) if file.is_file())


def fingerprint(files: Iterable[Path]) -> str:
    """Returns a digest of samples of the files. One of up to 4 MiB is read whole."""
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        digest.update(b"%d\n" % size)
        with file.open("rb") as stream:
            for start in range(0, size, max(_SAMPLE_BYTES, -(-size // _SAMPLES))):
                stream.seek(start)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
