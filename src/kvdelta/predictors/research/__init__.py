"""Rungs that reproduce published ideas. Each is imported only when a frame or a user names it."""
