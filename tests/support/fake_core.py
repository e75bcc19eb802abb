"""A core with no model, for testing all that lies above it with nothing compiled."""

import functools
import json
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

from sdjax import LLM, Logprob
from sdjax.core.messages import PARTS, CoreInfo, CoreLoad, Finish, SequenceUpdate, Start
from sdjax.core.sequence import Sequence
from sdjax.errors import EngineAsleepError
from sdjax.frontend import llm_engine
from sdjax.text.stops import StopFinder
from tests.support.tokenizer_kinds import tokenizer_of

_FOLDER = tempfile.TemporaryDirectory(prefix="sdjax-fake-")


def repeats_prompt(sequence):
    """Its output is its prompt after the first token, again and again."""
    text = list(sequence.prompt[1:] or sequence.prompt)
    return (text * sequence.limit)[: sequence.limit]


class FakeCore:
    """`script` gives a sequence's whole output, which comes `stride` tokens at a time."""

    def __init__(
        self, vocabulary, script=repeats_prompt, stride=2, rows=4, seconds=0, fails=lambda sequence: False, **info
    ):
        self.info = CoreInfo(max_model_len=4096, max_num_seqs=rows, **info)
        self.vocabulary, self.script, self.stride, self.seconds = vocabulary, script, stride, seconds
        self.sequences, self.asleep, self.calls, self.steps = {}, set(), [], 0
        self.target_is_updated = False
        self.fails = fails
        self.allowed_steps = None  # A test may set a semaphore here.

    def add(self, new):
        stops = StopFinder(self.vocabulary, new.prompt, new.params) if new.params.stop else None
        self.sequences[new.id] = Sequence(new, stops), self.script(new)

    def abort(self, ids):
        for one in ids:
            self.sequences.pop(one, None)

    def step(self, show_compiling):
        time.sleep(self.seconds)
        if self.allowed_steps and not self.allowed_steps.acquire(timeout=0.002):
            return []
        self.steps += 1
        return [self._advance(*pair) for pair in list(self.sequences.values())[: self.info.max_num_seqs]]

    def hold(self):
        """From now on, a step yields nothing unless the semaphore allows it."""
        self.allowed_steps = threading.Semaphore(0)
        return self.allowed_steps

    def _advance(self, sequence, script):
        update = SequenceUpdate(sequence.id, sequence.append(script[len(sequence.output) :][: self.stride]))
        if not sequence.has_reported:
            sequence.has_reported = True
            scores = [None, *_logprobs(sequence.given.prompt[1:])] if sequence.given.scores_prompt else None
            update.start = Start(time.time(), 0, scores)
        if sequence.needs.logprobs is not None:
            update.logprobs = _logprobs(update.tokens)
        if self.fails(sequence):
            sequence.finish = Finish("abort", error="it has overflowed")
        if sequence.finish:
            update.finish = sequence.finish
            del self.sequences[sequence.id]
        return update

    def take_lost(self):
        return []

    def restart(self):
        self.sequences.clear()

    def load(self):
        running = min(len(self.sequences), self.info.max_num_seqs)
        return CoreLoad(running, len(self.sequences) - running)

    def sleep(self, level):
        self.asleep = set(PARTS)

    def wake_up(self, parts):
        self.asleep -= set(parts)

    def is_sleeping(self):
        return bool(self.asleep)

    def check_ready(self):
        if self.asleep:
            raise EngineAsleepError(tuple(sorted(self.asleep)))

    def check_health(self):
        pass

    def lend_models(self, borrower):
        return borrower(None, None, None)

    def enter_baseline(self):
        self.calls.append("enter_baseline")
        self.baseline = FakeCore(self.vocabulary, self.script, stride=1)
        return self.baseline

    def leave_baseline(self):
        self.calls.append("leave_baseline")

    def warmup(self, use_tqdm):
        self.calls.append("warmup")

    def finish_compiling(self):
        self.calls.append("finish_compiling")

    def reset_prefix_cache(self, recompute_running):
        self.calls.append("reset_prefix_cache")

    def shutdown(self):
        self.calls.append("shutdown")


def _logprobs(tokens):
    return [{token: Logprob(-1.0, 1)} for token in tokens]


@functools.cache
def fake_folder(kind="bytes"):
    """A config and a tokenizer, with no weights."""
    folder, tokenizer = Path(tempfile.mkdtemp(dir=_FOLDER.name)), tokenizer_of(kind)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": len(tokenizer)}))
    tokenizer.save_pretrained(folder)
    return str(folder)


def fake_cores(**settings):
    """Within this block, every new engine gets a fake core."""

    def build(options, checkpoint, config, vocabulary, grammars, shared=None):
        return FakeCore(vocabulary, **settings)

    return mock.patch.object(llm_engine, "build_core", build)


def fake_llm(kind="bytes", options=None, **settings):
    with fake_cores(**settings):
        return LLM(fake_folder(kind), **options or {})
