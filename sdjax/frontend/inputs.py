"""Checks prompts and sampling parameters against the model, and makes a core's sequences of them."""

import array
import dataclasses
import functools
import itertools
import logging
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sdjax._utils.checks import check_int, note_no_effect
from sdjax.chat.turns import Chats, Turn
from sdjax.config import Options
from sdjax.core.messages import NewSequence
from sdjax.frontend.adapters import Lora
from sdjax.frontend.sharing import draft_scope, page_salt
from sdjax.frontend.tokenization import Tokenization
from sdjax.sampling.processors import MAX_BAD_WORD_TOKENS, MAX_BAD_WORDS
from sdjax.sampling_params import SamplingParams
from sdjax.structured import StructuredOutputsParams
from sdjax.text.bad_words import BadWords
from sdjax.text.grammar import Grammar
from sdjax.text.grammar_compiler import GrammarCompiler, GrammarSource
from sdjax.text.prompts import Prompt
from sdjax.text.thinking import ThinkingBudget

logger = logging.getLogger(__name__)


class ResolvedParams(NamedTuple):
    """Sampling parameters that have been checked. Any number of requests can use them."""

    params: SamplingParams  # This is a private copy.
    bad_tokens: list[tuple[int, ...]]  # These are the bad words' usual tokens, which the device masks.
    source: GrammarSource | None
    bad_words: BadWords | None = None  # This finds them in any other tokenisation.
    grammar: Grammar | None = None  # It is compiled from `source`, and holding it keeps it so.
    prediction: Sequence[int] = ()
    turn: Turn | None = None
    lora: Lora | None = None
    chats: Chats | None = None  # A server may have other parsers than its engine.
    tokenization: Tokenization = Tokenization()

    def in_turn(self, turn: Turn) -> "ResolvedParams":
        """Returns the parameters for the reply to a chat. Its grammar may still have to be compiled."""
        source = turn.grammar(self.source)
        grammar = self.grammar if source == self.source else None
        turn = dataclasses.replace(turn, has_answer=self.source is not None)
        return self._replace(source=source, grammar=grammar, turn=turn)


