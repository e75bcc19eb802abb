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
    "objects.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "commas.csv": table() + ",\n\n",
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "quoted.csv": table((" Prompt", "ID "), quoting=csv.QUOTE_ALL),
    "column.csv": table(["prompt"], delimiter=";"),
    "comment.csv": "# Exported: 2022-03-23\n" + table(),
    "comments.csv": '"# Exported by a tool, with text, on Monday",\n\n#rows=4\n' + table(delimiter=";"),
    "comment.jsonl": "# Exported: 2022-03-23\n" + "\n".join(map(json.dumps, RECORDS)),
    "tabs.tsv": table(delimiter="\t"),
}


def read(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return list(read_records(folder / name))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_prompts_with_its_suffix_or_without(name, encoding, newline, tmp_path):
    for saved_as in (name, "prompts.txt"):
        records = read(tmp_path, saved_as, FORMS[name].replace("\n", newline), encoding)
        assert [record.prompt for record in records] == PROMPTS


def test_a_tables_other_columns_are_kept_and_a_row_is_placed_where_it_starts(tmp_path):
    records = read(tmp_path, "p.csv", table(("id", "text")))
    assert [record.fields for record in records] == [{"id": one["id"], "text": one["prompt"]} for one in RECORDS]
    assert [record.place.rpartition(" ")[2] for record in records] == ["2", "3", "4", "6"]


LOOKALIKES = ["[INST] Hi [/INST]", "Prompt, then answer", "{braces} stay", '["Hi" she said]', "[1, 2]", "text", '"Hi"']
LOOKALIKES += ["# Write a function"]


@pytest.mark.parametrize("first", [*LOOKALIKES, '["b", "a"] sorted is', 'sep=" " means'])
def test_text_that_only_resembles_another_format_stays_text(first, tmp_path):
    assert [record.prompt for record in read(tmp_path, "p", f"{first}\n\nb, c\n")] == [first, "b, c"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.csv", "Hello, you\nGoodbye\n", r"line 1: .*column 'prompt'.*suffix \.txt"),
        ("p.csv", "id,prompt\n1,a\n2,b, c\n", "line 3: more cells than columns"),
        ("p.csv", "id,prompt\n1,a\n2\n", "line 3: the column 'prompt' is empty"),
        ("p.csv", 'id,prompt\n1,"a\n2,b\n', "line 2: a quoted cell does not end"),
        ("p.tsv", 'id\tprompt\n1\t"Hi" she said\n', "line 2: a quoted cell does not end"),
        ("p.csv", "prompt,Prompt\na,b\n", "two columns are named 'prompt'"),
        (
            "p.csv",
            "Report of the first week\nid,prompt\n1,a\n",
            "line 2: this looks like a header, but text stands above",
        ),
        ("p.csv", "Week 1,\n\nid,prompt\n1,a\n", "line 3: this looks like a header"),
        ("p.csv", "# Exported: 2022-03-23\nid,question\n1,Why\n", "line 2: a table's first row must name"),
        ("p.csv", "id,prompt\n", "holds no prompts"),
        ("p.json", "[]", "holds no prompts"),
        ("p.txt", '\n[\n  {"prompt": "a"},\n  {"prompt": "b"\n]', "line 5: not JSON"),
        ("p.json", '["a", 3]', "item 2: expected an object"),
        ("p.jsonl", '["a", "b"]\n["c"]', "line 1: a list must be the whole file"),
        ("p.jsonl", '{\n"prompt": "a"}\n{\n"prompt": 3}', "line 3: expected an object"),
        ("p.json", "[" * 100_000, "line 1: not JSON"),
    ],
    ids=lambda value: value[:24],
)
def test_what_is_ambiguous_or_broken_is_named(name, text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, text)


@pytest.mark.parametrize(
    ("name", "lines"),
    [("p.txt", ["# Write a function", '{"a": 1}', "Explain JSON"]), ("p.csv", ["Tell me a joke", "text", "Hi"])],
)
def test_prompts_that_resemble_a_comment_or_a_late_header_are_kept(name, lines, tmp_path):
    assert [record.prompt for record in read(tmp_path, name, "\n".join(lines))] == lines


def test_a_column_of_sentences_needs_no_header(tmp_path):
    text = 'Tell me a joke, please\r\n"Say ""yes"",\r\nor no"\r\nHi\r\n'
    prompts = ["Tell me a joke, please", 'Say "yes",\nor no', "Hi"]
    assert [record.prompt for record in read(tmp_path, "p.csv", text)] == prompts
    with pytest.raises(ValueError, match="must name a column"):
        read(tmp_path, "p.csv", "1,Tell me a joke\n2,Tell me another\n")


def test_only_json_lines_may_be_of_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_files, "MAX_LINE", 80)
    assert len(read(tmp_path, "p", FORMS["lines.jsonl"])) == len(PROMPTS)
    with pytest.raises(ValueError, match="JSON of more than 80 characters"):
        read(tmp_path, "p", FORMS["indented.json"])
