"""Look-ups: from tokens to the deepest point that a model can go on from, and why it is no deeper."""

import functools
import itertools
import logging
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kvdelta.arrays import Array, Device
from kvdelta.cache import KVCache
from kvdelta.cache.buffer import Buffer
from kvdelta.codec import Codec
from kvdelta.errors import KVDeltaError, StoreError, StoreWarning, VersionError
from kvdelta.format.frame import Frame
from kvdelta.store.costs import CostModels
from kvdelta.store.entry import Step, token_array_of, token_bytes
from kvdelta.store.frames import Fault, fetch_frame, obtain_profile
from kvdelta.store.index import catalogue
from kvdelta.store.index.catalogue import Listed
from kvdelta.store.index.settings import SharedSettings
from kvdelta.store.index.trie import cut, length_of, resumable, resume_points
from kvdelta.store.maintenance import scheduling
from kvdelta.store.parts import Parts
from kvdelta.store.restoration import Restoration
from kvdelta.store.stored import WORTH_A_CHECKPOINT, Stored

_log = logging.getLogger(__name__)

_NOTHING = "nothing stored for this model, dtype and namespace starts with the same token"
_RENEWALS = 8


class Match(NamedTuple):
    """The result of a look-up in the index."""

    path: list[Step]  # The stored path, as far as a model can resume from it.
    reason: str | None  # Why the path ends before the tokens do.
    branch: int | None = None  # Where the tokens leave the stored ones, if a checkpoint there would have helped.
    stored: Stored = Stored()  # What the store has of the tokens, whether or not a model can resume after them.
    asked: int = 0  # How many tokens were looked up.
    again: "Callable[[float], Match] | None" = None  # Repeats the look-up. None if the store did not answer.
    is_presumed: bool = False  # Whether neither the caller nor the codec named the model.

    @property
    def length(self) -> int:
        """How many tokens a restore should give."""
        return length_of(self.path)

    @property
    def shared(self) -> int:
        """How many of the tokens the store has, whether or not a model can resume after them."""
        return self.stored.rows


class Lookup(NamedTuple):
    """The result of a restore."""

    cache: KVCache | None
    reason: str | None  # Why it holds fewer tokens than were asked for.


def _warn(message: str, depth: int = 5) -> str:
    warnings.warn(message, StoreWarning, stacklevel=depth)
    return message


def _branch(matched: Sequence[Step]) -> int | None:
    """Return the position where the tokens leave the stored ones, if a checkpoint there would be worth having."""
    (position, _, checkpoint), shared = resume_points(matched)[0], length_of(matched)
    # Parting from the reply that was written with a prompt is what a template does, not another conversation.
    reply = checkpoint.reply if checkpoint and not checkpoint.branch else None
    return None if shared - position < WORTH_A_CHECKPOINT or (reply and shared <= reply.length) else shared


def _lacking(fresh: Sequence[Step], length: int) -> str:
    """Return the reason for a match that stops short at a checkpoint."""
    what = "a sliding window"
    if any(step.entry.lacks_state for step in fresh):
        what = "a recurrent state"
    deepest = f"the deepest checkpoint within them is at {length:,}" if length else "no checkpoint lies within them"
    return (
        f"the store has the first {length_of(fresh):,} tokens, but {what} resumes only at a checkpoint, and {deepest}"
    )


def _parting(last: Step, ids: Array) -> str:
    """Return the reason for a match that stops where the prompt and the stored tokens differ."""
    entry, stop = last
    if stop == entry.stop:
        return f"the store has only the first {stop:,} tokens"
    stored = int(token_array_of(entry.tokens)[stop - entry.start])
    parting = f"token id {stored} where the prompt has {int(ids[stop])}"
    return f"the store has only the first {stop:,} tokens, and then {parting}"


class _Attempts:
    """A match that is looked up again if its chunks are merged or coded again while it is being restored."""

    def __init__(self, match: Match) -> None:
        self.match, self._left = match, _RENEWALS

    def renew(self, position: int) -> bool:
        """Look the tokens up again past `position`, and return whether the frames there have changed."""
        if not self._left or not self.match.again:
            return False
        new, self._left = self.match.again(position), self._left - 1
        if [(x.entry.blob, x.stop) for x in new.path] == [(x.entry.blob, x.stop) for x in self.match.path]:
            return False
        self.match = new
        return True


def remove(parts: Parts, fault: Fault) -> None:
    """Remove the chunk or the checkpoint at fault from the store."""
    if fault.attachment:
        parts.upkeep.detach(fault.entry, fault.attachment.blob)
    else:
        parts.upkeep.discard(fault.entry)


