"""Check and time this machine's device, offline. The exit status is 1 if a check fails."""

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from sdjax._utils.files import replacing
from sdjax.cli import flags
from sdjax.doctor import examination

_LARGEST_REPORT = 2**24  # bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the findings here, for a bug report")


def run(args: argparse.Namespace) -> int:
    report: dict[str, Any] = {"versions": examination.versions(), "settings": examination.settings(), "checks": []}
    _check_replaceable(args.json)
    _save(report, args.json)
    flags.show(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
    with contextlib.closing(examination.examine()) as findings:
        for finding in findings:
            flags.show(f"{finding.status:<8}{finding.name}: {finding.summary} ({finding.seconds:.0f} s)")
            report["checks"].append(finding._asdict())
            _save(report, args.json)  # An interrupted run keeps what it has found.
    failed = [check["name"] for check in report["checks"] if check["status"] == "failed"]
    _save(report | {"passed": not failed}, args.json)
    flags.show(f"{len(failed)} of {len(report['checks'])} checks failed." if failed else "No check failed.")
    return 1 if failed else 0


def _check_replaceable(path: Path | None) -> None:
    """Raises if the path holds anything but an earlier report."""
    if path is None or not path.is_file() or not path.stat().st_size:
        return
    with contextlib.suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
        match json.loads(file.read(_LARGEST_REPORT)):
            case {"versions": {"sdjax": _}, "checks": list()}:
                return
    raise ValueError(f"{path} exists, and is no earlier report of this command; name another file for --json")


def _save(report: dict[str, Any], path: Path | None) -> None:
    """Writes the report, if there is a path. An ordinary file is replaced whole."""
    if path is None:
        return
    try:
        is_device = path.absolute().parts[1] in ("dev", "proc") or (path.exists() and not path.is_file())
        with contextlib.nullcontext(path) if is_device else replacing(path) as file:
            file.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror}") from error
