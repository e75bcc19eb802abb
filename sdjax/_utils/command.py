"""How the `sdjax` command's own process takes Ctrl-C. It is imported before anything that takes time."""

import contextlib
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

INTERRUPTED = 130  # This is the exit status after Ctrl-C.


def _is_command() -> bool:
    """Whether this process is `sdjax` or `python -m sdjax`, both of which import the package before `main` runs."""
    if sys.argv[0] == "-m":  # So it is while Python looks for the module, whose name precedes the arguments.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "sdjax"
    return Path(sys.argv[0]).name in ("sdjax", "sdjax.exe")


def exit_interrupted(*_: Any) -> NoReturn:
    exit_at_once(INTERRUPTED)


def exit_at_once(status: int) -> NoReturn:
    """Ends the process now. An ordinary exit would wait for the program that is being compiled."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # It may be closed, or in the middle of a write.
            stream.flush()
    os._exit(status)


def exit_on_ctrl_c() -> None:
    """Makes Ctrl-C end the process at once, for when there is nothing to save: during imports, and after the work."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, exit_interrupted)


def raise_on_ctrl_c() -> None:
    """Makes Ctrl-C raise, so that the command closes its files and saves its checkpoint as the exception passes."""
    if signal.getsignal(signal.SIGINT) is exit_interrupted:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.unraisablehook = _raise_again_later


def _raise_again_later(unraisable: Any) -> None:
    """Repeats a Ctrl-C that Python dropped because it came in a callback of the garbage collector, as JAX has one."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
    else:
        sys.__unraisablehook__(unraisable)


IS_COMMAND = _is_command()  # Python changes sys.argv once it has found the module.
if IS_COMMAND:
    exit_on_ctrl_c()
