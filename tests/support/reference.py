"""Writes the fields' docstrings into the manual's tables, and into the stub from which editors know `LLM`'s keywords.

Run `python -m tests.support.reference` after a change to an option. A test fails until then.
"""

import dataclasses
import enum
import json
import re
import textwrap
import typing
from pathlib import Path

from sdjax import SamplingParams
from sdjax.compat import keywords as vllm
from sdjax.config import Options, SpeculativeConfig
from sdjax.frontend.engine_args import OPTION_TYPES
from sdjax.serve import ServeOptions

ROOT = Path(__file__).parents[2]
# Each page, with the class of each table and the title of its first column.
TABLES = {
    "api.md": {Options: "Option", SamplingParams: "Field"},
    "server.md": {ServeOptions: "Option"},
    "speculation.md": {SpeculativeConfig: "Key"},
}
STUB_START = '''"""The keywords of `LLM`, for editors and type checkers. This module does not exist at run time.

`python -m tests.support.reference` writes it from `config.py` and `compat/keywords.py`, so change those.
"""

from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any, Literal, TypedDict
'''


def files():
    """Returns the text that each file should have."""
    texts = {ROOT / "sdjax/frontend/keywords.pyi": stub()}
    for name, tables in TABLES.items():
        page = ROOT / "docs" / name
        text = page.read_text()
        for cls, title in tables.items():
            marker = f"<!-- Written by tests/support/reference.py from {cls.__name__} -->\n\n"
            before, after = text.split(marker)
            text = before + marker + table(cls, title).replace(f"({name}#", "(#") + after[after.index("\n\n") :]
        texts[page] = text
    return texts


def table(cls, title):
    rows = [
        f"| `{field.name}` | {shown(field.default)} | {field.metadata['markdown']} |"
        for field in dataclasses.fields(cls)
    ]
    return "\n".join([f"| {title} | Default | Meaning |", "| --- | --- | --- |", *rows])


def shown(default):
    if default is dataclasses.MISSING:
        return "required"
    if isinstance(default, enum.Enum):
        return f"`{default.name}`"
    return json.dumps(default) if isinstance(default, str) else str(default)


def stub():
    key_types = typing.get_type_hints(SpeculativeConfig)
    keys = [field_entry(field, spelled(key_types[field.name])) for field in dataclasses.fields(SpeculativeConfig)]
    option_types = {name: spelled(kind) for name, kind in OPTION_TYPES.items()}
    option_types["speculative_config"] = f"SpeculativeKeys | {option_types['speculative_config']}"
    options = [
        field_entry(field, option_types[field.name])
        for field in dataclasses.fields(Options)
        if field.name not in ("model", "tokenizer")  # `LLM` names these itself.
    ]
    for name, key in vllm.SHORTHANDS.items():
        options.append(entry(name, spelled(key_types[key]), f"Stands for the key `{key}` of `speculative_config`."))
    for name, kind in vllm.NO_EFFECT.items():
        options.append(entry(name, spelled(kind), "Only tunes vLLM, and has no effect."))
    for name, off in vllm.OFF_IN_OPTIONS.items():
        kind = typing.Any if off is None else type(off)
        options.append(entry(name, spelled(kind), f"An option of vLLM's that sdjax takes only as {shown(off)}."))
    classes = {"SpeculativeKeys": keys, "Keywords": options}
    bodies = [f"class {name}(TypedDict, total=False):\n{''.join(entries)}" for name, entries in classes.items()]
    return "\n".join([STUB_START, *bodies])


def field_entry(field, kind):
    default = "" if field.default is None else f" The default is {shown(field.default)}."
    return entry(field.name, kind, field.metadata["help"] + default)


def entry(name, kind, meaning):
    docstring = textwrap.fill(f'"""{meaning}"""', 120, initial_indent=" " * 4, subsequent_indent=" " * 4)
    return f"    {name}: {kind}\n{docstring}\n"


def spelled(kind):
    """Returns a type as source code. Every keyword also takes None."""
    if kind is typing.Any:
        return "Any"
    is_union = typing.get_origin(kind) in (typing.Union, type(int | str))
    parts = [part for part in (typing.get_args(kind) if is_union else [kind]) if part is not type(None)]
    text = " | ".join(repr(part) if typing.get_origin(part) else part.__name__ for part in parts)
    return re.sub(r"(\w+\.)+", "", text).replace("'", '"') + " | None"


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
