"""`DeviceArray`, a tensor on a GPU that answers NumPy's operators and functions."""

from torch import Tensor


class DeviceArray:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
