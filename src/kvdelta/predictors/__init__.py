"""Predictors: one class in one file each, with its traits and its fit. `registry` lists them."""
