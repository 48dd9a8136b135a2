"""Prefill: running a transformers model over tokens to get their `KVCache`, or their probabilities."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvdelta.arrays.tensors import as_tensor, torch_dtype
from kvdelta.cache import KVCache, Tokens, check_token_ids, token_array
from kvdelta.cache.identity import ObservedProducer
from kvdelta.cache.producer.describe import body_of
from kvdelta.errors import ModelError, UsageError
from kvdelta.kernels.elements import FORMAT_OF, FORMATS
from kvdelta.models.model import Model

if TYPE_CHECKING:
    from transformers import DynamicCache

_PRODUCTS = {torch.nn.functional.linear, torch.addmm, torch.matmul, torch.nn.functional.scaled_dot_product_attention}
_16_BIT = (torch.bfloat16, torch.float16)


def _is_one_token(func: Callable[..., Any], args: Any) -> bool:
    """Whether a product has one input row. Converting the weights to fp32 would then cost more than it saves."""
    x = args[1] if func is torch.addmm else args[0]
    return bool(x.ndim < 2 or x.shape[-2] == 1)


class _WideProducts(TorchFunctionMode):
    """Multiplies 16-bit tensors in fp32 and rounds the result, which is several times faster on most CPUs."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or not args or args[0].dtype not in _16_BIT or _is_one_token(func, args):
            return func(*args, **kwargs)

        def widen(x: Any) -> Any:
            return x.float() if isinstance(x, Tensor) and x.dtype in _16_BIT else x

        return func(*map(widen, args), **{name: widen(x) for name, x in kwargs.items()}).to(args[0].dtype)


def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for products in a 16-bit dtype."""
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return dtype == torch.bfloat16 and any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def quick_products(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Return a context that speeds up a 16-bit model on a CPU with no instructions for its dtype, or else a no-op."""
    slow = model.device.type == "cpu" and model.dtype in _16_BIT and not multiplies_natively(model.dtype)
    return _WideProducts() if slow else contextlib.nullcontext()


@functools.cache
def cache_argument() -> str:
    """Return the name of the `forward` argument that takes a cache, which differs between releases of transformers."""
    from transformers import LlamaModel

    return "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"


def new_cache(model: Any, *, whole: bool = False) -> "DynamicCache":
    """Return an empty cache. In a `whole` cache, sliding layers keep every row, though the mask applies the window."""
    from transformers import DynamicCache, cache_utils  # This import takes seconds, so it waits until it is needed.

    if not getattr(model, "_supports_default_dynamic_cache", lambda: True)():
        raise ModelError(
            f"{type(model).__name__} has a cache class of its own, whose state kvdelta cannot keep. "
            "Call model.generate, without a store."
        )
    cache = DynamicCache(config=model.config)
    if whole:
        for index, layer in enumerate(cache.layers):
            if type(layer) is cache_utils.DynamicSlidingWindowLayer:
                cache.layers[index] = cache_utils.DynamicLayer()
    return cache


def resumed_cache(kv: KVCache, **options: Any) -> Any:
    """Return `kv.to_transformers(**options)` for kvdelta's own passes, which need none of a restored cache's checks."""
    cache = kv.to_transformers(**options)
    cache.watching = False
    return cache


def context_limit(model: Any) -> int | None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) else None


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Put the model in eval mode, and then give each module back its own mode, which may not be its parent's."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _has_state(cache: Any) -> bool:
    return any(hasattr(layer, "conv_states") for layer in getattr(cache, "layers", ()))


def _takes_positions(body: Any) -> bool:
    return "position_ids" in inspect.signature(body.forward).parameters


def run(model: Any, ids: Tensor, cache: Any, **options: Any) -> Any:
    """Run tokens through the model's body. A prefill needs no logits."""
    if "position_ids" not in options and _has_state(cache) and _takes_positions(body_of(model)):
        # Some recurrent families, such as Bamba, would count from 0 whatever their cache holds.
        options["position_ids"] = torch.arange(len(ids), device=model.device)[None] + int(cache.get_seq_length())
    try:
        with torch.no_grad(), evaluating(model):
            options[cache_argument()] = cache
            return body_of(model)(input_ids=ids[None].to(model.device), use_cache=True, **options)
    except IndexError as error:
        raise ModelError(
            f"The model cannot run this many tokens: its context is {context_limit(model)}. Use fewer."
        ) from error


