"""One file for each thing that is fuzzed. Its `Target` is given a `random.Random` at first, and one per input."""
