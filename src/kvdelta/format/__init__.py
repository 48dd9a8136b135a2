"""What is written down: frames, raw cache files, their JSON records, digests and limits. See docs/format.md."""
