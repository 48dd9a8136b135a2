"""Ageing: a store that is over its cap recompresses its coldest conversations before it evicts any.

The store's ladder lists rungs (codec settings, such as `draft`, `linear@1` and `replay`), and a conversation moves down
one at a time. docs/store.md has the rules.
"""

import heapq
import logging
import warnings

from kvdelta.cache import KVCache, contents_of
from kvdelta.cache.row_digests import row_digest
from kvdelta.codec import Codec, encoder_of
from kvdelta.errors import KVDeltaError, StoreError, StoreWarning
from kvdelta.format.frame import Chunk, Prediction
from kvdelta.predictors.rung import Rung
from kvdelta.store.checkpoints import Checkpoints
from kvdelta.store.encoding import CacheSource
from kvdelta.store.entry import Entry, Step, with_provenance
from kvdelta.store.frames import fetch_frame
from kvdelta.store.index.marking import Marking
from kvdelta.store.index.settings import Settings
from kvdelta.store.index.trie import bytes_of, length_of, resume_points
from kvdelta.store.maintenance.recoding import Recoder
from kvdelta.store.maintenance.removal import Incomplete, Removal
from kvdelta.store.parts import Parts
from kvdelta.store.restoration import Restoration
from kvdelta.store.snapshots import Snapshot
from kvdelta.store.write import Write

_log = logging.getLogger(__name__)

_COLDER = 4.0  # A conversation's age is divided by this for each rung that it has already descended.


class Ageing:
    """One pass over a store, which moves its coldest conversations down the ladder."""

    def __init__(
        self, codec: Codec, parts: Parts, settings: Settings, codecs: dict[tuple[str | None, str], Codec]
    ) -> None:
        """`codecs` is the caller's cache of the codecs opened here, keyed by model and rung."""
        self._survey, self._settings, self._codecs = parts.trie.survey(), settings, codecs
        self._recoder = Recoder(codec, parts, self._survey)

    def run(self, excess: float) -> None:
        """Age conversations until `excess` bytes are saved, or none is left that can move down the ladder."""
        recoder, survey = self._recoder, self._survey
        target, coldest = recoder.upkeep.usage.read()[0] - excess, list[tuple[float, str]]()

        def offer(leaf: Entry) -> None:
            is_free = not leaf.leased(survey.began) and not survey.children[leaf.id]
            if is_free and leaf.aged < len(self._settings.ladder):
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
            except StoreError:
                raise
            except KVDeltaError as error:
                warnings.warn(f"A conversation could not be aged. {error}", StoreWarning, stacklevel=1)
                continue
            root, tokens = path[0].entry.parent_id, bytes_of(path)
            for each in dict.fromkeys([root, with_provenance(root, rung.provenance)]):
                survey.include(now := recoder.trie.match(each, tokens, fresh_from=0))
                if each == root:
                    for entry, _ in reversed(path[len(now) :]):
                        survey.drop(entry)
                if now and (now[-1].entry.aged > leaf.aged or length_of(now) < leaf.stop):
                    offer(now[-1].entry)

    def _demote(self, leaf: Entry, rung: Rung) -> bool:
        """Move the conversation that ends at `leaf` to `rung`, and return False if that failed.

        Only its own chunks change, since those that it shares may be in use by other conversations.
        """
        recoder, path = self._recoder, self._survey.path_to(leaf)
        # The steps up to the last branch or mark before the leaf are shared with other conversations.
        is_shared = [len(self._survey.children[entry.id]) > 1 or bool(entry.marks) for entry, _ in path[:-1]]
        shared = max((index + 1 for index, each in enumerate(is_shared) if each), default=0)
        own, root = [step.entry for step in path[shared:]], path[0].entry.parent_id
        header = fetch_frame(recoder.storage, leaf).header
        if rung.provenance == "exact":
            due = [e for e in own if e.aged <= leaf.aged and e.method not in (None, rung.method) and not e.recomputed]
            whole = not any(step.entry.gaps or step.entry.lacks or step.entry.recomputed for step in path)
            if due and (whole or not rung.method.needs_rows):
                if not (cache := recoder.restore(path)):
                    return False
                self._recode(self._codec(header.prediction, rung), cache, due)
        elif (target := with_provenance(root, rung.provenance)) != root and _can_move(path, rung):
            missing = leaf.stop - length_of(recoder.trie.match(target, bytes_of(path)))
            values_per_token = header.contents.numel / (leaf.stop - leaf.start)
            if missing * values_per_token * (rung.bits or 0) / 8 < sum(entry.size for entry in own):
                cache = recoder.restore(path)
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
        entries = [e for e in entries if all(child.start == e.stop for child in self._survey.children[e.id])]
        entries = [e for e in entries if row_digest(cache, e.start, e.stop).hex() == e.digest]
        recoder.parts.mender.publish([codec.profile])
        for run in _adjacent(entries):
            plan = [Chunk(entry.start, entry.stop) for entry in run]
            blobs = encoder_of(codec).chunk_frames(encoder_of(codec).adopt(cache), plan)
            for entry, blob in zip(run, blobs, strict=True):
                if len(blob) < entry.size:
                    if codec.rung.method.needs_tokens:
                        recoder.release(entry)
                    recoder.replace(self._survey.entries[entry.id], blob)

    def _move(self, codec: Codec, cache: KVCache, leaf: Entry, root: str) -> bool:
        """Copy a conversation under `root` with a lossy or `replay` codec, and then remove the original.

        Such a rung changes the rows' bits, so the result belongs under the root of another provenance.
        """
        recoder, path = self._recoder, self._survey.path_to(leaf)
        write = Write(recoder.parts._replace(trie=recoder.trie.at_time(leaf.used)), self._settings, root, leaf.aged + 1)
        cache = encoder_of(codec).adopt(cache)
        needed = [] if codec.prediction.replays else [codec.profile]
        restoration, snapshots = Restoration(recoder.codec, recoder.storage, path), []
        for position, entry, checkpoint in resume_points(path):
            if entry and checkpoint:
                if (restored := restoration.snapshot(entry, checkpoint)) is None:
                    raise restoration.faults[0].error
                snapshots.append(Snapshot(restored, cache.ids[:position], "shared" if checkpoint.branch else "prompt"))
        checkpoints = Checkpoints(codec, snapshots, len(snapshots)) if snapshots else None
        write.run(cache.ids, contents_of(cache), needed, CacheSource(codec, write, cache), None, checkpoints)
        recorded = self._survey.marks_in(leaf)
        moved = [mark for mark in recorded if mark.position == recorded[-1].position]
        for mark in moved if write.path else ():
            Marking(recoder.trie, root, mark, may_move=lambda _: False).record(write.path, mark.position)
        if length_of(write.path) < leaf.stop or recoder.trie.find(leaf.key, leaf.id) != leaf:  # It was used meanwhile.
            return False
        recoder.trie.change(leaf.key, leaf.id, lambda entry: entry.with_marks(moved))  # They may have been inferred.
        wanted = {mark.at(0) for mark in moved}
        try:
            Removal(recoder, lambda mark: mark.at(0) in wanted).run(path[0].entry.parent_id, bytes_of(path))
        except Incomplete as error:  # What is left stays recorded, and is evicted in its turn.
            _log.info("The original of an aged conversation was not wholly removed: %s", error)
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
    """Group entries into runs in which each starts where the one before it stops."""
    runs: list[list[Entry]] = []
    for entry in entries:
        if not runs or runs[-1][-1].stop != entry.start:
            runs.append([])
        runs[-1].append(entry)
    return runs
