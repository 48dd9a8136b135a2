"""Quantisers, which a lossy rung puts between a predictor and the coder."""
