"""`Parts`, which is handed to every operation on a store."""

from typing import NamedTuple

from kvdelta.store.chunks import ChunkStorage
from kvdelta.store.index.trie import Trie
from kvdelta.store.maintenance.mending import Mender
from kvdelta.store.maintenance.upkeep import Upkeep


class Parts(NamedTuple):
    trie: Trie
    storage: ChunkStorage
    upkeep: Upkeep
    mender: Mender
