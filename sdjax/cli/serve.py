"""Serve a model over OpenAI's and Anthropic's HTTP APIs."""

import argparse
import dataclasses
import logging
import os
import signal
import time
from typing import Any

from sdjax._utils import command
from sdjax.cli import flags
from sdjax.config import Options
from sdjax.llm import LLM
from sdjax.platform import allocator
from sdjax.serve import ServeOptions
from sdjax.text.conversations import read_template

logger = logging.getLogger(__name__)

_FIELDS = dataclasses.fields(ServeOptions)
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, "a hub id or a folder")
    flags.add_group(parser, "server", _FIELDS)
    flags.add_flags(parser, sampling=False, without=["chat_template", "tool_call_parser", "reasoning_parser"])


def run(args: argparse.Namespace) -> None:
    model = flags.take_model(args)
    if model is None:
        raise ValueError("name the model to serve")
    try:
        from sdjax.serve import server
    except ImportError as error:
        raise ValueError(f"the server needs {error.name}; install sdjax's `serve` extra") from error
    keywords = server_keywords(args)
    options = ServeOptions(**keywords)
    server.listen(options).close()  # A bad address or template should fail before the model is loaded.
    read_template(options.chat_template)
    engine_options = flags.engine_options(args) | {"chat_template": None}  # The server applies it.
    if options.lora_modules or args.allow_runtime_lora_updating:
        engine_options.setdefault("enable_lora", True)
    if options.sleep_after_idle:
        parsed = Options.parse({"model": model, **engine_options})
        if not parsed.has_replicas:  # Their front end must leave the GPUs alone.
            allocator.start_jax(parsed.gpu_memory_utilization, sleeps=True)
    with LLM(model, **engine_options) as llm:
        if command.IS_COMMAND:  # Until it is ready no request runs, and closing would wait for the whole warm-up.
            command.exit_on_ctrl_c()
        running = server.Server(llm, **keywords)
        try:
            logger.info("Listening on %s%s", running.url, "; warming up" if options.warmup else "")
            running.wait_until_ready()
            caught = _catch_once()
            logger.info("Ready")
            while not caught:
                time.sleep(0.1)
            logger.info("Draining; a second signal ends the server at once")
        finally:
            running.close()


def server_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the keywords of `Server` that the flags give, or else the environment."""
    updates_adapters = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true")
    api_key = os.environ.get("SDJAX_API_KEY", os.environ.get("VLLM_API_KEY") or None)
    from_environment = {"api_key": api_key, "allow_runtime_lora_updating": updates_adapters}
    return from_environment | flags.given(args, [field.name for field in _FIELDS])


def _catch_once() -> list[int]:
    """Returns a list to which the next SIGINT or SIGTERM is added. The one after that ends the process."""
    caught: list[int] = []

    def note(number: int, frame: object) -> None:
        caught.append(number)
        for each in _SIGNALS:
            signal.signal(each, signal.SIG_DFL)

    for each in _SIGNALS:
        signal.signal(each, note)
    return caught
