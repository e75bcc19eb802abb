"""How throughput grows with replicas, and how many tokens a second the front end itself can take."""

import argparse
import asyncio
import os
import statistics
import time
from collections.abc import Collection
from typing import Any
from unittest import mock

import numpy as np

from sdjax import LLM, AsyncLLM, RequestOutputKind, SamplingParams
from sdjax.config import Options
from sdjax.core.messages import CoreInfo, CoreLoad, Finish, NewSequence, SequenceUpdate, Start
from sdjax.frontend import llm_engine

ROWS = 256  # A fake core runs this many sequences, as an H100 does.


class FakeCore:
    """Its steps take no time. Each gives every running sequence `stride` more of its prompt's tokens."""

    target_is_updated = False

    def __init__(self, stride: int) -> None:
        self.info = CoreInfo(max_model_len=2048, max_num_seqs=ROWS, kv_cache_tokens=2**19)
        self._stride = stride
        self._sequences: dict[int, tuple[NewSequence, int]] = {}

    def add(self, sequence: NewSequence) -> None:
        self._sequences[sequence.id] = sequence, 0

    def abort(self, ids: Collection[int]) -> None:
        for one in ids:
            self._sequences.pop(one, None)

    def step(self, show_compiling: bool) -> list[SequenceUpdate]:
        updates = []
        for sequence, written in list(self._sequences.values())[:ROWS]:
            update = SequenceUpdate(sequence.id, list(sequence.prompt[written : written + self._stride]))
            update.start = None if written else Start(time.time(), 0)
            self._sequences[sequence.id] = sequence, written + self._stride
            if written + self._stride >= len(sequence.prompt):
                update.finish = Finish("length")
                del self._sequences[sequence.id]
            updates.append(update)
        return updates

    def load(self) -> CoreLoad:
        return CoreLoad(len(self._sequences))

    def is_sleeping(self) -> bool:
        return False

    def check_ready(self) -> None:
        """It always is."""


def prompts(count: int, length: int, seed: int) -> list[dict[str, Any]]:
    rows = np.random.default_rng(seed).integers(300, 20000, (count, length))
    return [{"prompt_token_ids": row.tolist()} for row in rows]


def scaling(model: str, backend: str, turns: int) -> None:
    """Each replica has one thread and 16 requests at a time. The two engines take turns."""
    os.environ["SDJAX_NUM_THREADS"] = "1"
    sizes = {"max_num_seqs": 16, "max_model_len": 256, "data_parallel_backend": backend}
    params = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)
    with LLM(model, max_num_seqs=16, max_model_len=256) as one, LLM(model, data_parallel_size=2, **sizes) as two:
        ratios = []
        for turn in range(turns + 1):
            speeds = []
            for llm in (one, two):
                started = time.perf_counter()
                llm.generate(prompts(32, 16, turn), params, use_tqdm=False)
                speeds.append(32 * 64 / (time.perf_counter() - started))
                llm.llm_engine.finish_compiling()
            if turn:  # The first one compiles.
                ratios.append(speeds[1] / speeds[0])
                print(f"One engine: {speeds[0]:.0f} tokens/s, two replicas: {speeds[1]:.0f}", flush=True)
    print(f"Median ratio: {statistics.median(ratios):.2f}")


def front_end(model: str, stride: int) -> None:
    """The fake cores share the machine, so this divides by the CPU time of the front end's process alone."""

    def build(options: Options) -> FakeCore:
        return FakeCore(stride)

    async def stream_all(given: list[dict[str, Any]]) -> None:
        engine = AsyncLLM(llm.llm_engine)

        async def stream(number: int) -> None:
            async for _ in engine.generate(given[number], params, str(number)):
                pass

        await asyncio.gather(*map(stream, range(len(given))))
        engine.close()

    params = SamplingParams(max_tokens=300, output_kind=RequestOutputKind.DELTA)
    given = prompts(8 * ROWS, 300, 0)
    ways = {
        "generate": lambda: llm.generate(given, params, use_tqdm=False),
        "streams": lambda: asyncio.run(stream_all(given)),
    }
    with mock.patch.object(llm_engine, "_build_replica", build), LLM(model, data_parallel_size=4) as llm:
        for name, run in ways.items():
            started = time.process_time()
            run()
            print(f"{name}, {stride} tokens a step: {len(given) * 300 / (time.process_time() - started):,.0f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["scaling", "front-end"])
    parser.add_argument("model")
    parser.add_argument("--backend", default="mp")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    if args.what == "scaling":
        scaling(args.model, args.backend, args.turns)
    else:
        for stride in (1, 3):
            front_end(args.model, stride)


if __name__ == "__main__":
    main()
