"""Quantisers, which replace the exact coder when loss is asked for. Predictors do not know the difference."""
