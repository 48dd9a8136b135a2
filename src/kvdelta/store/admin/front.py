"""`Admin`, the interface through which kvdelta's own commands look after a whole store. It may change."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterator
from typing import Any

from kvdelta import extras
from kvdelta.cache import KVCache
from kvdelta.errors import UsageError
from kvdelta.io.progress import Progress
from kvdelta.store import profiles, read
from kvdelta.store.admin import reports, verifying
from kvdelta.store.admin.copying import Copied, Copy
from kvdelta.store.admin.reports import Branch, Conversation, Stats
from kvdelta.store.admin.verifying import Inspection
from kvdelta.store.auto import sampling, status
from kvdelta.store.backends.dry_run import DryRunBackend
from kvdelta.store.chunks import CHUNKS, written_at
from kvdelta.store.conversations import Located
from kvdelta.store.entry import ENTRIES
from kvdelta.store.frames import Damage, fetch_attachment, fetch_frame
from kvdelta.store.index import catalogue, marks, routes
from kvdelta.store.index.settings import SETTINGS, SharedSettings
from kvdelta.store.index.survey import Survey
from kvdelta.store.runtime import Runtime


class Admin:
    """A whole store, as its administrator sees it. Get one from `admin_of(store)`.

    The methods that `Store` also has are documented there.
    """

    def __init__(self, runtime: Runtime, namespace: str) -> None:
        self._runtime, self._backend, self._namespace = runtime, runtime.backend, namespace

    def stats(self) -> Stats:
        survey, runtime, backend = self._survey(), self._runtime, self._backend
        counts = runtime.upkeep.traffic.read(survey.began)
        return reports.stats(survey, runtime.settings.last, profiles.total_bytes(backend), counts, backend.disk_bytes())

    def conversations(self) -> list[Conversation]:
        return reports.conversations(self._survey(), self._runtime.storage, self._namespace)

    def branches(self, model: Any = None) -> list[Branch]:
        if model is None:
            return list(reports.branches(self._survey(), None))
        with extras.needed("Measuring d under a model"):
            from kvdelta.arrays.tensors import as_tensor
            from kvdelta.models.model import Model
            from kvdelta.models.prefill import surprisal

        loaded = Model.of(model).loaded
        return list(reports.branches(self._survey(), lambda ids: surprisal(loaded, as_tensor(ids))))

    def unlike_new_ones(self) -> int:
        """Return how many conversations are lossy if the store's codec is not, or are not if it is."""
        is_lossy = bool(self._runtime.codec.bits)
        if all((each.provenance == "lossy") == is_lossy for each in catalogue.every(self._backend).values()):
            return 0
        stats = self.stats()
        return stats.conversations - stats.lossy_conversations if is_lossy else stats.lossy_conversations

    def usage(self) -> float:
        """Return the bytes that count against the cap, by the store's running count."""
        return self._runtime.upkeep.usage.read()[0]

    def knows(self, conversation: str) -> bool:
        """Whether the store has a conversation or a pin with this id."""
        self._runtime.settings.read()
        return bool(self._runtime.conversations.by_id([conversation], mends=False))

    def id_of(self, name: str) -> str:
        """Return the id of the conversation that `Store.in_conversation(name)` writes."""
        return marks.id_of_name(self._namespace, name)

    def is_learning(self) -> bool:
        """Whether some process is fitting a profile for `auto`, or coding chunks again with one."""
        return any(each.lease > self._runtime.trie.clock() for each in status.every(self._backend).values())

    def caches(self, limit_tokens: float = math.inf) -> Iterator[KVCache]:
        """Return the exact chunks of the namespace's last used model as caches to fit on, the most recent first."""
        survey, storage = self._survey(), self._runtime.storage
        root = sampling.latest_root(survey, storage, self._namespace)
        entries = sampling.entries_under(survey, root) if root else []
        return sampling.training_caches(self._runtime.codec, storage, sampling.first_tokens(entries, limit_tokens))

    def needed_profiles(self) -> set[str | None]:
        """Return the profiles of all chunks and checkpoints, and those that `auto` would code new chunks with.

        It raises if a frame cannot be read for any reason but damage, since that frame's profile is then unknown.
        """
        survey, storage = self._survey(), self._runtime.storage
        by_coding: dict[str, str | None] = {}
        for entry in survey.entries.values():
            fetches = [(entry.coding, functools.partial(fetch_frame, storage, entry))]
            fetches += [(x.coding, functools.partial(fetch_attachment, storage, x)) for x in entry.attachments]
            for coding, fetch in fetches:
                if coding not in by_coding:
                    with contextlib.suppress(Damage):
                        by_coding[coding] = fetch().header.prediction.profile
        roots = {top.parent_id for top in survey.tops}
        learnt = (x for root, each in status.every(self._backend).items() if root in roots for x in each.profiles)
        return {*by_coding.values(), *learnt}

    def remove(self, ids: Collection[str]) -> int:
        """Do what `Store.remove` does, for several ids at once."""
        exists = self._runtime.prepare_to_change()
        return self.erase(self._runtime.conversations.by_id(ids) if exists else [])

    def erase(self, found: list[Located]) -> int:
        """Remove conversations that have been found, and whatever the index and the tiers still hold of erased ones."""
        tokens = self._runtime.conversations.remove(found)
        self._backend.scrub()
        self._runtime.storage.purge_tiers()
        return tokens

    def gc(self, *, with_profiles: bool = False) -> int:
        runtime, backend = self._runtime, self._backend
        runtime.upkeep.worker.wait()
        if not (runtime.settings.unsaved or backend.exists() or any(backend.scan("")) or any(backend.blobs(CHUNKS))):
            return 0
        freed = runtime.upkeep.sweep(runtime.prepare_to_write())
        if with_profiles:
            for root in status.every(backend).keys() - {top.parent_id for top in runtime.trie.survey().tops}:
                status.forget(backend, root)
            freed += profiles.remove_unless(backend, self.needed_profiles)
        backend.scrub()
        return freed

    def clear(self) -> None:
        runtime, backend = self._runtime, self._backend
        runtime.flush()
        runtime.learner.stop()
        if backend.check():
            backend.repair()
        if backend.exists():
            runtime.settings.save(with_choices=False, upgraded=True)
        # The frames are listed first, so that a write that starts meanwhile keeps its own.
        frames = [name.removeprefix(CHUNKS) for name in backend.blobs(CHUNKS)]
        profiles.remove_unless(backend, needed=set)
        names = [name for name, _ in backend.scan("") if name not in (SETTINGS, routes.EPOCH)]
        for name in sorted(names, key=lambda name: not name.startswith(ENTRIES)):
            backend.update(name, lambda _: None)
        runtime.trie.note_break()
        for name in filter(written_at, frames):
            runtime.storage.delete(name)
        runtime.storage.purge_tiers()
        backend.scrub()
        backend.take_written()  # The store's counts start again from nothing.

    def copy_to(self, other: "Admin", progress: Progress) -> Copied:
        source, target = self._runtime, other._runtime
        source.flush()
        if source.storage.locations[-1] == target.storage.locations[-1] != "memory://":
            raise UsageError("A store cannot be copied to itself. Name another location.")
        settings = source.settings.read()
        if not target.backend.exists():
            inherited = {name: getattr(settings, name) for name in ("max_bytes", "ttl", "policy", "ladder")}
            target.settings.unsaved = inherited | target.settings.unsaved
        copied = Copy(source.codec, source.parts, target.parts, target.prepare_to_write()).run(progress)
        target.flush()
        return copied

    def inspect(self, *, mend_index: bool) -> Inspection:
        """Decode the whole store, and return what is wrong with it. A damaged index is first rebuilt, if asked."""
        self._runtime.upkeep.worker.wait()
        if (problem := self._backend.check()) and not mend_index:
            return Inspection([problem], [])
        if problem:
            self._backend.repair()
        found = verifying.inspect(self._runtime.codec, self._runtime.storage, self._survey())
        return found._replace(problems=[problem, *found.problems]) if problem else found

    def repair(self, found: Inspection) -> None:
        """Remove the chunks and checkpoints that an inspection found to be bad."""
        self._runtime.prepare_to_change()
        for fault in found.bad:
            read.remove(self._runtime.parts, fault)
        self.gc()

    def dry_run(self) -> "Admin":
        """Return a view whose changes stay in memory. It has no ladder, so it evicts what ageing might have kept."""
        runtime, backend = self._runtime, DryRunBackend(self._backend)
        choices: dict[str, Any] = {**runtime.settings.unsaved, "ladder": ()}
        storage, settings = runtime.storage.without_tiers(backend), SharedSettings(backend, **choices)
        return Admin(runtime.reopened(runtime.codec, storage, settings), self._namespace)

    def _survey(self) -> Survey:
        """Read the whole index, after checking that this release can read the store."""
        self._runtime.upkeep.worker.wait()
        self._runtime.settings.read()
        return self._runtime.trie.survey()
