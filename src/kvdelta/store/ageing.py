"""Ageing: a store that is over its cap recompresses its coldest conversations before it evicts any.

The store's ladder lists rungs (codec settings, such as `draft`, `linear@1` and `replay`), and a conversation moves down
one at a time. docs/store.md has the rules.
"""

import heapq
import math
import warnings

from kvdelta.cache import KVCache, contents_of
from kvdelta.cache.row_digests import row_digest
from kvdelta.codec import Codec, encoder_of
from kvdelta.errors import KVDeltaError, StoreError, StoreWarning
from kvdelta.format.frame import Chunk, Prediction
from kvdelta.predictors.rung import Rung
from kvdelta.store.checkpoints import Checkpoints
from kvdelta.store.entry import Entry, Step, token_bytes, with_provenance
from kvdelta.store.reader import decode_alone, fetch_checkpoint, fetch_frame
from kvdelta.store.recoding import Recoder
from kvdelta.store.removal import Outdated, Removal
from kvdelta.store.settings import Settings
from kvdelta.store.snapshots import Snapshot
from kvdelta.store.sources import CacheSource
from kvdelta.store.trie import checkpoints_on, length_of, tokens_of
from kvdelta.store.writer import Write

_COLDER = 4.0  # A conversation's age is divided by this for each rung that it has already descended.


