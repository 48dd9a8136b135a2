"""The store's eviction policies, and the pass that removes chunks when the store is over its cap or they expire.

Only leaves that no delta refers to are evicted, so a chunk never loses one that it was coded against.
"""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass

from kvdelta.store.entry import Entry
from kvdelta.store.trie import Survey, Trie

# Scores a leaf from its age in seconds and its number of siblings. The highest score is evicted first.
Policy = Callable[[Entry, float, int], float]

_ATTENTION_TOKENS = 8192  # About where attention doubles what a token costs to recompute.


def least_recent(entry: Entry, age: float, siblings: int) -> float:
    return age


@dataclass(frozen=True)
class Predictive:
    """LRU with a clock that runs slower for a chunk that is likelier to be wanted, or saves more per byte.

    The exponents were tuned on the first half of the Mooncake conversation trace: see docs/store-benchmarks.md.
    """

    visits: float = 1.0
    turns: float = 0.5
    siblings: float = -0.1

    def __call__(self, entry: Entry, age: float, siblings: int) -> float:
        likelihood = (1 + entry.visits) ** self.visits * entry.turn**self.turns * (1 + siblings) ** self.siblings
        saving = (entry.stop - entry.start) * (1 + entry.start / _ATTENTION_TOKENS) / entry.size
        return float(age / (likelihood * saving))


POLICIES: dict[str, Policy] = {"predictive": Predictive(), "lru": least_recent}


def footprint(entry: Entry) -> int:
    """The bytes that count against the cap for a chunk: its frame, its checkpoints and an upper bound on its record."""
    record = len(entry.tokens) + 680 + 24 * len(entry.gaps or ()) + 70 * len(entry.reference or ())
    for checkpoint in entry.checkpoints or ():
        record += 160 + 150 * len(checkpoint.later or ())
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
    inherited: dict[str, tuple[float, int]] = {}  # From evicted descendants: the last use, and the visits.
    heap: list[tuple[float, str]] = []

    def with_heritage(entry: Entry) -> Entry:
        used, visits = inherited.get(entry.id, (0.0, 0))
        return entry._replace(used=max(entry.used, used), visits=entry.visits + visits)

    def offer(entry: Entry) -> None:
        if not children[entry.id] and entry.used < now and not entry.leased(now):
            whole = with_heritage(entry)
            siblings = max(len(survey.children.get(entry.parent_id, ())) - 1, 0)
            age = now - whole.used
            heapq.heappush(heap, (-math.inf if age > ttl else -policy(whole, age, siblings), entry.id))

    for leaf in survey.leaves:
        offer(leaf)
    while heap and (excess > 0 or heap[0][0] == -math.inf):
        entry = survey.entries[heapq.heappop(heap)[1]]
        if not trie.remove_unchanged(entry):
            continue
        forget(entry)
        excess -= footprint(entry)
        gone = with_heritage(entry)
        inherited.pop(entry.id, None)
        if entry.parent_key:
            used, visits = inherited.get(entry.parent_id, (0.0, 0))
            inherited[entry.parent_id] = max(used, gone.used), visits + gone.visits
        for held in (entry.parent_id, *(entry.reference or ())[1:]):
            if held in children:
                children[held] -= 1
                offer(survey.entries[held])
    for id_ in inherited:
        trie.change(survey.entries[id_].key, id_, with_heritage)
