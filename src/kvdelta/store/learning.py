"""The rung `auto`: fitting a profile on a store's own chunks, and coding with it once it has proved smaller."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from kvdelta.cache import KVCache
from kvdelta.codec import Codec, encoder_of, with_profile
from kvdelta.errors import CacheError, KVDeltaError, ProfileError, StoreError, StoreWarning, UsageError
from kvdelta.format.frame import Chunk
from kvdelta.io.forking import ForkAware
from kvdelta.io.progress import Progress
from kvdelta.kernels.threads import use_one_thread
from kvdelta.predictors.auto import Auto
from kvdelta.predictors.calibration import fit_from_caches
from kvdelta.profiles import profile
from kvdelta.store import lessons, profiles, sampling
from kvdelta.store.chunks import coding_of
from kvdelta.store.entry import Entry
from kvdelta.store.lessons import Lesson
from kvdelta.store.reader import decode_alone, fetch_frame
from kvdelta.store.writer import Parts

T = TypeVar("T")

_SAMPLE_TOKENS = 32768
_HELD_OUT = 1 / 9  # The newest tokens, which no earlier profile has seen either.
_WORTH_SWITCHING = 0.995
_LEASE_SECONDS = 300.0


class _Stopped(Exception):
    """The store is closing, or another host has taken over."""


class _Lease(Progress):
    """One host's turn to work on a root. It is renewed between the steps of a fit, and a killed host's runs out."""

    def __init__(self, parts: Parts, root: str, stopping: Callable[[], bool]) -> None:
        super().__init__(False)
        self._parts, self._root, self._stopping, self._until = parts, root, stopping, 0.0

    def take(self) -> Lesson | None:
        now = self._parts.trie.clock()
        until, held = now + _LEASE_SECONDS, self._until

        def claim(lesson: Lesson) -> Lesson:
            return lesson._replace(lease=until) if lesson.lease < now or lesson.lease == held else lesson

        lesson = lessons.change(self._parts.trie.backend, self._root, claim)
        self._until = until if lesson.lease == until else 0.0
        return lesson if self._until else None

    def change(self, how: Callable[[Lesson], Lesson]) -> Lesson:
        """Only while the turn is still this host's."""
        return lessons.change(self._parts.trie.backend, self._root, lambda x: how(x) if x.lease == self._until else x)

    def __call__(self, items: Sequence[T], description: str = "") -> Iterable[T]:
        return self.over(items)

    def over(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            due = self._until - self._parts.trie.clock() < 0.9 * _LEASE_SECONDS
            if self._stopping() or (due and not self.take()):
                raise _Stopped
            yield item


class Learner(ForkAware):
    """Requests only count their tokens here. Fetching a profile, fitting and recoding happen in one other thread."""

    def __init__(self, codec: Codec, parts: Parts) -> None:
        self._base, self._parts, self._backend = codec, parts, parts.trie.backend
        self._codecs: dict[str, Codec] = {}  # By root.
        self.after_fork(True)
        self.watch_forks()

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self._lock, self._closing = threading.Lock(), threading.Event()
            self._thread: threading.Thread | None = None

    def codec_for(self, root: str, cache: KVCache) -> Codec:
        """The best that is ready. A process's first write uses the store's profile only if this machine has it."""
        if root not in self._codecs:
            self._codecs[root] = self._base
            digest = lessons.read(self._backend, root).profile
            if digest and profile.is_installed(digest):
                with contextlib.suppress(KVDeltaError):
                    self._follow(root, digest)
        codec = self._codecs[root]
        return codec if encoder_of(codec).shapes in (None, cache.shapes) else self._base

    def note(self, root: str, tokens: int, ratio: float) -> None:
        """Count a write, whose chunks took `ratio` of their raw bytes, and start whatever work that makes due."""
        try:
            lesson = lessons.change(self._backend, root, lambda each: each.after(tokens, ratio))
        except StoreError:  # The write itself has succeeded.
            return
        behind = lesson.profile != self._codecs[root].profile
        with self._lock:
            if (behind or lesson.work_due(self._parts.trie.clock())) and not (self._thread and self._thread.is_alive()):
                self._closing.clear()
                self._thread = threading.Thread(target=self._work_in_background, args=(root,), name="kvdelta-learn")
                self._thread.start()

    def wait(self) -> None:
        if thread := self._thread:
            thread.join()

    def stop(self) -> None:
        """Give up a fit after its current step. The next writer starts it again."""
        self._closing.set()
        self.wait()

    def catch_up(self) -> None:
        """Do, in this thread, the work that is due under every root."""
        self.wait()
        for root in lessons.every(self._backend):
            self._work(root, lambda: False)

    def _work_in_background(self, root: str) -> None:
        use_one_thread()
        try:
            self._work(root, lambda: self._closing.is_set() or not threading.main_thread().is_alive())
        except Exception as error:
            cause = str(error) if isinstance(error, KVDeltaError) else repr(error)
            warnings.warn(
                f"The store could not learn a profile, and goes on without. {cause}", StoreWarning, stacklevel=1
            )

    def _work(self, root: str, stopping: Callable[[], bool]) -> None:
        lesson, lease = lessons.read(self._backend, root), _Lease(self._parts, root, stopping)
        if lesson.profile:
            with contextlib.suppress(ProfileError):  # If it is lost, the next fit replaces it.
                self._follow(root, lesson.profile)
        if not lesson.work_due(self._parts.trie.clock()) or not (taken := lease.take()):
            return
        try:
            if taken.fit_due:
                taken = self._try_fit(root, taken, lease)
            if taken.recoded != taken.profile and (codec := self._codecs.get(root)) and codec.profile == taken.profile:
                self._recode(root, codec, lease)
            lease.change(lambda each: each._replace(recoded=taken.profile))
        except _Stopped:
            pass
        finally:
            lease.change(lambda each: each._replace(lease=0.0))

    def _follow(self, root: str, digest: str) -> None:
        if (before := self._codecs.get(root, self._base).profile) != digest:
            profiles.obtain(self._backend, digest)
            self._codecs[root] = with_profile(self._base, profile.by_digest(digest))
            if before:
                encoder_of(self._base).loader.forget(before)

    def _try_fit(self, root: str, lesson: Lesson, lease: _Lease) -> Lesson:
        """A fit that fails is not tried again until the next is due. One that is stopped or killed is."""
        winner, ratio = None, lesson.recent
        try:
            winner, ratio = self._fit(root, lesson, lease)
        except (UsageError, CacheError):  # Too little that is not repeated, or nothing that a predictor models.
            pass
        except _Stopped:
            raise
        except Exception:
            lease.change(lambda each: each.tried(None, ratio))
            raise
        lesson = lease.change(lambda each: each.tried(winner, ratio))
        if winner and lesson.profile == winner:
            self._parts.mender.publish([winner])  # Until now nothing needed it, so `gc` may have removed it.
            self._follow(root, winner)
        return lesson

    def _fit(self, root: str, lesson: Lesson, lease: _Lease) -> tuple[str | None, float]:
        """A new profile's digest, if the held-out chunks come out smaller with it, and the better ratio on those.

        A profile that wins is put in the store.
        """
        base, storage = self._base, self._parts.storage
        count = min(lesson.drifted, _SAMPLE_TOKENS) if lesson.has_drifted else _SAMPLE_TOKENS
        entries = sampling.first_tokens(sampling.entries_under(self._parts.trie.survey(), root), count)
        held_out = sampling.first_tokens(entries, _HELD_OUT * sum(entry.stop - entry.start for entry in entries))
        training = lease.over(sampling.caches(base, storage, entries[len(held_out) :]))
        model, method = encoder_of(base).loader.model, base.rung.method.learns or Auto.learns
        fitted = fit_from_caches(training, model and model.config, method.name, name=Auto.name, progress=lease)
        new, old, raw, won = 0, 0, 0, False
        try:
            candidate, current = with_profile(base, fitted), self._codecs.get(root, base)
            for kv in lease.over(sampling.caches(base, storage, held_out)):
                new, old, raw = new + len(candidate.compress(kv)), old + len(current.compress(kv)), raw + kv.nbytes
            if new < _WORTH_SWITCHING * old:
                self._parts.mender.publish([fitted.digest])
                won = True
        finally:
            if not won:
                self._discard_unless_published(fitted, lesson)
        return (fitted.digest, new / raw) if won else (None, old / max(raw, 1))

    def _discard_unless_published(self, fitted: profile.Profile, lesson: Lesson) -> None:
        """No chunk was coded with it, unless the fit gave the very profile that is in use."""
        if fitted.digest != lesson.profile and not profiles.is_published(self._backend, fitted.digest):
            encoder_of(self._base).loader.forget(fitted.digest)
            profile.uninstall(fitted.digest)

    def _recode(self, root: str, codec: Codec, lease: _Lease) -> None:
        """Each chunk keeps its bits, so whatever builds on it is unaffected."""
        coding = coding_of(codec.prediction)
        for entry in lease.over(sampling.entries_under(self._parts.trie.survey(), root)):
            if entry.coding != coding and entry.method and not entry.method.takes_reference:
                with contextlib.suppress(*sampling.UNREADABLE):
                    self._recode_one(entry, codec)

    def _recode_one(self, entry: Entry, codec: Codec) -> None:
        rows = decode_alone(codec, self._parts.storage, fetch_frame(self._parts.storage, entry))
        if rows.shapes == encoder_of(codec).shapes:
            blob = next(encoder_of(codec).chunk_frames(rows, [Chunk(entry.start, entry.stop)]))
            if len(blob) < entry.size:
                self._parts.upkeep.replace(entry, blob)