def _reset_rope(model: Any, ids: Tensor) -> None:
    """Reset a dynamic RoPE, which keeps the frequencies of its longest prompt until it sees a short one."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic" and len(ids) >= (context_limit(model) or 0):
        run(model, ids[:1], new_cache(model))


def run_fresh(model: Any, ids: Tensor, *, whole: bool = False) -> KVCache:
    """Prefill exactly as transformers does on a model that has just been loaded."""
    _reset_rope(model, ids)
    cache = new_cache(model, whole=whole)
    run(model, ids, cache)
    kv = KVCache.from_transformers(cache, ids)
    kv.producer = None  # The caller knows the model, so the rows need no check.
    return kv


def load_for(source: Model, dtype: str | None) -> tuple[Any, torch.dtype | None]:
    """Return the model and the `fp8` argument with which `prefill` gives a cache in `dtype` (None: the model's own)."""
    if dtype is None:
        return source.loaded, None
    if dtype not in FORMATS:
        raise UsageError(f"There is no cache dtype {dtype!r}. Choose one of {', '.join(FORMATS)}.")
    element = torch_dtype(FORMATS[dtype].dtype)
    return (source.loaded, element) if element.itemsize == 1 else (source.load_as(element), None)


def prefill(model: Any, tokens: Tokens, *, fp8: torch.dtype | None = None) -> KVCache:
    """Return the cache of `tokens` under a transformers model, in the model's dtype or in the FP8 dtype given.

    The model runs in eval mode. The cache's `producer` is the model as it is now.
    """
    info = Model.wrap(model).info
    kv = compute(model, tokens, fp8=fp8)
    kv.producer = ObservedProducer(**vars(info.producer(FORMAT_OF[kv.array_dtype].name, len(kv))))
    return kv


def compute(model: Any, tokens: Tokens, *, fp8: torch.dtype | None = None) -> KVCache:
    """Do as `prefill` does, but name no producer. Time this function, since naming one reads all the weights."""
    ids = _checked_ids(model, tokens)
    if not len(ids):
        raise UsageError("There are no tokens to prefill. Give some text.")
    with quick_products(model):
        return run_fresh(model, ids) if fp8 is None else _run_in_fp8(model, ids, fp8)


def _checked_ids(model: Any, tokens: Tokens) -> Tensor:
    ids = token_array(tokens)
    check_token_ids(ids, model.get_input_embeddings().weight.shape[0])
    return as_tensor(ids)


def _run_in_fp8(model: Any, ids: Tensor, fp8: torch.dtype) -> KVCache:
    from transformers import cache_utils

    from kvdelta.models.fp8_layer import RoundingLayer

    cache = new_cache(model, whole=True)
    if any(type(layer) is not cache_utils.DynamicLayer for layer in cache.layers):
        raise ModelError(
            "An FP8 prefill needs a model whose layers all hold keys and values. Use the model's own dtype."
        )
    cache.layers[:] = rounding = [RoundingLayer(fp8) for _ in cache.layers]
    _reset_rope(model, ids)
    run(model, ids, cache)
    keys, values = zip(*(layer.elements for layer in rounding), strict=True)
    key_scales, value_scales = zip(*(layer.scales for layer in rounding), strict=True)
    return KVCache(ids, keys, values, key_scales=key_scales, value_scales=value_scales)


def log_probabilities(model: Any, ids: Tensor, cache: Any) -> Tensor:
    """Run tokens on top of a cache, and return the float32 log-probabilities that follow each."""
    with torch.no_grad(), evaluating(model), quick_products(model):
        logits: Tensor = model(ids[None].to(model.device), use_cache=True, **{cache_argument(): cache}).logits[0]
    return logits.float().log_softmax(1).cpu()


def surprisal(model: Any, tokens: Tokens) -> float:
    """Return -log2 of the model's probability for `tokens`. The first token counts as uniform over the vocabulary."""
    vocabulary, cache = model.get_input_embeddings().weight.shape[0], new_cache(model)
    ids = _checked_ids(model, tokens)
    pieces = zip(ids[:-1].split(512), ids[1:].split(512), strict=True)
    nats = sum(float(log_probabilities(model, x, cache).gather(1, y[:, None]).sum()) for x, y in pieces if len(x))
    return math.log2(vocabulary) - nats / math.log(2)
