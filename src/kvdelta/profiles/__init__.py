"""Profiles as files, the weights that are derived from a model, and the parts that predictors read from both."""
