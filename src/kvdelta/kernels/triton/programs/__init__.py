"""What runs on the GPU. Each module follows the one of its name in `reference`, operation for operation.

Triton's `/`, `sqrt` and `exp` are approximate, and its conversions to integers truncate: none is used on a float.
"""
