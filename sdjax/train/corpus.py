"""The target's conversations on disk, cut into sequences of one length. Only a batch is ever in memory."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from sdjax.train.files import reading, write_tensors
from sdjax.train.teacher import Conversation

_SHARD_BYTES = 2**26
_HELD_OUT = "held-out.safetensors"


class Sequences(NamedTuple):
    """Conversations end to end. Each field is [sequences, length, ...]."""

    tokens: Any
    positions: Any  # within the conversation
    learned: Any  # whether the token that follows this one counts
    states: Any

    @classmethod
    def join(cls, parts: Sequence["Sequences"]) -> "Sequences":
        return cls(*(np.concatenate(fields) for fields in zip(*parts, strict=True)))

    @classmethod
    def flat(cls, one: Conversation, first: int) -> "Sequences":
        """Returns a conversation whose tokens count from `first` on. Its fields lack the first axis, until `cut`."""
        positions = np.arange(len(one.tokens), dtype=np.int32)
        return cls(one.tokens, positions, positions >= max(first, 1), one.states.astype(jnp.bfloat16, copy=False))

    @classmethod
    def cut(cls, parts: Sequence["Sequences"], length: int, pad: bool) -> tuple["Sequences", "Sequences"]:
        """Cuts flat ones into whole sequences of this length. Returns those, and what is left over."""
        flat = cls.join(parts)
        if pad:
            missing = -len(flat.tokens) % length
            flat = cls.join([flat, cls(*(np.zeros((missing, *f.shape[1:]), f.dtype) for f in flat))])
        end = len(flat.tokens) // length * length
        whole = cls(*(field[:end].reshape(-1, length, *field.shape[1:]) for field in flat))
        return whole, cls(*(field[end:].copy() for field in flat))

    def take(self, index: np.ndarray) -> "Sequences":
        return Sequences(*(field[index] for field in self))


class Corpus:
    """A folder of shards and held-out text. `origin` says what writes it, and a folder of another origin is refused."""

    def __init__(self, folder: Path, origin: dict[str, Any], layers: tuple[int, ...], max_bytes: float) -> None:
        self.folder, self.layers, self.length = folder, layers, origin["max_length"]
        self._origin, self._max_bytes = origin, max_bytes
        self.written = 0  # sequences, with those that have been deleted
        self.next_opening = 0
        self._shards: dict[Path, int] = {}  # and their sequences, oldest first
        self._counts: np.ndarray | None = None
        shards = sorted(path for path in folder.iterdir() if re.fullmatch(r"shard-\d{10}\.safetensors", path.name))
        for path in [folder / _HELD_OUT] * self.has_held_out + shards:
            with reading(path) as (file, notes):
                self._adopt(notes, layers)
                if path in shards:
                    self._shards[path] = file.get_slice("tokens").get_shape()[0]

    def __len__(self) -> int:
        return sum(self._shards.values())

    @property
    def has_held_out(self) -> bool:
        return (self.folder / _HELD_OUT).exists()

    def capacity(self, hidden_size: int) -> int:
        """Returns how many sequences the disk's budget holds."""
        return max(1, int(self._max_bytes // (self.length * (2 * len(self.layers) * hidden_size + 9))))

    def hold_out(self, conversations: Iterable[Conversation], next_opening: int) -> None:
        """Stores the held-out conversations. They stay whole, and only their answers count."""
        rows: list[list[Sequences]] = []
        for one in sorted(conversations, key=lambda one: -len(one.tokens)):
            row = next((row for row in rows if _size(row) + len(one.tokens) <= self.length), None)
            if row is None:
                rows.append(row := [])
            row.append(Sequences.flat(one, one.answer))
        self.next_opening = next_opening
        self._save(_HELD_OUT, Sequences.join([Sequences.cut(row, self.length, pad=True)[0] for row in rows]))

    def extend(self, conversations: Iterable[tuple[Conversation, int]]) -> None:
        """Stores conversations in new shards. Each comes with the number of the first opening that is still unused."""
        pending: list[Sequences] = []
        try:
            for one, self.next_opening in conversations:
                pending.append(Sequences.flat(one, one.boilerplate))
                enough = min(_SHARD_BYTES, self._max_bytes / 4) / one.states[0].nbytes
                if _size(pending) >= max(enough, self.length):
                    whole, rest = Sequences.cut(pending, self.length, pad=False)
                    pending = [rest]
                    self._add(whole)
        finally:
            if _size(pending):
                self._add(Sequences.cut(pending, self.length, pad=True)[0])

    def batch(self, step: int, size: int, seed: int) -> Sequences:
        """Returns a step's sequences. Each pass takes every sequence once, in an order of its own."""
        paths = list(self._shards)
        ends = np.cumsum(list(self._shards.values()))
        parts = []
        for place in range(step * size, (step + 1) * size):
            index = _order(len(self), seed, place // len(self))[place % len(self)]
            shard = int(np.searchsorted(ends, index, side="right"))
            parts.append(_read(paths[shard], int(index - ends[shard] + self._shards[paths[shard]])))
        return Sequences.join(parts)

    def held_out(self) -> Iterator[Sequences]:
        with reading(self.folder / _HELD_OUT) as (file, _):
            count = file.get_slice("tokens").get_shape()[0]
        return (_read(self.folder / _HELD_OUT, index) for index in range(count))

    def token_counts(self, vocab_size: int) -> np.ndarray:
        """Returns how often the shards have each token."""
        if self._counts is None:
            counts = np.zeros(vocab_size, np.int64)
            for path in self._shards:
                with reading(path) as (file, _):
                    counts += np.bincount(file.get_tensor("tokens").reshape(-1), minlength=vocab_size)
            self._counts = counts
        return self._counts

    def _adopt(self, notes: dict[str, Any], needed: tuple[int, ...]) -> None:
        """Checks a stored file's notes, and goes on from them."""
        for name, ours in self._origin.items():
            if notes[name] != ours:
                raise ValueError(
                    f"the data in {self.folder} were made with {name}={notes[name]!r}, not {ours!r}; "
                    "name another data folder"
                )
        if not set(needed) <= set(notes["layers"]):
            raise ValueError(f"the data in {self.folder} lack layers that this method reads; name another data folder")
        self.layers = tuple(notes["layers"])
        self.written, self.next_opening = notes["written"], notes["next_opening"]

    def _add(self, sequences: Sequences) -> None:
        """Writes a shard, and deletes the oldest ones that no longer fit."""
        self._counts = None
        self.written += len(sequences.tokens)
        self._shards[self._save(f"shard-{self.written:010}.safetensors", sequences)] = len(sequences.tokens)
        capacity = self.capacity(sequences.states.shape[2] // len(self.layers))
        while len(self) > capacity and len(self._shards) > 1:
            oldest = next(iter(self._shards))
            del self._shards[oldest]
            oldest.unlink()

    def _save(self, name: str, sequences: Sequences) -> Path:
        notes = {**self._origin, "layers": self.layers, "written": self.written, "next_opening": self.next_opening}
        write_tensors(self.folder / name, sequences._asdict(), notes)
        return self.folder / name


def _size(parts: Sequence[Sequences]) -> int:
    return sum(len(part.tokens) for part in parts)


def _read(path: Path, index: int) -> Sequences:
    with reading(path) as (file, _):
        return Sequences(*(file.get_slice(name)[index : index + 1] for name in Sequences._fields))


@functools.lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
