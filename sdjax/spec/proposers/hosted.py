"""What stands on the device for every `HostProposer`: it keeps room for a draft, which the host then fills."""

import dataclasses
from typing import Any

from sdjax.config import SpeculativeConfig
from sdjax.models import DecoderConfig
from sdjax.spec.draft import Draft
from sdjax.spec.proposer import Proposer
from sdjax.spec.requests import Requests

_USUAL_NODES = 15  # With the root, a step then has 16 tokens for each request.


@dataclasses.dataclass(frozen=True)
class Hosted(Proposer):
    """Drafts nothing. It holds only sizes, so all host proposers of those sizes share their programs.

    Attributes:
        tree_nodes: The size of the host's trees. With None, its drafts are chains.
    """

    tree_nodes: int | None = None

    @classmethod
    def of(cls, options: SpeculativeConfig, target: DecoderConfig) -> "Hosted":
        """Returns the one with the sizes that the options state, or else with the usual ones."""
        nodes = options.num_tree_nodes or max(_USUAL_NODES, options.num_speculative_tokens or 0)
        deepest = min([nodes, *(max(1, window - 1) for window in target.windows if window)])
        depth = options.num_speculative_tokens or deepest
        takes_trees = options.num_tree_nodes or not options.needs_distributions
        return cls(depth, nodes if takes_trees else None, max_length=options.max_model_len)

    @property
    def nodes(self) -> int:
        return self.tree_nodes or self.depth

    @property
    def branches(self) -> bool:
        return self.tree_nodes is not None

    def propose(self, weights: Any, state: Any, requests: Requests) -> tuple[Draft, Any]:
        return Draft.empty(requests.num_rows, self.nodes, self.branches), state
