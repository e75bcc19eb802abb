"""An option's one description reaches `--help`, `help(LLM)`, editors and the manual, and its annotation checks it."""

import dataclasses
import inspect
import pydoc
import subprocess
import sys

import numpy as np
import pytest

from sdjax import LLM, EngineArgs, SamplingParams
from sdjax.cli import main
from sdjax.config import Options, SpeculativeConfig
from tests.support import reference

quick = pytest.mark.quick


def squeezed(text):
    """Help is wrapped at spaces and hyphens, and pydoc draws a bar beside it."""
    return "".join(text.replace("|", "").split())


def descriptions(cls):
    return {field.name: squeezed(field.metadata["help"]) for field in dataclasses.fields(cls)}


@quick
def test_the_manual_and_the_stub_are_up_to_date():
    stale = [path.name for path, text in reference.files().items() if path.read_text() != text]
    assert not stale, "run python -m tests.support.reference"


@quick
def test_each_flag_is_followed_by_its_description(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["generate", "--help"])
    shown = squeezed(capsys.readouterr().out.partition("\nsampling:")[2])
    described = descriptions(Options) | {"top_p": descriptions(SamplingParams)["top_p"]}
    del described["model"]
    for name, text in described.items():
        assert shown.partition(text)[0].rpartition("--")[2].removeprefix("no-").startswith(name.replace("_", "-"))
    assert "--block-sizeINTThetokensinapageoftheKVcache.(default:16)" in shown


@quick
@pytest.mark.parametrize("cls", [LLM, EngineArgs])
def test_help_and_the_signature_show_each_option(cls):
    parameters = inspect.signature(cls).parameters
    assert list(parameters) == [*descriptions(Options), "keywords"]
    assert str(parameters["block_size"]) == "block_size: int = 16"
    shown = squeezed(pydoc.render_doc(cls, renderer=pydoc.plaintext))
    for name, text in [*descriptions(Options).items(), *descriptions(SpeculativeConfig).items()]:
        assert f"{name}:{text}" in shown


PROGRAM = """from sdjax import LLM, SamplingParams
LLM("m", max_model_len="auto", enforce_eager=True, spec_tokens=2, speculative_config={"method": "ngram"})
SamplingParams(stop="a", logit_bias={1: 2.0}, temperature=0)
LLM("m", block_size="16")
LLM("m", max_model_length=5)
SamplingParams(n="2")
"""


@pytest.mark.full
def test_a_type_checker_knows_each_keyword(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    printed = subprocess.run(command, cwd=reference.ROOT, capture_output=True, text=True).stdout
    errors = [line for line in printed.splitlines() if "program.py:" in line and ": error: " in line]
    assert [line.split(":")[1] for line in errors] == ["4", "5", "6"], printed


@quick
def test_numpys_scalars_are_taken_and_lists_are_copied():
    ids = [np.int64(3), 4]
    params = SamplingParams(n=np.int32(2), top_p=np.float32(0.5), trace=np.True_, stop_token_ids=ids, stop=("a",))
    assert params == SamplingParams(n=2, top_p=0.5, trace=True, stop_token_ids=[3, 4], stop=["a"])
    assert type(Options.parse({"model": "m", "block_size": np.int64(8)}).block_size) is int
    clone = params.clone()
    params.stop.append("b")
    params.stop_token_ids.append(5)
    assert (clone.stop, clone.stop_token_ids) == (["a"], [3, 4])


@quick
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"n": 0}, "n must be at least 1, not 0"),
        ({"n": 2.0}, "n must be an integer, not 2.0"),
        ({"top_p": 0}, "top_p must be greater than 0, not 0"),
        ({"min_p": 1.5}, "min_p must be at most 1.0, not 1.5"),
        ({"temperature": float("nan")}, "temperature must be a finite number, not nan"),
        ({"temperature": True}, "temperature must be a valid number, not True"),
        ({"stop": ["a", 3]}, "each item of stop must be a valid string, not 3"),
        ({"stop": ["a"] * 1025}, "stop has 1025 items; the limit is 1024"),
        ({"stop_token_ids": [1, -1]}, "each item of stop_token_ids must be at least 0, not -1"),
        ({"bad_words": "word"}, "bad_words must be a list, not 'word'"),
    ],
)
def test_an_error_names_the_field_and_the_value(values, message):
    with pytest.raises(ValueError) as caught:
        SamplingParams(**values)
    assert (type(caught.value), str(caught.value)) == (ValueError, message)
