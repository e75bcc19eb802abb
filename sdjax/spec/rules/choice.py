"""From a `speculative_config` to its acceptance rule."""

from typing import Any

from sdjax.config import SpeculativeConfig
from sdjax.spec.proposer import Proposer
from sdjax.spec.proposers.expansion import AutoregressiveProposer
from sdjax.spec.rules.block import Block
from sdjax.spec.rules.lenient import Lenient
from sdjax.spec.rules.standard import Standard
from sdjax.spec.rules.synthetic import Synthetic
from sdjax.spec.rules.typical import Typical
from sdjax.spec.rules.verdict import Rule

_TYPICAL_THRESHOLD, _TYPICAL_ALPHA = 0.09, 0.3  # These are Medusa's.


def load_rule(proposer: Proposer, **keys: Any) -> Rule | None:
    """Returns an acceptance rule for `accept`, for stepping by hand. The default rule is None.

        rule = load_rule(proposer, rejection_sample_method="typical", posterior_threshold=0.2)

    Args:
        proposer: What drafts. For "standard" and "block", give `load_drafter` the same `rejection_sample_method`.
        **keys: `rejection_sample_method`, and the keys of a `speculative_config` that belong to that rule.
    """
    return choose_rule(SpeculativeConfig.parse({"proposer": proposer, **keys}), proposer)


def choose_rule(options: SpeculativeConfig, proposer: Proposer) -> Rule | None:
    """Returns the rule that the options describe for this proposer's drafts, or None for the default."""
    method = options.rejection_sample_method
    if callable(method):
        return Lenient(method)
    if method == "typical":
        threshold, alpha = options.posterior_threshold, options.posterior_alpha
        threshold = _TYPICAL_THRESHOLD if threshold is None else threshold
        return Lenient(Typical(threshold, _TYPICAL_ALPHA if alpha is None else alpha))
    if method == "synthetic":
        return Lenient(_synthetic(options, proposer.depth))
    has_logits = isinstance(proposer, AutoregressiveProposer) and proposer.absorbs
    if method == "block" and has_logits and not proposer.has_fresh_noise:
        raise ValueError("block verification needs a drafter that was loaded with rejection_sample_method='block'")
    if method == "coupled" or not proposer.distribution_size:
        # A draft that is not drawn at random has a q of 1. The other two rules then accept as often as the default.
        return None
    return Block() if method == "block" else Standard()


def check_rule(options: SpeculativeConfig, proposer: Proposer, vocab_size: int) -> None:
    """Raises if the rule does not suit the proposer, or is a function that cannot be traced."""
    if proposer.branches and options.needs_distributions:
        raise ValueError(
            f"rejection_sample_method={options.rejection_sample_method!r} is for chains, but this drafter makes trees"
        )
    if isinstance(rule := choose_rule(options, proposer), Lenient):
        rule.check(vocab_size)


def _synthetic(options: SpeculativeConfig, depth: int) -> Synthetic:
    rates, length = options.synthetic_acceptance_rates, options.synthetic_acceptance_length
    if length is not None:
        if length > depth + 1:
            raise ValueError(f"synthetic_acceptance_length must be at most {depth + 1} at this depth, not {length}")
        return Synthetic.of_length(length)
    if rates is None or len(rates) != depth:
        raise ValueError(f"synthetic_acceptance_rates must have one rate for each of {depth} depths, not {rates}")
    return Synthetic(tuple(rates))
