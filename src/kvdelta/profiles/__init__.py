"""Profiles, the weights that are derived from a checkpoint, and the pieces that predictors read from both."""
