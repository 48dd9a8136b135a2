"""Measurements of the store. Each uses a store of its own."""
