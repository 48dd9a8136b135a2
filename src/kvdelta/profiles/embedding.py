"""A model's embedding tables, for predictors that start from the tokens.

They are read from a memory-mapped copy, so the model need not be loaded and only the rows used take memory.
"""

from collections.abc import Callable
from typing import Any

from kvdelta import arrays
from kvdelta.arrays import CPU, FP32, Array, Device
from kvdelta.kernels.reference.rows import clean
from kvdelta.profiles import derived
from kvdelta.profiles.profile import malformed


def embedding_tables(model: Any) -> dict[str, Array]:
    """Return a model's table of tokens, and its table of positions if it learns one."""
    from kvdelta.cache.producer.weights import narrowest

    tokens = model.get_input_embeddings()
    found = {"tokens": narrowest(tokens.weight)}
    for name, module in model.named_modules():
        if name.endswith(("wpe", "embed_positions")) and getattr(module, "embedding_dim", 0) == tokens.weight.shape[1]:
            found["positions"] = narrowest(module.weight[getattr(module, "offset", 0) :])
    return {name: arrays.of(table) for name, table in found.items()}


class EmbeddingTables:
    def __init__(self, digest: str, vocabulary: int, load_model: Callable[[], Any], device: Device = CPU) -> None:
        tensors = derived.load(digest, lambda: embedding_tables(load_model()), device)
        if "tokens" not in tensors:
            raise malformed("it names no embedding")
        self._tokens = tensors.get("tokens", vocabulary, None, dtype=None)
        if not arrays.is_float(self._tokens.dtype) or not self._tokens.size:
            raise malformed("its embedding is impossible")
        self.width = self._tokens.shape[1]
        self._positions = tensors.get("positions", None, self.width, dtype=None) if "positions" in tensors else None

    @property
    def positional(self) -> bool:
        return self._positions is not None

    def __call__(self, tokens: Array, positions: Array) -> Array:
        rows = self._tokens[arrays.to_device(tokens, self._tokens.device)].astype(FP32)
        if self._positions is None:
            return rows
        places = arrays.to_device(positions, rows.device).clip(max=len(self._positions) - 1)
        return clean(rows) + clean(self._positions[places].astype(FP32))
