"""Say whether a model fits a card, and what a step should cost. It needs no GPU, and of the model only config.json."""

import argparse
import json
from typing import Any

from tabulate import tabulate

from sdjax.bench.estimate import Estimate
from sdjax.bench.projection import CONTEXT
from sdjax.bench.shapes import SHAPES
from sdjax.cli import flags
from sdjax.platform import allocator, gpu_specs

_COUNTS = ("requests", "tokens", "launches", "kernels")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=f"a hub id, a folder, or one of the built-in shapes: {', '.join(SHAPES)}")
    parser.add_argument("--card", required=True, type=str.lower, choices=gpu_specs.GPU_SPECS, help="the GPU to fit")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--compile", action="store_true", help="also compile steps for the card; needs the cuda extra, and minutes"
    )
    flags.add_flags(parser, sampling=False)


def run(args: argparse.Namespace) -> None:
    if not allocator.has_started():
        gpu_specs.start_without_gpu()
    card, options = gpu_specs.GPU_SPECS[args.card], flags.engine_options(args)
    estimate = Estimate.of(args.model, card, args.compile, **options)
    report = estimate.summary()
    if args.compile and report["fits"]:
        report["steps"] = [step._asdict() for step in estimate.decode_steps()]
        report["largest_step"] = estimate.largest_step()._asdict()
        if estimate.sizing.limits.drafter.nodes:
            report["draft_steps"] = [step._asdict() for step in estimate.draft_steps()]
    elif args.compile:
        report["steps"] = []
    flags.show(json.dumps(report, indent=2) if args.json else _as_text(args.model, report))


def _as_text(model: str, report: dict[str, Any]) -> str:
    """Returns the report that `--json` prints, for people to read."""
    if not report["fits"]:
        return f"{model} cannot run on an {report['card']}: {report['problem']}"
    sizes = [
        ["weights", report["weight_bytes"] / 1e9, "GB"],
        ["kept for steps", report["reserved_bytes"] / 1e9, "GB"],
        ["KV cache", report["kv_cache_bytes"] / 1e9, f"GB, which is {report['kv_cache_tokens']:,} tokens"],
    ]
    lines = [f"{model} fits an {report['card']}. On each device:", tabulate(sizes, tablefmt="plain", floatfmt=".2f")]
    if report["host_bytes"]:
        lines.append(f"Its embedding takes {report['host_bytes'] / 1e9:.2f} GB of the host's memory.")
    if report["window_tokens"]:
        lines.append(f"In sliding layers it holds {report['window_tokens']:,} tokens, which are those within windows.")
    lines += [
        f"A request of max_model_len={report['max_model_len']} takes {report['request_bytes'] / 1e9:.2f} GB of that.",
        f"max_num_seqs={report['max_num_seqs']}, max_num_batched_tokens={report['max_num_batched_tokens']}, "
        f"and at most {report['programs']} programs.",
    ]
    if "steps" in report:
        steps = [*(("decode", step) for step in report["steps"]), ("largest", report["largest_step"])]
        rows = [[name, *map(step.get, _COUNTS), step["temp_bytes"] / 1e6, step["projected_ms"]] for name, step in steps]
        lines += ["", tabulate(rows, ["step", *_COUNTS, "temporary MB", "projected ms"], "plain", floatfmt=".2f")]
        if "draft_steps" in report:
            rows = [list(step.values()) for step in report["draft_steps"]]
            headers = ["tokens of one request with drafts", "projected ms", "plain steps"]
            lines += ["", tabulate(rows, headers, "plain", floatfmt=".2f")]
        lines.append(f"The times are projections for contexts of {CONTEXT} tokens, not measurements.")
    return "\n".join(lines)
