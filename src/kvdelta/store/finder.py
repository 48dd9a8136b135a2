"""Look-ups: from tokens to the deepest point that a model can go on from, and why it is no deeper."""

import contextlib
import itertools
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.cache.buffer import Buffer
from kvdelta.codec import Codec
from kvdelta.errors import KVDeltaError, StoreError, StoreWarning, VersionError
from kvdelta.format.frame import Frame
from kvdelta.store.entry import token_bytes
from kvdelta.store.reader import Fault, fetch_frame, obtain_profile
from kvdelta.store.restoration import Restoration
from kvdelta.store.settings import SharedSettings
from kvdelta.store.speeds import Speeds
from kvdelta.store.trie import Step, cut, length_of, resumable, resume_points
from kvdelta.store.upkeep import named
from kvdelta.store.writer import Parts

_NOTHING = "nothing stored for this model, dtype and namespace starts with the same token"
_WORTH_A_CHECKPOINT = 16  # The fewest tokens that a checkpoint at a branch must save.


class Match(NamedTuple):
    path: list[Step]  # As far as it can be resumed.
    reason: str | None  # Why it ends before the tokens do.
    branch: int | None = None  # Where the tokens leave the stored ones, if a checkpoint there would have helped.
    shared: int = 0  # How many of the tokens the store has, whether or not a model can resume after them.


class Found(NamedTuple):
    cache: KVCache | None
    reason: str | None
    branch: int | None = None


def _warn(message: str, depth: int = 5) -> str:
    warnings.warn(message, StoreWarning, stacklevel=depth)
    return message


def _branch(matched: Sequence[Step]) -> int | None:
    position, entry, checkpoint = resume_points(matched)[0]
    if length_of(matched) - position < _WORTH_A_CHECKPOINT:
        return None
    # Parting from the reply that was written with a prompt is what a template does, not another conversation.
    ends_prompt = checkpoint and checkpoint.later is not None and len(checkpoint.later) <= 1
    return None if entry and ends_prompt and entry.turn == matched[-1].entry.turn else length_of(matched)


def _lacking(fresh: Sequence[Step], length: int) -> str:
    what = "a sliding window"
    if any("state" in (step.entry.lacks or ()) for step in fresh):
        what = "a recurrent state"
    deepest = f"the deepest checkpoint within them is at {length:,}" if length else "no checkpoint lies within them"
    return (
        f"the store has the first {length_of(fresh):,} tokens, but {what} resumes only at a checkpoint, and {deepest}"
    )


def remove(parts: Parts, fault: Fault) -> None:
    if fault.checkpoint:
        parts.upkeep.usage.add(-parts.upkeep.drop_checkpoints(fault.entry, named(fault.checkpoint.blob)))
    else:
        parts.upkeep.discard(fault.entry)


class Finder:
    """Damage, an outage or a later release's data give less, with a warning, and never an error."""

    def __init__(self, codec: Codec, parts: Parts, settings: SharedSettings, speeds: Speeds) -> None:
        self._codec, self._parts, self._settings, self._speeds = codec, parts, settings, speeds

    def match(self, roots: Sequence[str], ids: Tensor) -> Match:
        """From the index alone. Of paths that resume equally far, the first root's is taken."""
        try:
            ttl, now = self._settings.read().ttl, self._parts.trie.clock()
            paths = [self._walk(root, ids) for root in roots]
        except (StoreError, VersionError) as error:
            return Match([], _warn(str(error)))
        pairs = [(path, list(itertools.takewhile(lambda step: now - step.entry.used <= ttl, path))) for path in paths]
        matched, fresh = max(pairs, key=lambda pair: (length_of(resumable(pair[1])), length_of(pair[0])))
        path, reason = resumable(fresh), None
        if length_of(path) < length_of(fresh):
            reason = _lacking(fresh, length_of(path))
        elif length_of(path) < length_of(matched):
            reason = "the rest has expired"
        elif length_of(path) < len(ids):
            reason = f"the store has only the first {length_of(matched):,} tokens" if matched else _NOTHING
        return Match(path, reason, _branch(fresh), length_of(fresh))

    def unless_slower(self, match: Match, start: int) -> Match:
        """Nothing, if a prefill from `start` on is known to be quicker than restoring the match."""
        path = match.path
        reason = length_of(path) > start and self._speeds.why_skip(path[0].entry.parent_id, path, start)
        if not reason:
            return match
        self._after_read(path, [])  # It was wanted, so it should not expire.
        return Match([], reason)

    def restore(self, match: Match, device: torch.device, start: int, into: Buffer | None) -> Found:
        path, reason, branch, _ = match
        if length_of(path) <= start:
            return Found(None, reason, branch)
        began = time.perf_counter()
        restoration = Restoration(self._codec, self._parts.storage, path, device, start, into)
        restoration.decode()
        cache = restoration.result()
        cache = cache.to(device) if cache and not into else cache
        return Found(cache, self._finish(restoration, path, start, began) or reason, branch)

    def stream(self, match: Match, device: torch.device, start: int) -> Iterator[KVCache]:
        if length_of(match.path) > start:
            began = time.perf_counter()
            restoration = Restoration(self._codec, self._parts.storage, match.path, device, start)
            yield from (piece.to(device) for piece in restoration.stream())
            self._finish(restoration, match.path, start, began)

    def _finish(self, restoration: Restoration, path: Sequence[Step], start: int, began: float) -> str | None:
        """Record a restore, and say what went wrong, if anything did."""
        faults, length = restoration.faults, restoration.length
        if not faults:
            self._speeds.note_restore(path, start, time.perf_counter() - began)
        self._after_read(cut(path, length), faults)
        if not faults:
            return None
        return _warn(f"Tokens from {max(length, start):,} on were not restored. {faults[0].error}", depth=6)

    def frames(self, match: Match) -> Iterator[tuple[Frame, int]]:
        """Undecoded, each with the position where the path leaves it."""
        for index, (entry, stop) in enumerate(match.path):
            try:
                frame = fetch_frame(self._parts.storage, entry)
                obtain_profile(self._parts.storage, frame)
            except KVDeltaError as error:
                _warn(f"Tokens from {entry.start:,} on were not restored. {error}")
                return self._after_read(match.path[:index], [Fault(entry, error)])
            yield frame, stop
        return self._after_read(match.path, [])

    def _walk(self, root: str, ids: Tensor) -> list[Step]:
        """The path, as far as this release can read its records."""
        path: list[Step] = []
        try:
            for step in self._parts.trie.walk(root, token_bytes(ids)):
                path.append(step)
        except VersionError as error:
            _warn(f"Tokens from {length_of(path):,} on were not restored. {error}")
        return path

    def _after_read(self, path: Sequence[Step], faults: Sequence[Fault]) -> None:
        """A store that is full, read-only or locked can still be read."""
        trie = self._parts.trie
        with contextlib.suppress(StoreError, VersionError), trie.backend.impatient():
            for fault in faults:
                if fault.proven:
                    remove(self._parts, fault)
            if path:
                trie.touch(path[-1].entry)
                trie.refresh(path[:-1], self._settings.last.ttl)