class Ageing:
    def __init__(self, recoder: Recoder, settings: Settings, codecs: dict[tuple[str | None, str], Codec]) -> None:
        """`codecs` is the caller's cache of the codecs opened here, keyed by model checkpoint and rung."""
        self._recoder, self._settings, self._codecs = recoder, settings, codecs

    def run(self, excess: float) -> None:
        """Age conversations until `excess` bytes are saved, or none is left that can move down the ladder."""
        recoder, survey = self._recoder, self._recoder.survey
        target, coldest = recoder.upkeep.usage.read()[0] - excess, list[tuple[float, str]]()

        def offer(leaf: Entry) -> None:
            if (
                leaf.aged < len(self._settings.ladder)
                and not leaf.leased(survey.began)
                and not survey.children[leaf.id]
            ):
                heapq.heappush(coldest, ((leaf.used - survey.began) / _COLDER**leaf.aged, leaf.id))

        for leaf in survey.leaves:
            offer(leaf)
        while coldest and recoder.upkeep.usage.read()[0] > target:
            if (id_ := heapq.heappop(coldest)[1]) not in survey.entries or survey.children[id_]:
                continue
            leaf = survey.entries[id_]
            path, rung = survey.path_to(leaf), Rung.parse(self._settings.ladder[leaf.aged])
            try:
                if not self._demote(leaf, rung):
                    continue
            except Outdated:
                continue
            except StoreError:
                raise
            except KVDeltaError as error:
                warnings.warn(f"A conversation could not be aged. {error}", StoreWarning, stacklevel=1)
                continue
            root, tokens = path[0].entry.parent_id, token_bytes(tokens_of(path))
            for each in dict.fromkeys([root, with_provenance(root, rung.provenance)]):
                survey.include(now := recoder.trie.match(each, tokens, fresh_from=0))
                if length_of(now) == leaf.stop and now[-1].entry.aged > leaf.aged:
                    offer(now[-1].entry)

    def _demote(self, leaf: Entry, rung: Rung) -> bool:
        """Move the conversation that ends at `leaf` to `rung`, and return False if that failed.

        Only its own chunks change, since those that it shares may be in use by other conversations.
        """
        recoder, path = self._recoder, self._recoder.survey.path_to(leaf)
        shared = max(
            (i + 1 for i, step in enumerate(path) if len(recoder.survey.children[step.entry.id]) > 1), default=0
        )
        own, root = [step.entry for step in path[shared:]], path[0].entry.parent_id
        header = fetch_frame(recoder.storage, leaf).header
        if rung.provenance == "exact":
            due = [e for e in own if e.aged <= leaf.aged and e.method not in (None, rung.method) and not e.recomputed]
            whole = not any(step.entry.gaps or step.entry.lacks or step.entry.recomputed for step in path)
            if due and (whole or not rung.method.needs_rows):
                if not (cache := recoder.restore(leaf, leaf.stop)):
                    return False
                self._recode(self._codec(header.prediction, rung), cache, due)
        elif (target := with_provenance(root, rung.provenance)) != root and _can_move(path, rung):
            missing = leaf.stop - length_of(recoder.trie.match(target, token_bytes(tokens_of(path))))
            if missing * header.contents.numel / (leaf.stop - leaf.start) * (rung.bits or 0) / 8 < sum(
                e.size for e in own
            ):
                cache = recoder.restore(leaf, leaf.stop)
                return cache is not None and self._move(self._codec(header.prediction, rung), cache, leaf, target)
        for entry in own:
            recoder.trie.change(entry.key, entry.id, lambda e: e._replace(aged=max(e.aged, leaf.aged + 1)))
        return True

    def _recode(self, codec: Codec, cache: KVCache, entries: list[Entry]) -> None:
        """Replace these chunks' frames with `codec`'s wherever those are smaller.

        A chunk that holds rows which `cache` does not is skipped: one whose child branches off midway, or one with
        windows that the conversation has since left behind.
        """
        recoder = self._recoder
        entries = [e for e in entries if all(child.start == e.stop for child in recoder.survey.children[e.id])]
        entries = [e for e in entries if row_digest(cache, e.start, e.stop).hex() == e.digest]
        recoder.parts.mender.publish([codec.profile])
        for run in _adjacent(entries):
            plan = [Chunk(entry.start, entry.stop) for entry in run]
            for entry, blob in zip(
                run, encoder_of(codec).chunk_frames(encoder_of(codec).adopt(cache), plan), strict=True
            ):
                if len(blob) < entry.size:
                    if codec.rung.method.needs_tokens:
                        recoder.release(entry)
                    recoder.replace(recoder.survey.entries[entry.id], blob)

    def _move(self, codec: Codec, cache: KVCache, leaf: Entry, root: str) -> bool:
        """Copy a conversation under `root` with a lossy or `replay` codec, and then remove the original.

        Such a rung changes the rows' bits, so the result belongs under the root of another provenance.
        """
        recoder = self._recoder
        write = Write(recoder.parts._replace(trie=recoder.trie.at_time(leaf.used)), self._settings, root, leaf.aged + 1)
        cache = encoder_of(codec).adopt(cache)
        needed = [] if codec.prediction.replays else [codec.profile]
        snapshots = [
            Snapshot(
                decode_alone(recoder.codec, recoder.storage, fetch_checkpoint(recoder.storage, each)),
                cache.tokens[: each.position],
                each.branch,
            )
            for _, each in checkpoints_on(recoder.survey.path_to(leaf))
        ]
        checkpoints = Checkpoints(codec, snapshots, len(snapshots)) if snapshots else None
        saved = write.run(cache.tokens, contents_of(cache), needed, CacheSource(codec, write, cache), None, checkpoints)
        if not saved.id or recoder.trie.find(leaf.key, leaf.id) != leaf:  # It was used meanwhile.
            return False
        Removal(recoder, spares_pins=True).prune(leaf.id, math.inf)
        return True

    def _codec(self, prediction: Prediction, rung: Rung) -> Codec:
        key = prediction.checkpoint, str(rung)
        if key not in self._codecs:
            self._codecs[key] = Codec.on_rung(
                encoder_of(self._recoder.codec).loader.model_for(prediction), rung, progress=False
            )
        return self._codecs[key]


def _can_move(path: list[Step], rung: Rung) -> bool:
    """Whether a path can be copied to `rung`. A replayed path cannot, and `replay` cannot hold checkpoints."""
    return not path[-1].entry.recomputed and not (rung.method.recomputes and any(step.entry.lacks for step in path))


def _adjacent(entries: list[Entry]) -> list[list[Entry]]:
    runs: list[list[Entry]] = []
    for entry in entries:
        if not runs or runs[-1][-1].stop != entry.start:
            runs.append([])
        runs[-1].append(entry)
    return runs
