"""The developers' measurements, which are not in the wheel. Run `python -m benchmarks --help` in a checkout."""
