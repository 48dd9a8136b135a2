"""What differs between the releases of vLLM that the connector runs on: how they describe a cache group."""

from collections.abc import Mapping
from typing import Any, NamedTuple

TESTED = ("0.32", "0.35", "0.36")

# The classes whose rows kvdelta keeps. Names must match exactly, since subclasses such as `RSWAManager` keep others.
_OLD_SPECS = {"FullAttentionSpec": "full", "MLAAttentionSpec": "full", "SlidingWindowSpec": "sliding"}
_MANAGERS = {"FullAttentionManager": "full", "SlidingWindowManager": "sliding", "MambaManager": "state"}
_SPECS = ("AttentionSpec", "MLAAttentionSpec", "MambaSpec")


class Description(NamedTuple):
    """A cache group, in the same terms for every release."""

    kind: str  # "full", "sliding" or "state", or else vLLM's name for what kvdelta does not know.
    block: int
    window: int | None
    is_cacheable: bool  # Whether vLLM itself would reuse its blocks for another request.
    specs: Mapping[str, Any]  # Each layer's `KVCacheSpec`.


def describe(group: Any) -> Description:
    """Read one of the `kv_cache_groups` of vLLM's `KVCacheConfig`."""
    return _by_manager(group) if hasattr(group, "manager_config") else _by_spec(group)


def _by_manager(group: Any) -> Description:
    """In 0.35 and later, the class of a group's manager says which rows it keeps."""
    manager, specs = group.manager_cls.__name__, group.kv_cache_specs
    unknown = (name for spec in specs.values() if (name := type(spec).__name__) not in _SPECS)
    kind = next(unknown, _MANAGERS.get(manager, manager))
    window = group.manager_config.params.sliding_window if kind == "sliding" else None
    return Description(kind, group.block_size, window, group.prefix_cacheable, specs)


def _by_spec(group: Any) -> Description:
    """In 0.32, the class of its spec does. That spec may be a wrapper around one for each layer."""
    whole, known = group.kv_cache_spec, _OLD_SPECS | {"MambaSpec": "state"}
    specs = getattr(whole, "kv_cache_specs", None) or dict.fromkeys(group.layer_names or [""], whole)
    spec = next((each for each in specs.values() if type(each).__name__ not in known), next(iter(specs.values())))
    kind = known.get(type(spec).__name__, type(spec).__name__)
    window = spec.sliding_window if kind == "sliding" else None
    return Description(kind, spec.block_size, window, whole.prefix_cacheable, specs)
