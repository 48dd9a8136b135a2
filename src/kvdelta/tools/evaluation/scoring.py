"""Questioning a cache, and comparing its predictions with the exact cache's."""

from typing import NamedTuple

import numpy as np

from kvdelta.arrays import Array
from kvdelta.tools.evaluation.engine import Cache, Engine, Prediction
from kvdelta.tools.evaluation.passages import Question

_LEAST_REST = 1e-5  # A server sums its probabilities in float32, so a smaller remainder is only rounding.


class Comparison(NamedTuple):
    """How one prediction differs from the exact cache's.

    Attributes:
        kl: In nats. It is a lower bound unless `coverage` is 1.
        coverage: The exact cache's probability for the tokens that both predictions list.
        extra_loss: How much less likely the text's true token has become, in nats, if every token is listed.
    """

    kl: float
    coverage: float
    agrees: bool
    extra_loss: float | None


def is_answered(engine: Engine[Cache], cache: Cache, question: Question) -> bool:
    """Whether greedy decoding would give the answer, token for token. It stops at the first wrong one."""
    chosen = engine.choices(cache, question.tokens, question.positions)
    return all(token == question.tokens[at] for at, token in zip(question.positions, chosen, strict=True))


def likeliest(prediction: Prediction) -> int:
    best = int(prediction.log_probabilities.argmax())
    return best if prediction.ids is None else int(prediction.ids[best])


def compare(exact: Prediction, other: Prediction, true_token: int) -> Comparison:
    """Compare two predictions. Where they are lists, all the tokens that are not in both count as one.

    Merging outcomes can only lower a KL, so the result is then a lower bound on that of the whole vocabulary.
    """
    p, q = (each.log_probabilities.astype(np.float64) for each in (exact, other))
    agrees = likeliest(exact) == likeliest(other)
    if exact.ids is None or other.ids is None:
        return Comparison(_kl(p, q), 1.0, agrees, float(p[true_token] - q[true_token]))
    _, in_exact, in_other = np.intersect1d(exact.ids, other.ids, return_indices=True)
    p, q = (np.append(x, np.log(max(1 - np.exp(x).sum(), _LEAST_REST))) for x in (p[in_exact], q[in_other]))
    return Comparison(_kl(p, q), min(float(np.exp(p[:-1]).sum()), 1.0), agrees, None)


def _kl(p: Array, q: Array) -> float:
    p, q = (np.maximum(x, np.log(np.finfo(np.float32).tiny)) for x in (p, q))  # A probability of 0 has underflowed.
    return max(float(np.exp(p) @ (p - q)), 0.0)
