"""Checks a prompt's sampling parameters against the model, and makes a request for each of its choices."""

import copy
import dataclasses
import functools
import hashlib
import itertools
import logging
import random
import secrets
from typing import Any, NamedTuple

from sdjax.config import Options
from sdjax.core.scheduling.sequence import Request
from sdjax.frontend.outputs import Job
from sdjax.frontend.tracer import Tracer
from sdjax.params import SamplingParams
from sdjax.sampling.rules import MAX_BAD_WORD_TOKENS, MAX_BAD_WORDS
from sdjax.text.detokenizer import Detokenizer, Vocabulary
from sdjax.text.grammar import Grammar, GrammarMatcher
from sdjax.text.grammar_compiler import GrammarCompiler, Source
from sdjax.text.prompts import Prompt, PromptReader

logger = logging.getLogger(__name__)


class Checked(NamedTuple):
    params: SamplingParams
    bad_words: list[tuple[int, ...]]
    source: Source | None  # of the grammar
    grammar: Grammar | None = None

    def with_grammar(self, grammar: Grammar) -> "Checked":
        params = copy.copy(self.params)  # `dataclasses.replace` would check every field again.
        params.speculate = params.speculate and grammar.allows_drafts
        return self._replace(params=params, grammar=grammar)


@dataclasses.dataclass
class Intake:
    options: Options
    reader: PromptReader
    vocabulary: Vocabulary | None
    eos_ids: frozenset[int]
    proposers: tuple[str, ...]  # their names, for traces

    def __post_init__(self) -> None:
        if self.options.seed == -1:
            _warn_of_minus_one()
        self._seeds = random.Random(None if self.options.seed is None else int(self.options.seed))
        self._ids = itertools.count()

    def check(self, params: Any) -> Checked:
        checked = self.check_without_compiling(params)
        if checked.source is None:
            return checked
        return checked.with_grammar(self.grammars.submit(checked.source).result())

    def check_without_compiling(self, params: Any) -> Checked:
        """If the result has a `source`, it needs its grammar before it can make a job."""
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling_params must be sdjax.SamplingParams, not {type(params).__name__}")
        params, most = params.checked(self.reader.vocab_size), self.options.max_logprobs
        if params.seed == -1:
            _warn_of_minus_one()
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > most >= 0:
                raise ValueError(f"{name}={getattr(params, name)} is more than max_logprobs={most}; raise that in LLM")
        if (params.stop or params.bad_words or params.structured_outputs) and self.vocabulary is None:
            raise ValueError("stop, bad_words and structured_outputs need a tokenizer, but skip_tokenizer_init=True")
        words = self._tokenize(params.bad_words or [])
        if params.allowed_token_ids:
            banned = {word[0] for word in words if len(word) == 1}
            banned |= self.eos_ids.union(params.stop_token_ids or ()) if params.min_tokens else set()
            if banned.issuperset(params.allowed_token_ids):
                raise ValueError("bad_words or min_tokens rule out all of allowed_token_ids; allow another token")
        return Checked(params, words, Source.of(params.structured_outputs) if params.structured_outputs else None)

    def job(self, prompt: Prompt, checked: Checked) -> Job:
        assert checked.grammar or not checked.source
        params, tokens = checked.params, prompt.token_ids
        stop_ids = frozenset(params.stop_token_ids or ()) | (frozenset() if params.ignore_eos else self.eos_ids)
        limit = params.length_limit(len(tokens), self.reader.max_model_len)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        salt = self._salt(prompt, params)
        vocabulary = self.vocabulary if params.detokenize else None
        requests = [
            Request(
                list(tokens),
                len(tokens),
                limit,
                params,
                seed,
                choice,
                self.eos_ids,
                stop_ids,
                checked.bad_words,
                salt,
                Detokenizer(vocabulary, tokens, params) if vocabulary else None,
                grammar=GrammarMatcher(checked.grammar) if checked.grammar else None,
                logprobs=None if params.logprobs is None else [],
                prompt_logprobs=None if params.prompt_logprobs is None or choice else [None],
                tracer=Tracer(self.proposers, vocabulary, tokens, params) if params.trace else None,
            )
            for choice in range(params.n)
        ]
        return Job(str(next(self._ids)), prompt, requests)

    def _salt(self, prompt: Prompt, params: SamplingParams) -> bytes | None:
        if not self.options.enable_prefix_caching:  # The choices still share their prompt among themselves.
            return secrets.token_bytes(20) if params.n > 1 else None
        if prompt.cache_salt is None:
            return b""
        return hashlib.sha256(b"cache_salt" + prompt.cache_salt.encode(errors="surrogatepass")).digest()

    @functools.cached_property
    def grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.reader.tokenizer, self.reader.vocab_size, self.eos_ids)

    def _tokenize(self, bad_words: list[str]) -> list[tuple[int, ...]]:
        """Each word as it starts a text, and as it follows a space."""
        words: dict[tuple[int, ...], None] = {}
        for word in bad_words:
            for text in (word.lstrip(), " " + word.lstrip()) if word.strip() else (word,):
                ids = self._encode_within_text(text)
                if not 0 < len(ids) <= MAX_BAD_WORD_TOKENS:
                    raise ValueError(f"{text!r} in bad_words has {len(ids)} tokens; the limit is {MAX_BAD_WORD_TOKENS}")
                if max(ids) >= self.reader.vocab_size:
                    raise ValueError(f"{text!r} in bad_words has token {max(ids)}, which is outside the vocabulary")
                words[ids] = None
        assert len(words) <= MAX_BAD_WORDS, "SamplingParams allows half as many words"
        return list(words)

    def _encode_within_text(self, text: str) -> tuple[int, ...]:
        """SentencePiece puts a space before a text, so there the word is encoded after a line break."""
        assert self.vocabulary
        encode = functools.partial(self.reader.encode, noun="a bad word", add_special_tokens=False)
        alone = encode(text)
        if b"".join(map(self.vocabulary.bytes_of, alone)) != b" " + text.encode():
            return tuple(alone)
        before, whole = encode("\n"), encode("\n" + text)
        return tuple(whole[len(before) :] if whole[: len(before)] == before else alone)


@functools.cache
def _warn_of_minus_one() -> None:
    logger.warning("seed=-1 is a seed like any other here, so samples repeat. For no seed, as in vLLM, give None.")