class Finder:
    """Looks caches up and restores them.

    Damage, an outage or a later release's data give a shorter prefix and a warning, and never an error.
    """

    def __init__(self, codec: Codec, parts: Parts, settings: SharedSettings, costs: CostModels) -> None:
        self._codec, self._parts, self._settings, self._costs = codec, parts, settings, costs

    def match(self, asked: Sequence[Listed], ids: Array, fresh_from: float = math.inf) -> Match:
        """Find the deepest resumable prefix under any of the `asked` roots. Of equally deep ones, the first wins.

        On a remote store, the entries past position `fresh_from` are read afresh and not taken from copies.
        """
        trie, tokens = self._parts.trie, token_bytes(ids)
        walks: list[Callable[[], Any]] = [functools.partial(self._walk, x.root, tokens, fresh_from) for x in asked]
        try:
            results: list[Any] = trie.backend.together([self._settings.read, *walks])
            settings, now = results[0], trie.clock()
            paths: list[list[Step]] = results[1:]

            def is_alive(step: Step) -> bool:
                return now - step.entry.used <= settings.ttl or step.entry.is_pinned

            pairs = [(path, list(itertools.takewhile(is_alive, path))) for path in paths]
            matched, fresh = max(pairs, key=lambda pair: (length_of(resumable(pair[1])), length_of(pair[0])))
            if len(fresh) < len(matched) and trie.backend.is_remote and fresh_from:  # A copy's last use may be old.
                return self.match(asked, ids, 0)
            other = None if matched or not tokens else catalogue.explain(trie, asked, tokens)
        except (StoreError, VersionError) as error:
            return Match([], _warn(str(error)), asked=len(ids))
        path, reason = resumable(fresh), None
        if length_of(path) < length_of(fresh):
            reason = _lacking(fresh, length_of(path))
        elif length_of(path) < length_of(matched):
            reason = "the rest has expired"
        elif length_of(path) < len(ids):
            reason = _parting(matched[-1], ids) if matched else other or _NOTHING
        again = functools.partial(self.match, asked, ids)
        return Match(path, reason, _branch(fresh), Stored(fresh, tokens), len(ids), again)

    def unless_slower(self, match: Match, start: int) -> Match:
        """Return the match, or an empty one if a prefill from `start` on is known to be quicker than restoring it."""
        path = match.path
        reason = length_of(path) > start and self._costs.of(path[0].entry.parent_id).why_skip(path, start)
        if not reason:
            return match
        self._after_read(match, path, [])  # It was wanted, so it should not expire.
        return Match([], reason)

    def restore(self, match: Match, device: Device, start: int, into: Buffer | None) -> Lookup:
        began, attempts = time.perf_counter(), _Attempts(match)
        while length_of((match := attempts.match).path) > start:
            restoration = Restoration(self._codec, self._parts.storage, match.path, device, start, into, attempts.renew)
            restoration.decode()
            if not restoration.outdated:
                cache = restoration.result()
                cache = cache.to(device) if cache and not into else cache
                return Lookup(cache, self._finish(restoration, match, start, began) or match.reason)
        self._after_read(match, [], [])
        return Lookup(None, match.reason)

    def stream(self, match: Match, device: Device, start: int) -> Iterator[KVCache]:
        began, attempts, position = time.perf_counter(), _Attempts(match), start
        while length_of((match := attempts.match).path) > position:
            restoration = Restoration(
                self._codec, self._parts.storage, match.path, device, position, None, attempts.renew
            )
            yield from (piece.to(device) for piece in restoration.stream())
            if not restoration.outdated:
                self._finish(restoration, match, start, began)
                return
            position = max(position, restoration.reached)
        self._after_read(match, [], [])

    def _finish(self, restoration: Restoration, match: Match, start: int, began: float) -> str | None:
        """Record a restore that has ended, and return the warning about its faults, if it had any."""
        faults, length, path = restoration.faults, restoration.length, match.path
        if not faults:
            self._costs.of(path[0].entry.parent_id).note_path_restore(path, start, time.perf_counter() - began)
        self._after_read(match, cut(path, length), faults)
        if not faults:
            return None
        return _warn(f"Tokens from {max(length, start):,} on were not restored. {faults[0].error}", depth=6)

    def frames(self, match: Match) -> Iterator[tuple[Frame, int]]:
        """Yield a match's undecoded frames, each with the position where the path leaves it."""
        attempts, done = _Attempts(match), 0
        while done < len((match := attempts.match).path):
            entry, stop = match.path[done]
            try:
                frame = fetch_frame(self._parts.storage, entry)
                obtain_profile(self._parts.storage, frame)
            except KVDeltaError as error:
                if not isinstance(error, StoreError) and attempts.renew(entry.start):
                    if length_of(attempts.match.path[:done]) == entry.start:
                        continue
                    break  # The frames that have been given are now a part of a longer one.
                _warn(f"Tokens from {entry.start:,} on were not restored. {error}")
                return self._after_read(match, match.path[:done], [Fault(entry, error)])
            yield frame, stop
            done += 1
        return self._after_read(match, match.path[:done], [])

    def _walk(self, root: str, tokens: bytes, fresh_from: float) -> list[Step]:
        """Return the stored path of the tokens, as far as this release can read its records."""
        path: list[Step] = []
        try:
            self._parts.trie.walk(root, tokens, path, fresh_from)
        except VersionError as error:
            _warn(f"Tokens from {length_of(path):,} on were not restored. {error}")
        return path

    def _after_read(self, match: Match, path: Sequence[Step], faults: Sequence[Fault]) -> None:
        """Record that `path` was restored, and remove what proved damaged.

        A failure is only logged, so that a store that is full, read-only or locked can still be read.
        """
        trie, traffic = self._parts.trie, self._parts.upkeep.traffic
        if not match.again:  # The store did not answer.
            return
        traffic.note_lookup(match.asked, length_of(path))
        try:
            with trie.backend.impatient():
                for fault in faults:
                    if fault.proven:
                        remove(self._parts, fault)
                if path:
                    traffic.note_hit(path[-1].entry, length_of(path), match.asked, trie.clock())
                    trie.touch(path[-1].entry)
                    trie.refresh(path[:-1], self._settings.last.ttl)
        except (StoreError, VersionError) as error:
            _log.debug("A read was not recorded in the store: %s", error)
        scheduling.after_read(self._parts, path)
