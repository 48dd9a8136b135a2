"""Checking at start-up that the installed vLLM has all that the connector uses, so that no request finds a gap."""

import contextlib
import inspect
import logging
import pkgutil
from collections.abc import Iterator
from typing import Any

from kvdelta.engines.vllm.versions import TESTED
from kvdelta.errors import EngineError

_log = logging.getLogger(__name__)

_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
# What is used only once requests run. All the rest is used while vLLM starts.
_USED = {
    f"{_BASE}:KVConnectorTransferResults": "finished_recving failed_recving",
    "vllm.lora.request:LoRARequest": "lora_int_id lora_path",
    "vllm.sampling_params:SamplingParams": "all_stop_token_ids",
    "vllm.v1.core.block_pool:BlockPool": "blocks free_blocks touch",
    "vllm.v1.core.kv_cache_manager:KVCacheManager": "block_pool get_block_ids reset_prefix_cache",
    "vllm.v1.core.kv_cache_utils:KVCacheBlock": "ref_cnt",
    "vllm.v1.core.sched.output:KVConnectorBlockState": "boundary_state_offloads",
    "vllm.v1.core.sched.output:SchedulerOutput": "kv_connector_block_state num_scheduled_tokens",
    "vllm.v1.outputs:KVConnectorOutput": "kv_connector_worker_meta",
    "vllm.v1.request:Request": "all_token_ids cache_salt lora_request mm_features num_computed_tokens num_tokens "
    "num_in_flight_tokens num_prompt_tokens prompt_embeds request_id resumable sampling_params shared_prefix_boundary",
}
# The connector works whether or not vLLM calls these. 0.32 does not.
_OPTIONAL_HOOKS = ("may_load_async", "supports_transfer_polling", "unregister_kv_caches")


def check(connector: type) -> None:
    """Raise `EngineError` unless vLLM has what the connector reads, and calls its hooks as they are written."""
    if problems := [*_missing(), *_changed_hooks(connector)]:
        raise unsupported("; ".join(problems))
    if _release() not in TESTED:
        _log.warning("kvdelta has not been tested with vLLM %s, though that has the interface it needs.", _release())


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Explain the errors that a release of vLLM which has not been tested causes while the connector starts."""
    try:
        yield
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        if _release() in TESTED:
            raise
        raise unsupported(f"{type(error).__name__}: {error}") from error


def unsupported(reason: str) -> EngineError:
    remedy = f"Install one of vLLM {', '.join(TESTED)}, or a newer kvdelta."
    return EngineError(f"kvdelta cannot run on vLLM {_release()}: {reason}. {remedy}")


def callers() -> Iterator[Any]:
    """Yield the objects whose methods have led to this call, the nearest first.

    vLLM gives a connector neither the worker that holds the model, nor the `MultiConnector` that it is a child of.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if "self" in frame.f_locals:
            yield frame.f_locals["self"]


def _release() -> str:
    return ".".join(pkgutil.resolve_name("vllm:__version__").split(".")[:2])


def _missing() -> Iterator[str]:
    for path, names in _USED.items():
        try:
            owner = pkgutil.resolve_name(path)
        except (AttributeError, ImportError):
            yield f"it has no {path}"
            continue
        code = getattr(owner.__init__, "__code__", None)  # Most attributes are named only where they are first set.
        known = {*dir(owner), *getattr(owner, "__dataclass_fields__", ()), *(code.co_names if code else ())}
        yield from (f"its {owner.__name__} has no {name}" for name in names.split() if name not in known)


def _changed_hooks(connector: type) -> Iterator[str]:
    yield from (f"it needs the hook {name}" for name in sorted(getattr(connector, "__abstractmethods__", ())))
    for name, ours in vars(connector).items():
        if name.startswith("_") or name in _OPTIONAL_HOOKS:
            continue
        theirs = next((vars(base)[name] for base in connector.__mro__[1:] if name in vars(base)), None)
        if theirs is None:
            yield f"it has no hook {name}"
        elif _arguments(theirs) != _arguments(ours):
            yield f"its hook {name} takes other arguments"


def _arguments(hook: Any) -> list[str] | None:
    """Return the names of a method's parameters, or None for a property."""
    return None if isinstance(hook, property) else list(inspect.signature(getattr(hook, "__func__", hook)).parameters)
