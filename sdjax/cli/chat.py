"""Chat with a model in the terminal. /reset starts again, Ctrl-C cuts a reply short, and Ctrl-D ends."""

import argparse
import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Iterator

from sdjax.cli import flags
from sdjax.compat.keywords import speculative_keys
from sdjax.llm import LLM
from sdjax.outputs import CompletionOutput
from sdjax.sampling_params import SamplingParams

_GREEN, _PLAIN = "\x1b[32m", "\x1b[0m"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument("--color-drafts", action="store_true", help="show the tokens that came from a draft in green")
    flags.add_flags(parser)


def run(args: argparse.Namespace) -> None:
    values = flags.sampling_values(args, max_tokens=None, trace=args.color_drafts)
    if args.color_drafts and not speculative_keys(vars(args)):
        raise ValueError("--color-drafts needs a drafter; add --speculative-config auto")
    opening = [{"role": "system", "content": args.system}] if args.system else []
    with LLM(args.model, **flags.engine_options(args)) as llm:
        params = dataclasses.replace(llm.get_default_sampling_params(), **values)
        messages = opening
        for line in _lines():
            if line == "/reset":
                messages = opening
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                prompt = llm.llm_engine.inputs.chats.prompt(asked)
            except ValueError as error:
                print(f"{error}. /reset starts again.", file=sys.stderr)
                continue
            reply = _reply(llm, prompt.token_ids, params, is_first=messages is opening)
            messages = [*asked, {"role": "assistant", "content": reply}]


def _lines() -> Iterator[str]:
    """Yields each line that the user enters, unless it is blank."""
    if terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and history
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " * terminal).strip():
                yield line


def _reply(llm: LLM, prompt: list[int], params: SamplingParams, is_first: bool) -> str:
    """Prints a reply as it streams, and returns its text.

    Ctrl-C keeps what has come. Before the first reply has begun there is nothing to keep, and it ends the chat.
    """
    parts = []
    try:
        with contextlib.closing(llm.stream({"prompt_token_ids": prompt}, params)) as chunks:
            for chunk in chunks:
                (output,) = chunk.outputs
                parts.append(output.text)
                print(_colored(output), end="", flush=True)
    except KeyboardInterrupt:
        if is_first and not parts:
            raise
    print(flush=True)
    return "".join(parts)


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
