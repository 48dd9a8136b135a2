"""Copying between vLLM's paged KV blocks and a `KVCache`, for each attention back end's memory layout.

vLLM gives each layer as a tensor of nominal shape [blocks, heads, slots, 2 * dim].
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvdelta.cache import KVCache
from kvdelta.errors import EngineError
from kvdelta.kernels.elements import FORMAT_OF, as_integers

Pages = tuple[Tensor, Tensor]  # Views of a layer's keys and values, each [blocks, heads, slots, dim].


def _side_by_side(layer: Tensor) -> Pages:
    """Keys and values are the halves of the last dimension. Views work whether heads or slots are outermost."""
    keys, values = layer.chunk(2, 3)
    return keys, values


def _cpu(layer: Tensor) -> Pages:
    """In memory, a block's head is its keys as [dim, slots], and then its values as [slots, dim]."""
    blocks, heads, slots, both = layer.shape
    keys, values = layer.view(blocks, heads, 2, slots * both // 2).unbind(2)
    return keys.unflatten(2, (-1, slots)).transpose(2, 3), values.unflatten(2, (slots, -1))


_LAYOUTS: dict[str, Callable[[Tensor], Pages]] = {
    "CPU_ATTN vec": _cpu,
    "CPU_ATTN vec16": _cpu,
    "FLASH_ATTN": _side_by_side,
    "FLASHINFER": _side_by_side,
    "TRITON_ATTN": _side_by_side,
}


def pages(layout: str, layer: Tensor) -> Pages:
    if layout not in _LAYOUTS or layer.ndim != 4 or layer.dtype not in FORMAT_OF or layer.dtype.itemsize == 1:
        raise EngineError(
            f"kvdelta does not know where the attention back end {layout} keeps a {layer.dtype} cache of shape "
            f"{list(layer.shape)}. Use an unquantised cache, and one of {', '.join(_LAYOUTS)}."
        )
    return _LAYOUTS[layout](layer)


def gather(layers: Sequence[Pages], blocks: Sequence[int], tokens: Sequence[int]) -> KVCache:
    """Copy whole blocks into a `KVCache`. It is in host memory, since vLLM has reserved the GPU's memory."""
    index = torch.tensor(blocks, device=layers[0][0].device)

    def rows(part: Tensor) -> Tensor:
        return as_integers(part)[index].transpose(0, 1).flatten(1, 2).cpu().view(part.dtype)

    return KVCache(tokens, [rows(keys) for keys, _ in layers], [rows(values) for _, values in layers])


def scatter(layers: Sequence[Pages], blocks: Sequence[int], kv: KVCache, offset: int = 0) -> None:
    """Copy `kv` into these blocks, leaving their first `offset` slots as they are."""
    device, size = layers[0][0].device, layers[0][0].shape[2]
    places = torch.arange(offset, offset + len(kv), device=device)
    block, slot = torch.tensor(blocks, device=device)[places // size], places % size
    for parts, rows in zip(layers, zip(kv.keys, kv.values, strict=True), strict=True):
        for part, new in zip(parts, rows, strict=True):
            as_integers(part)[block, :, slot] = as_integers(new).to(device).transpose(0, 1)
