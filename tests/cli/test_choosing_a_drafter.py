import argparse
import contextlib
import io
import logging
import sys
from unittest import mock

import pytest

from sdjax import LLM
from sdjax.cli import _COMMANDS, main
from sdjax.config import Options, SpeculativeConfig
from sdjax.frontend import llm_engine
from sdjax.models.loading.published import PUBLISHED_DRAFTERS, published_drafter
from tests.support.fake_core import fake_cores, fake_folder

pytestmark = pytest.mark.quick

AUTO = SpeculativeConfig(method="auto")
SMALL_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parsed(given):
    return Options.parse({"model": "any", "speculative_config": given}).speculative_config


def test_a_name_is_a_method_or_a_drafter_under_auto(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("mine", "suffix"):
        (tmp_path / name).mkdir()
    assert parsed("none") is None
    assert parsed("suffix") == SpeculativeConfig(method="suffix")
    for drafter in ("owner/name", "mine", "./suffix", tmp_path / "suffix"):
        assert parsed(drafter) == SpeculativeConfig(method="auto", model=drafter)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("sufix", "did you mean 'suffix'"),
        ("eagle3", "needs the key 'model'"),
        (4, "give a method"),
        ({"method": "eagle3", "model": "auto"}, "goes with the method 'auto'"),
        ({"model": "auto", "revision": "main"}, "no 'revision'"),
    ],
)
def test_a_bad_name_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        parsed(given)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("Qwen/Qwen3-8B-AWQ", "Qwen/Qwen3-8B"),
        ("/models/Meta-Llama-3.1-8B-Instruct-Q4_K_M.gguf", "meta-llama/Llama-3.1-8B-Instruct"),
        ("someone/gemma-4-E4B-it-GGUF:UD-Q4_K_XL", "google/gemma-4-E4B-it"),
        ("/cache/models--openai--gpt-oss-20b/snapshots/0123/", "openai/gpt-oss-20b"),
        ("Qwen/Qwen3-8B-Base", None),
        ("Qwen/Qwen3-4B-Instruct-2507", None),
        ("meta-llama/Llama-3.1-8B", None),
    ],
)
def test_a_quantised_copy_has_its_targets_drafter_and_another_model_has_none(name, target):
    assert published_drafter(name) == (target and PUBLISHED_DRAFTERS[target])


@pytest.mark.parametrize(
    ("name", "given", "drafter", "logged"),
    [
        ("SmolLM2-1.7B-Instruct", {"method": "auto", "model": "auto"}, SMALL_SMOL, f"{SMALL_SMOL} drafts"),
        ("SmolLM2-1.7B-Instruct", "auto", None, f"{SMALL_SMOL} can draft"),
        ("unknown", {"model": "auto"}, None, "No published drafter"),
    ],
)
def test_a_published_drafter_is_fetched_only_when_asked_for(name, given, drafter, logged, tmp_path, caplog):
    (tmp_path / name).symlink_to(fake_folder())
    with fake_cores(), caplog.at_level(logging.INFO, "sdjax"):
        llm = LLM(tmp_path / name, speculative_config=given)
    assert llm.llm_engine.options.speculative_config == SpeculativeConfig(method="auto", model=drafter)
    assert logged in caplog.text


@pytest.mark.parametrize("command", ["chat", "generate"])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], AUTO),
        (["--speculative-config", "none"], None),
        (["--speculative-config", "ngram"], SpeculativeConfig(method="ngram")),
        (["--speculative-config", "a/b"], SpeculativeConfig(method="auto", model="a/b")),
        (["--spec-model", "a/b"], SpeculativeConfig(model="a/b")),
    ],
)
def test_chat_and_generate_speculate_unless_told_otherwise(command, flags, expected):
    with (
        fake_cores(),
        mock.patch.object(llm_engine, "build_core", wraps=llm_engine.build_core) as build,
        mock.patch.object(sys, "stdin", io.StringIO("a")),
    ):
        assert main([command, fake_folder(), "--max-tokens", "3", *flags]) == 0
    assert build.call_args.args[0].speculative_config == expected


@pytest.mark.parametrize("command", _COMMANDS)
def test_every_flag_has_help(command):
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as show:  # noqa: SIM117
        with contextlib.suppress(SystemExit):
            main([*command.split(), "--help"])
    (parser,) = show.call_args.args
    assert [action.dest for action in parser._actions if not action.help] == []
    assert parser.format_help()
