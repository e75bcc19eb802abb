"""A prompt file gives the same prompts however it was saved, or an error that names the cause."""

import csv
import io
import json

import pytest

from sdjax._utils import prompt_files
from sdjax._utils.prompt_files import read_records

pytestmark = pytest.mark.quick

PROMPTS = ["Wie spät ist es?", 'Say "yes", or; no', "Two\nlines\twith a tab", "007"]
RECORDS = [{"id": str(number), "prompt": prompt} for number, prompt in enumerate(PROMPTS)]


def table(header=("id", "prompt"), **dialect):
    text = io.StringIO()
    rows = [[record[name.strip().lower().replace("text", "prompt")] for name in header] for record in RECORDS]
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


FORMS = {
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "list.json": json.dumps(RECORDS),
    "indented.json": "\n" + json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "strings.json": json.dumps(PROMPTS, indent=1),
    "pipe": "\n".join(map(json.dumps, RECORDS)),
    "commas.csv": table() + ",\n\n",
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "quoted.csv": table((" Prompt", "ID "), quoting=csv.QUOTE_ALL),
    "column.csv": table(["prompt"], delimiter=";"),
    "comment.csv": "# Exported: 2022-03-23\n" + table(),
    "comments.csv": '"# Exported by a tool, with text, on Monday",\n\n#rows=4\n' + table(delimiter=";"),
    "comment.jsonl": "# Exported: 2022-03-23\n" + "\n".join(map(json.dumps, RECORDS)),
    "title.csv": "Report of the first week,\n,\n" + table(),
    "tabs.tsv": table(delimiter="\t"),
}


def read(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return list(read_records(folder / name))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_prompts(name, encoding, newline, tmp_path):
    records = read(tmp_path, name, FORMS[name].replace("\n", newline), encoding)
    assert [record.prompt for record in records] == PROMPTS


def test_a_tables_other_columns_are_kept_and_a_row_is_placed_where_it_starts(tmp_path):
    records = read(tmp_path, "p.csv", table(("id", "text")))
    assert [record.fields for record in records] == [{"id": one["id"], "text": one["prompt"]} for one in RECORDS]
    assert [record.place.rpartition(" ")[2] for record in records] == ["2", "3", "4", "6"]


def test_a_short_row_has_only_its_own_fields(tmp_path):
    """Results hold these fields, and `--resume` compares them with the file's."""
    assert read(tmp_path, "p.csv", "Prompt,,id\n a \n")[0].fields == {"prompt": "a"}


@pytest.mark.parametrize("first", ["[INST] Hi [/INST]", "prompt", "id,prompt", '{"prompt": "a"}', '"Hi"', "# Write"])
def test_a_txt_file_is_text_whatever_it_resembles(first, tmp_path):
    assert [record.prompt for record in read(tmp_path, "p.TXT", f"{first}\n\nb, c\n")] == [first, "b, c"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.csv", "Hello, you\nGoodbye\n", r"no row names a column 'prompt'.*suffix \.txt"),
        ("p.csv", "id,prompt\n1,a\n2,b, c\n", "line 3: more cells than columns"),
        ("p.csv", "id,prompt\n1,a\n2\n", "line 3: the column 'prompt' is empty"),
        ("p.csv", 'id,prompt\n1,"a\n2,b\n', "line 2: a quoted cell does not end"),
        ("p.tsv", 'id\tprompt\n1\t"Hi" she said\n', "line 2: a quoted cell does not end"),
        ("p.csv", "prompt,Prompt\na,b\n", "two columns are named 'prompt'"),
        ("p.csv", "# Exported: 2022-03-23\nid,question\n1,Why\n", "no row names a column"),
        ("p.csv", "id,prompt\n", "holds no prompts"),
        ("p.json", "[]", "holds no prompts"),
        ("p.json", '\n[\n  {"prompt": "a"},\n  {"prompt": "b"\n]', "line 5: not JSON"),
        ("p.json", '["a", 3]', "item 2: expected an object"),
        (
            "p.json",
            '{"prompt": "a"}\n{"prompt": "b"}',
            r"line 2: not JSON \(Extra data\).*\.jsonl has an object on each",
        ),
        ("p.jsonl", '["a", "b"]\n["c"]', "line 1: expected an object"),
        ("p.jsonl", '{\n"prompt": "a"}', "line 1: not JSON"),
        ("pipe", "Tell me a joke\n", r"line 1: not JSON.*\.txt text"),
        ("p.txt", "a\nb\0", "line 2: not valid utf-8 text"),
        ("p.json", "[" * 100_000, "line 1: not JSON"),
    ],
    ids=lambda value: value[:24],
)
def test_what_is_ambiguous_or_broken_is_named(name, text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, text)


def test_lines_above_a_header_are_not_skipped_silently(tmp_path, caplog):
    assert [record.prompt for record in read(tmp_path, "p.csv", "Tell me a joke\ntext\nHi")] == ["Hi"]
    assert "line 2 is the table's header, so the lines above it are skipped" in caplog.text


@pytest.mark.parametrize("data", ["spät".encode("cp1252"), "spät".encode("utf-16")[:-1]], ids=["cp1252", "cut"])
def test_bytes_that_are_not_text_are_refused(data, tmp_path):
    (tmp_path / "p.txt").write_bytes(data)
    with pytest.raises(ValueError, match="save the file as UTF-8"):
        list(read_records(tmp_path / "p.txt"))


def test_only_json_lines_may_be_of_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_files, "MAX_LINE", 80)
    assert len(read(tmp_path, "p", FORMS["lines.jsonl"])) == len(PROMPTS)
    with pytest.raises(ValueError, match="JSON of more than 80 characters"):
        read(tmp_path, "p.json", FORMS["indented.json"])
