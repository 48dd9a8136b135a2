"""Compressed caches in a prefix trie, shared by processes and hosts. See docs/store.md."""

from kvdelta.store.admin.front import Admin
from kvdelta.store.engine import EngineStore
from kvdelta.store.front import Location, Store, admin_of, engine_of, with_sampled
from kvdelta.store.read import Lookup

__all__ = ["Admin", "EngineStore", "Location", "Lookup", "Store", "admin_of", "engine_of", "with_sampled"]
