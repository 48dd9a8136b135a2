"""Limits on the sizes that a file may declare. Readers check them before allocating, so damage cannot use up memory."""

import functools

import psutil

from kvdelta.errors import LimitError

MAX_TOKENS = 1 << 24
MAX_TOKEN_ID = (1 << 31) - 1
MAX_LAYERS = 1024
MAX_CHANNELS = 1 << 16  # Keys and values of one token in one layer.
MAX_PARTS = 16  # Named tensors in one layer's rows, or in its state.
MAX_STATE_ELEMENTS = 1 << 31  # In one part of one layer's state.
MAX_TOP_K = 64
MAX_HEADER_BYTES = 1 << 22


def check_limit(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise LimitError(f"{value:,} {what} is beyond kvdelta's limit of {limit:,}. If this is a file, it is damaged.")


@functools.cache
def _total_memory() -> int:
    return int(psutil.virtual_memory().total)


def check_memory(what: str, size: int) -> None:
    """Refuse an allocation that could only end with the process being killed."""
    memory = _total_memory()
    if size > memory:
        raise LimitError(
            f"{what} needs {size / 1e9:,.1f} GB, and this machine has {memory / 1e9:,.1f} GB. "
            "Restore a range of its tokens, or use a larger machine."
        )
