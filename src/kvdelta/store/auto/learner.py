"""The rung `auto`: fitting profiles on a store's own chunks, and coding with the rung that serves it best."""

import itertools
import logging
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from kvdelta.cache import KVCache
from kvdelta.codec import Codec, encoder_of, with_profile
from kvdelta.errors import CacheError, KVDeltaError, ProfileError, StoreError, StoreWarning, UsageError, cause_of
from kvdelta.format.frame import SINKS
from kvdelta.io.forking import ForkAware
from kvdelta.io.progress import Progress
from kvdelta.kernels import threads
from kvdelta.predictors.auto import Auto
from kvdelta.predictors.sequential import Sequential
from kvdelta.profiles import profile
from kvdelta.store import profiles
from kvdelta.store.auto import sampling, status, trial
from kvdelta.store.auto.choice import Choice, Option
from kvdelta.store.auto.quantising import exact_runs, quantise
from kvdelta.store.auto.recoding import Recoding
from kvdelta.store.auto.status import COLD_SECONDS, Status
from kvdelta.store.costs import CostModels
from kvdelta.store.entry import Entry, is_lossy, mean_bits, with_provenance
from kvdelta.store.parts import Parts
from kvdelta.store.segments import rows_at_once

_log = logging.getLogger(__name__)

T = TypeVar("T")

_SAMPLE_TOKENS = 32768
_HELD_OUT = 1 / 9  # The newest tokens, which no earlier profile has seen either.
_LEASE_SECONDS = 300.0
_RAW_BITS = 16  # For each value of a usual cache.


class _Stopped(Exception):
    """The store is closing, or another host has taken over."""


class _Lease(Progress):
    """One host's right to work on a root. It is renewed between the steps of a fit, and a killed host's runs out."""

    def __init__(self, parts: Parts, root: str, stopping: Callable[[], bool]) -> None:
        super().__init__(False)
        self._parts, self._root, self._stopping, self._until = parts, root, stopping, 0.0

    def take(self) -> Status | None:
        """Take or renew the lease, and return the root's status, or None if another host holds the lease."""
        now = self._parts.trie.clock()
        until, held = now + _LEASE_SECONDS, self._until

        def claim(learnt: Status) -> Status:
            return learnt._replace(lease=until) if learnt.lease < now or learnt.lease == held else learnt

        learnt = status.change(self._parts.trie.backend, self._root, claim)
        self._until = until if learnt.lease == until else 0.0
        return learnt if self._until else None

    def change(self, how: Callable[[Status], Status]) -> Status:
        """Change the root's status, provided that this host still holds the lease."""
        return status.change(self._parts.trie.backend, self._root, lambda x: how(x) if x.lease == self._until else x)

    def __call__(self, items: Sequence[T], description: str = "") -> Iterable[T]:
        return self.over(items)

    def over(self, items: Iterable[T]) -> Iterator[T]:
        """Yield the items, renewing the lease between them. Raises `_Stopped` if the work must end."""
        for item in items:
            due = self._until - self._parts.trie.clock() < 0.9 * _LEASE_SECONDS
            if self._stopping() or (due and not self.take()):
                raise _Stopped
            yield item


def _worth_fitting(current: Option, prefill_rate: float | None) -> list[str]:
    """Return the rungs that could be chosen over the one in use, the quickest first."""
    names = [method.name for method in Auto.learns]
    if prefill_rate is None:
        return names[-1:]
    return names[names.index(current.rung) :] if current.rung in names and current.leads(prefill_rate) else names


