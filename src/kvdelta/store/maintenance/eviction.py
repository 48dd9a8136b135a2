"""The store's eviction policies, and the pass that removes chunks when the store is over its cap or they expire.

Only leaves that no delta refers to are evicted, so a chunk never loses one that it was coded against.
"""

import functools
import heapq
import math
from collections.abc import Callable, Sequence

from kvdelta.store.entry import Entry, Fork, Step
from kvdelta.store.index import directory
from kvdelta.store.index.marks import Mark
from kvdelta.store.index.survey import Survey
from kvdelta.store.index.trie import Trie, length_of
from kvdelta.store.maintenance import ghosts
from kvdelta.store.maintenance.ghosts import Ghost
from kvdelta.store.maintenance.traffic import Counts, Traffic, band_of, kind_of

# Scores a leaf from its age in seconds, and from whether its conversation has gone on by another branch. The highest
# score is evicted first.
Policy = Callable[[Entry, float, bool], float]

_SHARED_VISITS = 4  # A prefix where so many look-ups have ended is an opening that conversations share.
_FEWEST_WAITS = 200  # The predictive policy needs this many waits to learn from.
_PASSED_OVER = 0.1  # The share of its worth that a branch keeps once its conversation has left it.
_GHOSTS_PER_ENTRY, _FEWEST_GHOSTS = 2, 64


def least_recent(entry: Entry, age: float, passed: bool) -> float:
    return age


def _learning(entry: Entry, age: float, passed: bool) -> float:
    """Score as LRU does. It stands in for `predictive` until there is enough traffic, so evictions leave ghosts."""
    return age


def predictive(counts: Counts, now: float) -> Policy:
    """Return a policy that evicts what the store's traffic expects to earn the fewest hits for its room."""
    if counts.waits < _FEWEST_WAITS:
        return _learning
    densities = counts.densities(now)

    def score(entry: Entry, age: float, passed: bool) -> float:
        density = densities[kind_of(entry.turn, entry.visits)][band_of(age)] * (_PASSED_OVER if passed else 1)
        return (1 + 1e-6 * math.log1p(age)) / density  # Within a band of age, the oldest goes first.

    return score


POLICIES: dict[str, Callable[[Counts, float], Policy]] = {"predictive": predictive, "lru": lambda *_: least_recent}


def begin_turn(traffic: Traffic, path: Sequence[Step], ghost: Ghost | None, length: int, now: float) -> int:
    """Count a write of `length` tokens that adds to `path`, and return its `turn`.

    One that follows a shared opening, or that adds much, comes back about as seldom as a first turn, and counts as one.
    """
    known, before = length_of(path), path[-1].entry.turn if path and path[-1].entry.visits < _SHARED_VISITS else 0
    if ghost:
        traffic.note_return(kind_of(ghost.turn, ghost.visits), min(ghost.stop, length) - known, now - ghost.used)
        known, before = min(ghost.stop, length), ghost.turn
    turn = before + 1 if 3 * (length - known) <= known else 1
    traffic.note_wait(kind_of(turn, 0), length, now)
    return turn


def footprint(entry: Entry) -> int:
    """Return the bytes that count against the cap for a chunk: its frame, its checkpoints and its record.

    The record's size is an upper bound that allows for one mark, and for the chunk's place in its parent's list.
    """
    record = len(entry.tokens) + 780 + 24 * len(entry.gaps or ()) + 70 * len(entry.reference or ())
    record += 80 * len(entry.links or ()) + 130 * len(entry.windows)
    for checkpoint in entry.checkpoints or ():
        record += 200 + 150 * len(checkpoint.later or ())
    return entry.total_size + record


