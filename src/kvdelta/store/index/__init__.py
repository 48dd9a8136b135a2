"""The store's index: a trie of chunks, and the other records that lead into it."""
