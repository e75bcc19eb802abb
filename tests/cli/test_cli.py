import json
import subprocess
import sys
from unittest import mock

import pytest

from sdjax.cli import flags, main
from tests.helpers import draft, greedy, small_llm, tiny, with_tokenizer

SMALL = ["--max-num-seqs", "4", "--max-num-batched-tokens", "32", "--num-gpu-blocks-override", "64"]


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


def test_it_runs_as_a_module():
    assert (
        "generate"
        in subprocess.run([sys.executable, "-m", "sdjax", "--help"], capture_output=True, text=True, check=True).stdout
    )
