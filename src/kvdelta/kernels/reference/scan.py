"""The reference scan, which predicts each token's coefficients from earlier tokens and codes the differences."""

from collections.abc import Callable

import numpy as np

from kvdelta.arrays import FP32, Array
from kvdelta.kernels.interface import BLOCK
from kvdelta.kernels.reference import rans
from kvdelta.kernels.reference.rows import clean
from kvdelta.kernels.scan import (
    CLASSES,
    ID_RATE,
    RECENT_RATE,
    SECTION,
    SLOTS,
    SYMBOLS,
    TABLES,
    Scan,
    frequencies,
    lanes_for,
)

DECAY, FLOOR = 1 - 2.0**-8, 2.0**-10  # A coefficient's size fades by the first, and grows by at least the second.
MEMORY = 16  # The prior counts for this many tokens, and a class's mean covers about this many.
LARGEST, MOST_SHIFT = 32767, 12
ZERO, ESCAPE = SYMBOLS // 2, SYMBOLS - 1
SLOT_BITS, UNIT = 15, (1 << 15) // SLOTS  # rANS has this precision, in which a table's slot is so many.

# Codes some numbers, given the level of each, and returns them. A reader ignores the numbers that it is given.
Transfer = Callable[[Array, Array], Array]


class _Sources:
    """The earlier tokens that a token is predicted from. `rows` must hold each token once it has been added."""

    def __init__(self, matches: Array, rows: Array, means: Array) -> None:
        self._matches, self._rows, self._means = matches.tolist(), rows, means
        self._zero = self._recent = np.zeros(rows.shape[1], FP32)

    def of(self, token: int) -> list[Array]:
        match, kind, rank = self._matches[token]
        earlier = [self._rows[at] if at >= 0 else self._zero for at in (token - 1, match, match - 1)]
        return [*earlier, self._means[rank] if kind else self._zero, self._recent]

    def add(self, token: int) -> None:
        (_, kind, rank), row = self._matches[token], self._rows[token]
        mean = self._means[rank] if kind else row
        self._means[rank] = clean(mean + (row - mean) * ID_RATE)
        self._recent = clean(self._recent + (row - self._recent) * RECENT_RATE)


class _Sizes:
    """How large the numbers are expected to be. It learns from those that have been coded, and costs no bits."""

    def __init__(self, prior: Array) -> None:
        totals = np.add.reduceat(prior, range(0, len(prior), SECTION)).astype(FP32) * 2.0**-10
        self._each = prior.astype(FP32) * 2.0**-10 * MEMORY  # A fading sum of each coefficient's magnitudes.
        self._totals = totals * MEMORY  # The same for each section.
        self._usual = np.tile(totals, (CLASSES, 1))  # A section's mean sum, for each class of match.
        self._seen = [1] * CLASSES

    def code(self, numbers: Array, kind: int, step: np.float32, transfer: Transfer) -> None:
        """Pass one token's numbers through `transfer`, in place."""
        self._seen[kind] = min(self._seen[kind] + 1, MEMORY)
        usual, observed, expected = self._usual[kind], np.float32(0), np.float32(0)
        for section, start in enumerate(range(0, len(numbers), SECTION)):
            own, each = numbers[start : start + SECTION], self._each[start : start + SECTION]
            guess = usual[section] / step + 0.0625
            gain = guess * (observed + 8.0) / ((expected + 8.0) * self._totals[section])
            levels = ((each * gain).view(np.int32) >> 21) - 4 * (127 - 8)
            own[:] = transfer(own, levels.clip(0, TABLES + 4 * MOST_SHIFT - 1))
            total = np.float32(abs(own).sum())
            each[:] = each * DECAY + (abs(own).astype(FP32) + FLOOR)
            self._totals[section] = self._totals[section] * DECAY + (total + len(own) * FLOOR)
            usual[section] += (total * step + FLOOR - usual[section]) / self._seen[kind]
            observed, expected = observed * 0.5 + total, expected * 0.5 + guess


