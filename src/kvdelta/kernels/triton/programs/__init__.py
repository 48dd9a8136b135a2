"""The Triton kernels. Each module follows its namesake in `reference`, operation for operation.

Triton's `/`, `sqrt` and `exp` are approximate, and its conversions to integers truncate, so none is used on a float.
"""
