"""`python -m sdjax.compat` runs a script or a module that was written for vLLM, with sdjax in vLLM's place."""

import os
import runpy
import sys

from sdjax.compat.importing import install_as_vllm

_USAGE = "usage: python -m sdjax.compat (SCRIPT | -m MODULE) [ARGUMENTS ...]"


def main(arguments: list[str]) -> None:
    """Runs the program as `python` would with these arguments."""
    install_as_vllm()
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if not script.startswith("-"):
            if not os.path.exists(script):
                sys.exit(f"there is no script {script}\n{_USAGE}")
            sys.argv = arguments
            sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
            runpy.run_path(script, run_name="__main__")
        case _:
            sys.exit(_USAGE)


if __name__ == "__main__":
    main(sys.argv[1:])
