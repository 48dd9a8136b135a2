"""Where a store keeps its chunks' frames: in its own storage, with copies of recently used ones in faster tiers.

A frame's name contains its checksum and is never reused, so a copy cannot be stale, and damage is always detected.
"""

import copy
import functools
import logging
import re
import secrets
import time
from collections.abc import Sequence
from urllib.parse import unquote

import xxhash

from kvdelta.errors import StoreError, UsageError, VersionError
from kvdelta.format import records
from kvdelta.format.contents import Contents
from kvdelta.format.frame import Frame, Prediction
from kvdelta.io.files import StrPath
from kvdelta.io.units import cap_setting
from kvdelta.store.backends import connect, folder_of, scheme_of
from kvdelta.store.backends.base import Backend
from kvdelta.store.entry import Entry, WindowRows, token_bytes
from kvdelta.store.index.records import seal, unseal
from kvdelta.store.index.settings import Usage

_log = logging.getLogger(__name__)

CHUNKS = "chunks/"
# Eviction frees space down to this fraction of the cap. It reads the whole index, so it should not run often.
LOW_WATER = 0.95

_COPIES = "copies/"
_CAP = "max_bytes="
_TIER_BYTES = 1_000_000_000
_NAME = re.compile(r"([0-9a-f]{16})-([0-9]{1,12})-[0-9a-f]{16}")


def written_at(name: str) -> float | None:
    """Return the Unix time in a frame's name, or None if the name is not of the form that a store gives."""
    found = _NAME.fullmatch(name)
    return int(found[2]) if found else None


def _sound(name: str, blob: bytes | None) -> bytes | None:
    """Return the blob if it matches the checksum in its name, or else None."""
    return blob if blob is not None and name.startswith(xxhash.xxh3_64_hexdigest(blob)) else None


class Tier:
    """A faster location that caches copies of frames, and evicts the least recently used."""

    def __init__(self, location: StrPath) -> None:
        place, mark, query = str(location).rpartition("?")
        options = query.split("&") if mark else []
        caps = [option.removeprefix(_CAP) for option in options if option.startswith(_CAP)]
        others = "&".join(option for option in options if not option.startswith(_CAP))
        self._max_bytes = cap_setting("A tier's max_bytes", unquote(caps[-1])) if caps else _TIER_BYTES
        self.backend = connect(f"{place}?{others}".removesuffix("?") if caps else location)
        self._usage = Usage(self.backend, "copied")

    def fetch(self, name: str) -> bytes | None:
        if blob := _sound(name, self.backend.fetch(_COPIES + name)):
            try:
                with self.backend.impatient():
                    self.backend.update(_COPIES + name, lambda _: seal([time.time(), len(blob)]))
            except StoreError as error:
                _log.debug("A tier could not record a use of a chunk: %s", error)
        return blob

    def keep(self, name: str, blob: bytes) -> None:
        self.backend.update(_COPIES + name, lambda _: seal([time.time(), len(blob)]))
        over = self._usage.add(len(blob))[0] > self._max_bytes
        self.backend.upload(_COPIES + name, blob)
        if over:
            self._trim()

    def delete(self, name: str) -> None:
        self.backend.delete(_COPIES + name)
        self.backend.update(_COPIES + name, lambda _: None)

    def purge(self, store: Backend) -> None:
        """Delete the copies of frames that the store no longer holds."""
        copies = {*self.backend.blobs(_COPIES), *(name for name, _ in self.backend.scan(_COPIES))}
        names = [name.removeprefix(_COPIES) for name in copies]
        held = store.together([functools.partial(store.holds, CHUNKS + name) for name in names])
        for name, is_held in zip(names, held, strict=True):
            if not is_held:
                self.delete(name)
        self.backend.scrub()

    def _trim(self) -> None:
        """Delete the least recently used copies until the tier is under its cap, and correct its running count."""
        counted = self._usage.read()[0]
        copies = sorted(
            (opened[0][:2] if (opened := unseal(record)) else [0, 0], name)
            for name, record in self.backend.scan(_COPIES)
        )
        total = sum(size for (_, size), _ in copies)
        for (_, size), name in copies:
            if total > LOW_WATER * self._max_bytes:
                self.delete(name.removeprefix(_COPIES))
                total -= size
        self._usage.add(total - counted)


