"""A transformers cache layer that stands in for a serving engine's FP8 cache."""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils


class RoundingLayer(cache_utils.DynamicLayer):
    """Holds FP8 elements, and gives attention the rounded values, as a serving engine with an FP8 cache does."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._element_dtype = dtype
        self.elements: list[Tensor] = []
        self.scales: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        rounded = []
        for states in (key_states, value_states):
            scale = states.abs().amax().float().clamp(min=1e-6) / torch.finfo(self._element_dtype).max
            elements = (states.float() / scale).to(self._element_dtype)
            rounded.append((elements.float() * scale).to(states.dtype))
            self.elements.append(elements[0])
            self.scales.append(scale)
        return super().update(rounded[0], rounded[1])
