"""A cache in memory: `KVCache`, the kinds of layer that it holds, and what identifies its producer."""

from kvdelta.cache.kvcache import KVCache, assemble, contents_of, copy_rows
from kvdelta.cache.layers import Hybrid, Rows, State, Window
from kvdelta.cache.tokens import Tokens, check_token_ids, token_array
from kvdelta.format.contents import Producer, Provenance, Shape, worst

__all__ = [
    "Hybrid",
    "KVCache",
    "Producer",
    "Provenance",
    "Rows",
    "Shape",
    "State",
    "Tokens",
    "Window",
    "assemble",
    "check_token_ids",
    "contents_of",
    "copy_rows",
    "token_array",
    "worst",
]
