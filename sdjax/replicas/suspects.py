"""Finds the request that makes replicas die, which would otherwise take one after another with it."""

import dataclasses
from collections.abc import Collection, Iterable
from concurrent.futures import Future

from sdjax.replicas.worker import Reply

_RUNS_APART = 2  # After this many deaths, a sequence runs beside no other that has seen as many. One more aborts it.
_TOKENS_TO_CLEAR = 32  # A sequence that writes this many after a death is suspected no more.


@dataclasses.dataclass
class _Record:
    replicas: list[int] = dataclasses.field(default_factory=list)  # The replicas that have died while they had it.
    cause: str = ""  # The cause of the last death.
    tokens: int = 0  # The tokens that it has written since.
    receipt: Future[Reply] | None = None  # If this is answered, its present replica still lived when it came.


class Suspects:
    """Counts, for each sequence, the replicas that have died while they had it."""

    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}

    def __contains__(self, sequence_id: int) -> bool:
        return sequence_id in self._records

    def note_death(self, ids: Iterable[int], replica: int, cause: str) -> None:
        """Counts a replica's death against its sequences.

        Several replicas may die at once. A sequence is not blamed for one that was dead before it came.
        """
        for one in ids:
            record = self._records.setdefault(one, _Record())
            receipt = record.receipt
            record.receipt = None
            if receipt is None or (receipt.done() and not receipt.exception()):
                record.replicas.append(replica)
                record.cause = cause
                record.tokens = 0

    def note_move(self, sequence_id: int, receipt: Future[Reply]) -> None:
        """Notes that a suspect goes to another replica. `receipt` is a call to that replica, sent just before it."""
        self._records[sequence_id].receipt = receipt

    def note_tokens(self, sequence_id: int, count: int) -> None:
        if record := self._records.get(sequence_id):
            record.tokens += count
            if record.tokens >= _TOKENS_TO_CLEAR:
                self.forget(sequence_id)

    def forget(self, sequence_id: int) -> None:
        self._records.pop(sequence_id, None)

    def may_run_beside(self, sequence_id: int, others: Collection[int]) -> bool:
        """Returns whether the sequence may share a replica with these others."""
        return not self._runs_apart(sequence_id) or not any(map(self._runs_apart, others))

    def culprits(self) -> list[tuple[int, list[int], str]]:
        """Returns the sequences to abort: each one's id, the replicas that it has killed, and the latest cause."""
        records = self._records.items()
        return [(one, record.replicas, record.cause) for one, record in records if len(record.replicas) > _RUNS_APART]

    def _runs_apart(self, sequence_id: int) -> bool:
        return sequence_id in self._records and len(self._records[sequence_id].replicas) >= _RUNS_APART
