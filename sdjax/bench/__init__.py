"""Benchmarks: tokens per second on real prompts, and step costs on dummy weights."""

from sdjax.bench.comparison import compare, measure
from sdjax.bench.prompts import BenchPrompt, Question, read_prompts, read_questions
from sdjax.bench.recorder import record
from sdjax.bench.recording import Recording
from sdjax.bench.replaying import replay
from sdjax.bench.report import Report
from sdjax.bench.speed import time_llm
from sdjax.bench.steps import StepCost, step_costs
from sdjax.bench.sweeps import speedup_by_batch_size, speedup_by_draft_length
from sdjax.bench.timing import Contender, Timing

__all__ = [
    "BenchPrompt",
    "Contender",
    "Question",
    "Recording",
    "Report",
    "StepCost",
    "Timing",
    "compare",
    "measure",
    "read_prompts",
    "read_questions",
    "record",
    "replay",
    "speedup_by_batch_size",
    "speedup_by_draft_length",
    "step_costs",
    "time_llm",
]
