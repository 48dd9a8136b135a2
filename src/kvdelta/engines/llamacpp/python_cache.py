"""A cache for llama-cpp-python's `Llama.set_cache`, which keeps its states in a store."""

import ctypes
import inspect
import struct
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvdelta.cache import token_array
from kvdelta.engines.llamacpp import process, slots, storing, weights, writing
from kvdelta.engines.llamacpp.forms import VERSIONS
from kvdelta.engines.llamacpp.served import Served
from kvdelta.errors import EngineError, KVDeltaError, StoreWarning
from kvdelta.format.digests import file_digest
from kvdelta.io import files
from kvdelta.store import Store

# The context's settings under which the same GGUF gives other rows.
_CHANGE_CACHE = ("rope_", "yarn_")


class LlamaCache:
    """Use it as `llama.set_cache(LlamaCache(llama))`. A store that fails costs a warning, and never a completion.

    Args:
        llama: A `llama_cpp.Llama`.
        store: By default, the one in the user's cache folder, with the rung `auto`.
    """

    # `Llama` tests its cache for truth, so this class must not have a `__len__`.

    def __init__(self, llama: Any, store: Store | None = None) -> None:
        self._llama, self.store = llama, store or Store(files.cache_folder() / "store")
        self._inexact = 0  # How many of the first tokens in `llama` may have come from a lossy cache.
        if not llama.n_tokens:  # An empty state shows no form.
            llama.eval([0])
            state = llama.save_state()
            llama.reset()
        else:
            state = llama.save_state()
        try:
            self._opening, slot = _parse(state, list(reversed(VERSIONS)))
        except slots.UnknownLayout as cause:
            raise EngineError(f"This model's states cannot be stored, since {cause}. Upgrade kvdelta.") from cause
        shards, lora = weights.find_shards(llama.model_path), llama.lora_path and files.expanded(llama.lora_path)
        adapters, model = ((file_digest(lora), llama.lora_scale),) if lora else (), weights.Weights.read(shards)
        process.check_loaded_here(shards)
        self._served = Served(slot.form, model, adapters, (*_settings(llama), *model.geometry.settings(llama.n_ctx())))

    def __contains__(self, key: Sequence[int]) -> bool:
        return bool(self._served.offer(self.store, token_array(key)[:-1]).length)

    def __getitem__(self, key: Sequence[int]) -> Any:
        """Restore the longest stored prefix but for the last token, if that is more than `llama` has."""
        import llama_cpp

        llama, ids, memory, caller = self._llama, token_array(key)[:-1], writing.Memory(), inspect.currentframe()
        if _scores_the_prompt(caller.f_back.f_locals if caller and caller.f_back else {}):
            llama.reset()  # An earlier restore may have left it tokens without logits.
            raise KeyError("the logits of stored tokens are not kept")
        offer = self._served.offer(self.store, ids)
        if offer.length <= llama.longest_token_prefix(llama.input_ids[: llama.n_tokens].tolist(), key):
            raise KeyError(offer.reason or "the model has these tokens already")
        length, exact = self._served.write(self.store, ids[: offer.length], offer.order, None, memory, self._opening)
        if not length:
            raise KeyError("the stored chunks could not be read")
        self._inexact = 0 if exact else length
        tokens = np.zeros_like(llama.input_ids)
        tokens[:length] = ids[:length]
        scores = np.zeros((1, llama.n_vocab()), np.single)  # No logits are kept. `Llama` spreads this row over all.
        return llama_cpp.LlamaState(tokens, scores, length, bytes(memory.data), len(memory.data), llama._seed)

    def __setitem__(self, key: Sequence[int], state: Any) -> None:
        try:
            _, slot = _parse(state, [self._served.form.version])
            storing.save(self._served, self.store, slot, storing.Keeping(lossy=self._inexact))
        except (slots.UnknownLayout, KVDeltaError) as error:
            warnings.warn(f"A cache was not saved: {error}", StoreWarning, stacklevel=2)


def _scores_the_prompt(completion: dict[str, Any]) -> bool:
    """Tell from a completion's arguments whether it returns its prompt's log-probabilities.

    `Llama` hands its cache only the tokens, so the arguments are read from the frame that asks.
    """
    return bool(completion.get("echo")) and completion.get("logprobs") is not None


def _parse(state: Any, versions: list[int]) -> tuple[bytes, slots.SlotFile]:
    """Split a state into its opening, which names the architecture, and a slot file's sections of any version."""
    data = memoryview(bytearray(state.llama_state))[: state.llama_state_size]
    start = 4 + struct.unpack_from("<I", data)[0]
    slot = slots.parse_state(data, state.input_ids[: state.n_tokens].astype(np.int64), start, versions)
    if slot.problem:
        raise slots.UnknownLayout(slot.problem)
    return bytes(data[:start]), slot


def _settings(llama: Any) -> list[str]:
    """Return the settings that change the rows and differ from a new `Llama`'s."""
    import llama_cpp

    defaults = inspect.signature(llama_cpp.Llama.__init__).parameters
    found = [f"kv_overrides={sorted(llama.kv_overrides.items())}"] if llama.kv_overrides else []
    for name in (name for name in defaults if name.startswith(_CHANGE_CACHE)):
        if (value := getattr(llama.context_params, name)) != ctypes.c_float(defaults[name].default).value:
            found.append(f"{name}={value}")
    return found
