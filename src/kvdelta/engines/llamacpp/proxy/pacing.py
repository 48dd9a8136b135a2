"""When a slot is worth saving, and a file worth storing: a choice between renting and buying.

A save stalls the server for as long as it takes to write the whole slot. A write to the store adds checkpoints of a
fixed size to the new rows. Putting either off risks only a prefill, after a crash. So each waits until the new tokens
outweigh its cost, and then the total cost grows with the tokens, and not with their square.
"""

from kvdelta.engines.llamacpp.proxy.held import Held
from kvdelta.engines.llamacpp.proxy.model import Model

QUIET_SECONDS = 2.0
_LONG_IDLE_SECONDS = 600.0
_UNOWNED_IDLE_SECONDS = 30.0  # A server that the proxy did not start may be stopped first.
# How many times its own stall a save must protect, while no request waits and while one does.
_QUIET_LEAD, _BUSY_LEAD = 4, 32
_FEWEST_TOKENS, _MOST_TOKENS = 512, 8192  # Of one write to the store, but for the last.
_CHECKPOINTS_OF_A_WRITE = 2


def long_idle_seconds(model: Model) -> float:
    """Return how long a conversation may be idle before all of it is stored. A server that sleeps loses its slots."""
    most = _LONG_IDLE_SECONDS if model.is_owned else _UNOWNED_IDLE_SECONDS
    sleeps_after = model.options.number("sleep-idle-seconds", 0) if model.options else 0
    return min(most, sleeps_after / 2) if sleeps_after > 0 else most


def is_worth_storing(model: Model, held: Held) -> bool:
    """Whether a cache's new rows weigh as much as the checkpoints that would be written with them."""
    tokens = _CHECKPOINTS_OF_A_WRITE * model.checkpoint_bytes(held) / max(model.token_bytes, 1)
    return held.size - held.stored >= min(max(tokens, _FEWEST_TOKENS), _MOST_TOKENS)


def is_worth_saving(model: Model, held: Held, *, is_quiet: bool, in_memory: bool) -> bool:
    """Whether to save a slot that is about to lose nothing.

    Args:
        in_memory: Whether its file would be in memory. One on disk is written only when the slot has doubled.
    """
    if model.problem or not held.storable or held.trusted is not None or not is_worth_storing(model, held):
        return False
    if not in_memory and 2 * held.stored > held.size:
        return False
    at_risk = model.costs.prefill_seconds(held.stored, held.size)
    return at_risk is None or at_risk >= (_QUIET_LEAD if is_quiet else _BUSY_LEAD) * model.save_seconds(held)