class ChunkStorage:
    """The frames of a store and its tiers. A tier that fails is skipped: only the last location must work."""

    def __init__(self, locations: Sequence[StrPath]) -> None:
        if not locations or re.search("[?&]max_bytes=", str(locations[-1])):
            raise UsageError(
                "The last location must be the store itself. Its cap is `max_bytes=`, not part of its URL."
            )
        # Folders are made absolute, so that a pickled store opens the same ones from another working directory.
        self.locations = [each if "?" in str(each) else folder_of(each) or each for each in locations]
        self.backend: Backend = connect(self.locations[-1])
        self._tiers = [Tier(location) for location in self.locations[:-1]]

    def check_shareable(self) -> None:
        if scheme_of(self.locations[-1]) == "memory":
            raise UsageError("A memory:// store cannot leave its process. Use a folder, or a redis:// or s3:// URL.")

    def without_tiers(self, backend: Backend | None = None) -> "ChunkStorage":
        """Return a view that uses only the store's own storage, or `backend` in its place."""
        bare = copy.copy(self)
        bare.backend, bare._tiers = backend or self.backend, []
        return bare

    def save(self, blob: bytes) -> str:
        """Write a frame, and return the name that it was given."""
        name = f"{xxhash.xxh3_64_hexdigest(blob)}-{int(time.time())}-{secrets.token_hex(8)}"
        self.backend.upload(CHUNKS + name, blob)
        self.backend.note_written(len(blob))
        self._copy(name, blob, self._tiers)
        return name

    def fetch(self, name: str) -> bytes | None:
        """Return a frame from the fastest location that has a sound copy, or None if there is none."""
        if written_at(name) is None:
            return None
        for depth, tier in enumerate(self._tiers):
            try:
                if blob := tier.fetch(name):
                    self._copy(name, blob, self._tiers[:depth])
                    return blob
            except StoreError as error:
                _log.info("A tier could not be read: %s", error)
        if blob := _sound(name, self.backend.fetch(CHUNKS + name)):
            self._copy(name, blob, self._tiers)
        return blob

    def delete(self, name: str) -> None:
        if written_at(name) is None:
            return
        self.backend.delete(CHUNKS + name)
        for tier in self._tiers:
            try:
                tier.delete(name)
            except StoreError as error:
                _log.info("A tier could not delete its copy of a chunk: %s", error)

    def purge_tiers(self) -> None:
        """Make sure that no tier has a copy of a frame that was erased, by this host or by another."""
        failures = []
        for number, tier in enumerate(self._tiers, 1):
            try:
                tier.purge(self.backend)
            except StoreError as error:
                failures.append(f"Tier {number} may still hold copies of what was erased. {error}")
        if failures:
            raise StoreError(" ".join(failures))

    def close(self) -> None:
        for backend in (self.backend, *(tier.backend for tier in self._tiers)):
            backend.close()

    @staticmethod
    def _copy(name: str, blob: bytes, tiers: Sequence[Tier]) -> None:
        for tier in tiers:
            try:
                with tier.backend.impatient():
                    tier.keep(name, blob)
            except (StoreError, VersionError) as error:
                _log.info("A tier could not take a copy of a chunk: %s", error)


def layout_of(contents: Contents) -> str:
    """Return a digest of a cache's layer shapes and FP8 scales."""
    return xxhash.xxh3_64_hexdigest(repr((contents.row_layout(), contents.scales)).encode())


def coding_of(prediction: Prediction) -> str:
    """Return a digest of the settings that a frame was coded with."""
    return xxhash.xxh3_64_hexdigest(records.to_json(prediction).encode())


def rung_of(prediction: Prediction) -> str:
    """Return the name by which the index knows a frame's rung: its predictor, or its quantiser if it is lossy."""
    return prediction.quantiser or prediction.predictor


def _bits_of(frame: Frame) -> float:
    """Return the bits that a frame's chunk takes for each value, or 0 if it is exact or has no rows."""
    chunk, values = frame.chunk(0), frame.header.contents.numel
    return round(8 * chunk.size / values, 3) if chunk.qp and values else 0.0


def save_chunk(storage: ChunkStorage, blob: bytes, entry: Entry, saved_as: str = "") -> Entry:
    """Save a frame, unless it has been `saved_as` some name, and return `entry` with the fields that describe it."""
    frame = Frame(blob, sound=True)
    contents, prediction, chunk = frame.header.contents, frame.header.prediction, frame.chunk(0)
    gaps = {(layer.first, layer.window) for layer in contents.layers if layer.first and layer.window}
    sliding = [layer for layer in contents.layers if layer.window]
    bare = bool(sliding) and all(layer.first == contents.stop for layer in sliding) and not prediction.replays
    lacks = [name for name, lacking in (("state", contents.states), ("windows", bare)) if lacking]
    return entry._replace(
        lacks=lacks or None,
        tokens=token_bytes(frame.tokens),
        blob=saved_as or storage.save(blob),
        size=len(blob),
        raw_size=contents.nbytes,
        digest=chunk.digest.hex(),
        layout=layout_of(contents),
        coding=coding_of(prediction),
        rung=rung_of(prediction),
        gaps=sorted(gaps) or None,
        bits=_bits_of(frame),
        reach=chunk.reach if prediction.in_segments and chunk.qp else None,
    )


def save_window_rows(storage: ChunkStorage, blob: bytes) -> WindowRows:
    """Save a frame of the sliding layers' rows, and return its record."""
    header = Frame(blob, sound=True).header
    contents, coding, rung = header.contents, coding_of(header.prediction), rung_of(header.prediction)
    return WindowRows(contents.stop, storage.save(blob), len(blob), contents.nbytes, coding, contents.start, rung)
