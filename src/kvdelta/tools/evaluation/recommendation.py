"""Choosing one rate from an evaluation's rows."""

import statistics
from collections.abc import Mapping, Sequence

from kvdelta.io.units import format_size
from kvdelta.tools.evaluation.report import EXACT, OTHER_TEXT, LeftOut, Recommendation, Row

# With few questions an interval is so wide that nothing is ever shown to be lost. So it must also rule out this loss.
_MOST_HIDDEN_LOSS = 0.15
_MOST_KL = 0.05  # About 5% of perplexity. A model can still copy from a cache that has made its prose worse.
_COMPARED = ("q4_0", "QuantizedCache 4")


def _harm(row: Row) -> str | None:
    """Say what a row shows its rate to lose."""
    if row.lost_tasks:
        return f"{row.method} loses {' and '.join(row.lost_tasks)}"
    return f"{row.method} has a KL of {row.kl:.3f}, which is over {_MOST_KL}" if row.kl > _MOST_KL else None


def _doubt(row: Row) -> str | None:
    """Say what a row has too few questions to rule out."""
    if row.all_tasks and row.all_tasks.low < -_MOST_HIDDEN_LOSS:
        return f"{row.method} could lose up to {-row.all_tasks.low:.0%} of the answers"
    return None


def _right(rows: Sequence[Row]) -> int:
    return sum(row.all_tasks.right for row in rows if row.all_tasks)


def _mean_bytes(rows: Sequence[Row]) -> float:
    return statistics.fmean(row.bytes or 0 for row in rows)


def recommend(rows: Sequence[Row], flags: Mapping[str, str], left_out: Sequence[LeftOut]) -> Recommendation:
    """Choose the smallest rate whose rows show no harm and leave no doubt. `flags` has each rate's flag, by name."""
    if not flags:
        return Recommendation("No lossy rate was measured. Name one with --bits.")
    if not any(row.all_tasks for row in rows):
        return Recommendation(
            "No rate is shown to be safe, since no task was left to score. "
            "The tasks need --facts above 0, and a model that can do them."
        )
    if any(row.method == OTHER_TEXT and not row.lost_tasks for row in rows):
        return Recommendation(
            "No rate is shown to be safe, since the tasks cannot even tell another text's cache from the exact one. "
            "Ask more questions, with more --windows or --facts."
        )
    by_rate = {rate: [row for row in rows if row.rate == rate] for rate in flags}
    objection, first_doubt = None, None
    for rate in sorted(flags, key=lambda rate: _mean_bytes(by_rate[rate][:1])):
        harm, doubt = (next(filter(None, map(check, by_rate[rate])), None) for check in (_harm, _doubt))
        if not (harm or doubt):
            return _described(rows, by_rate[rate], flags[rate], objection, left_out)
        objection, first_doubt = harm or doubt, first_doubt or (None if harm else doubt)
    if first_doubt:
        return Recommendation(
            f"There were too few questions to tell: {first_doubt}. Keep the cache lossless, or ask more, with more "
            "--windows of a text that is long enough."
        )
    return Recommendation(f"No rate that was tried is safe: even {objection}. Keep the cache lossless.")


def _described(
    rows: Sequence[Row], own: Sequence[Row], flag: str, objection: str | None, left_out: Sequence[LeftOut]
) -> Recommendation:
    """The size is that after the turns, if there were any, since a conversation keeps several checkpoints."""
    exact, turns = [row for row in rows if row.method == EXACT], max(row.turns for row in own)
    at_once, last = [row for row in own if not row.turns], [row for row in own if row.turns == turns]
    asked, smaller = sum(x.all_tasks.asked for x in exact if x.all_tasks), _mean_bytes(exact) / _mean_bytes(last)
    low, weakest = min((score.low, task) for row in own for task, score in row.tasks.items())
    drifted = f", and {_right(last)} after {turns} turns" if turns else ""
    sentences = [
        f"Use {flag}. A conversation then takes {format_size(_mean_bytes(last))}, which is {smaller:.1f}x less than "
        f"its raw cache of {format_size(_mean_bytes(exact))}.",
        f"It got {_right(at_once)} of {asked} answers right{drifted}, where the exact cache got {_right(exact)}.",
        f"It lost no task beyond its interval, though that of {weakest} leaves room for a loss of {-low:.0%}.",
        f"Its highest KL was {max(row.kl for row in own):.4f}.",
    ]
    if known := [row for row in rows if row.method in _COMPARED]:
        sentences.append(
            f"{known[0].method} takes {format_size(_mean_bytes(known))}, and got {_right(known)} right "
            f"with a KL of {max(row.kl for row in known):.4f}."
        )
    if objection:
        sentences.append(f"Below it, {objection}.")
    if unscored := dict.fromkeys(each.task for each in left_out):
        sentences.append(f"This says nothing of {' or '.join(unscored)}, where the exact cache itself failed.")
    return Recommendation(" ".join(sentences), flag, own[0].bits, smaller)
