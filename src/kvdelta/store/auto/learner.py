"""The rung `auto`: fitting profiles on a store's own chunks, and coding with the rung that serves it best."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from kvdelta.cache import KVCache
from kvdelta.codec import Codec, encoder_of, with_profile
from kvdelta.errors import CacheError, KVDeltaError, ProfileError, StoreError, StoreWarning, UsageError, cause_of
from kvdelta.format.frame import Chunk
from kvdelta.io.forking import ForkAware
from kvdelta.io.progress import Progress
from kvdelta.kernels.threads import use_one_thread
from kvdelta.predictors.auto import Auto
from kvdelta.profiles import profile
from kvdelta.store import profiles
from kvdelta.store.auto import sampling, state, trial
from kvdelta.store.auto.choice import Choice, Option
from kvdelta.store.auto.state import Lesson
from kvdelta.store.chunks import coding_of
from kvdelta.store.costs import CostModels
from kvdelta.store.entry import Entry, with_provenance
from kvdelta.store.frames import decode_alone, fetch_frame
from kvdelta.store.parts import Parts

T = TypeVar("T")

_SAMPLE_TOKENS = 32768
_HELD_OUT = 1 / 9  # The newest tokens, which no earlier profile has seen either.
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

        lesson = state.change(self._parts.trie.backend, self._root, claim)
        self._until = until if lesson.lease == until else 0.0
        return lesson if self._until else None

    def change(self, how: Callable[[Lesson], Lesson]) -> Lesson:
        """Only while the turn is still this host's."""
        return state.change(self._parts.trie.backend, self._root, lambda x: how(x) if x.lease == self._until else x)

    def __call__(self, items: Sequence[T], description: str = "") -> Iterable[T]:
        return self.over(items)

    def over(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            due = self._until - self._parts.trie.clock() < 0.9 * _LEASE_SECONDS
            if self._stopping() or (due and not self.take()):
                raise _Stopped
            yield item


def _worth_fitting(current: Option, prefill_rate: float | None) -> list[str]:
    """The rungs that could be chosen over the one in use, the quickest first."""
    names = [method.name for method in Auto.learns]
    if prefill_rate is None:
        return names[-1:]
    return names[names.index(current.rung) :] if current.rung in names and current.leads(prefill_rate) else names


class Learner(ForkAware):
    """Requests only count their tokens here. Fetching a profile, fitting and recoding happen in one other thread."""

    def __init__(self, codec: Codec, parts: Parts, costs: CostModels) -> None:
        self._base, self._parts, self._backend, self._costs = codec, parts, parts.trie.backend, costs
        self._codecs: dict[str, Codec] = {}  # By root.
        self.configs: dict[
            str | None, Any
        ] = {}  # Of the models that its codec does not know, by exact root or for any.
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
            digest = state.read(self._backend, root).profile
            if digest and profile.is_installed(digest):
                with contextlib.suppress(KVDeltaError):
                    self._follow(root, digest)
        codec = self._codecs[root]
        if codec.profile and not profile.is_installed(codec.profile):  # The store has been cleared.
            codec = self._codecs[root] = self._base
        return codec if encoder_of(codec).shapes in (None, cache.shapes) else self._base

    def current(self, root: str) -> Codec:
        """The one that the last write under this root used, or a later."""
        return self._codecs.get(root, self._base)

    def note(self, root: str, tokens: int, ratio: float) -> None:
        """Count a write, whose chunks took `ratio` of their raw bytes, and start whatever work that makes due."""
        try:
            lesson = state.change(self._backend, root, lambda each: each.after(tokens, ratio))
        except StoreError:  # The write itself has succeeded.
            return
        behind = lesson.profile != self._codecs[root].profile
        due = behind or lesson.work_due(self._parts.trie.clock(), self._costs.of(root).prefill_rate)
        with self._lock:
            if due and not (self._thread and self._thread.is_alive()):
                self._closing.clear()
                job = root, torch.get_num_threads()
                self._thread = threading.Thread(target=self._work_in_background, args=job, name="kvdelta-learn")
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
        for root in state.every(self._backend):
            self._work(root, torch.get_num_threads(), lambda: False)

    def _work_in_background(self, root: str, thread_count: int) -> None:
        use_one_thread()
        try:
            self._work(root, thread_count, lambda: self._closing.is_set() or not threading.main_thread().is_alive())
        except Exception as error:
            warnings.warn(
                f"The store could not learn a profile, and goes on without. {cause_of(error)}",
                StoreWarning,
                stacklevel=1,
            )

    def _work(self, root: str, thread_count: int, stopping: Callable[[], bool]) -> None:
        """`thread_count` is what a restore gets."""
        lesson, lease = state.read(self._backend, root), _Lease(self._parts, root, stopping)
        with contextlib.suppress(ProfileError):  # If it is lost, the next fit replaces it.
            self._follow(root, lesson.profile)
        prefill_rate = self._costs.of(root).prefill_rate
        if not lesson.work_due(self._parts.trie.clock(), prefill_rate) or not (taken := lease.take()):
            return
        try:
            if taken.fit_due(prefill_rate):
                taken = self._try_fit(root, taken, lease, thread_count)
            if taken.recoded != taken.profile and (codec := self._codecs.get(root)) and codec.profile == taken.profile:
                self._recode(root, codec, lease, taken.choice)
            lease.change(lambda each: each._replace(recoded=taken.profile))
        except _Stopped:
            pass
        finally:
            lease.change(lambda each: each._replace(lease=0.0))

    def _follow(self, root: str, digest: str | None) -> None:
        if (before := self._codecs.setdefault(root, self._base).profile) == digest:
            return
        if digest:
            profiles.obtain(self._backend, digest)
        self._codecs[root] = with_profile(self._base, profile.by_digest(digest)) if digest else self._base
        if before:
            encoder_of(self._base).loader.forget(before)

    def _try_fit(self, root: str, lesson: Lesson, lease: _Lease, thread_count: int) -> Lesson:
        """A fit that fails is not tried again until the next is due. One that is stopped or killed is."""
        if self._codecs[root].prediction.quantiser:  # The store has kept no exact rows to fit on.
            return lease.change(lambda each: each.tried(each.recent))
        try:
            choice, ratio = self._choose(root, lesson, lease, thread_count)
        except _Stopped:
            raise
        except Exception as error:
            lesson = lease.change(lambda each: each.tried(each.recent)._replace(trial=None))
            if isinstance(error, UsageError | CacheError):  # Too little that is not repeated, or nothing to model.
                return lesson
            raise
        lesson = lease.change(lambda each: each.tried(ratio).following(choice))
        if lesson.profile == choice.chosen.profile:
            self._parts.mender.publish([lesson.profile])  # Until now nothing needed it, so `gc` may have removed it.
            self._follow(root, lesson.profile)
        return lesson

    def _choose(self, root: str, lesson: Lesson, lease: _Lease, thread_count: int) -> tuple[Choice, float]:
        """Fit the rungs that could be chosen, and measure them on held-out chunks.

        Returns the choice, whose profile is put in the store, and its stored bytes for each raw byte.
        """
        from kvdelta.fitting.calibration import fit_from_caches  # A store that only restores never imports fitting.

        base, storage = self._base, self._parts.storage
        count = min(lesson.drifted, _SAMPLE_TOKENS) if lesson.has_drifted else _SAMPLE_TOKENS
        entries = sampling.first_tokens(sampling.entries_under(self._parts.trie.survey(), root), count)
        held_out = sampling.first_tokens(entries, _HELD_OUT * sum(entry.stop - entry.start for entry in entries))
        link, model = trial.seconds_per_byte(storage, held_out), encoder_of(base).loader.model
        config = model.config if model else self.configs.get(with_provenance(root, "exact"), self.configs.get(None))
        prefill_rate = self._costs.of(root).prefill_rate or (lesson.choice.prefill_rate if lesson.choice else None)
        ratios: dict[Option, float] = {}

        def measure(codec: Codec) -> Option:
            caches = lease.over(sampling.caches(base, storage, held_out))
            option, ratios[option] = trial.measure(codec, caches, link, thread_count)
            return option

        fitted: list[profile.Profile] = []

        def fit(kind: str, sample: Sequence[Entry]) -> Option:
            training = lease.over(sampling.caches(base, storage, sample))
            fitted.append(fit_from_caches(training, config, kind, name=Auto.name, progress=lease))
            return measure(with_profile(base, fitted[-1]))

        try:
            if base.bits:
                with contextlib.suppress(UsageError):  # Some layer has too few rows, so it learns a lossless rung.
                    fit(Auto.learns[-1].lossy_fit or "", entries)
            if not ratios:
                current = last = measure(self._codecs[root])
                last = measure(base) if current.profile else last
                for name in _worth_fitting(current, prefill_rate):
                    last = fit(name, entries[len(held_out) :]) if last.leaves_time(prefill_rate) else last
            choice = Choice(prefill_rate, list(ratios))
            self._parts.mender.publish([choice.chosen.profile])
        finally:
            for each in fitted:
                self._discard_unless_published(each, lesson)
        return choice, ratios[choice.chosen]

    def _discard_unless_published(self, fitted: profile.Profile, lesson: Lesson) -> None:
        """No chunk was coded with it, unless the fit gave the very profile that is in use."""
        if fitted.digest != lesson.profile and not profiles.is_published(self._backend, fitted.digest):
            encoder_of(self._base).loader.forget(fitted.digest)
            profile.uninstall(fitted.digest)

    def _recode(self, root: str, codec: Codec, lease: _Lease, choice: Choice | None) -> None:
        """Unless the codec is lossy, each chunk keeps its bits. It grows only if its rung is too slow."""
        coding, too_slow = coding_of(codec.prediction), choice.too_slow if choice else ()
        for entry in lease.over(sampling.entries_under(self._parts.trie.survey(), root)):
            if entry.coding != coding and entry.method and not entry.method.takes_reference:
                with contextlib.suppress(*sampling.UNREADABLE):
                    self._recode_one(entry, codec, may_grow=entry.rung in too_slow)

    def _recode_one(self, entry: Entry, codec: Codec, *, may_grow: bool) -> None:
        rows = decode_alone(codec, self._parts.storage, fetch_frame(self._parts.storage, entry))
        if encoder_of(codec).shapes in (None, rows.shapes):
            blob, *more = encoder_of(codec).chunk_frames(rows, [Chunk(entry.start, entry.stop)])
            if not more and (may_grow or len(blob) < entry.size):
                self._parts.upkeep.replace(entry, blob)
