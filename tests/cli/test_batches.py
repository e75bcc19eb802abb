"""`sdjax run-batch` and `sdjax generate --output` go on after a kill, and lose or repeat nothing."""

import json

import pytest
from openai.types.chat import ChatCompletion

from sdjax.cli import main
from tests.support.chats import CALLS, FORMATS, TOOLS, USER, Script, pairs, scripted_folder
from tests.support.fake_core import fake_cores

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

    def run(name, lines, *flags, encoding="utf-8"):
        ran.clear()
        (tmp_path / "in.jsonl").write_bytes("\r\n".join(lines).encode(encoding, "surrogateescape"))
        files = ["--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")]
        with fake_cores(script=script, stride=50):
            return main([name, folder, *files, *flags]), len(ran)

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
