"""Finding out whether a model goes on correctly from a restored state, by trying it on a few tokens.

Some families keep state outside their cache. Others read their recurrent state only when they are given one token, and
silently start from zero when they are given several.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from kvdelta import arrays
from kvdelta.arrays import Array
from kvdelta.arrays.tensors import as_tensor
from kvdelta.cache import KVCache, State
from kvdelta.errors import CacheError, ModelError
from kvdelta.models import prefill

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
_TOLERANCE = 0.02  # GPU kernels may not repeat themselves to the bit.

_known: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def takes_several_tokens(model: Any) -> bool:
    """Whether the model can go on from a restored state with several tokens at once, and not just with one.

    Raises `ModelError` for a model that cannot be resumed at all.
    """
    if model not in _known:
        plain = all(type(layer).__name__ in _PLAIN_LAYERS for layer in prefill.new_cache(model).layers)
        _known[model] = (plain and not getattr(model, "_is_stateful", False)) or _probe(model)
    return _known[model]


def _refuse(model: Any, cause: object) -> ModelError:
    return ModelError(f"{type(model).__name__} cannot be resumed. {cause} Plain model.generate still works.")


def _probe(model: Any) -> bool:
    ids = torch.arange(2, 10) % model.get_input_embeddings().weight.shape[0]
    first, later, cache = ids[:5], ids[5:], prefill.new_cache(model)
    prefill.run(model, first, cache)
    try:
        kv = KVCache.from_transformers(cache, first)
    except CacheError as error:
        raise _refuse(model, error) from error

    def hidden_after(start: Any, tokens: Tensor) -> Tensor:
        states: Tensor = prefill.run(model, tokens, start)[0].float()
        return states

    direct = hidden_after(cache, later[:1])  # This also moves on any state that the model's modules hold.
    if not (hidden_after(prefill.resumed_cache(kv), later[:1]) - direct).norm() <= _TOLERANCE * direct.norm():
        raise _refuse(model, "It has state that its cache does not hold.")
    # The model reads a part of its state only if disturbing that part changes what it makes of several tokens.
    names = {name for state in kv.states.values() for name in state.parts if name.startswith(("conv", "recurrent"))}
    usual = hidden_after(prefill.resumed_cache(kv), later)
    return all((hidden_after(prefill.resumed_cache(_disturbed(kv, name)), later) != usual).any() for name in names)


def _disturbed(kv: KVCache, name: str) -> KVCache:
    """Return a copy of the cache in which the part `name` of every state is far from what it was."""
    other = kv.slice(0, len(kv))
    other.states = {
        index: State({each: _shifted(part) if each == name else part for each, part in state.parts.items()})
        for index, state in kv.states.items()
    }
    return other


def _shifted(part: Array) -> Array:
    x = as_tensor(part)
    if not x.is_floating_point():  # Token ids must stay within the vocabulary.
        return arrays.of(torch.zeros_like(x))
    return arrays.of(x + torch.arange(x.numel(), device=x.device).remainder(7).view_as(x).to(x.dtype))
