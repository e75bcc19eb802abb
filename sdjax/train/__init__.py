"""Trains a drafter for a frozen target, on the target's own outputs.

from sdjax.train import train

result = train("HuggingFaceTB/SmolLM2-135M-Instruct", "my-drafter", method="eagle3", minutes=50)
llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", speculative_config={"model": "my-drafter"})
"""

from sdjax.train.options import TrainOptions
from sdjax.train.refreshing import RefreshResult, refresh
from sdjax.train.run import TrainResult, train

__all__ = ["RefreshResult", "TrainOptions", "TrainResult", "refresh", "train"]
