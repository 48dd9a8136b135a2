"""Tensors that stand for a layer's keys and values, so that a model's own attention reads fixed-width codes in place.

A cache is never shown the queries. These tensors see them when they are passed to `scaled_dot_product_attention`. Any
other use of them, such as eager or latent attention, expands the layer and goes on with its real rows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kvdelta.engines.transformers.compressed import in_place
from kvdelta.engines.transformers.compressed.rows import LayerRows

_SDPA = torch.nn.functional.scaled_dot_product_attention
_METADATA = {Tensor.size, Tensor.dim, *(getattr(Tensor, x).__get__ for x in ("shape", "dtype", "device", "ndim"))}
_NEW_AXIS = (slice(None), slice(None), None, slice(None), slice(None))


class Unexpanded(Tensor):
    """A tensor with the shape of a layer's keys or values, which takes one element of memory."""

    rows: LayerRows
    expanded: Callable[[], Tensor]

    @classmethod
    def of(cls, dummy: Tensor, rows: LayerRows, expanded: Callable[[], Tensor]) -> "Unexpanded":
        made = dummy.as_subclass(cls)
        made.rows, made.expanded = rows, expanded
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _METADATA:
                return func(*args, **kwargs)
            if func is _SDPA and (result := _attend(*args, **kwargs)) is not None:
                return result
            if args and isinstance(first := args[0], cls) and not kwargs and _keeps_rows(func, first, args[1:]):
                return cls.of(func(*args), first.rows, lambda: func(first.expanded(), *args[1:]))
        args, kwargs = tree_map_only(cls, lambda x: x.expanded(), (args, kwargs))
        return func(*args, **kwargs)


def stand_ins(rows: LayerRows, expand: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return stand-ins for a layer's keys and values. `expand` gives the real ones, as a batch of one."""
    keys, values = (part.new_empty(()).expand(1, len(part), rows.length, part.shape[2]) for part in rows.recent)
    return Unexpanded.of(keys, rows, lambda: expand()[0]), Unexpanded.of(values, rows, lambda: expand()[1])


def _keeps_rows(func: Any, x: Tensor, arguments: tuple[Any, ...]) -> bool:
    """Whether a call only moves `x` to its own device, or is one of transformers' three steps that repeat heads."""
    if func is Tensor.to:
        return isinstance(arguments[0], torch.device) and arguments == (x.device,)
    if func is Tensor.__getitem__:
        return x.ndim == 4 and isinstance(arguments[0], tuple) and repr(arguments[0]) == repr(_NEW_AXIS)
    if func is Tensor.reshape:
        return x.ndim == 5 and arguments == (1, x.shape[1] * x.shape[2], *x.shape[3:])
    return func is Tensor.expand and x.ndim == len(arguments) == 5 and arguments[0] == 1


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Compute `scaled_dot_product_attention` on the codes. Return None unless every query sees every coded token."""
    if not (isinstance(key, Unexpanded) and isinstance(value, Unexpanded) and key.rows is value.rows):
        return None
    if dropout_p or is_causal or query.requires_grad or key.ndim != 4:
        return None
    rows, mask = key.rows, attn_mask
    keys, values = (torch.cat(parts, 1) for parts in zip(*rows.sinks, rows.recent, strict=True))
    if mask is not None:
        first, last = keys.shape[1] - rows.recent[0].shape[1], rows.length - rows.recent[0].shape[1]
        if mask.dtype != torch.bool or mask.shape[-1] != rows.length or not mask[..., first:last].all():
            return None
        mask = torch.cat([mask[..., :first], mask[..., last:]], -1)
        mask = mask.expand(*query.shape[:3], -1).reshape(len(keys), -1, keys.shape[1])
    queries, scale = query.reshape(len(keys), -1, query.shape[3]), scale or query.shape[3] ** -0.5
    mixed = in_place.attend(queries, scale, rows.older, keys, values, mask)
    return mixed.to(query.dtype).view(*query.shape[:3], -1)
