"""Chat with a model in the terminal; /help lists the commands. It speculates unless given --speculative-config none."""

import argparse
import contextlib
import dataclasses
import re
import sys
import threading
from collections.abc import Iterable
from typing import Any

from sdjax._utils import command
from sdjax.cli import flags
from sdjax.config import speculative_keys
from sdjax.llm import LLM
from sdjax.outputs import CompletionOutput, RequestMetrics, SpecStats
from sdjax.sampling_params import SamplingParams

_GREEN, _DIM, _PLAIN = "\x1b[32m", "\x1b[2m", "\x1b[0m"
_HELP = """\
/reset     starts a new conversation
/exit      ends the chat, as Ctrl-D does
/help      shows this
Alt-Enter  begins a new line; pasted lines are one message
Ctrl-C     cuts a reply short, or clears the line; on an empty line it ends the chat"""
_COMMAND = re.compile(r"/[a-z?]+")
_REHEARSED_TOKENS = 8

_Messages = list[dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument("--color-drafts", action="store_true", help="show the tokens that came from a draft in green")
    flags.add_flags(parser, **flags.MODELS_OWN, max_tokens="no limit", speculative_config="auto", max_num_seqs=1)


def run(args: argparse.Namespace) -> None:
    values = flags.sampling_values(args, max_tokens=None, trace=args.color_drafts)
    options: dict[str, Any] = {"max_num_seqs": 1} | flags.speculating_options(args)
    if args.color_drafts and speculative_keys(options) is None:
        raise ValueError("--color-drafts needs a drafter; remove --speculative-config none")
    opening = [{"role": "system", "content": args.system}] if args.system else []

    llm = LLM(args.model, **options)
    params = dataclasses.replace(llm.get_default_sampling_params(), **values)
    rehearsal = _Rehearsal(llm, opening, params)
    if sys.stdin.isatty():
        from sdjax.cli.line_editor import typed_messages  # No other command waits for prompt_toolkit's import.

        rehearsal.start()
        _note("/help lists the commands, and Ctrl-D ends the chat.")
        _converse(llm, typed_messages(_COMMAND, rehearsal.is_alive), opening, params, rehearsal)
        if command.IS_COMMAND:  # Nobody needs the programs that are still compiling.
            command.exit_at_once(0)
    else:
        _converse(llm, filter(None, map(str.strip, sys.stdin)), opening, params, rehearsal)
    llm.shutdown()  # After Ctrl-C this is left out, since it would wait for the rehearsal.


class _Rehearsal(threading.Thread):
    """Generates a few tokens unseen, so that programs compile and the system prompt is read while the user types."""

    def __init__(self, llm: LLM, opening: _Messages, params: SamplingParams) -> None:
        super().__init__(daemon=True)
        self._llm = llm
        self._messages = [*opening, {"role": "user", "content": "Hello"}]
        # With a seed of its own, it takes none of those that the engine's seed gives to the replies.
        self._params = dataclasses.replace(params, max_tokens=_REHEARSED_TOKENS, ignore_eos=True, seed=0)

    def run(self) -> None:
        with contextlib.suppress(Exception):  # The first reply meets the same error, and reports it.
            self._llm.chat(self._messages, self._params, use_tqdm=False)

    def finish(self) -> None:
        if self.is_alive():
            _note("Waiting for the programs to compile. Later runs reuse them.")
            self.join()


def _converse(
    llm: LLM, lines: Iterable[str], opening: _Messages, params: SamplingParams, rehearsal: _Rehearsal
) -> None:
    """Obeys each command, and replies to each message."""
    messages = opening
    has_replied = False
    for line in lines:
        if line in ("/exit", "/quit"):
            return
        if line == "/reset":
            messages = opening
        elif line in ("/help", "/?"):
            print(_HELP, flush=True)
        elif _COMMAND.fullmatch(line):
            _note(f"There is no command {line}; /help lists them.")
        else:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                prompt = llm.llm_engine.inputs.chats.prompt(asked)
            except ValueError as error:
                _note(f"{error}. /reset starts again.")
                continue
            rehearsal.finish()
            reply = _reply(llm, prompt.token_ids, params, is_first=not has_replied)
            messages = [*asked, {"role": "assistant", "content": reply}]
            has_replied = True


def _reply(llm: LLM, prompt: list[int], params: SamplingParams, is_first: bool) -> str:
    """Prints a reply as it streams, and then its speed. Returns its text.

    Ctrl-C keeps what has come. Before the first reply has begun there is nothing to keep, and it ends the chat.
    """
    parts = []
    tokens = 0
    last = None
    before = llm.spec_stats()
    try:
        with contextlib.closing(llm.stream({"prompt_token_ids": prompt}, params)) as chunks:
            for last in chunks:
                (output,) = last.outputs
                parts.append(output.text)
                tokens += len(output.token_ids)
                print(_colored(output), end="", flush=True)
    except KeyboardInterrupt:
        if is_first and not parts:
            raise
    print(flush=True)
    if last:
        _note(last.outputs[0].error or _speed(tokens, last.metrics, llm.spec_stats() - before))
    return "".join(parts)


def _speed(tokens: int, metrics: RequestMetrics, stats: SpecStats) -> str:
    """Returns the line that follows a reply. Its rates count from the first token on."""
    seconds = (metrics.last_token_time or 0) - (metrics.first_token_time or 0)
    if seconds <= 0:
        return f"[{tokens} token{'s' * (tokens != 1)}]"
    return f"[{tokens} tokens, {(tokens - 1) / seconds:.1f} tokens/s, {stats.tokens_per_step:.2f} tokens a step]"


def _note(text: str) -> None:
    """Prints a line that is no part of the conversation."""
    text = flags.harmless(text, sys.stderr)
    print(f"{_DIM}{text}{_PLAIN}" if sys.stderr.isatty() else text, file=sys.stderr, flush=True)


def _colored(output: CompletionOutput) -> str:
    """Returns the output's text for a terminal. If it has a trace, drafted tokens are green."""
    if output.trace is None:
        return flags.harmless(output.text)
    shown = []
    left = output.text  # It lacks a stopping token that the trace has.
    for token in output.trace.tokens:
        text = flags.harmless(left[: len(token.text)])
        left = left[len(token.text) :]
        shown.append(f"{_GREEN}{text}{_PLAIN}" if text and token.origin == "draft" else text)
    return "".join(shown) + flags.harmless(left)
