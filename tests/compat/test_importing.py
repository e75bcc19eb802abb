"""`install_as_vllm`, and the command that runs a program under it."""

import importlib.metadata
import importlib.util
import subprocess
import sys

import pytest

import sdjax
from sdjax.compat import __main__ as launcher
from sdjax.compat import install_as_vllm


@pytest.fixture
def real_vllm(tmp_path, monkeypatch, clean_imports):
    """Another package of that name is installed."""
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text("LLM = 'theirs'")
    (tmp_path / "vllm-9.9.dist-info").mkdir()
    (tmp_path / "vllm-9.9.dist-info/METADATA").write_text("Name: vllm\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(tmp_path)


def test_vllms_names_give_the_same_objects_and_no_copies(as_vllm):
    assert importlib.util.find_spec("vllm")
    import vllm
    import vllm.v1.metrics.reader
    from vllm.lora.request import LoRARequest

    assert vllm is sdjax
    assert LoRARequest is sdjax.lora.request.LoRARequest
    assert vllm.v1.metrics.reader.Counter is sdjax.metrics.Counter
    assert sdjax.lora.request.__spec__.name == "sdjax.lora.request"


@pytest.mark.parametrize("name", ["vllm.platforms", "vllm.utils.mem_utils", "vllm_ascend"])
def test_a_missing_module_is_named_as_it_was_asked_for(as_vllm, name):
    with pytest.raises(ModuleNotFoundError, match=name):
        importlib.import_module(name)


def test_it_stands_before_an_installed_vllm_and_may_be_called_twice(real_vllm):
    assert importlib.metadata.version("vllm") == "9.9"
    install_as_vllm()
    from vllm import LLM

    install_as_vllm()
    assert LLM is sdjax.LLM
    assert importlib.metadata.version("vllm") == "0.27.1"
    assert [one.version for one in importlib.metadata.distributions() if one.name == "vllm"] == ["9.9"]


def test_it_refuses_once_vllm_has_been_imported_and_changes_nothing(real_vllm):
    import vllm

    with pytest.raises(RuntimeError, match="vLLM has been imported already"):
        install_as_vllm()
    assert sys.modules["vllm"] is vllm
    assert importlib.metadata.version("vllm") == "9.9"


def test_the_command_runs_a_script_with_its_arguments_its_neighbours_and_its_status(tmp_path):
    (tmp_path / "neighbour.py").write_text("from vllm import LLM")
    (tmp_path / "script.py").write_text(
        "import sys, neighbour; print(__name__, neighbour.LLM.__module__, sys.argv[1:]); sys.exit(3)"
    )
    command = [sys.executable, "-m", "sdjax.compat", tmp_path / "script.py", "-m", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (3, "__main__ sdjax.llm ['-m', '--help']\n"), done.stderr


def test_the_command_runs_a_module(tmp_path, monkeypatch, capsys, clean_imports):
    (tmp_path / "harness.py").write_text("import sys, vllm; print(__name__, vllm.__name__, sys.argv[1:])")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    launcher.main(["-m", "harness", "--model", "vllm"])
    assert capsys.readouterr().out == "__main__ sdjax ['--model', 'vllm']\n"
    for wrong, message in [([], "usage"), (["-m"], "usage"), (["absent.py"], "no script absent.py")]:
        with pytest.raises(SystemExit, match=message):
            launcher.main(wrong)
