"""The manual's Python examples run, its commands parse, and what it points to exists."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from sdjax import cli
from tests.support.helpers import MODEST_MACHINE, SMOL, shallow_smol

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
OTHERS = [ROOT / "benchmarks/README.md", *sorted(ROOT.glob("notebooks/*.ipynb"))]
AFTER = {"drafters.md": "training.md"}  # it loads the drafter which that page trains


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text(), re.DOTALL | re.MULTILINE)


def commands():
    lines = [line for name in PAGES for block in blocks(name, "sh") for line in block.splitlines()]
    return [shlex.split(line)[1:] for line in lines if line.startswith("sdjax ") and " [--" not in line]


@pytest.mark.download
@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python") and name not in AFTER.values()])
@pytest.mark.full
@pytest.mark.apart
def test_a_pages_examples_run_in_order(name, tmp_path):
    model = SMOL if name == "README.md" else shallow_smol()
    for page in filter(None, (AFTER.get(name), name)):
        source = "\n".join([MODEST_MACHINE, *blocks(page, "python")])
        source = re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", model, source)
        source = source.replace("minutes=35", "steps=1, max_length=64")
        done = subprocess.run([sys.executable, "-c", source], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.quick
def test_the_commands_have_only_flags_that_exist():
    assert len(commands()) > 5
    for command in commands():
        with mock.patch.object(cli._COMMANDS[command[0]], "run", return_value=None) as run:
            assert cli.main(command) == 0
        run.assert_called_once()


@pytest.mark.full
def test_the_models_that_are_estimated_fit_their_cards(capsys):
    estimates = [command for command in commands() if command[0] == "estimate"]
    assert estimates
    for command in estimates:
        assert cli.main(command) == 0
        assert " fits " in capsys.readouterr().out, command


@pytest.mark.parametrize("page", [*PAGES.values(), *OTHERS], ids=lambda page: page.name)
@pytest.mark.quick
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.is_file(), file
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], (file, anchor)
    for path in re.findall(r"`((?:\w+/)+\w+\.(?:py|h|cc))`", text):
        assert (ROOT / path).is_file() or (ROOT / "sdjax" / path).is_file(), path


@pytest.mark.quick
def test_the_site_and_the_readme_list_every_page():
    """The pages of the reference are filled in when the site is built, so only it lists them."""
    for page in ROOT.glob("docs/*.md"):
        assert f"- docs/{page.name}\n" in (ROOT / "mkdocs.yml").read_text()
        assert page.name.startswith("reference-") or f"(docs/{page.name})" in PAGES["README.md"].read_text()
