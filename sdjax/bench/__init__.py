"""Benchmarks: tokens per second on real prompts, and step costs on dummy weights."""

from sdjax.bench.prompts import BenchPrompt, read_prompts
from sdjax.bench.recorder import record
from sdjax.bench.recording import Recording
from sdjax.bench.replaying import replay
from sdjax.bench.speed import Contender, Report, Timing, compare, measure, time_llm
from sdjax.bench.steps import StepCost, step_costs
from sdjax.bench.sweeps import speedup_by_batch_size, speedup_by_draft_length

__all__ = [
    "BenchPrompt",
    "Contender",
    "Recording",
    "Report",
    "StepCost",
    "Timing",
    "compare",
    "measure",
    "read_prompts",
    "record",
    "replay",
    "speedup_by_batch_size",
    "speedup_by_draft_length",
    "step_costs",
    "time_llm",
]
