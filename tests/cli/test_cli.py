import importlib.metadata
import io
import json
import os
import re
import signal
import subprocess
import sys
from unittest import mock

import pytest

from sdjax import CompletionOutput
from sdjax.cli import chat, flags, main
from sdjax.tracing import Trace, TracedStep, TracedToken
from tests.support.fake_core import fake_cores, fake_folder
from tests.support.helpers import draft, greedy, shared_llm, small_llm, tiny, with_tokenizer

SMALL = ["--max-num-seqs", "4", "--max-num-batched-tokens", "32", "--num-gpu-blocks-override", "64"]


@pytest.mark.quick
def test_generate_prints_what_the_library_writes(capsys):
    folder = with_tokenizer(tiny())
    results = small_llm(folder).chat([[{"role": "user", "content": text}] for text in "ab"], greedy(9), use_tqdm=False)
    sampling, speculation = (
        ["--temperature", "0", "--max-tokens", "9"],
        ["--speculative-config", json.dumps(draft(folder))],
    )
    assert main(["generate", folder, "a", "--chat", "b", *sampling, *speculation, *SMALL]) == 0
    printed = capsys.readouterr()
    assert printed.out == "\n\n".join(result.outputs[0].text for result in results) + "\n"
    assert "draft_acceptance_rate=1.000" in printed.err


@pytest.mark.matrix
def test_bench_reports_by_task(capsys):
    folder = with_tokenizer(tiny())
    assert (
        main(
            [
                "bench",
                folder,
                "--limit",
                "2",
                "--max-tokens",
                "5",
                "--show-text",
                "--speculative-config",
                json.dumps(draft(folder)),
                *SMALL,
            ]
        )
        == 0
    )
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("| qa ", "| all ", "[speculative]", "2 of 2 outputs", "Peak memory"))


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["generate", "/no/such/model", "hi"], "neither a folder"),
        (["generate", "any", "hi", "--top-p", "2"], "top_p"),
        (["bench"], "name a model"),
        (["bench", "any", "--prompts", "/no/such/file"], "cannot read"),
        (["bench", "--load-format", "dummy", "--limit", "3"], "--limit"),
    ],
)
def test_errors_are_one_line(argv, message, capsys):
    assert main(argv) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_model_text_cannot_drive_a_terminal(capsys):
    with mock.patch.object(sys.stdout, "isatty", return_value=True):
        flags.show("a\x1b[2J\n\tb")
    assert capsys.readouterr().out == "a\\x1b[2J\n\tb\n"


def test_it_runs_as_a_module_and_tells_the_installed_version():
    printed = subprocess.check_output([sys.executable, "-m", "sdjax", "--version"], text=True)
    assert printed == f"sdjax {importlib.metadata.version('sdjax')}\n"


