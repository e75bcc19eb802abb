"""Writes a model as a copy of the checkpoint that it came from, with its own weights in place of the old ones.

So the names and the layout are those that transformers and sdjax already read, and whatever sdjax does not load,
such as a vision tower, is kept.
"""

import dataclasses
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from sdjax.models.checkpoint import INDEX, PICKLES, Checkpoint
from sdjax.models.expert_names import pieces_of, stack_name
from sdjax.models.named import NamedWeights
from sdjax.models.stored import list_tensors

_WHOLE = "model.safetensors"


@dataclasses.dataclass(frozen=True)
class Origin:
    """All are equal, so that models of one architecture are the same kind of pytree wherever they came from."""

    checkpoint: Checkpoint | None = dataclasses.field(default=None, compare=False)


def save(model: NamedWeights, origin: Origin, folder: str | os.PathLike[str]) -> None:
    """Files are moved into the folder only when all are written, so it may be the origin's own."""
    checkpoint = origin.checkpoint
    if checkpoint is None or checkpoint.is_prequantized:
        raise ValueError("save_pretrained needs a model that load_model read from a checkpoint that is not quantised")
    folder = Path(folder).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            scratch = Path(temporary)
            _write_weights(model, checkpoint, scratch)
            _write_settings(checkpoint, model.dtype.name, scratch)
            outdated = [name for name in _earlier_weights(folder) if not (scratch / name).exists()]
            for file in [path for path in scratch.rglob("*") if path.is_file()]:
                target = folder / file.relative_to(scratch)
                target.parent.mkdir(exist_ok=True)
                file.replace(target)
            for name in outdated:
                (folder / name).unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot save the model in {folder}: {error}") from error


def _earlier_weights(folder: Path) -> set[str]:
    """Returns the names of an earlier save's files, which would hide the new weights or be read beside them."""
    shards = (Checkpoint(folder).weight_map() or {}).values()
    return {_WHOLE, INDEX, *(name for name in shards if Path(name).name == name and name.endswith(".safetensors"))}


def _write_weights(model: NamedWeights, checkpoint: Checkpoint, folder: Path) -> None:
    tensors, files = model.tensors(), checkpoint.weight_files(PICKLES)
    unwritten = set(tensors)

    def new_values(stored: str) -> np.ndarray | None:
        name = model.own_name(stored) or ""
        if name in tensors:
            unwritten.discard(name)
            return _narrowed(np.asarray(tensors[name]), model.dtype)
        if (stack := stack_name(name)) is None or stack not in tensors:
            return None
        unwritten.discard(stack)
        pieces = pieces_of(stack, tensors[stack].shape)
        by_piece = np.asarray(tensors[stack]).reshape(len(pieces), *pieces[name])
        return by_piece[list(pieces).index(name)].astype(model.dtype)

    weight_map: dict[str, str] = {}
    total = 0
    for number, file in enumerate(files, 1):
        name = _WHOLE if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        shard = {}
        for stored, entry in list_tensors(file).items():
            values = new_values(stored)
            if values is not None and values.shape != entry.shape:
                raise ValueError(f"{stored} has shape {entry.shape} in {checkpoint}, but the model's is {values.shape}")
            shard[stored] = np.array(entry.load() if values is None else values, order="C", copy=None)
        safetensors.numpy.save_file(shard, folder / name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, name)
        total += sum(values.nbytes for values in shard.values())
    if unwritten:
        raise ValueError(f"{checkpoint} has no place for the model's {min(unwritten)}; name one of the same shape")
    if len(files) > 1:
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _narrowed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A CPU holds small tensors in float32. A few of them need that in any model, and keep it."""
    narrow = values.astype(dtype)
    return narrow if values.ndim > 1 or np.array_equal(narrow, values) else values


def _write_settings(checkpoint: Checkpoint, dtype: str, folder: Path) -> None:
    def retyped(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name != "torch_dtype"} | {"dtype": dtype}

    fields = retyped(checkpoint.fields())
    if isinstance(fields.get("text_config"), dict):
        fields["text_config"] = retyped(fields["text_config"])
    _write_json(folder / "config.json", fields)
    _write_json(folder / "generation_config.json", checkpoint.generation_config())
    if checkpoint.has_tokenizer():
        checkpoint.tokenizer().save_pretrained(folder)


def _write_json(file: Path, fields: dict[str, Any]) -> None:
    file.write_text(json.dumps(fields, indent=2) + "\n")
