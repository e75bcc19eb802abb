"""A training run: the target writes, the student learns, and both go on until the budget is spent."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm.auto import tqdm

from sdjax.config import Name
from sdjax.models import Checkpoint, Decoder
from sdjax.models.layers.attention import Attention
from sdjax.models.layers.feed_forward import MLP
from sdjax.models.layers.weights import Linear
from sdjax.models.loading.loader import load_decoder
from sdjax.ops.backend import Backend, choose_backend
from sdjax.ops.linear import Matrix
from sdjax.train import checkpoint, files
from sdjax.train.budget import Budget
from sdjax.train.corpus import Corpus
from sdjax.train.learning import Frozen, Learner, columns_for, moments_of, optimizer_state, usual_sizes
from sdjax.train.openings import Opening, Openings
from sdjax.train.options import TrainOptions
from sdjax.train.students import STUDENTS
from sdjax.train.students.base import Borrowed, Sample
from sdjax.train.teacher import Teacher

logger = logging.getLogger(__name__)

_CHECKPOINT = "training/checkpoint.safetensors"  # vLLM would read any safetensors file beside config.json.
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """What `train` returns."""

    folder: Path  # Pass it as the `model` of a speculative_config.
    steps: int
    minutes: float
    tokens_written: int  # The target wrote this many, in this run or in those that share its data.
    acceptance: tuple[float, ...]  # This share of greedy chains on held-out text is right down to each depth.

    def __str__(self) -> str:
        return (
            f"{self.folder}: {self.steps} steps on {self.tokens_written} tokens in {self.minutes:.1f} minutes; "
            f"held-out acceptance by depth {_percentages(self.acceptance)}"
        )


def train(model: Name, output: Name, *, use_tqdm: bool = True, **keywords: Any) -> TrainResult:
    """Trains a drafter for `model` and saves it in the folder `output`, or resumes the run that the folder holds.

        result = train("HuggingFaceTB/SmolLM2-135M-Instruct", "my-drafter", minutes=20)

    Args:
        model: The target's folder or hub id.
        output: The folder for the drafter, and for all that is needed to resume.
        use_tqdm: Whether to show a progress bar.
        **keywords: The fields of `TrainOptions`.
    """
    if not isinstance(model, str | os.PathLike) or not isinstance(output, str | os.PathLike):
        raise ValueError(f"model and output must be names or paths, not {model!r} and {output!r}")
    started = time.monotonic()
    options = TrainOptions.parse(keywords)
    folder = Path(output).expanduser()
    data = folder / "data" if options.data is None else Path(options.data).expanduser()
    has_model = any((folder / name).exists() for name in ("config.json", "model.safetensors"))
    if has_model and not (folder / _CHECKPOINT).exists():
        raise ValueError(f"{folder} holds a model but no run to resume; name another output folder")
    if data.resolve() in (folder.resolve(), (folder / _CHECKPOINT).parent.resolve()):
        raise ValueError(f"data needs a folder of its own, not {data}")
    target = Checkpoint(model, options.revision)
    config, tokenizer = target.config(), target.tokenizer()
    dtype = config.resolve_dtype(options.dtype)
    eos_ids = target.eos_ids() | {tokenizer.eos_token_id} - {None}
    if options.max_length > config.max_length:
        raise ValueError(f"max_length={options.max_length} exceeds the target's context of {config.max_length}")
    if (options.draft_vocab_size or 0) > config.vocab_size:
        raise ValueError(f"draft_vocab_size={options.draft_vocab_size} exceeds the target's {config.vocab_size}")
    openings = Openings(tokenizer, config.vocab_size, eos_ids, options.prompts, options.max_length * 3 // 4)
    with (
        files.claimed((folder / _CHECKPOINT).parent),
        files.claimed(data),
        tqdm(total=1, bar_format=_BAR, disable=not use_tqdm) as bar,
    ):
        decoder = load_decoder(target, config, dtype, choose_backend(), "auto")
        return _Run(options, target, decoder, eos_ids, openings, folder, data, bar, started).finish()


class _Run:
    def __init__(
        self,
        options: TrainOptions,
        target: Checkpoint,
        model: Decoder,
        eos_ids: frozenset[int],
        openings: Openings,
        folder: Path,
        data: Path,
        bar: Any,
        started: float,
    ) -> None:
        self.options, self.target, self.model, self.openings = options, target, model, openings
        self.folder, self.bar = folder, bar
        config = model.config
        self.student = STUDENTS[options.method](config, options.depth, Backend(model.backend.platform, "reference"))
        self.batch_size = options.batch_size or (2 if model.backend.on_cpu else 16)
        origin = {"target": _fingerprint(model), "prompts": openings.source, "max_length": options.max_length}
        own: dict[str, Any] = {"method": options.method, "depth": options.depth}
        if options.draft_vocab_size:
            own["draft_vocab_size"] = options.draft_vocab_size
        self.progress, stored = checkpoint.load(folder / _CHECKPOINT, origin | own)
        # A resumed run keeps the size that it began with, whatever the default is now.
        self.vocab_size = self.progress.settings.setdefault("draft_vocab_size", self.student.usual_vocab_size)
        self.budget = Budget(options, self.progress, started)
        layers = tuple(sorted({*self.student.feature_layers, config.num_layers}))
        self.corpus = Corpus(data, origin, layers, options.max_data_gb * 1e9)
        self.teacher = Teacher(_writer(target, model), self.corpus.layers, eos_ids, options.max_length, options.seed)
        self.learner = Learner(self.student, self.corpus.layers)
        self.saved_at = self.budget.tick()
        self.learned: tuple[Any, Any] | None = None  # These are the parameters and the optimiser's state.
        self.before: tuple[Any, Any] | None = None  # These are those of one step earlier.
        if stored["params"]:
            logger.info("Resuming at step %d, after %.1f minutes", self.progress.step, self.progress.seconds / 60)
            self._adopt(stored["params"], stored, **stored["frozen"])

    def finish(self) -> TrainResult:
        """Writes text and learns from it, in turns, until the budget is spent."""
        try:
            if not self.corpus.has_held_out:
                self._hold_out()
            if self.learned is None and (self.folder / _CHECKPOINT).exists():  # The first writing was interrupted.
                self._write()
            while not len(self.corpus):
                self._save()
                self._write()
            if self.learned is None:
                self._begin()
            while self.budget.spent() < 1:
                if self.progress.step * self.batch_size >= self.options.passes * self.corpus.written:
                    self._write()
                self._learn()
        except KeyboardInterrupt:
            self._save()
            raise
        self._save()
        if not self.progress.step and self.options.steps != 0:
            logger.warning("The time ran out before the first step, so the drafter is untrained; raise minutes")
        self._show("Done")
        written = self.corpus.written * self.corpus.length
        return TrainResult(self.folder, self.progress.step, self.budget.tick() / 60, written, self._acceptance())

    def _hold_out(self) -> None:
        self._show("The target writes held-out text")
        count = self.openings.held_out
        openings = itertools.islice(self.openings.starting_at(0), count)
        self.corpus.hold_out(self.teacher.write(openings, 0, lambda _: False), count)

    def _write(self) -> None:
        """Has the target write as much as the remaining steps need, the disk may hold and the time allows."""
        corpus, tokens = self.corpus, 0
        first = self.learned is None
        deadline = self.budget.writing_deadline(first)
        needed = self.budget.steps_left * self.batch_size / self.options.passes
        wanted = min(needed, corpus.capacity(self.model.config.hidden_size)) - first * len(corpus)
        goal = corpus.length * max(self.batch_size, wanted)
        number = corpus.next_opening

        def openings() -> Iterator[Opening]:
            nonlocal number
            for opening in self.openings.starting_at(number):
                number = opening.number + 1
                yield opening

        def stop(new: int) -> bool:
            nonlocal tokens
            tokens += new
            self._show("The target writes", tokens=tokens)
            self._save_if_due()
            return tokens >= goal or (tokens > corpus.length and self.budget.tick() >= deadline)

        with contextlib.closing(self.teacher.write(openings(), self.options.temperature, stop)) as conversations:
            corpus.extend((one, number) for one in conversations)

    def _begin(self) -> None:
        """Chooses the draft vocabulary, and initialises the student from a sample of the text."""
        config, layers = self.model.config, (*self.student.feature_layers, self.model.config.num_layers)
        vocabulary = np.sort(np.argsort(-self.corpus.token_counts(config.vocab_size), kind="stable")[: self.vocab_size])
        text = self.corpus.batch(0, min(len(self.corpus), 16), self.options.seed)
        states = np.asarray(self.learner.states_of(text, layers), np.float32)[text.learned]
        of_features, of_final = np.split(usual_sizes(states), [-config.hidden_size])
        scales = self.student.input_scales(of_features)

        def rows(matrix: Matrix, ids: np.ndarray) -> np.ndarray:
            return np.asarray(matrix.take(jnp.asarray(ids)), np.float32)

        embedding, head = self.model.shared
        features, embedded = states[:, : len(scales)] / scales, rows(embedding, text.tokens[text.learned])
        sample = Sample(of_final, features, embedded, rows(embedding, vocabulary), rows(head, vocabulary))
        self._adopt(self.student.init(np.random.default_rng(self.options.seed), sample), None, vocabulary, scales)
        self.progress.seconds_before_learning = self.budget.tick()

    def _adopt(self, params: Any, moments: Any, vocabulary: np.ndarray, scales: np.ndarray) -> None:
        params, ids = jax.tree.map(jnp.asarray, params), jnp.asarray(vocabulary, jnp.int32)
        head = self.model.head.take(ids).astype(self.student.dtype)
        self.frozen = Frozen(self.model.embed_tokens.matrix, ids, head, jnp.asarray(scales))
        self.learned = params, optimizer_state(params, self.progress.step, moments)

    def _learn(self) -> None:
        assert self.learned
        step, seed = self.progress.step, self.options.seed
        batch = self.corpus.batch(step, self.batch_size, seed)
        key = np.array([seed % 2**32, step], np.uint32)
        rate = np.float32(self.options.learning_rate * self.budget.rate())
        counts = self.corpus.token_counts(self.model.config.vocab_size)
        columns = columns_for(batch, np.asarray(self.frozen.vocabulary), counts, np.random.default_rng(key))
        params, state, loss = self.learner.update(*self.learned, self.frozen, batch, rate, key, columns)
        if not math.isfinite(loss):
            if self.before:  # The step before did the damage, and may have been saved.
                self.learned, self.progress.step = self.before, step - 1
                self._save()
            raise ValueError(f"the loss is not finite at step {step}; run again with a lower learning_rate to resume")
        self.before, self.learned = self.learned, (params, state)
        self.progress.step = step + 1
        self._show("The drafter learns", step=step + 1, loss=f"{loss:.3f}")
        if self._save_if_due():
            logger.info("Step %d: held-out acceptance by depth %s", step + 1, _percentages(self._acceptance()))

    def _acceptance(self) -> tuple[float, ...]:
        assert self.learned
        counts = sum(np.asarray(self.learner.hits(self.learned[0], self.frozen, one)) for one in self.corpus.held_out())
        return tuple((counts[1:] / max(1, counts[0])).tolist())  # type: ignore[index]

    def _save_if_due(self) -> bool:
        if due := self.budget.tick() - self.saved_at >= 60 * self.options.checkpoint_minutes:
            self._save()
        return due

    def _save(self) -> None:
        """Saves the run and the drafter. The checkpoint comes first, since it marks the folder as this run's."""
        self.saved_at = self.budget.tick()
        if self.learned is None:
            return checkpoint.save(self.folder / _CHECKPOINT, self.progress, {})
        params, frozen = jax.device_get(self.learned[0]), self.frozen
        vocabulary, scales = np.asarray(frozen.vocabulary, np.int64), np.asarray(frozen.scales)
        groups = {"params": params, "frozen": {"vocabulary": vocabulary, "scales": scales}}
        checkpoint.save(self.folder / _CHECKPOINT, self.progress, groups | moments_of(self.learned[1]))
        embedding, head = (functools.partial(_on_host, matrix) for matrix in (frozen.embedding, self.model.head))
        borrowed = Borrowed(str(self.target), embedding, head, vocabulary, scales)
        config, tensors = self.student.publish(params, borrowed)
        dtype = self.model.dtype
        stored = {name: value.astype(dtype) if value.dtype.kind == "f" else value for name, value in tensors.items()}
        files.write_tensors(self.folder / "model.safetensors", stored)
        files.write_json(self.folder / "config.json", config | {"torch_dtype": dtype.name})

    def _show(self, activity: str, **figures: Any) -> None:
        self.bar.set_description_str(activity, refresh=self.bar.disable is False and activity != self.bar.desc)
        self.bar.set_postfix(figures, refresh=False)
        self.bar.update(self.budget.spent() - self.bar.n)


