"""Everything that touches transformers: its models, its caches and its prefill."""
