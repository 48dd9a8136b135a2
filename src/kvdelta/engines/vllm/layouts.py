"""Where each attention back end keeps a layer's rows in vLLM's paged memory.

vLLM gives an attention layer as a tensor of nominal shape [blocks, heads, slots, channels]. Each function of
`_LAYOUTS` returns views of such a tensor's parts, by name.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kvdelta.engines.vllm.groups import CacheGroup
from kvdelta.engines.vllm.pages import PagedLayer
from kvdelta.errors import EngineError

_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_WIDE = (torch.bfloat16, torch.float16, torch.float32)
# The last two each join two of the others over one cache.
_SIDE_BY_SIDE = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "TRITON_FLASH_ATTN", "TRITON_FLASHINFER")
_LATENT = ("AMX_MLA", "CPU_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA")


def _side_by_side(layer: Tensor, module: Any) -> dict[str, Tensor]:
    """Keys and then values fill the last dimension. Views work whether heads or slots are outermost."""
    return {"keys": layer[..., : module.head_size], "values": layer[..., module.head_size :]}


def _halves(layer: Tensor) -> tuple[Tensor, ...]:
    """On a CPU, the first half of a block's head is its keys, and the second its values."""
    return layer.view(*layer.shape[:2], 2, -1).unbind(2)


def _cpu(layer: Tensor, module: Any) -> dict[str, Tensor]:
    """In memory, a block's head is its keys as [dim, slots], and then its values as [slots, dim]."""
    (keys, values), slots = _halves(layer), layer.shape[2]
    return {"keys": keys.unflatten(2, (-1, slots)).transpose(2, 3), "values": values.unflatten(2, (slots, -1))}


def _amx(layer: Tensor, module: Any) -> dict[str, Tensor]:
    """A block's head is its keys as [slots / 16, dim / 2, 16, 2], then its values as [dim / 16, slots / 2, 16, 2]."""
    (keys, values), slots = _halves(layer), layer.shape[2]
    return {
        "keys": keys.unflatten(2, (slots // 16, -1, 16, 2)).transpose(3, 4),
        "values": values.unflatten(2, (-1, slots // 2, 16, 2)).permute(0, 1, 3, 5, 2, 4),
    }


def _latent(layer: Tensor, module: Any) -> dict[str, Tensor]:
    """A row is the latent and then the rotated channels. Predictors take the rotated ones first, if there are any."""
    parts = {"rope": layer[..., module.kv_lora_rank :], "latent": layer[..., : module.kv_lora_rank]}
    return {name: part for name, part in parts.items() if part.shape[3]}


_LAYOUTS: dict[str, Callable[[Tensor, Any], dict[str, Tensor]]] = {
    **dict.fromkeys(("CPU_ATTN vec", "CPU_ATTN vec16"), _cpu),
    "CPU_ATTN amx": _amx,
    **dict.fromkeys(_SIDE_BY_SIDE, _side_by_side),
    **dict.fromkeys(_LATENT, _latent),
}


def in_order(names: Iterable[str]) -> list[str]:
    """Sort layers' names by the numbers in them. There are two where a block holds several attention layers."""
    return sorted(names, key=lambda name: ([int(part) for part in name.split(".") if part.isdecimal()], name))


def paged_layers(names: Sequence[str], tensors: Mapping[str, Tensor], modules: Any, config: Any) -> list[PagedLayer]:
    """Return views of the named layers that have a cache of their own. `config` is vLLM's `KVCacheConfig`."""
    table_of = {name: index for index, group in enumerate(config.kv_cache_groups) for name in group.layer_names}
    groups, layers = [CacheGroup.of(group) for group in config.kv_cache_groups], []
    for name in names:
        if not getattr(module := modules[name], "kv_sharing_target_layer_name", None):
            group = groups[table_of[name]]
            if group.is_state:
                states = {f"state_{index}": part for index, part in enumerate(module.kv_cache)}
                layers.append(PagedLayer(table_of[name], group, states))
            else:
                layers.append(PagedLayer(table_of[name], group, *_parts_and_scales(tensors[name], module)))
    return layers


def _parts_and_scales(layer: Tensor, module: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return views of an attention layer's parts, and their scales if the cache is FP8."""
    layout = f"{module.get_attn_backend().get_name()} {getattr(module, 'isa', '')}".strip()
    kind = getattr(module, "kv_cache_dtype", "auto")
    is_fp8 = kind in _FP8 and layer.dtype.itemsize == 1
    if layout not in _LAYOUTS or layer.ndim != 4 or not (is_fp8 or layer.dtype in _WIDE):
        raise EngineError(
            f"kvdelta does not know where the attention back end {layout} keeps a cache of type {kind} and shape "
            f"{list(layer.shape)}. Use --kv-cache-dtype auto or fp8, and one of {', '.join(_LAYOUTS)}."
        )
    if not is_fp8:
        return _LAYOUTS[layout](layer, module), {}
    parts = _LAYOUTS[layout](layer.view(_FP8[kind]), module)
    scales = {name: module._v_scale if name == "values" else module._k_scale for name in parts}
    return parts, {name: scale.detach().to("cpu", torch.float32, copy=True).flatten() for name, scale in scales.items()}
