"""`sdjax chat` in a pseudo-terminal, over a model that repeats its prompt."""

import os
import sys
from pathlib import Path

import pexpect
import pytest

from tests.support.fake_core import fake_folder

PROGRAM = """
import signal, sys
sys.modules["torch"] = None
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
from sdjax.cli import main
from tests.support.fake_core import fake_cores

for most in ("18", "4000"):  # The second chat's reply would take minutes.
    with fake_cores(seconds=0.05):
        print("status", main(["chat", sys.argv[1], "--max-tokens", most]), flush=True)
"""
SPEED = r"\[\d+ tokens, [\d.]+ tokens/s, [\d.]+ tokens a step\]"


@pytest.fixture
def terminal():
    variables = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    arguments = ["-c", PROGRAM, fake_folder()]
    root = Path(__file__).parents[2]
    child = pexpect.spawn(sys.executable, arguments, cwd=root, env=variables, encoding="utf-8", timeout=120)
    yield child
    child.close(force=True)


def enter(terminal, keys):
    terminal.expect_exact("\x1b[?2004h")  # The line editor asks the terminal to mark pastes as it starts to read.
    terminal.send(keys)


def reply(terminal):
    terminal.expect(SPEED)
    return terminal.before.rpartition("\x1b[?2004l")[2].replace("\r\n", "\n")


def test_a_chat_in_a_terminal(terminal):
    enter(terminal, "/help\r")
    terminal.expect_exact("starts a new conversation")
    enter(terminal, "/hlep\r")
    terminal.expect_exact("There is no command /hlep")

    for paste in ("\x1b[200~a\rb\rc\x1b[201~\r", "a\rb\rc\r", "a\x1b\rb\x1b\rc\r"):
        enter(terminal, paste)
        assert "user: a\nb\nc\n" in reply(terminal)
        enter(terminal, "/reset\r")

    enter(terminal, "dropped\x03\x1b[200~x\x1b]0;y\x07\x1b[201~\r")  # The model repeats what would set a title.
    shown = reply(terminal)
    assert r"user: x\x1b]0;y\x07" in shown
    assert "\x1b]" not in shown

    enter(terminal, "\x04")
    terminal.expect_exact("status 0")

    enter(terminal, "long\r")
    terminal.expect_exact("user: long")
    terminal.sendintr()
    reply(terminal)
    enter(terminal, "\x03")
    terminal.expect_exact("status 130")
