"""An extension of Griffe that shows the `Example:` of a docstring as Python, and not as a paragraph."""

import re
import textwrap
from typing import Any

import griffe

_EXAMPLE = re.compile(r"^Example:\n((?:^ .*\n|^\n)+)", re.MULTILINE)


class FencedExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **details: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub(_fenced, obj.docstring.value + "\n")


def _fenced(example: re.Match[str]) -> str:
    code = textwrap.dedent(example[1]).strip()
    return f"```python\n{code}\n```\n\n"