def _on_host(matrix: Matrix) -> np.ndarray:
    return np.asarray(matrix.dense()).astype(np.float32)


def _writer(target: Checkpoint, model: Decoder) -> Decoder:
    """Returns the model that writes the text.

    On the CPU kernels a 16-bit target is far faster in int8, whose rounding is small beside what a drafter gets wrong.
    """
    if not model.backend.table.has_fast_int8 or model.dtype.itemsize > 2 or target.is_prequantized:
        return model
    return load_decoder(target, model.config, model.dtype, model.backend, "auto", "int8")


def _fingerprint(model: Decoder) -> str:
    """Returns a digest of a few weights, which tells targets apart whatever their names."""
    rows = np.arange(min(8, model.config.vocab_size, model.config.hidden_size))
    linears = []
    for layer in model.layers:
        mlp = getattr(layer, layer.mlp_name)
        mixer = layer.mixer
        if isinstance(mixer, Attention):  # Stored runs have fingerprints without its gate.
            linears += [mixer.qkv_proj, mixer.o_proj]
        else:
            linears += [module for _, module in nnx.iter_modules(mixer) if isinstance(module, Linear)]
        linears.append(mlp.down_proj if isinstance(mlp, MLP) else mlp.router)
    matrices = [model.head, *(linear.matrix for linear in linears)]
    take = jax.jit(lambda matrices: [matrix.take(rows).astype(jnp.float32).reshape(-1) for matrix in matrices])
    return hashlib.sha256(np.concatenate(take(matrices)).tobytes()).hexdigest()[:12]


def _percentages(shares: tuple[float, ...]) -> str:
    return ", ".join(f"{share:.1%}" for share in shares)