class InputProcessor:
    """Checks requests, and gives their sequences ids and seeds. Several threads may call it at once."""

    def __init__(
        self,
        options: Options,
        chats: Chats,
        grammars: GrammarCompiler,
        sampling_defaults: Mapping[str, Any],
        takes_predictions: bool,
    ) -> None:
        self.chats = chats
        self.reader = chats.reader
        self.vocabulary = chats.vocabulary
        self.grammars = grammars
        self.sampling_defaults = dict(sampling_defaults)
        self._options = options
        self._eos_ids = frozenset(chats.eos_ids)
        self._takes_predictions = takes_predictions
        self._has_warned_of_predictions = False
        self._ids = itertools.count()
        self._seeds = random.Random(None if options.seed is None else int(options.seed))
        if options.seed == -1:
            _warn_of_minus_one()

    def default_params(self) -> SamplingParams:
        """Returns the sampling parameters of the model's generation config."""
        try:
            return SamplingParams(**self.sampling_defaults)
        except ValueError as error:
            raise ValueError(f"in the model's generation config, {error}; see override_generation_config") from error

    def resolve(self, params: Any) -> ResolvedParams:
        """Returns the checked parameters with their grammar, and waits for that to compile if need be."""
        resolved = params if isinstance(params, ResolvedParams) else self.resolve_without_compiling(params)
        if resolved.source and not resolved.grammar:
            return resolved._replace(grammar=self.grammars.submit(resolved.source).result())
        return resolved

    def resolve_without_compiling(self, given: Any) -> ResolvedParams:
        """Checks a `SamplingParams` against the model, and tokenizes its texts. None stands for the defaults."""
        if given is None:
            given = self.default_params()
        if not isinstance(given, SamplingParams):
            raise ValueError(f"sampling_params must be sdjax.SamplingParams, not {type(given).__name__}")
        params = given.checked(self.reader.vocab_size)
        if params.seed == -1:
            _warn_of_minus_one()
        most = self._options.max_logprobs  # With -1, there is no limit.
        if 0 <= most < (named := len(params.logprob_token_ids or ())):
            raise ValueError(f"logprob_token_ids has {named} ids, more than max_logprobs={most}; raise that in LLM")
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(params, name) or 0
            if 0 <= most < count:
                raise ValueError(f"{name}={count} is more than max_logprobs={most}; raise that in LLM")
        if (params.stop or params.bad_words or params.structured_outputs) and self.vocabulary is None:
            raise ValueError("stop, bad_words and structured_outputs need a tokenizer, but skip_tokenizer_init=True")
        if (params.prediction or params.thinking_token_budget is not None) and self.vocabulary is None:
            raise ValueError("prediction and thinking_token_budget need a tokenizer, but skip_tokenizer_init=True")

        bad_tokens = self._bad_tokens(params.bad_words or [])
        bad_words = self._bad_words(params)
        if params.allowed_token_ids:
            banned = {tokens[0] for tokens in bad_tokens if len(tokens) == 1}
            banned.update(bad_words.holders if bad_words else ())
            if params.min_tokens:
                banned |= self._eos_ids.union(params.stop_token_ids or ())
            if banned.issuperset(params.allowed_token_ids):
                raise ValueError("bad_words or min_tokens rule out all of allowed_token_ids; allow another token")
        source = self._grammar_source(params.structured_outputs) if params.structured_outputs else None
        return ResolvedParams(params, bad_tokens, source, bad_words, prediction=self._prediction(params))

    def read(self, prompt: Any, resolved: ResolvedParams) -> Prompt:
        """Checks and tokenizes a prompt, and cuts it as the parameters ask."""
        return resolved.tokenization.read(self.reader, prompt, resolved.params.truncate_prompt_tokens)

    def sequences(self, prompt: Prompt, resolved: ResolvedParams) -> list[NewSequence]:
        """Returns a sequence for each choice. A request without a seed draws the engine's next."""
        params = resolved.params
        ids = [next(self._ids) for _ in range(params.n)]
        stop_ids = self._stop_ids(params)
        if resolved.source:  # Nothing can follow a grammar's EOS, so that is never ignored.
            stop_ids |= self._eos_ids
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        adapter = resolved.lora.adapter if resolved.lora else None
        salt = page_salt(self._options, prompt, adapter, params.n)
        scope = draft_scope(self._options, prompt, request_number=ids[0])
        budget = self._thinking_budget(prompt, resolved)
        tokens = tuple(prompt.token_ids)  # Outputs hand the list to users, who may change it.
        return [
            NewSequence(
                id=sequence_id,
                prompt=tokens,
                limit=params.length_limit(len(tokens), self.reader.max_model_len),
                params=params,
                seed=seed,
                choice=choice,
                eos_ids=self._eos_ids,
                stop_ids=stop_ids,
                bad_words=resolved.bad_words,
                bad_tokens=resolved.bad_tokens,
                salt=salt,
                scope=scope,
                grammar=resolved.source,
                scores_prompt=params.prompt_logprobs is not None and choice == 0,
                thinking_budget=budget,
                prediction=resolved.prediction,
                adapter=adapter,
                images=prompt.images,
            )
            for choice, sequence_id in enumerate(ids)
        ]

    def _grammar_source(self, wanted: StructuredOutputsParams) -> GrammarSource:
        """Returns the source of a constraint. JSON follows the engine's setting, unless it has a pattern of its own."""
        is_json = wanted.json is not None or wanted.json_object
        if is_json and self._options.writes_compact_json and not wanted.whitespace_pattern:
            wanted = dataclasses.replace(wanted, disable_any_whitespace=True)
        return GrammarSource.of(wanted)

    def _stop_ids(self, params: SamplingParams) -> frozenset[int]:
        stated = frozenset(params.stop_token_ids or ())
        return stated if params.ignore_eos else stated | self._eos_ids

    def _prediction(self, params: SamplingParams) -> Sequence[int]:
        """Returns the tokens of the predicted output, or none if the engine cannot draft from them."""
        if not params.prediction:
            return ()
        if not self._takes_predictions:
            if not self._has_warned_of_predictions:
                logger.warning(
                    "prediction has no effect, since this engine cannot draft from one; try speculative_config='auto'"
                )
            self._has_warned_of_predictions = True
            return ()
        tokens = self.reader.encode(params.prediction, "prediction", add_special_tokens=False)
        tokens = tokens[: self.reader.max_model_len]  # No output is longer than this.
        # A request's choices all read this one array.
        return array.array("i", (token for token in tokens if token < self.reader.vocab_size))

    def _thinking_budget(self, prompt: Prompt, resolved: ResolvedParams) -> ThinkingBudget | None:
        tokens = resolved.params.thinking_token_budget
        if tokens is None:
            return None
        if resolved.turn:
            return resolved.turn.budget(tokens)
        if resolved.source:
            note_no_effect({"thinking_token_budget": tokens}, "beside structured_outputs, unless in a chat")
            return None
        return (resolved.chats or self.chats).budget_after(prompt.token_ids, tokens)

    def _bad_words(self, params: SamplingParams) -> BadWords | None:
        if not params.bad_words:
            return None
        assert self.vocabulary
        # These tokens add nothing to the text, so they cannot spell a word.
        unseen = set(self.vocabulary.special_ids) if params.skip_special_tokens else set()
        if not params.include_stop_str_in_output:
            unseen |= self._stop_ids(params)
        return BadWords.of(params.bad_words, self.vocabulary, unseen)

    def _bad_tokens(self, bad_words: list[str]) -> list[tuple[int, ...]]:
        """Returns the tokens of each word as it starts a text, and as it follows a space."""
        words: dict[tuple[int, ...], None] = {}
        for word in bad_words:
            assert self.vocabulary
            bare = word.lstrip()
            for text in (bare, " " + bare) if bare else (word,):
                self.reader.encode(text, "a bad word", add_special_tokens=False)  # This refuses invalid Unicode.
                ids = tuple(self.vocabulary.encode_within_text(text))
                if not 0 < len(ids) <= MAX_BAD_WORD_TOKENS:
                    raise ValueError(f"{text!r} in bad_words has {len(ids)} tokens; the limit is {MAX_BAD_WORD_TOKENS}")
                if max(ids) >= self.reader.vocab_size:
                    raise ValueError(f"{text!r} in bad_words has token {max(ids)}, which is outside the vocabulary")
                words[ids] = None
        assert len(words) <= MAX_BAD_WORDS, "SamplingParams allows half as many words"
        return list(words)


def check_priority(priority: Any, count: int) -> None:
    """Checks vLLM's `priority` of `count` prompts. As under its default policy, it changes no order."""
    values = priority if isinstance(priority, list | tuple) else [0 if priority is None else priority] * count
    if len(values) != count:
        raise ValueError(f"there are {count} prompts but {len(values)} priorities; give one, or one per prompt")
    if any([check_int("priority", value) for value in values]):
        _warn_of_priority()


@functools.cache
def _warn_of_priority() -> None:
    logger.warning("priority has no effect, since requests run in the order of their arrival")


@functools.cache
def _warn_of_minus_one() -> None:
    logger.warning("seed=-1 is a seed like any other here, so samples repeat. For no seed, as in vLLM, give None.")
