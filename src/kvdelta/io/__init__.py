"""Plumbing that knows nothing of caches: atomic and mapped files, scratch folders, forks, names and units."""
