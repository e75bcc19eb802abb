"""The bounds, the lock and the advice name the same releases, and a broken pair of jax and flax gets one line."""

import importlib.metadata
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import sdjax
from sdjax._utils.versions import NEWEST_PAIR, installed_versions

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LOCK = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]


def on_python(version, lines):
    """Returns the requirements that apply to that Python on Linux."""
    machine = {"python_version": version, "python_full_version": f"{version}.0", "sys_platform": "linux"}
    return [one for one in map(Requirement, lines) if not one.marker or one.marker.evaluate(machine)]


def normalized(name):
    return name.lower().replace("_", "-")


@pytest.fixture
def with_broken_flax(tmp_path):
    """Runs a command with a flax that fails as one does beside too new a jax."""
    (tmp_path / "flax.py").write_text("raise ImportError(\"cannot import name '_registry'\\nfrom jax\")")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    return lambda *command: subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "command",
    [[Path(sys.executable).with_name("sdjax")], [sys.executable, "-m", "sdjax"], [sys.executable, "-u", "-msdjax"]],
    ids=["script", "module", "joined"],
)
def test_the_command_says_in_one_line_what_to_install(command, with_broken_flax):
    done = with_broken_flax(*command, "doctor", "--json", "report.json")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert f"jax {importlib.metadata.version('jax')} and flax {importlib.metadata.version('flax')}" in line
    assert f"`pip install {' '.join(NEWEST_PAIR)}`" in line and "_registry" in line


def test_another_program_gets_the_line_as_an_import_error(with_broken_flax, tmp_path):
    (tmp_path / "program").mkdir()
    (tmp_path / "program/__main__.py").touch()
    (tmp_path / "program/__init__.py").write_text("try: import sdjax\nexcept ImportError as error: print(error)")
    done = with_broken_flax(sys.executable, "-m", "program", "sdjax")
    (line,) = done.stdout.splitlines()
    assert done.returncode == 0 and "pip install jax==" in line


def test_the_advice_is_the_newest_pair_that_the_bounds_allow():
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    bounds = [one for one in on_python(python, PROJECT["dependencies"]) if one.name in ("jax", "flax")]
    newest = {f"{one.name}=={max(Version(bound.version) for bound in one.specifier)}" for one in bounds}
    assert newest == set(NEWEST_PAIR)


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_the_lock_pins_every_requirement_within_its_bounds(python):
    pinned = {one.name: str(one.specifier).removeprefix("==") for one in on_python(python, LOCK)}
    extras = [line for lines in PROJECT["optional-dependencies"].values() for line in lines]
    for wanted in on_python(python, [*PROJECT["dependencies"], *extras]):
        version = pinned.get(normalized(wanted.name))
        assert wanted.name == "sdjax" or (version and version in wanted.specifier), f"run `make lock` for {wanted}"


def test_the_lock_holds_no_address_path_or_local_build():
    assert not [line for line in LOCK if "/" in line or "+" in line]


def test_the_changelog_has_this_version():
    assert f"\n## {sdjax.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_of_two_copies_the_version_is_that_of_the_one_which_is_imported(tmp_path, monkeypatch):
    for version in ("1.0", "2.0"):
        (folder := tmp_path / version / f"twice-{version}.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: twice\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path / version)
    assert installed_versions(["twice", "never-installed"]) == {"twice": "2.0"}
