"""Running the scan over a sample, to fit the gains of `sequential`'s prediction and to measure its rates."""

import itertools
from collections.abc import Sequence

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.fitting.sample import held_out_rows
from kvdelta.format.frame import CHUNK_TOKENS, SEGMENT_TOKENS
from kvdelta.kernels import scan
from kvdelta.kernels.interface import BLOCK, Kernels
from kvdelta.kernels.scan import CLASSES, SOURCES, Scan, ScanModel
from kvdelta.predictors import token_steps
from kvdelta.predictors.lossy.transform import MIDDLE, from_index
from kvdelta.predictors.sequential import Components, step_map_of
from kvdelta.profiles.profile import Tensors

# Where the fit starts, for a token without a match and for one with. A block that is seldom coded stays near these.
_UNMATCHED, _MATCHED = (0.2, 0.0, 0.0, 0.0, 0.4), (0.2, 0.3, -0.1, 0.4, 0.1)
_ROUNDS = 2  # The sources are restored coefficients, which themselves depend on the gains.
_STRIDE = 4  # A block's gains are fitted on every so many of its coefficients.
_PRIOR_TOKENS = 4  # A class's gains are drawn towards those of the class before, as if by this many tokens.
_LANE_BITS, _STREAM_BITS = 24, 48  # What each rANS state costs, and a stream's size and opening.
_CHOICE_BITS = 4  # For each token's step.
_RUN = 64


def _sources(restored: Array, matches: Array) -> Array:
    """Return what the scan predicts each token of one segment from, as [tokens, coefficients, SOURCES]."""
    (match, _, rank), tokens = matches.T, len(restored)
    padded = np.concatenate([restored, np.zeros_like(restored[:1]).repeat(2, 0)])  # Indices below 0 give zeros.
    by_id, means, recent = np.zeros_like(restored), np.zeros_like(restored), np.zeros_like(padded)
    occurrence = scan.occurrences(matches)
    for count in range(occurrence.max() + 1):
        at = np.flatnonzero(occurrence == count)
        by_id[at] = old = means[rank[at]]
        means[rank[at]] = old + (restored[at] - old) * (scan.ID_RATE if count else 1)
    ages = np.arange(_RUN)[:, None] - np.arange(_RUN)
    fading = np.tril((1 - scan.RECENT_RATE) ** ages).astype(FP32)
    for start in range(0, tokens, _RUN):
        count = min(_RUN, tokens - start)
        added = fading[:count, :count] @ restored[start : start + count] * scan.RECENT_RATE
        recent[start + 1 : start + 1 + count] = added + fading[:count, :1] * (1 - scan.RECENT_RATE) * recent[start]
    earlier = (padded[at] for at in (np.arange(tokens) - 1, match, match - 1))
    return np.stack([*earlier, by_id, recent[:tokens]], 2)


