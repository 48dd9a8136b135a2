"""A request trace through the real index and policies, with sizes only.

A trace has a line of JSON for each request: `timestamp` in ms, and `hash_ids`, which name its 512-token blocks.
"""

import functools
import heapq
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.stores.lookup import ROOT, extend
from kvdelta.errors import UsageError
from kvdelta.io import files
from kvdelta.io.progress import Progress
from kvdelta.store.backends import connect
from kvdelta.store.chunks import LOW_WATER
from kvdelta.store.entry import TOKEN_BYTES, Entry
from kvdelta.store.index.survey import Survey
from kvdelta.store.index.trie import Trie, next_key
from kvdelta.store.maintenance import eviction, ghosts
from kvdelta.store.maintenance.traffic import Traffic

BLOCK_TOKENS = 512


class Request(NamedTuple):
    seconds: float
    blocks: list[int]


@dataclass(frozen=True)
class Row:
    capacity_bytes: int
    rung: str
    blocks: int
    hit_rates: dict[str, float]  # Of the blocks that the second half of the trace asks for.


def read_trace(path: Path) -> list[Request]:
    requests = []
    for number, line in enumerate(files.read_text(path).split("\n"), 1):
        try:
            if line.strip():
                fields = json.loads(line)
                request = Request(float(fields["timestamp"]) / 1000, fields["hash_ids"])
                if not math.isfinite(request.seconds) or not all(
                    type(i) is int and 0 <= i < 1 << 32 for i in request.blocks
                ):
                    raise ValueError
                requests.append(request._replace(blocks=list(request.blocks)))
        except (ValueError, KeyError, TypeError, RecursionError):
            raise UsageError(
                f'Line {number} of {path} is not like {{"timestamp": 0, "hash_ids": [0, 1]}}. Mend it.'
            ) from None
    if not any(request.blocks for request in _scored(requests)):
        raise UsageError(f"The second half of {path} asks for no blocks. Give a longer trace.")
    return sorted(requests, key=lambda request: request.seconds)


def _scored(requests: Sequence[Request]) -> Sequence[Request]:
    return requests[len(requests) // 2 :]


def _rate(requests: Sequence[Request], hits: Sequence[int]) -> float:
    return sum(hits[len(requests) // 2 :]) / max(sum(len(request.blocks) for request in _scored(requests)), 1)


def hit_rate(requests: Sequence[Request], capacity: int, policy: str) -> float:
    """Replay the requests under a policy. A block of the trace is a chunk of one token, and `capacity` counts them."""
    now, held, hits = 0.0, 0, []
    trie, gone = Trie(connect("memory://"), lambda: now), list[Entry]()
    # Most records are the same from one sweep to the next, and parsing them again would be most of the run.
    traffic, parse = Traffic(trie.backend), functools.lru_cache(2 * capacity)(Entry.from_record)
    each = eviction.footprint(Entry(bytes(4), "", "", "", "", 0, "", 1, 1))
    for index, request in enumerate(requests):
        now = request.seconds + index * 1e-7  # Requests that share a timestamp keep their order.
        path = trie.match(ROOT, tokens := np.array(request.blocks, "<u4").tobytes())
        if path:
            traffic.note_hit(path[-1].entry, len(path), len(request.blocks), now)
            trie.touch(path[-1].entry)
        added = len(request.blocks) - len(path)
        if added:
            ghost = ghosts.find(trie.backend, next_key(ROOT, path, tokens), tokens[TOKEN_BYTES * len(path) :])
            ghosts.remove(trie.backend, [ghost] if ghost else [])
            extend(trie, path, tokens, 1, 1, eviction.begin_turn(traffic, path, ghost, len(request.blocks), now))
        hits.append(len(request.blocks) - added)
        held += added
        if held > capacity:
            scoring = eviction.POLICIES[policy](traffic.read(now), now)
            eviction.evict(
                trie,
                Survey(trie.backend, now, parse),
                scoring,
                (held - LOW_WATER * capacity) * each,
                math.inf,
                gone.append,
            )
            held -= len(gone)
            gone.clear()
    return _rate(requests, hits)


def optimal_hit_rate(requests: Sequence[Request], capacity: int) -> float:
    """Belady's rule: evict the block next needed latest, and of those the deepest, which keeps prefixes whole."""
    upcoming: dict[int, float] = {}
    next_uses = []
    for index in reversed(range(len(requests))):
        next_uses.append([upcoming.get(block, math.inf) for block in requests[index].blocks])
        upcoming.update(dict.fromkeys(requests[index].blocks, index))
    held: dict[int, float] = {}
    heap: list[tuple[float, int, int]] = []
    hits = []
    for request, uses in zip(requests, reversed(next_uses), strict=True):
        hits.append(sum(block in held for block in request.blocks))
        for depth, (block, use) in enumerate(zip(request.blocks, uses, strict=True)):
            held[block] = use
            heapq.heappush(heap, (-use, -depth, block))
        while len(held) > capacity:
            use, _, block = heapq.heappop(heap)
            if held.get(block) == -use:
                del held[block]
    return _rate(requests, hits)


def run(
    requests: Sequence[Request], capacities: Sequence[int], bytes_per_token: Mapping[str, float], track: Progress
) -> list[Row]:
    rows = []
    for capacity, rung in track([(size, name) for size in capacities for name in bytes_per_token], "Replaying"):
        blocks = int(capacity / bytes_per_token[rung] / BLOCK_TOKENS)
        rates = {name: hit_rate(requests, blocks, name) for name in eviction.POLICIES}
        rows.append(Row(capacity, rung, blocks, rates | {"optimum": optimal_hit_rate(requests, blocks)}))
    return rows
