"""Describes the public names and the command line of the sdjax that is imported, as plain data."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import json
import typing
from unittest import mock

# For each module, its public names. None stands for its `__all__`.
MODULES = {
    "sdjax": None,
    "sdjax.bench": None,
    "sdjax.config": ["Options", "SpeculativeConfig"],
    "sdjax.inputs": ["TextPrompt", "TokensPrompt"],
    "sdjax.metrics": ["Counter", "Gauge", "Histogram", "Metric", "Vector"],
    "sdjax.models": None,
    "sdjax.outputs": ["CompletionOutput", "Logprob", "RequestMetrics", "RequestOutput", "SpecStats"],
    "sdjax.plot": ["acceptance", "draft_tree", "speedups"],
    "sdjax.sampling": None,
    "sdjax.sampling_params": None,
    "sdjax.serve": None,
    "sdjax.spec": None,
    "sdjax.tracing": ["DraftNode", "Trace", "TracedStep", "TracedToken"],
    "sdjax.train": None,
    "sdjax.v1.metrics.reader": None,
}
# These classes also serve the engine. Users get them from a function, and only these members are theirs.
MEMBERS = {
    "Accepted": ["step", "path", "depth", "tokens", "count"],
    "Batch": ["step"],
    "Checkpoint": ["__init__", "config", "tokenizer", "generation_config", "eos_ids", "fields"],
    "Decoder": ["__call__", "tensors", "tensor_shapes", "logits"],
    "DecoderConfig": [
        *("vocab_size", "hidden_size", "intermediate_size", "heads", "head_size", "windows", "rope"),
        *("norm_eps", "qk_norm", "tied", "stored_dtype", "num_layers", "max_length"),
    ],
    "Requests": ["row", "tokens", "length", "prompt_length", "computed", "done", "draft", "sampling", "tokens_at"],
}
SPECIAL = ("__init__", "__call__", "__enter__", "__exit__")
COMMANDS = ("generate", "chat", "serve", "bench", "bench serve", "train")


def public_names():
    for module, names in MODULES.items():
        for name in names or importlib.import_module(module).__all__:
            yield f"{module}.{name}"


def describe(path):
    """The parameters of a function under "", or those of each member of a class. A field or property has None."""
    module, _, name = path.rpartition(".")
    value = getattr(importlib.import_module(module), name)
    if typing.get_origin(value):  # The name of a type, which has only to exist.
        return {}
    if not inspect.isclass(value):
        return {"": parameters(value)}
    members = {}
    for owner in reversed(value.__mro__):
        if owner.__module__.startswith("sdjax"):
            members |= dict.fromkeys([*inspect.get_annotations(owner), *vars(owner)])
    described = {}
    for member in members:
        if member in SPECIAL or not member.startswith("_"):
            found = getattr(value, member, None)
            described[member] = parameters(found) if callable(found) else None
    if hasattr(value, "_fields"):  # A named tuple has no `__init__`.
        described["__new__"] = parameters(value.__new__)
    return described


def parameters(function):
    """Each as its name, its kind and, if it has one, its default."""
    described = []
    for one in inspect.signature(function).parameters.values():
        default = [] if one.default is one.empty else [plain(one.default)]
        described.append([one.name, one.kind.name, *default])
    return described


def plain(value):
    if dataclasses.is_dataclass(value) or callable(value):
        return "<object>"
    return json.loads(json.dumps(value, default=lambda _: "<object>"))


def arguments(command):
    """For each flag, and each positional argument by its place: how many values it takes, and its default."""
    from sdjax.cli import main

    parsers = []
    with mock.patch.object(argparse.ArgumentParser, "print_help", lambda parser: parsers.append(parser)):  # noqa: SIM117
        with contextlib.suppress(SystemExit):
            main([*command.split(), "--help"])
    described, place = {}, 0
    for action in parsers[0]._actions:
        for flag in action.option_strings or [f"argument {(place := place + 1)}"]:
            described[flag] = {"values": action.nargs, "default": plain(action.default), "required": action.required}
    return described
