"""The measurements behind `demo`, `plan`, `eval`, `floors` and `bench`. Sizes are real bytes, with headers."""