class Sequences:
    """A sample's tokens, cut into segments as an encoder would cut them.

    Attributes:
        matches: The index of each token's match in the sample, or -1.
        novelties: Each token's importance, as far as the ids tell.
        training, held_out: Masks of the tokens that the components are fitted on, and that rates are measured on.
            Neither has repeated text, which would flatter the fit.
    """

    def __init__(self, kernels: Kernels, tokens: Array, positions: Array) -> None:
        breaks = np.flatnonzero((np.diff(positions) <= 0) | (np.diff(positions // SEGMENT_TOKENS) != 0)) + 1
        segments = itertools.starmap(slice, itertools.pairwise([0, *breaks.tolist(), len(tokens)]))
        self._kernels = kernels
        self._segments = [(at, scan.find_matches(tokens[at])) for at in segments]
        self.matches = np.concatenate([np.where(x[:, 1], x[:, 0] + at.start, -1) for at, x in self._segments])
        self.novelties = np.concatenate([token_steps.novelty(x) for _, x in self._segments])
        new = np.concatenate([x[:, 1] < CLASSES - 1 for _, x in self._segments])
        self.held_out = new & held_out_rows(new.cumsum() - 1, int(new.sum()))
        self.training = new & ~self.held_out

    def fit(self, tensors: dict[str, Array], rows: Array, qps: Sequence[int]) -> tuple[Array, list[float]]:
        """Return a group's gains, and the bits that a token then takes at each of `qps`. `tensors` has all the rest."""
        width = rows.shape[1]
        gains = np.array([_UNMATCHED, *[_MATCHED] * (CLASSES - 1)], FP32)[:, None].repeat(width // BLOCK, 1)

        def components(qp: int) -> Components:
            return Components(self._kernels, Tensors(tensors | {"gains": gains}), width, qp)

        step_map, finest = step_map_of(self._kernels, Tensors(tensors), width), components(qps[0])
        steps = token_steps.steps_of(token_steps.choose(step_map(rows), self.novelties))
        values = finest.analysis(rows) * from_index(np.array(qps[:1]))
        for _ in range(_ROUNDS):
            model = components(MIDDLE).model
            restored, blocks = self._scan(model, values, steps)[0], model.gains.shape[1]
            gains[:, :blocks] = self._regress(values, restored, steps, model.gains)
            gains[:, blocks:] = gains[:, blocks - 1 : blocks]
        fixed = (_LANE_BITS * scan.lanes_for(CHUNK_TOKENS) + _STREAM_BITS) / CHUNK_TOKENS + _CHOICE_BITS
        rates = (self._scan(components(qp).model, values / from_index(np.array([qp])), steps)[1] for qp in qps)
        return gains, [rate + fixed for rate in rates]

    def _scan(self, model: ScanModel, values: Array, steps: Array) -> tuple[Array, float]:
        """Return the restored coefficients, and the mean bits of a token that is held out."""
        rows, bits = values[:, : len(model.sizes)].copy(), 0
        means = np.empty_like(rows[:SEGMENT_TOKENS])
        for at, matches in self._segments:
            runs = [(bool(held), len(list(run))) for held, run in itertools.groupby(self.held_out[at].tolist())]
            job = Scan(model, matches, steps[at], rows[at], means, [], [count for _, count in runs])
            for (held, count), stream in zip(runs, self._kernels.scan(job)[1], strict=True):
                bits += held * max(8 * len(stream) - _LANE_BITS * scan.lanes_for(count), 0)
        return rows, bits / int(self.held_out.sum())

    def _regress(self, values: Array, restored: Array, steps: Array, start: Array) -> Array:
        """Return the least-squares gains of each class and block, which are drawn towards `start` if data is scarce."""
        blocks, sampled = start.shape[1], slice(_STRIDE // 2, restored.shape[1], _STRIDE)
        sums, counts = np.zeros((CLASSES, blocks, SOURCES + 1, SOURCES + 1)), np.zeros(CLASSES)
        for at, matches in self._segments:
            terms = np.concatenate([_sources(restored[at, sampled], matches), values[at, sampled, None]], 2)
            terms = terms.reshape(len(terms), blocks, -1, SOURCES + 1) / steps[at, None, None, None]
            for kind in range(CLASSES):
                own = terms[matches[:, 1] == kind].swapaxes(0, 1).reshape(blocks, -1, SOURCES + 1)
                sums[kind] += own.swapaxes(1, 2) @ own
            counts += np.bincount(matches[:, 1], minlength=CLASSES)
        ridge = (sums[:, :, -1, -1].sum(0) / counts.sum() * _PRIOR_TOKENS + 1e-6)[:, None]
        gains = start.astype(float)
        for kind, own in enumerate(sums):
            prior = gains[kind - 1] if kind > 1 else gains[kind]
            system = own[:, :-1, :-1] + ridge[:, None] * np.eye(SOURCES)
            gains[kind] = np.linalg.solve(system, (own[:, :-1, -1] + ridge * prior)[..., None])[..., 0]
        return gains
