"""The parts of `CompressedCache`. Start with `rows`."""
