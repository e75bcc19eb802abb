"""Ctrl-C ends a command at once with status 130, and no exit crashes while a program compiles."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.helpers import tiny, with_tokenizer

# Python runs this at its start. It reports when the process has come to a moment, and keeps it there.
HOOK = """
import gc, os, signal, sys, time
sys.modules["torch"] = None
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
moment = os.environ["MOMENT"]

def arrive():
    os.write(2, b"arrived\\n")

class Finder:
    def find_spec(self, name, *_):
        if name == "jax" and moment == "importing":
            arrive()
            time.sleep(600)
        if name == "sdjax.core.build":
            from sdjax.core.compilation.executables import Program

            compile = Program.compile

            def endless(program, lowered):
                if program.function.__name__ == "admit":
                    arrive()
                    while True:
                        compile(program, program.lower())
                return compile(program, lowered)

            Program.compile = endless
        if name == "transformers" and moment == "collecting garbage":
            gc.callbacks.append(lambda *_: (gc.callbacks.pop(), arrive(), time.sleep(600)))
            gc.collect()
            time.sleep(600)

sys.meta_path.insert(0, Finder())
"""
SMALL = ["--max-num-seqs", "1", "--max-num-batched-tokens", "4", "--max-model-len", "64"]


@pytest.mark.parametrize(
    ("command", "moment"),
    [
        ("generate", "importing"),
        ("generate", "collecting garbage"),
        ("generate", "compiling"),
        ("chat", "compiling"),
        ("serve", "compiling"),
    ],
)
@pytest.mark.matrix_except("generate-*")
def test_ctrl_c_ends_a_command_with_no_wait_and_no_traceback(command, moment, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HOOK)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "MOMENT": moment, "SDJAX_CACHE_DIR": str(tmp_path / "cache")}
    (tmp_path / "input").write_text("a\nb\n")
    with (
        (tmp_path / "input").open() as given,
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "sdjax",
                command,
                with_tokenizer(tiny()),
                *SMALL,
                *["--port=0"] * (command == "serve"),
            ],
            env=os.environ | variables,
            stdin=given,
            stderr=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        try:
            assert "arrived\n" in iter(process.stderr.readline, "")
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def test_a_script_that_ends_while_a_program_compiles_stores_it_and_drops_the_rest(tmp_path):
    script = """
import threading, jax, numpy as np
from sdjax.core.compilation.compile_threads import SPARE
from sdjax.core.compilation.compiler import Compiler
from sdjax.core.compilation.program_store import open_store

begun = threading.Event()

def first(x):
    begun.set()
    threading.main_thread().join()
    return jax.numpy.sort(x)

def second(x):
    return x + 1

compiler = Compiler("", jax.sharding.SingleDeviceSharding(jax.devices()[0]), False, open_store())
SPARE.submit(lambda: [compiler.prepare(function, np.ones(4)) for function in (first, second)])
begun.wait()
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"SDJAX_CACHE_DIR": str(tmp_path)}, check=True)
    assert sorted(file.name.split("-")[0] for file in tmp_path.glob("programs/*")) == ["code", "first"]
