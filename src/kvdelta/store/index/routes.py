"""Routes, by which a look-up on a remote store skips along a long path instead of reading its entries one by one.

A route is a record with copies of the entries on one stretch of a path. Its name is a hash of all the tokens up to the
stretch's end, so a look-up can ask for many at once. A copy may be out of date: `Trie.walk` says what is checked.
"""

import functools
import hashlib
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from kvdelta.io.recent import Recent
from kvdelta.store.backends.base import Backend
from kvdelta.store.entry import TOKEN_BYTES, Entry, Step
from kvdelta.store.index.records import seal, unseal

_ROUTES = "routes/"
_LONG, SHORT = 8192, 1024  # The tokens in a stretch. A look-up takes long ones as far as they go, and then short ones.
_REMEMBERED = 16384

# A count of the times that an entry was removed from the middle of a path. Copies from before the last are not used.
EPOCH = "epoch"


def epoch_in(record: bytes | None) -> int:
    return int(opened[0][0]) if (opened := unseal(record)) else 0


class _Stretch(NamedTuple):
    """The positions that one route covers, and the name of its record."""

    start: int
    stop: int
    name: str


class Loaded(NamedTuple):
    """What the routes hold of a path."""

    copies: list[Entry]
    keys: list[str]  # Of the other entries on the way, which have to be read.


def _stretches(root: str, tokens: bytes, size: int) -> Iterator[_Stretch]:
    hasher = hashlib.sha256(f"kvdelta route {size} {root}".encode())
    for stop in range(size, len(tokens) // TOKEN_BYTES + 1, size):
        hasher.update(tokens[(stop - size) * TOKEN_BYTES : stop * TOKEN_BYTES])
        yield _Stretch(stop - size, stop, _ROUTES + hasher.hexdigest()[:32])


class Routes:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._current = Recent[bool](_REMEMBERED)  # The routes that this process has no reason to write again.

    def load(self, root: str, tokens: bytes, start: int) -> tuple[Loaded, int]:
        """Return what the routes hold of a path from position `start` on, and the store's epoch."""
        loaded, epoch, reached, limit = Loaded([], []), 0, start, len(tokens) // TOKEN_BYTES
        for size in (_LONG, SHORT):
            if not (wanted := [x for x in _stretches(root, tokens, size) if reached < x.stop <= limit]):
                continue
            *found, counted = self._backend.read_many([*(each.name for each in wanted), EPOCH])
            epoch = epoch_in(counted)
            for stretch, opened in zip(wanted, map(unseal, found), strict=True):
                if not opened:
                    limit = stretch.stop
                    break
                reached, (written_in, items, *_) = stretch.stop, opened[0]
                for item in items:
                    _take(item, written_in == epoch, tokens, loaded)
                self._current.set(stretch.name, True if written_in == epoch else None)
        return loaded, epoch

    def missing(self, root: str, tokens: bytes) -> list[_Stretch]:
        """Return the routes over these tokens that are not known to be current.

        A long one stands for its short ones.
        """
        long = list(_stretches(root, tokens, _LONG))
        covered = {each.start for each in long if self._current.get(each.name)}
        short = (each for each in _stretches(root, tokens, SHORT) if each.start // _LONG * _LONG not in covered)
        return [each for each in (*short, *long) if not self._current.get(each.name)]

    def write(self, stretches: Sequence[_Stretch], path: Sequence[Step], epoch: int) -> None:
        """Write the routes of these stretches of a path.

        A copy holds no tokens, marks or children. So an entry that has tokens off the stretch is listed by its key
        alone.
        """

        def write(stretch: _Stretch) -> None:
            items = [
                [entry.stop, *entry._replace(leases=None, children=None).fields]
                if entry.stop == stop <= stretch.stop
                else [entry.key]
                for entry, stop in path
                if stretch.start <= entry.start < stretch.stop
            ]
            self._backend.update(stretch.name, lambda _: seal([epoch, items]))
            self._current.set(stretch.name, True)

        self._backend.together([functools.partial(write, stretch) for stretch in stretches])

    def doubt(self, root: str, tokens: bytes, start: int) -> None:
        """Note that the routes past position `start` should be written again."""
        for stretch in (each for size in (_LONG, SHORT) for each in _stretches(root, tokens, size)):
            if stretch.stop > start:
                self._current.set(stretch.name, None)

    def remove(self, root: str, tokens: bytes, start: int, stop: int) -> None:
        """Remove the routes that end after position `start`, up to `stop`, since the entries that they name are
        gone.
        """
        names = [x.name for size in (_LONG, SHORT) for x in _stretches(root, tokens, size) if start < x.stop <= stop]
        self._backend.together([functools.partial(self._backend.update, name, lambda _: None) for name in names])


def _key_in(item: list[Any]) -> str:
    """Return the key of a route's item, which is either `[key]` or `[stop, *fields]`."""
    return str(item[0] if len(item) == 1 else item[1])


def _take(item: list[Any], current: bool, tokens: bytes, into: Loaded) -> None:
    """Add one item of a route to `into`: as a copy if the route is `current` and has one, and otherwise as a key."""
    if len(item) == 1:
        into.keys.append(item[0])
        return
    entry = Entry.from_fields(item[1:], b"")
    if current:
        into.copies.append(entry._replace(tokens=tokens[entry.start * TOKEN_BYTES : item[0] * TOKEN_BYTES]))
    else:
        into.keys.append(entry.key)


def collect(backend: Backend, keys: Container[str]) -> None:
    """Remove the routes that name an entry whose key is not in `keys`."""
    for name, record in list(backend.scan(_ROUTES)):
        opened = unseal(record)
        if not opened or not all(_key_in(item) in keys for item in opened[0][1]):
            backend.swap(name, record, None)
