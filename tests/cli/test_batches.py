"""`sdjax run-batch` and `sdjax generate --output` go on after a kill, and lose or repeat nothing."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion

from sdjax.cli import main, results
from tests.support.chats import CALLS, FORMATS, TOOLS, USER, Script, pairs, scripted_folder
from tests.support.fake_core import fake_cores
from tests.support.helpers import within_memory

pytestmark = pytest.mark.quick


def request(custom_id, url="/v1/chat/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


GOOD = [
    request("tools", messages=USER, tools=TOOLS),
    request("two", "/v1/completions", prompt=["é", "b"], max_tokens=3),
    request("response", "/v1/responses", input="Go"),
]
BAD = {
    "{not json": "not JSON",
    "[1]": "must be an object",
    request("tools", messages=USER): "that of line 1",
    request("url", "/v1/embeddings"): "url must be",
    request("field", messages=USER, colour=1): "'colour' is not supported",
    request("stream", messages=USER, stream=True): "cannot stream",
    request("schema", messages=USER, structured_outputs={"regex": "("}): "cannot be used",
}


@pytest.fixture
def command(tmp_path):
    """Runs it on these lines. Returns the status, and how many sequences ran."""
    folder, ran = scripted_folder(), []
    script = Script(lambda prompt: ran.append(prompt) or FORMATS["hermes"][1])

    def run(name, lines, *flags, encoding="utf-8", model=folder, **core):
        ran.clear()
        (tmp_path / "in.jsonl").write_bytes("\r\n".join(lines).encode(encoding, "surrogateescape"))
        files = ["--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")]
        with fake_cores(script=script, stride=50, **core):
            return main([name, str(model), *files, *flags]), len(ran)

    return run


def results_in(tmp_path):
    return [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_bad_line_gets_an_error_and_the_rest_run(command, tmp_path, encoding):
    assert command("run-batch", [GOOD[0], *BAD, "", *GOOD[1:]], encoding=encoding) == (0, 4)
    records = results_in(tmp_path)
    errors = {record["error"]["line"]: record["error"]["message"] for record in records if record["error"]}
    assert list(errors) == list(range(2, 2 + len(BAD)))
    assert all(cause in message for cause, message in zip(BAD.values(), errors.values(), strict=True))
    bodies = {record["custom_id"]: record["response"]["body"] for record in records if not record["error"]}
    assert pairs(ChatCompletion.model_validate(bodies["tools"]).choices[0].message.tool_calls) == CALLS
    assert (len(bodies["two"]["choices"]), bodies["response"]["status"]) == (2, "completed")


def test_a_line_that_is_not_text_is_one_error(command, tmp_path):
    assert command("run-batch", ["\udce9", GOOD[0]]) == (0, 1)
    assert "not valid utf-8" in results_in(tmp_path)[0]["error"]["message"]


CASES = {
    "run-batch": ([GOOD[0], "{bad", request("é", messages=USER), request("c", messages=USER)], "id"),
    "generate": ([json.dumps({"prompt": text}) for text in "aéab"], "index"),
}


@pytest.mark.parametrize("name", CASES)
def test_it_goes_on_from_wherever_the_file_was_cut(command, tmp_path, name):
    lines, key = CASES[name]
    _, ran = command(name, lines, "--resume")
    whole, keys = (tmp_path / "out.jsonl").read_bytes(), sorted(record[key] for record in results_in(tmp_path))
    ends = [place for place, byte in enumerate(whole) if byte == ord("\n")]
    for cut in [0, 1, whole.index("é".encode()) + 1, ends[1] - 1, ends[1], ends[1] + 1, len(whole)]:
        (tmp_path / "out.jsonl").write_bytes(whole[:cut])
        kept = [json.loads(line) for line in whole.splitlines()[: sum(end <= cut for end in ends)]]
        assert command(name, lines, "--resume") == (0, ran - sum(not record.get("error") for record in kept))
        assert results_in(tmp_path)[: len(kept)] == kept
        assert sorted(record[key] for record in results_in(tmp_path)) == keys


@pytest.mark.parametrize("name", CASES)
def test_a_file_of_another_job_is_left_alone(command, tmp_path, capsys, name):
    lines, _ = CASES[name]
    command(name, lines)
    for contents in ((tmp_path / "out.jsonl").read_bytes() + b'{"cut', b"My notes"):
        (tmp_path / "out.jsonl").write_bytes(contents)
        assert command(name, lines) == (2, 0)
        assert "pass --resume" in capsys.readouterr().err
        assert command(name, lines[2:], "--resume") == (2, 0)
        assert "no result of the given input" in capsys.readouterr().err
        assert (tmp_path / "out.jsonl").read_bytes() == contents


def test_a_line_that_has_been_mended_runs_on_resuming(command, tmp_path):
    assert command("run-batch", ["{bad", GOOD[0]]) == (0, 1)
    assert command("run-batch", [GOOD[2], GOOD[0]], "--resume") == (0, 1)
    assert [record["custom_id"] for record in results_in(tmp_path)] == [None, "tools", "response"]


def test_it_fails_if_every_line_does_until_a_flag_mends_one(command):
    lines = [request("a", messages=USER, model="other"), "{bad"]
    assert command("run-batch", lines) == (1, 0)
    assert command("run-batch", lines, "--resume") == (1, 0)
    assert command("run-batch", lines, "--resume", "--served-model-name", "other") == (0, 1)
    assert command("run-batch", lines, "--resume") == (0, 0)


def is_a_result(record):
    return not record.get("error") and "abort" not in json.dumps(record)


@pytest.mark.parametrize("name", CASES)
def test_an_aborted_request_is_a_failure_and_runs_again(command, tmp_path, capsys, name):
    lines = [line for line in CASES[name][0] if line != "{bad"]
    assert command(name, lines, "--dtype", "float16", fails=lambda sequence: True) == (1, len(lines))
    assert all("overflowed" in json.dumps(record["error"]) for record in results_in(tmp_path))
    assert "failed" in capsys.readouterr().err
    assert command(name, lines, "--dtype", "float32", "--resume") == (0, len(lines))
    assert sum(map(is_a_result, results_in(tmp_path))) == len(lines)
    assert command(name, lines, "--resume") == (0, 0)


@pytest.mark.parametrize("name", CASES)
def test_a_file_of_version_0_1_resumes_and_loses_its_aborted_successes(command, tmp_path, name):
    lines = [line for line in CASES[name][0] if line != "{bad"][1:]
    command(name, lines)
    kept, *aborted = [{key: value for key, value in one.items() if key != "run"} for one in results_in(tmp_path)]
    text = "".join(re.sub('"(stop|length)"', '"abort"', json.dumps(one)) + "\n" for one in aborted)
    (tmp_path / "out.jsonl").write_text(text + json.dumps(kept))
    assert command(name, lines, "--resume") == (0, len(aborted))
    assert results_in(tmp_path)[0] == kept
    assert list(map(is_a_result, results_in(tmp_path))) == [True] * len(lines)


@pytest.mark.parametrize(
    ("name", "flags", "named"),
    [
        ("generate", ["--temperature", "0.5"], "temperature=None, not 0.5"),
        ("generate", ["--max-tokens", "5"], "max_tokens=128, not 5"),
        ("generate", ["--seed", "0"], "seed=None, not 0"),
        ("generate", ["--chat"], "chat=None, not True"),
        ("run-batch", ["--quantization", "int4"], "quantization=None, not 'int4'"),
        ("run-batch", ["--chat-template", "{{ messages }}"], "chat_template=None"),
        ("run-batch", ["--override-generation-config", '{"top_k": 2}'], "override_generation_config=None"),
    ],
)
def test_other_settings_cannot_go_on_with_a_file(command, tmp_path, capsys, name, flags, named):
    lines, _ = CASES[name]
    command(name, lines[:1])
    written = (tmp_path / "out.jsonl").read_bytes()
    assert command(name, lines, "--resume", *flags) == (2, 0)
    assert f"line 1: this result was made with {named}" in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_bytes() == written
    assert command(name, lines, "--resume", "--max-num-seqs", "2", "--speculative-config", "auto")[0] == 0


@pytest.mark.parametrize("name", CASES)
def test_a_model_may_move_but_not_change(command, tmp_path, capsys, name):
    lines, _ = CASES[name]
    first = Path(shutil.copytree(scripted_folder(), tmp_path / "first"))
    (first / "model.safetensors").write_bytes(b"weights")
    command(name, lines[:1], model=first)
    moved = first.rename(tmp_path / "moved")
    assert command(name, lines[:3], "--resume", model=moved)[0] == 0
    (moved / "model.safetensors").write_bytes(b"trained")
    assert command(name, lines, "--resume", model=moved) == (2, 0)
    assert "was made with model='files:" in capsys.readouterr().err


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("flags", [[], ["--resume"]], ids=str)
def test_a_second_run_on_one_file_is_refused(command, tmp_path, capsys, name, flags):
    with results.opened(str(tmp_path / "out.jsonl"), dict):
        assert command(name, CASES[name][0], *flags) == (2, 0)
    assert "another run is writing" in capsys.readouterr().err


@pytest.mark.parametrize("name", CASES)
def test_a_full_disk_is_one_line_and_the_run_goes_on_later(command, tmp_path, capsys, name, monkeypatch):
    class SmallDisk(results.io.FileIO):
        def write(self, data):
            if (room := 400 - os.path.getsize(self.name)) <= 0:
                raise OSError(28, os.strerror(28))
            return super().write(data[:room])

    lines, key = CASES[name]
    with monkeypatch.context() as patch:
        patch.setattr(results.io, "FileIO", SmallDisk)
        assert command(name, lines)[0] == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("No space left on device; --resume goes on from here")
    assert command(name, lines, "--resume")[0] == 0
    assert len({record[key] for record in results_in(tmp_path)}) == len(results_in(tmp_path)) == len(lines)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_behind_standard_output_is_one_line():
    with open("/dev/full", "w") as full:
        done = subprocess.run([sys.executable, "-m", "sdjax", "doctor"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "sdjax doctor: [Errno 28] No space left on device\n")


def test_a_line_with_too_many_choices_is_refused_with_no_memory_spent(command, tmp_path):
    command("run-batch", [GOOD[0]])
    with within_memory(2**23):
        assert command(
            "run-batch", [GOOD[0], request("many", "/v1/completions", prompt=["a"] * 50, n=4096)], "--resume"
        ) == (0, 0)
    assert "is 204800, but a line may ask for at most 16384" in results_in(tmp_path)[1]["error"]["message"]
