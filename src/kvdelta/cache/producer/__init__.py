"""Identifying the transformers model that computes a cache. Nothing here loads a model or runs one."""
