"""Stores inside inference engines."""
