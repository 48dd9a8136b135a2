"""Compressed caches in a prefix trie, shared by processes and hosts. See docs/store.md."""

from kvdelta.store.front import Location, Lookup, Store

__all__ = ["Location", "Lookup", "Store"]
