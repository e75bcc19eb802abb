"""vLLM's command lines reach the engine and the server as they are meant."""

import shlex
import signal
from unittest import mock

import pytest

from sdjax.cli import main
from sdjax.config import Options
from sdjax.engine.arg_utils import EngineArgs
from sdjax.utils.argparse_utils import FlexibleArgumentParser

pytestmark = pytest.mark.quick


def served(command):
    """The engine's options and the server's keywords."""
    with (
        mock.patch("sdjax.cli.serve.LLM") as llm,
        mock.patch("sdjax.cli.serve._catch_once", return_value=[signal.SIGTERM]),
        mock.patch("sdjax.serve.server.Server") as server,
    ):
        assert main(["serve", "--port", "0", *shlex.split(command)]) == 0
    return Options.parse({"model": llm.call_args.args[0], **llm.call_args.kwargs}), server.call_args.kwargs


def test_a_serving_command_for_speculation():
    options, _ = served(
        "--model M --max-model-len 32768 -tp 4 --speculative-model D --num-speculative-tokens 4 "
        "--speculative-draft-tensor-parallel-size 1 --enable_chunked_prefill True --max_num_batched_tokens 512 "
        "--max_num_seqs 32"
    )
    assert (options.model, options.max_model_len, options.tensor_parallel_size) == ("M", 32768, 4)
    assert (options.enable_chunked_prefill, options.max_num_batched_tokens, options.max_num_seqs) == (True, 512, 32)
    assert (options.speculative_config.model, options.speculative_config.num_speculative_tokens) == ("D", 4)


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("--max-model-len 32k", "max_model_len", 32000),
        ("--max_model_len=32K", "max_model_len", 32768),
        ("--max-model-len 25.6k", "max_model_len", 25600),
        ("--kv-cache-memory-bytes 4G", "kv_cache_memory_bytes", 2**32),
        ("--enable_prefix_caching False", "enable_prefix_caching", False),
        ("--enable-prefix-caching=false", "enable_prefix_caching", False),
        ("--no-enable-lora False", "enable_lora", True),
        ("--no_enable_prefix_caching", "enable_prefix_caching", False),
        ("--revision my_branch", "revision", "my_branch"),
        ("--revision true", "revision", "true"),
        ("-q int8", "quantization", "int8"),
        ("--hf-overrides.rope.factor 2.5 --hf_overrides.a_b=x", "hf_overrides", {"rope": {"factor": 2.5}, "a_b": "x"}),
        ('--hf-overrides.a False --hf-overrides \'{"a": 1, "b": 2}\'', "hf_overrides", {"a": False, "b": 2}),
        ("--attention-backend FLASHINFER --moe-backend a --mm-encoder-tp-mode data -cc.mode 3", "model", "M"),
    ],
)
def test_each_spelling_has_its_value(words, name, value):
    assert getattr(served(f"{words} M")[0], name) == value


@pytest.mark.parametrize("command", ["M --served-model-name a b", "--served-model-name a b M"])
def test_a_model_may_have_several_names(command):
    options, server = served(command)
    assert (options.model, server["served_model_name"]) == ("M", ["a", "b"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_what_the_command_line_leaves_out(tmp_path, encoding):
    lines = [
        "model: M",
        "max_model_len: 8k",
        "max-num-seqs: 4",
        "enable-prefix-caching: false",
        "revision:",
        "api-key: [a, b]",
        "served-model-name: [x, y]",
        'allowed-origins: ["*"]',
        "speculative-config: {method: ngram, num_speculative_tokens: 2}",
    ]
    config = tmp_path / "serve.yaml"
    config.write_text("\r\n".join(lines), encoding)
    options, server = served(f"--max-num-seqs 9 --config {config} --api-key c -sc.num_speculative_tokens 3")
    assert (options.model, options.max_model_len, options.max_num_seqs) == ("M", 8000, 9)
    assert (options.enable_prefix_caching, options.revision) == (False, None)
    assert (options.speculative_config.method, options.speculative_config.num_speculative_tokens) == ("ngram", 3)
    assert (server["api_key"], server["served_model_name"], server["allowed_origins"]) == (["c"], ["x", "y"], ["*"])
    assert served(f"N --config={config}")[0].model == "N"


@pytest.mark.parametrize(
    ("words", "config", "cause"),
    [
        ("--max-model-len 1.0001k", "", "'1.0001k' is neither auto nor a number"),
        ("--hf-overrides.a", "", "--hf-overrides.a needs a value"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "", "1 is no JSON object"),
        ("--config no.yaml", "", "cannot read the config no.yaml"),
        ("--config c.yaml", "a: [", "cannot read the config c.yaml"),
        ("--config c.yaml", "- a", "must hold lines such as"),
        ("--config c.yaml", "swap-space: 4", "the key 'swap-space', which is no flag"),
        ("--config c.yaml --config c.yaml", "", "only once"),
    ],
)
def test_a_mistake_is_named(words, config, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text(config)
    with pytest.raises(SystemExit):
        main(["serve", "M", *words.split()])
    assert cause in capsys.readouterr().err


def test_a_programs_own_parser_takes_the_syntax_too():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--num-prompts", type=int)
    parser.add_argument("--quiet", action="store_true")
    parser.add_argument("prompts", nargs="*")
    args = parser.parse_args(
        ["--model", "M", "--num_prompts", "3", "--quiet", "False", "--max_num_seqs", "2", "--", "--max_num_seqs"]
    )
    assert (args.num_prompts, args.quiet, args.prompts) == (3, False, ["--max_num_seqs"])
    assert EngineArgs.from_cli_args(args).max_num_seqs == 2
