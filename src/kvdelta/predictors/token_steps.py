"""How `sequential`'s encoder chooses each token's step in a group of channels, and how a stream holds those choices.

Attention reads some tokens far more than others, and they get finer steps. A choice depends only on the token's own
rows and on the ids before it in its segment, so it is the same however a sequence is cut into turns. Sums are of
integers, so it is also the same on every machine.
"""

from collections.abc import Sequence

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.format.frame import damaged
from kvdelta.kernels.reference.rows import clean
from kvdelta.kernels.scan import Part, occurrences
from kvdelta.predictors.lossy.adaptive import STEP_INDICES, USUAL
from kvdelta.predictors.lossy.transform import MIDDLE, from_index, to_index

# A group's step map has so many outputs. The first is a choice, and the others are the token's leading components.
MAP_OUTPUTS = 16
USUAL_ENERGY = 2.0**16  # The fit scales those components so that their squares usually sum to this.
CHOICES_PER_OCTAVE = -8 / STEP_INDICES  # A token's squared step falls as its importance rises.

# These importances are in octaves. They are from regressions on the gradients of SmolLM2-135M and SmolLM3-3B.
_BY_CLASS = np.array([0.375, 0.1875, -0.1875, -0.625, -0.875, -1.0], FP32)  # By the class of a token's match.
_BY_COUNT, _USUAL_COUNT, _MOST_COUNT = -0.3125, 4, 32  # For each doubling of how often its id has come.
_ENERGY_REACH = 3.0  # Importance is in proportion to the leading components' energy, within so many octaves.

_STEPS = from_index(MIDDLE + STEP_INDICES * (np.arange(16) - USUAL))  # What a token's choice multiplies the step by.
_PAIRS = np.stack([np.arange(256) & 15, np.arange(256) >> 4], 1)  # The two choices that each byte holds.


def _octaves(x: Array) -> Array:
    return (to_index(x) - MIDDLE).astype(FP32) / 16


def novelty(matches: Array) -> Array:
    """Return each token's importance in octaves, as far as the ids tell. Attention seeks out what is new or rare."""
    counts = np.minimum(occurrences(matches) + 1, _MOST_COUNT)
    octaves: Array = _BY_CLASS[matches[:, 1]] + _BY_COUNT * _octaves(counts / _USUAL_COUNT)
    return octaves


def prominence(leading: Array) -> Array:
    """Return each token's importance in octaves, as far as the size of its leading components tells."""
    whole = np.rint(clean(leading).clip(-(2.0**14), 2.0**14)).astype(np.int64)
    return _octaves((np.einsum("ij,ij->i", whole, whole) + 1) / USUAL_ENERGY).clip(-_ENERGY_REACH, _ENERGY_REACH)


def choose(mapped: Array, novelties: Array) -> Array:
    """Return the choices of step of the tokens that have these outputs of the step map, and these novelties."""
    wanted = clean(mapped[:, 0]) + CHOICES_PER_OCTAVE * (novelties + prominence(mapped[:, 1:]))
    choices: Array = np.rint(wanted).clip(0, len(_STEPS) - 1).astype(np.uint8)
    return choices


def steps_of(choices: Array) -> Array:
    """Return what the step is multiplied by for tokens with these choices."""
    return _STEPS.take(choices)


def packed(choices: Array) -> bytes:
    pairs = choices[0::2].copy()
    pairs[: len(choices) // 2] |= choices[1::2] << 4
    return pairs.tobytes()


def read(parts: Sequence[Part], choices: Array) -> list[Part]:
    """Copy each token's choice of step from the start of its part, and return the rest of the parts."""
    rest, at = [], 0
    for part in parts:
        if len(part.data) < (size := (part.rows + 1) // 2):
            raise damaged("a stream of a segment is too short")
        choices[at : at + part.used] = _PAIRS.take(np.frombuffer(part.data, np.uint8, size), 0).ravel()[: part.used]
        rest.append(part._replace(data=part.data[size:]))
        at += part.used
    return rest