def _tables_and_shifts(levels: Array) -> tuple[Array, Array]:
    """Beyond the widest tables, a number's low bits are stored as they are, and a table codes the rest."""
    shifts = (levels - (TABLES - 4) >> 2).clip(min=0)
    return levels - 4 * shifts, shifts


class _Writer:
    def __init__(self, lanes: int) -> None:
        self.stream, self._lanes, self._starts = rans.Writer(lanes), lanes, frequencies().cumsum(1) - frequencies()

    def __call__(self, numbers: Array, levels: Array) -> Array:
        for own, its_levels in zip(numbers.reshape(-1, self._lanes), levels.reshape(-1, self._lanes), strict=True):
            tables, shifts = _tables_and_shifts(its_levels)
            raised = own + (1 << shifts >> 1)
            symbols = ((raised >> shifts) + ZERO).clip(0, ESCAPE)
            symbols[frequencies()[tables, symbols] == 0] = ESCAPE
            self.stream.push(self._starts[tables, symbols] * UNIT, frequencies()[tables, symbols] * UNIT, SLOT_BITS)
            unused = np.where(symbols == ESCAPE, 0, 16 - shifts)
            self.stream.push(np.where(symbols == ESCAPE, own + 32768, raised) << unused & 0xFFFF, 1 << unused, 16)
        return numbers


class _Reader:
    def __init__(self, lanes: int, data: bytes | memoryview) -> None:
        self.stream, self._lanes, self._ends = rans.Reader(lanes, data), lanes, frequencies().cumsum(1) * UNIT

    def __call__(self, numbers: Array, levels: Array) -> Array:
        found = []
        for its_levels in levels.reshape(-1, self._lanes):
            tables, shifts = _tables_and_shifts(its_levels)
            symbols = (self._ends[tables] <= self.stream.peek(self._lanes, SLOT_BITS)[:, None]).sum(1)
            slots = frequencies()[tables, symbols] * UNIT
            self.stream.pop(self._ends[tables, symbols] - slots, slots, SLOT_BITS)
            unused = np.where(symbols == ESCAPE, 0, 16 - shifts)
            bits = self.stream.peek(self._lanes, 16) >> unused
            self.stream.pop(bits << unused, 1 << unused, 16)
            high = (symbols - ZERO << shifts) - (1 << shifts >> 1)
            found.append(np.where(symbols == ESCAPE, -32768, high) + bits)
        return np.concatenate(found)


def scan(job: Scan) -> tuple[bool, list[bytes]]:
    sources, sizes = _Sources(job.matches, job.rows, job.means), _Sizes(job.model.sizes)
    gains, tokens = job.model.gains.repeat(BLOCK, 1).swapaxes(1, 2), iter(range(len(job.rows)))

    def code(count: int, transfer: _Reader | _Writer) -> None:
        for _, token in zip(range(count), tokens, strict=False):
            kind, step, numbers = job.matches[token, 1], job.steps[token], np.zeros(job.rows.shape[1], np.int64)
            predicted, *terms = (gain * source for gain, source in zip(gains[kind], sources.of(token), strict=True))
            for term in terms:
                predicted += term
            if isinstance(transfer, _Writer):
                numbers[:] = np.rint(((clean(job.rows[token]) - predicted) * (1.0 / step)).clip(-LARGEST, LARGEST))
            sizes.code(numbers, kind, step, transfer)
            job.rows[token] = clean(predicted + numbers.astype(FP32) * step)
            sources.add(token)

    for part in job.parts:
        code(part.used, reader := _Reader(lanes_for(part.rows), part.data))
        if part.used == part.rows and not reader.stream.finished:
            return False, []
    writers = [_Writer(lanes_for(count)) for count in job.counts]
    for count, writer in zip(job.counts, writers, strict=True):
        code(count, writer)
    return True, [writer.stream.finish() for writer in writers]
