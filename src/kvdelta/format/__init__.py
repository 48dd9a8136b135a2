"""The layouts of frames and raw cache files, with their JSON records, digests and limits. See docs/format.md."""
