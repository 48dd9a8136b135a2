"""Rungs that reproduce published ideas. They are imported only when a frame or a user names one."""
