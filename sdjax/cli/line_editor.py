"""Reads a chat's messages from a terminal, with editing and history."""

import contextlib
import logging
import re
import sys
from collections.abc import Callable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.patch_stdout import StdoutProxy

_REFRESH_SECONDS = 0.5


def typed_messages(commands: re.Pattern[str], is_compiling: Callable[[], bool]) -> Iterator[str]:
    """Yields each message that is not blank, until Ctrl-D. Ctrl-C on an empty line raises KeyboardInterrupt."""
    session: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_bindings(commands),
        rprompt=lambda: [("ansibrightblack", "compiling" if is_compiling() and not session.app.is_done else "")],
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            with _logging_above_prompt():
                message = session.prompt(refresh_interval=_REFRESH_SECONDS if is_compiling() else 0).strip()
        except EOFError:
            return
        if message:
            yield message


def _bindings(commands: re.Pattern[str]) -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add(Keys.ControlM)
    @bindings.add(Keys.ControlJ)
    def send(event: KeyPressEvent) -> None:
        """Sends the message, unless more text has come with this key: not every terminal marks a paste as one."""
        queue = event.app.key_processor.input_queue
        if event.data == "\r" and queue and queue[0].key == Keys.ControlJ:
            queue.popleft()
        is_pasting = any(not isinstance(press.key, Keys) for press in queue)
        if is_pasting and not commands.fullmatch(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @bindings.add(Keys.Escape, Keys.ControlM)
    def begin_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add(Keys.ControlC)
    def clear_or_end(event: KeyPressEvent) -> None:
        if event.current_buffer.text:
            event.current_buffer.reset()
        else:
            event.app.exit(exception=KeyboardInterrupt)

    return bindings


@contextlib.contextmanager
def _logging_above_prompt() -> Iterator[None]:
    """Within this block, the log lines of other threads do not get into what is being typed."""
    handlers = [one for one in logging.getLogger().handlers if isinstance(one, logging.StreamHandler)]
    with StdoutProxy() as proxy, contextlib.ExitStack() as undo:
        for handler in handlers:
            if handler.stream is sys.stderr and sys.stderr.isatty() and sys.stdout.isatty():
                undo.callback(handler.setStream, handler.setStream(proxy))
        yield
