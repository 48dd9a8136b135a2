"""Measurements. Sizes are real bytes with headers, unless a row says that it is an ideal code length."""
