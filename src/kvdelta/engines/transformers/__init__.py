"""transformers: `generate` with a store, a cache that stays compressed, and the terminal chat."""