def evict(
    trie: Trie, survey: Survey, policy: Policy, excess: float, ttl: float, forget: Callable[[Entry], None]
) -> None:
    """Remove every leaf that is older than `ttl`, and then more until `excess` bytes are gone.

    An entry stays if it changed after the survey read it, or if a writer held it at any time since the survey began.
    So a parent cannot go between a writer's finding it and adding its child.
    """
    now = survey.began
    children = {e.id: len(survey.children[e.id]) + len(survey.dependants.get(e.id, ())) for e in survey.reachable}
    last_used_below: dict[str, Entry] = {}  # By entry: the most recently used of its evicted descendants.
    gone: list[Entry] = []
    evicted: dict[str, Entry] = {}  # By id, each before its parent.
    heap: list[tuple[float, str]] = []

    def with_inherited_use(entry: Entry) -> Entry:
        """Return an entry with its evicted child's last use, since only a path's last entry records each use."""
        heir = last_used_below.get(entry.id, entry)
        return entry._replace(used=heir.used, turn=heir.turn) if heir.used >= entry.used else entry

    def offer(entry: Entry) -> None:
        if not children[entry.id] and entry.used < now and not entry.leased(now):
            whole, parent = with_inherited_use(entry), survey.parent(entry)
            passed = parent is not None and parent.visits == 1 and parent.used > whole.used and children[parent.id] > 1
            age = now - whole.used
            heapq.heappush(heap, (-math.inf if age > ttl else -policy(whole, age, passed), entry.id))

    for leaf in survey.leaves:
        offer(leaf)
    while heap and (excess > 0 or heap[0][0] == -math.inf):
        score, id_ = heapq.heappop(heap)
        if not trie.remove_unchanged(entry := survey.entries[id_]):
            continue
        forget(entry)
        evicted[id_] = entry
        excess -= footprint(entry)
        whole, parent = with_inherited_use(entry), survey.parent(entry)
        last_used_below.pop(id_, None)
        gone += [whole] if score > -math.inf else []
        if parent and whole.used >= last_used_below.get(parent.id, whole).used:
            last_used_below[parent.id] = whole
        for held in (parent.id if parent else "", *(entry.reference or ())[1:]):
            if held in children:
                children[held] -= 1
                offer(survey.entries[held])
    _hand_marks_up(trie, survey, evicted, with_inherited_use)
    if gone and policy is not least_recent:
        _leave_ghosts(trie, gone, _FEWEST_GHOSTS + _GHOSTS_PER_ENTRY * len(survey.entries))


def _hand_marks_up(trie: Trie, survey: Survey, evicted: dict[str, Entry], amend: Callable[[Entry], Entry]) -> None:
    """Move the marks of evicted entries to the ends of what is left of their conversations, and `amend` those entries.

    A conversation of which only tokens that belong to others are left is forgotten.
    """
    orphaned: dict[str, list[Mark]] = {}  # By the id of the entry that they go to.
    vacated: dict[str, list[str]] = {}  # The keys of the entries that each id has left.
    heirs: dict[str, list[str]] = {}  # The keys of those that it has gone to.
    for id_, entry in evicted.items():
        own = [mark for mark in entry.marks if mark.is_conversation]
        for mark in own:
            vacated.setdefault(mark.id, []).append(entry.key)
        marks = [mark.at(entry.start) for mark in (*own, *orphaned.pop(id_, ()))]
        if parent := survey.parent(entry):
            # Of the conversations that leave the parent, the one that shares most of it takes over what is left.
            others = orphaned.get(parent.id, [])
            orphaned[parent.id] = others if others and others[0].position > entry.start else marks or others

    def inherit(parent: Entry, marks: list[Mark], gone: set[Fork], current: Entry) -> Entry:
        if current == parent:  # Otherwise a writer may have added one of these children again.
            current = current.without_children(gone)
        return amend(current.with_marks(mark for mark in marks if current.agrees_with(parent, mark.position)))

    for id_, marks in orphaned.items():
        parent, children = survey.entries[id_], survey.children[id_]
        ends = [*(x.start for x in children if x.id not in evicted), *(x.position for x in parent.marks)]
        inherited = [mark for mark in marks if mark.position > max(ends, default=0)]
        gone = {child.fork for child in children if child.id in evicted}

        trie.change(parent.key, id_, functools.partial(inherit, parent, inherited, gone))
        for mark in inherited:
            heirs.setdefault(mark.id, []).append(parent.key)
    trie.backend.together(
        [
            functools.partial(directory.move, trie.backend, id_, keys, heirs.get(id_, ()))
            for id_, keys in vacated.items()
        ]
    )


def _leave_ghosts(trie: Trie, gone: Sequence[Entry], limit: int) -> None:
    """Leave a ghost at the first chunk of each evicted branch, up to `limit` in all. `gone` has children first."""
    old, by_parent = ghosts.every(trie.backend), dict[str, list[Ghost]]()
    for ghost in old:
        by_parent.setdefault(ghost.parent_id, []).append(ghost)
    for entry in gone:
        below = [ghost for id_ in entry.link_ids for ghost in by_parent.pop(id_, ())]
        latest = max(below, key=lambda ghost: ghost.used, default=None)
        by_parent.setdefault(entry.parent_id, []).append(Ghost.of(entry, latest.stop if latest else entry.stop))
    latest_first = sorted((ghost for each in by_parent.values() for ghost in each), key=lambda ghost: -ghost.used)
    kept = set(latest_first[:limit])
    ghosts.remove(trie.backend, set(old) - kept)
    for ghost in sorted(kept.difference(old), key=lambda ghost: ghost.used):
        ghosts.add(trie.backend, ghost)
