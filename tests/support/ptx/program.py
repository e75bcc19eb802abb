"""Reads the text of one PTX kernel."""

import re
from typing import NamedTuple

_LABEL = re.compile(r"([$\w]+):\s")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_BRACES_AND_SPACE = "{} \n\t"


class Instruction(NamedTuple):
    """One instruction. `@!%p1 add.rn.f32 %r1, %r2, %r3` has the guard "!%p1", and the modifiers "rn" and "f32"."""

    guard: str | None
    name: str
    modifiers: list[str]
    operands: list[str | list[str]]  # A vector of registers is a list.
    text: str

    @property
    def type(self):
        return self.modifiers[-1]


class Program(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]


def parse(ptx):
    """Returns the first kernel of the text."""
    body = ptx[ptx.index("{", ptx.index(".entry")) :]
    instructions, labels = [], {}
    for statement in re.sub(r"//.*", "", body).split(";"):
        statement = statement.lstrip(_BRACES_AND_SPACE)
        while label := _LABEL.match(statement):
            labels[label[1]] = len(instructions)
            statement = statement[label.end() :].lstrip(_BRACES_AND_SPACE)
        is_declaration = statement.startswith(".")
        if statement and not is_declaration:
            instructions.append(_instruction(statement))
    return Program(instructions, labels)


def _instruction(text):
    guard, opcode, rest = _INSTRUCTION.fullmatch(text).groups()
    name, *modifiers = opcode.split(".")
    operands = [re.findall(r"[^,\s{}]+", one) if one[0] == "{" else one for one in _OPERAND.findall(rest)]
    return Instruction(guard, name, modifiers, operands, " ".join(text.split()))