def test_the_help_lists_the_commands(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert "generate" in capsys.readouterr().out


@pytest.fixture
def model():
    """A model that repeats its prompt."""
    with fake_cores():
        yield fake_folder()


@pytest.mark.quick
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_generate_writes_a_line_for_each_prompt_of_a_file(model, encoding, tmp_path, capsys):
    records = [{"prompt": f"é{letter}", "id": letter} for letter in "abcdefghijk"]
    records.append({"messages": [{"role": "user", "content": "a"}]})
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes("\r\n\r\n".join(json.dumps(one, ensure_ascii=False) for one in records).encode(encoding))
    argv = ["generate", model, "--input", str(source), "--output", str(output), "--max-tokens", "9"]
    assert main(argv) == 0
    written = output.read_text()
    lines = sorted(map(json.loads, written.splitlines()), key=lambda line: line["index"])
    assert [line["input"] for line in lines] == records
    assert [line["text"] for line in lines] == [record["prompt"] * 3 for record in records[:-1]] + ["user: a\nb"]
    assert main(argv) == 2
    assert "is not empty" in capsys.readouterr().err
    assert output.read_text() == written


@pytest.mark.quick
@pytest.mark.parametrize("bad", ['{"prompt": 3}', '{"prompt": "x', json.dumps({"prompt": "x" * 5000})], ids=len)
def test_generate_names_the_line_of_a_bad_record_before_it_runs_any(model, bad, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text(f'{{"prompt": "a"}}\n\n{bad}\n')
    assert main(["generate", model, "--input", str(tmp_path / "in.jsonl")]) == 2
    printed = capsys.readouterr()
    assert (printed.out, "in.jsonl, line 3: " in printed.err) == ("", True)


@pytest.mark.quick
def test_chat_remembers_until_it_is_reset(capsys):
    """Each reply is the start of the whole conversation."""
    with fake_cores(), mock.patch.object(sys, "stdin", io.StringIO(f"a\n\n{'x' * 5000}\nb\n/reset\nb\n")):
        assert main(["chat", fake_folder(), "--max-tokens", "7"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "user: a\nuser: a\nuser: b\n"
    assert "max_model_len" in printed.err


def test_chat_colours_drafts(capsys):
    llm = shared_llm(with_tokenizer(tiny()), draft(tiny()))
    (reply,) = llm.chat([{"role": "user", "content": "a"}], greedy(9), use_tqdm=False)[0].outputs
    argv = ["chat", "any", "--temperature", "0", "--max-tokens", "9", "--speculative-config", "auto", "--color-drafts"]
    with (
        mock.patch.object(llm, "shutdown"),
        mock.patch.object(chat, "LLM", return_value=llm),
        mock.patch.object(sys, "stdin", io.StringIO("a\n")),
    ):
        assert main(argv) == 0
    printed = capsys.readouterr().out
    assert re.sub(r"\x1b\[(32|0)m", "", printed) == f"{reply.text}\n"
    assert "\x1b[32m" in printed
    assert not printed.startswith("\x1b[32m")  # The first token is the target's.


def test_vllms_own_flags_are_taken_as_its_keywords_are(caplog, capsys):
    argv = ["generate", with_tokenizer(tiny()), "--enforce-eager", "a", "--model-impl", "auto", "-tp", "1", *SMALL]
    drafter = ["--speculative-model", with_tokenizer(tiny()), "--spec-tokens", "2", "--max-tokens", "7"]
    assert main([*argv, *drafter, "--no-enable-lora", "--pipeline-parallel-size", "1", "--ignore-eos"]) == 0
    assert "These options have no effect in sdjax: enforce_eager, model_impl" in caplog.messages
    assert "num_accepted_tokens=4" in capsys.readouterr().err
    assert main([*argv, "--enable-prompt-embeds"]) == 2
    assert "enable_prompt_embeds=True is not supported" in capsys.readouterr().err


def test_colouring_leaves_out_a_stopping_token_as_the_text_does():
    tokens = (
        TracedToken(1, "a", "draft", ("A",)),
        TracedToken(2, "b", "bonus"),
        TracedToken(3, "<end>", "draft", ("A",)),
    )
    output = CompletionOutput(0, "ab", [1, 2, 3], trace=Trace(("A",), (TracedStep(0, "", (), tokens),)))
    assert chat._colored(output) == "\x1b[32ma\x1b[0mb"


@pytest.mark.parametrize(
    ("variables", "given", "key"),
    [
        ({"VLLM_API_KEY": "theirs"}, [], "theirs"),
        ({"VLLM_API_KEY": ""}, [], None),
        ({"VLLM_API_KEY": "theirs", "SDJAX_API_KEY": "ours"}, [], "ours"),
        ({"VLLM_API_KEY": "theirs"}, ["--api-key", "flag", "another"], ["flag", "another"]),
    ],
)
def test_the_server_takes_vllms_key_unless_one_of_ours_is_given(variables, given, key):
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch("sdjax.cli.serve.LLM"),
        mock.patch("sdjax.cli.serve._catch_once", return_value=[signal.SIGTERM]),
        mock.patch("sdjax.serve.server.Server") as server,
    ):
        assert main(["serve", "any", "--port", "0", *given]) == 0
    assert server.call_args.kwargs["api_key"] == key


def test_the_model_may_follow_the_key(capsys):
    assert main(["serve", "--port", "0", "--api-key", "key", "/no/such/model"]) == 2
    assert "'/no/such/model' is neither a folder" in capsys.readouterr().err
