"""Choosing one rate from an evaluation's rows."""

import statistics
from collections.abc import Mapping, Sequence

from kvdelta.io.units import format_size
from kvdelta.tools.evaluation.report import EXACT, Recommendation, Row

# With few questions an interval is so wide that nothing is ever shown to be lost. So it must also rule out this loss.
_MOST_HIDDEN_LOSS = 0.15
_MOST_KL = 0.05  # About 5% of perplexity. A model can still copy from a cache that has made its prose worse.
_COMPARED = ("q4_0", "QuantizedCache 4")


def _objection(row: Row) -> str | None:
    """Say why a row does not show its rate to be safe."""
    if row.lost_tasks:
        return f"{row.method} loses {' and '.join(row.lost_tasks)}"
    if row.kl > _MOST_KL:
        return f"{row.method} has a KL of {row.kl:.3f}, which is over {_MOST_KL}"
    if row.all_tasks and row.all_tasks.low < -_MOST_HIDDEN_LOSS:
        return f"{row.method} may lose up to {-row.all_tasks.low:.0%} of the answers, which more --windows would settle"
    return None


def _family(rate: str) -> str:
    """Return a rate's name without its bits."""
    predictor, _, rest = rate.partition("@")
    return predictor + rest.lstrip("0123456789.")


def _right(rows: Sequence[Row]) -> int:
    return sum(row.all_tasks.right for row in rows if row.all_tasks)


def _mean_bytes(rows: Sequence[Row]) -> float:
    return statistics.fmean(row.bytes or 0 for row in rows)


def recommend(rows: Sequence[Row], flags: Mapping[str, str]) -> Recommendation:
    """Choose the smallest rate to which no row objects. `flags` has the flag of each rate, by its name.

    A rate does not count if a higher one of its kind has lost a task, since it has then passed only by luck.
    """
    if not flags:
        return Recommendation("No lossy rate was measured. Name one with --bits.")
    if not any(row.all_tasks for row in rows):
        return Recommendation(
            "No rate is shown to be safe, since no task was left to score. "
            "The tasks need --facts above 0, room in the --context, and a model that can do them."
        )
    by_rate = {rate: [row for row in rows if row.rate == rate] for rate in flags}
    ordered, objections = sorted(flags, key=lambda rate: _mean_bytes(by_rate[rate][:1])), list[str]()
    for index, rate in enumerate(ordered):
        higher = [row for other in ordered[index + 1 :] if _family(other) == _family(rate) for row in by_rate[other]]
        found = filter(None, map(_objection, [*by_rate[rate], *(row for row in higher if row.lost_tasks)]))
        if not (objection := next(found, None)):
            return _described(rows, by_rate[rate], flags[rate], objections[-1:])
        objections.append(objection)
    return Recommendation(f"No rate that was tried is safe: even {objections[-1]}. Keep the cache lossless.")


def _described(rows: Sequence[Row], own: Sequence[Row], flag: str, objections: Sequence[str]) -> Recommendation:
    exact = [row for row in rows if row.method == EXACT]
    at_once, drifted = [row for row in own if not row.turns], [row for row in own if row.turns]
    asked, smaller = sum(x.all_tasks.asked for x in exact if x.all_tasks), _mean_bytes(exact) / _mean_bytes(at_once)
    sentences = [
        f"Use {flag}. A context then takes {format_size(_mean_bytes(at_once))} in place of "
        f"{format_size(_mean_bytes(exact))}, which is {smaller:.1f}x less.",
        f"It got {_right(at_once)} of {asked} answers right, and {_right(drifted)} after {drifted[0].turns} turns, "
        f"where the exact cache got {_right(exact)}.",
        "It lost no task beyond its interval, though that leaves room for a loss of "
        f"{max(-row.all_tasks.low for row in own if row.all_tasks):.0%} of the answers.",
        f"Its KL is at most {max(row.kl for row in own):.4f}.",
    ]
    if known := [row for row in rows if row.method in _COMPARED]:
        sentences.append(
            f"{known[0].method} takes {format_size(_mean_bytes(known))}, and got {_right(known)} right "
            f"with a KL of {max(row.kl for row in known):.4f}."
        )
    sentences += [f"Below it, {objection}." for objection in objections]
    return Recommendation(" ".join(sentences), flag, own[0].bits, smaller)
