"""Reading a model's tensors, however they are held, to digest them or to notice that they have changed."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from kvdelta.errors import ModelError
from kvdelta.format.digests import tensor_digest

_FOLD_WORDS = 1024
_BYTES_FOR_THREADS = 1 << 26  # Starting threads takes longer than reading less than this.


def narrowest(weights: Tensor) -> Tensor:
    """Return the weights in the narrowest dtype that holds them exactly, so that wider loads digest alike."""
    weights = weights.detach().cpu()
    if weights.dtype in (torch.float16, torch.float32, torch.float64):
        sample = weights.flatten()[:256]
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            if all(torch.equal(part.to(dtype).to(part.dtype), part) for part in (sample, weights)):
                return weights.to(dtype)
    return weights


def _plain_parts(tensor: Any) -> list[Tensor]:
    """Return the ordinary tensors that hold a tensor's values. A quantised tensor may wrap several."""
    if hasattr(tensor, "__tensor_flatten__"):
        return [part for name in tensor.__tensor_flatten__()[0] for part in _plain_parts(getattr(tensor, name))]
    return [tensor.dequantize() if tensor.is_quantized else tensor.detach()]


def _digest(tensor: Tensor) -> str:
    """Digest a tensor on the host. It goes as plain bytes, since NumPy lacks some of torch's dtypes."""
    data = (tensor.contiguous().view(-1) if tensor.numel() else torch.empty(0)).view(torch.uint8).numpy()
    return tensor_digest(data.view(f"V{tensor.itemsize}").reshape(tensor.shape))


def weight_digest(weights: Tensor) -> str:
    """Return a digest that is the same on every device, and in every dtype that holds the values exactly."""
    return "+".join(_digest(narrowest(part)) for part in _plain_parts(weights))


def folded(tensor: Tensor) -> Tensor:
    """Lay a tensor's bytes out as a table of 64-bit integers, and return its row sums and column sums.

    The sums change when a value changes or moves, and are few enough to be fetched from a GPU.
    """
    data = tensor.contiguous().view(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    whole = len(data) - len(data) % (8 * _FOLD_WORDS)
    table = data[:whole].view(torch.int64).view(-1, _FOLD_WORDS)
    return torch.cat([table.sum(0).view(torch.uint8), table.sum(1).view(torch.uint8), data[whole:]])


class Reader:
    """Gives the values of a model's tensors, including those that accelerate has offloaded."""

    def __init__(self, model: nn.Module) -> None:
        # For the id of each placeholder tensor: accelerate's map of offloaded weights, and the weight's name in it.
        self._offloaded: dict[int, tuple[Any, str]] = {}
        for module in model.modules():
            hook = vars(module).get("_hf_hook")
            for each in getattr(hook, "hooks", [hook]):
                if getattr(each, "weights_map", None) is not None:
                    deep = each.place_submodules
                    for name, tensor in (*module.named_parameters(recurse=deep), *module.named_buffers(recurse=deep)):
                        self._offloaded[id(tensor)] = each.weights_map, name

    def values(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        if id(tensor) not in self._offloaded:
            raise ModelError(
                "Some of the model's weights are on the meta device, so they cannot be read. Load it whole, or "
                "offload them with a `device_map`."
            )
        source, name = self._offloaded[id(tensor)]
        values: Tensor = source[name]
        return values

    def digest(self, tensor: Tensor) -> str:
        return weight_digest(self.values(tensor))

    def checksums(self, tensors: Sequence[Tensor]) -> list[str]:
        """Return a checksum of each tensor's bytes. These are quicker than digests, but vary by device and dtype."""
        if sum(each.nbytes for each in tensors) < _BYTES_FOR_THREADS or not all(each.is_cpu for each in tensors):
            return list(map(self._checksum, tensors))
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            return list(threads.map(self._checksum, tensors))

    def _checksum(self, tensor: Tensor) -> str:
        parts = _plain_parts(self.values(tensor))
        return "+".join(_digest(part if part.is_cpu else folded(part).cpu()) for part in parts)