class Learner(ForkAware):
    """Fits profiles and recodes chunks for `auto`, in a thread of its own. A write only counts its tokens here."""

    def __init__(self, codec: Codec, parts: Parts, costs: CostModels) -> None:
        self._base, self._parts, self._backend, self._costs = codec, parts, parts.trie.backend, costs
        self._codecs: dict[str, Codec] = {}  # By root.
        # The configs of models that the codec does not know, by exact root. The key None stands for any model.
        self.configs: dict[str | None, Any] = {}
        self.after_fork(True)
        self.watch_forks()

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self._lock, self._closing = threading.Lock(), threading.Event()
            self._thread: threading.Thread | None = None

    def codec_for(self, root: str, cache: KVCache) -> Codec:
        """Return the best codec that is ready. A process's first write does not wait to fetch the store's profile."""
        if root not in self._codecs:
            self._codecs[root] = self._base
            digest = status.read(self._backend, root).in_use
            if digest and profile.is_installed(digest):
                try:
                    self._follow(root, digest)
                except KVDeltaError as error:
                    _log.info("The store's learnt profile cannot be used yet: %s", error)
        codec = self._codecs[root]
        if codec.profile and not profile.is_installed(codec.profile):  # The store has been cleared.
            codec = self._codecs[root] = self._base
        return codec if encoder_of(codec).shapes in (None, cache.shapes) else self._base

    def current(self, root: str) -> Codec:
        """Return the codec that the last write under this root used, or a newer one."""
        return self._codecs.get(root, self._base)

    def _learns_under(self, root: str) -> bool:
        """A store's exact caches must never be quantised, and its lossy ones must keep their lossy profile."""
        return is_lossy(root) == bool(self._base.bits)

    def note(self, root: str, codec: Codec, written: Sequence[Entry]) -> None:
        """Count the chunks that a write has coded with `codec`, and start whatever work that makes due."""
        if not self._learns_under(root):
            return
        tokens, bits = sum(entry.stop - entry.start for entry in written), mean_bits(written)
        ratio = sum(entry.size for entry in written) / max(sum(entry.raw_size for entry in written), 1)
        if not bits and tokens > SINKS:  # If the encoder would quantise none of them, that is drift too.
            bits = _RAW_BITS * ratio

        def count(learnt: Status) -> Status:
            if codec.prediction.quantiser and codec.bits:
                return learnt.after_lossy(tokens, bits and bits / codec.bits)
            return learnt.after_exact(tokens, ratio)

        try:
            learnt = status.change(self._backend, root, count)
        except StoreError as error:  # The write itself has succeeded.
            _log.info("A write was not counted towards the next fit: %s", error)
            return
        behind = learnt.in_use != self._codecs[root].profile
        due = behind or learnt.work_due(self._parts.trie.clock(), self._costs.of(root).prefill_rate)
        with self._lock:
            if due and not self.is_busy:
                self._closing.clear()
                self._thread = threading.Thread(target=self._work_in_background, args=[root], name="kvdelta-learn")
                self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self) -> None:
        if thread := self._thread:
            thread.join()

    def stop(self) -> None:
        """Give up a fit after its current step. The next writer starts it again."""
        self._closing.set()
        self.wait()

    def catch_up(self) -> None:
        """Do, in this thread, the work that is due under every root, and bring every chunk to the latest profile."""
        self.wait()
        for root in filter(self._learns_under, status.every(self._backend)):
            self._work(root, lambda: False, thorough=True)

    def _work_in_background(self, root: str) -> None:
        threads.use_one_thread()
        try:
            self._work(root, lambda: self._closing.is_set() or not threading.main_thread().is_alive())
        except Exception as error:
            warnings.warn(
                f"The store could not learn a profile, and goes on without. {cause_of(error)}",
                StoreWarning,
                stacklevel=1,
            )

    def _work(self, root: str, stopping: Callable[[], bool], *, thorough: bool = False) -> None:
        """Do the fit and the recoding that are due under a root."""
        learnt, lease = status.read(self._backend, root), _Lease(self._parts, root, stopping)
        try:
            self._follow(root, learnt.in_use)
        except ProfileError as error:  # If it is lost, the next fit replaces it.
            _log.info("The store's learnt profile could not be fetched: %s", error)
        prefill_rate = self._costs.of(root).prefill_rate
        is_due = learnt.work_due(self._parts.trie.clock(), prefill_rate) or (thorough and any(learnt.profiles))
        if not is_due or not (taken := lease.take()):
            return
        try:
            if taken.fit_due(prefill_rate):
                taken = self._try_fit(root, taken, lease)
            self._recode(root, taken, lease, refits=thorough and taken.recoded != taken.profile)
        except _Stopped:
            _log.debug("A fit was given up, and a later writer will start it again.")
        finally:
            lease.change(lambda each: each._replace(lease=0.0))

    def _follow(self, root: str, digest: str | None) -> None:
        """Code a root's new chunks with this profile from now on, fetching it if need be."""
        if (before := self._codecs.setdefault(root, self._base).profile) == digest:
            return
        self._codecs[root] = self._codec_with(digest)
        if before:
            encoder_of(self._base).loader.forget(before)

    def _try_fit(self, root: str, learnt: Status, lease: _Lease) -> Status:
        """Fit and choose a rung, and return the new status.

        A fit that fails is not tried again until the next is due, unlike one that is stopped or killed.
        """
        if self._codecs[root].prediction.quantiser:  # The store has kept no exact rows to fit on.
            return lease.change(lambda each: each.sampling())
        try:
            choice, ratio = self._choose(root, learnt, lease)
        except _Stopped:
            raise
        except Exception as error:
            learnt = lease.change(lambda each: each.tried(each.recent)._replace(trial=None))
            if isinstance(error, UsageError | CacheError):  # Too little that is not repeated, or nothing to model.
                _log.info("No profile was fitted: %s", error)
                self._follow(root, learnt.in_use)
                return learnt
            raise
        learnt = lease.change(lambda each: each.tried(ratio).following(choice))
        if learnt.profile == choice.chosen.profile:
            self._parts.mender.publish(learnt.profiles)  # Until now nothing needed them, so `gc` may have removed them.
            self._follow(root, learnt.profile)
        return learnt

    def _choose(self, root: str, learnt: Status, lease: _Lease) -> tuple[Choice, float]:
        """Fit the rungs that could be chosen, and measure them on held-out chunks.

        Returns the choice, whose profiles are put in the store, and the ratio that new chunks should then have.
        """
        from kvdelta.fitting.calibration import fit_from_caches  # A store that only restores never imports fitting.

        base, storage = self._base, self._parts.storage
        count = min(learnt.drifted, _SAMPLE_TOKENS) if learnt.has_drifted else _SAMPLE_TOKENS
        entries = sampling.first_tokens(sampling.entries_under(self._parts.trie.survey(), root), count)
        held_out = sampling.first_tokens(entries, _HELD_OUT * sum(entry.stop - entry.start for entry in entries))
        # Most of a long conversation's windows lie in its newest chunks, so only the last of those is held out.
        lent = [entry for entry in held_out if entry.windows][1:]
        held_out = [entry._replace(windows=()) if entry in lent else entry for entry in held_out]
        link, model = trial.seconds_per_byte(storage, held_out), encoder_of(base).loader.model
        config = model.config if model else self.configs.get(with_provenance(root, "exact"), self.configs.get(None))
        prefill_rate = self._costs.of(root).prefill_rate or (learnt.choice.prefill_rate if learnt.choice else None)
        raw = sum(entry.raw_size + sum(piece.raw_size for piece in entry.windows) for entry in held_out)
        token_bytes = raw / max(sum(entry.stop - entry.start for entry in held_out), 1) or 1
        ratios: dict[Option, float] = {}

        def measure(codec: Codec) -> Option:
            caches = lease.over(sampling.caches(base, storage, held_out))
            option, ratios[option] = trial.measure(codec, caches, token_bytes, link, self._costs.restore_threads)
            return option

        def trial_of(digest: str | None) -> Option | None:
            try:
                return measure(self._codec_with(digest))
            except ProfileError:  # It is lost, and this fit replaces it.
                return None

        fitted: list[profile.Profile] = []

        def fit(kind: str, training: Iterable[KVCache]) -> Option:
            fitted.append(fit_from_caches(lease.over(training), config, kind, name=Auto.name, progress=lease))
            return measure(with_profile(base, fitted[-1]))

        try:
            if base.bits:
                try:
                    longest = min(map(rows_at_once, entries), default=0)
                    new = fit(Sequential.name, sampling.runs(sampling.caches(base, storage, entries), longest))
                    # What a new fit cannot cure, such as the cost of very short turns, must not count as drift again.
                    old = trial_of(learnt.profile) if learnt.quantises else None
                    ratios = {new: max(learnt.recent * new.bytes / old.bytes, 1.0) if old else 1.0}
                except UsageError as error:  # Some layer has too few rows, so it learns a lossless rung.
                    if learnt.is_sampling:
                        raise
                    _log.info("No lossy profile could be fitted: %s", error)
            if not ratios:
                current = last = measure(self._codecs[root])
                last = measure(base) if current.profile else last
                for name in _worth_fitting(current, prefill_rate):
                    older = sampling.training_caches(base, storage, entries[len(held_out) :])
                    training = itertools.chain(sampling.windows_of(base, storage, lent), older)
                    last = fit(name, training) if last.leaves_time(prefill_rate) else last
            choice = Choice(prefill_rate, list(ratios))
            self._parts.mender.publish([choice.chosen.profile, choice.cold.profile])
        finally:
            for each in fitted:
                self._discard_unless_published(each, learnt)
        return choice, ratios[choice.chosen]

    def _discard_unless_published(self, fitted: profile.Profile, learnt: Status) -> None:
        """Delete this machine's copy of a profile that was fitted, but that the store does not use."""
        if fitted.digest not in learnt.profiles and not profiles.is_published(self._backend, fitted.digest):
            encoder_of(self._base).loader.forget(fitted.digest)
            profile.uninstall(fitted.digest)

    def _recode(self, root: str, learnt: Status, lease: _Lease, *, refits: bool) -> None:
        """Move a root's chunks to the chosen rungs. Those that were cold at the last pass have been moved already."""
        warm, digest, now = self._codecs[root], learnt.profiles[-1], self._parts.trie.clock()
        if learnt.is_sampling:
            lease.change(lambda each: each._replace(moved=now))
            return
        if warm.profile == learnt.profile and (learnt.trial or learnt.profile):
            try:
                cold = warm if digest == warm.profile else self._codec_with(digest)
            except ProfileError as error:  # The next fit replaces it.
                _log.info("The profile for cold conversations could not be fetched: %s", error)
                cold = warm
            too_slow = choice.too_slow if (choice := learnt.choice) else set()
            recoding = Recoding(self._parts, warm, cold, now - COLD_SECONDS, too_slow, refits)
            entries = sampling.by_last_use(survey := self._parts.trie.survey(), root)
            due = [entry for entry in entries if refits or entry.used >= learnt.moved - COLD_SECONDS]
            for entry in lease.over(due):
                recoding.run(entry)
            for run in lease.over(exact_runs(survey, due) if warm.prediction.in_segments else ()):
                quantise(self._parts, warm, root, survey.path_to(run[-1]), run)

        def done(each: Status) -> Status:
            recoded = each.profile if refits else each.recoded
            return each._replace(moved=now, recoded=recoded, waiting=each.waiting - learnt.waiting)

        lease.change(done)

    def _codec_with(self, digest: str | None) -> Codec:
        """Return the codec of a learnt profile, fetching that if need be. Without one, it is the store's own."""
        if not digest:
            return self._base
        profiles.obtain(self._backend, digest)
        return with_profile(self._base, profile.by_digest(digest))
