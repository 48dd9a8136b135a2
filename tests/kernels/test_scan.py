"""The scan kernel: every back end against the reference, and its matches against a plain search."""

import numpy as np
import pytest
from kernel_cases import random_scan, scanned

from kvdelta import kernels
from kvdelta.kernels import scan
from kvdelta.kernels.scan import Part

NATIVE = kernels.available()[1:]


def plain_matches(tokens):
    for at, token in enumerate(tokens):
        found = [
            (kind, other)
            for kind, size in enumerate(scan.HISTORIES, 1)
            for other in range(size - 1, at)
            if tokens[other + 1 - size : other + 1] == tokens[at + 1 - size : at + 1]
        ]
        kind, other = max(found, default=(0, -1))
        yield [other, kind, sorted(set(tokens)).index(token)]


@pytest.mark.parametrize("seed", range(8))
def test_a_match_is_the_latest_token_with_the_longest_equal_history(seed):
    chance = np.random.default_rng(seed)
    phrase = chance.integers(0, 1 + seed, 3 * seed + 1) * 1_000_003
    tokens = np.concatenate([phrase, chance.integers(0, 3, 5 * seed), phrase, phrase[:seed]])
    assert scan.find_matches(tokens).tolist() == list(plain_matches(tokens.tolist()))
    assert scan.occurrences(scan.find_matches(tokens)).tolist() == [
        (tokens[:at] == x).sum() for at, x in enumerate(tokens)
    ]


def test_each_table_has_the_mean_magnitude_that_it_stands_for():
    slots, table = scan.frequencies()[:, :-1], np.arange(scan.TABLES)
    means = slots @ abs(np.arange(scan.SYMBOLS - 1) - scan.SYMBOLS // 2) / scan.SLOTS
    np.testing.assert_allclose(means, (1.125 + table % 4 / 4) * 2.0 ** (table // 4 - 8), rtol=0.05, atol=1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_every_back_end_writes_and_reads_what_the_reference_does(seed):
    job = random_scan(seed)
    _, streams, rows = expected = scanned(kernels.select("reference"), job)
    parts = [Part(stream, count, count) for stream, count in zip(streams, job.counts, strict=True)]
    damaged = [parts[0]._replace(data=streams[0][: seed * 9] + streams[0][::-1], rows=999), *parts[1:]]
    reading = job._replace(rows=np.full_like(job.rows, np.nan), parts=parts, counts=())
    assert scanned(kernels.select("reference"), reading) == (True, [], rows)
    from_damage = scanned(kernels.select("reference"), reading._replace(parts=damaged))
    for backend in map(kernels.select, NATIVE):
        assert scanned(backend, job) == expected
        assert scanned(backend, reading) == (True, [], rows)
        assert scanned(backend, reading._replace(parts=damaged)) == from_damage
        assert not scanned(backend, reading._replace(parts=[*parts[:-1], parts[-1]._replace(data=b"")]))[0]


@pytest.mark.parametrize("name", NATIVE)
def test_a_scan_is_within_half_a_step_and_continues_from_part_of_a_stream(name):
    backend, job = kernels.select(name), random_scan(3, wild=False)
    job = job._replace(counts=[len(job.rows)])
    _, (stream,), rows = scanned(backend, job)
    errors = np.frombuffer(rows, np.float32).reshape(job.rows.shape) - job.rows
    assert (abs(errors) <= 0.51 * job.steps[:, None]).all()
    branch = job._replace(parts=[Part(stream, len(job.rows), 5)], counts=[len(job.rows) - 5])
    assert scanned(backend, branch)[2] == rows
