"""Writes a model as a copy of the checkpoint that it came from, with its own weights in place of the old ones.

So the names and the layout are those that transformers and sdjax already read, and whatever sdjax does not load,
such as a vision tower, is kept.
"""

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from sdjax._utils.files import flush_to_disk
from sdjax.models.loading.checkpoint import INDEX, PICKLES, Checkpoint
from sdjax.models.loading.expert_names import pieces_of, stack_name
from sdjax.models.loading.stored import list_tensors
from sdjax.models.named import NamedWeights

_WHOLE = "model.safetensors"
_SHARD = re.compile(r"model(-v\d+)?-\d{5}-of-\d{5}\.safetensors")
_SCRATCH = ".saving"


@dataclasses.dataclass(frozen=True)
class Origin:
    """The checkpoint that a model came from.

    All are equal, so that models of one architecture are the same kind of pytree wherever they came from.
    """

    checkpoint: Checkpoint | None = dataclasses.field(default=None, compare=False)


def save(model: NamedWeights, origin: Origin, folder: str | os.PathLike[str]) -> None:
    """Writes the model into a folder. Files move there only when all are written, so it may be the origin's own."""
    checkpoint = origin.checkpoint
    if checkpoint is None or checkpoint.is_prequantized:
        raise ValueError("save_pretrained needs a model that load_model read from a checkpoint that is not quantised")
    folder = Path(folder).expanduser()
    scratch = folder / _SCRATCH
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _held(folder):
            shutil.rmtree(scratch, ignore_errors=True)  # A save that was killed has left it.
            scratch.mkdir()
            try:
                earlier = _weight_files_in(folder)
                _write_weights(model, checkpoint, scratch, taken=earlier)
                _write_settings(checkpoint, model.dtype.name, scratch)
                is_origin = os.path.isdir(checkpoint.name) and folder.samefile(checkpoint.name)
                _move_in(scratch, folder, earlier, is_origin)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot save the model in {folder}: {error}") from error


@contextlib.contextmanager
def _held(folder: Path) -> Iterator[None]:
    """Locks the folder, so that two saves into it take turns."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # NFS locks no folders.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _move_in(scratch: Path, folder: Path, earlier: set[str], is_origin: bool) -> None:
    """Moves the new files in. At every moment the folder is the old checkpoint or the new one, to transformers too.

    New shards have names of their own, so a single rename switches the weights: that of the index or the whole file.
    Another model's weights and settings cannot be switched together. Then config.json is absent in between.
    """
    names = [path.relative_to(scratch).as_posix() for path in scratch.rglob("*") if path.is_file()]
    for name in names:
        flush_to_disk(scratch / name)
    settings = [name for name in names if name != INDEX and not name.endswith(".safetensors")]
    is_same_model = is_origin or all(_says_the_same(scratch / name, folder / name) for name in settings)
    outdated = earlier.difference(names)

    def move(*moved: str) -> None:
        for name in moved:
            (folder / name).parent.mkdir(exist_ok=True)
            (scratch / name).replace(folder / name)

    move(*(name for name in names if name.endswith(".safetensors") and name != _WHOLE))
    if not is_same_model:
        (folder / "config.json").unlink(missing_ok=True)
    move(_WHOLE if _WHOLE in names else INDEX)
    if _WHOLE in outdated:  # It outranks an index.
        (folder / _WHOLE).unlink()
    move(*sorted(settings, key=lambda name: name == "config.json"))
    for name in outdated:
        (folder / name).unlink(missing_ok=True)


def _says_the_same(new: Path, old: Path) -> bool:
    """Returns whether two files of settings match. The type that one names only says how the weights are loaded."""
    if not old.is_file():
        return False
    ours, theirs = (re.sub(rb'"dtype": "\w+"', b"", file.read_bytes()) for file in (new, old))
    return ours == theirs


def _weight_files_in(folder: Path) -> set[str]:
    """Returns the names of earlier saves' files, which would hide the new weights or be read beside them."""
    listed = (Checkpoint(folder).weight_map() or {}).values()
    names = {_WHOLE, INDEX, *(name for name in listed if name.endswith(".safetensors"))}
    return {file.name for file in folder.iterdir() if file.name in names or _SHARD.fullmatch(file.name)}


def _write_weights(model: NamedWeights, checkpoint: Checkpoint, folder: Path, taken: Collection[str]) -> None:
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
    for name, file in zip(_file_names(len(files), taken), files, strict=True):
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


def _file_names(count: int, taken: Collection[str]) -> list[str]:
    if count == 1:
        return [_WHOLE]
    stems = ("model" if version == 1 else f"model-v{version}" for version in itertools.count(1))
    choices = ([f"{stem}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)] for stem in stems)
    return next(names for names in choices if set(names).isdisjoint(taken))


def _narrowed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns the values in the model's type.

    A CPU holds small tensors in float32, and the few that need that in any model keep it.
    """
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
